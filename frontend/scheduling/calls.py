"""`fd.sched`. The scheduling methods of a tensor are these calls too, so `repr` can print them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from enum import Enum
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from fuser.dialects.common.expr import at_most
from fuser.dialects.fusion.ops import ReductionOp
from fuser.frontend import tuning
from fuser.frontend.graph.graph import Graph
from fuser.frontend.graph.handles import TensorView, Val
from fuser.frontend.graph.unsupported import NO_TMA_OR_MMA, refusal, refused_function
from fuser.frontend.multidevice import DeviceMesh
from fuser.frontend.scheduling import propagation
from fuser.frontend.scheduling.allocation import set_memory_order
from fuser.frontend.scheduling.domains import TensorDomain, domain_of
from fuser.frontend.scheduling.places import upstream
from fuser.frontend.scheduling.types import (
    CacheOp,
    E,
    LoadStoreOpType,
    MemoryType,
    ParallelType,
    member,
)
from fuser.frontend.tuning import HeuristicParams, SchedulerType

if TYPE_CHECKING:
    from fuser.frontend.executor import Inputs
    from fuser.frontend.fusion import Fusion

P = ParamSpec("P")
T = TypeVar("T")
Tensors = Collection[TensorView]

_REFUSED: dict[Enum, str] = {
    ParallelType.mma: NO_TMA_OR_MMA,
    ParallelType.tma: NO_TMA_OR_MMA,
    ParallelType.stream: "a hand schedule is one launch, on the current stream",
    MemoryType.tensor: NO_TMA_OR_MMA,
    MemoryType.symmetric: "kernels do not reach the memory of other devices",
    LoadStoreOpType.tma: NO_TMA_OR_MMA,
    LoadStoreOpType.load_matrix: NO_TMA_OR_MMA,
    CacheOp.streaming: "loads take no cache hints; leave cache_op unspecified",
    CacheOp["global"]: "loads take no cache hints; leave cache_op unspecified",
}


def _recorded(method: Callable[Concatenate[Sched, P], T]) -> Callable[Concatenate[Sched, P], T]:
    @wraps(method)
    def call(self: Sched, /, *args: P.args, **kwargs: P.kwargs) -> T:
        graph = self._graph
        name = f"sched.{method.__name__}"
        named = {key: _spelled(value) for key, value in kwargs.items()}
        result = graph.recording.call(name, partial(method, self), *map(_spelled, args), **named)
        graph.version += 1
        return result

    return call


def _spelled(value: Any) -> Any:
    """So that the source of a definition needs no more names than `DataType`."""
    if isinstance(value, Set | list | tuple):
        items = [_spelled(item) for item in value]
        return sorted(items, key=repr) if isinstance(value, Set) else items
    return value.name if isinstance(value, Enum) else value


def _supported(kind: type[E], value: object, op: str) -> E:
    if (chosen := member(kind, value, op)) in _REFUSED:
        raise refusal(str(chosen), _REFUSED[chosen])
    return chosen


class Sched:
    """The calls of every generation. An empty `selected_tensors` means all."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    can_schedule = staticmethod(tuning.can_schedule)
    find_compatible_schedulers = staticmethod(tuning.find_compatible_schedulers)
    compute_heuristics = staticmethod(tuning.compute_heuristics)
    warp_specialize = staticmethod(refused_function("sched.warp_specialize", NO_TMA_OR_MMA))

    @staticmethod
    def schedule(
        fusion: Fusion, scheduler_type: SchedulerType, inputs_or_params: Inputs | HeuristicParams
    ) -> HeuristicParams:
        """Makes `manual_execute` use a built-in scheduler, with its parameters as they are then."""
        params = tuning.schedule(fusion, scheduler_type, inputs_or_params)
        fusion._graph.version += 1
        return params

    @_recorded
    def split(self, arg: TensorView, dim: int, factor: int | Val, inner_split: bool = True) -> None:
        domain = self._domain(arg, "split")
        if not isinstance(factor, int | Val) or isinstance(factor, bool):
            raise TypeError(f"split: the factor must be an int or a scalar, got {factor!r}")
        (size,) = self._graph.sizes([factor], "split")
        self._graph.require(at_most(1, size), f"split: the factor must be positive, got {size}")
        domain.split(dim, size, bool(inner_split))

    @_recorded
    def merge(self, arg: TensorView, dim: int, other: int | None = None) -> None:
        """`other` becomes the inner part. Without it, that is the next axis."""
        domain = self._domain(arg, "merge")
        domain.merge(dim, domain.position(dim, "merge") + 1 if other is None else other)

    @_recorded
    def reorder(self, arg: TensorView, old2new: Mapping[int, int]) -> None:
        if not isinstance(old2new, Mapping):
            raise TypeError(f"reorder: expected a dict from old to new positions, got {old2new!r}")
        self._domain(arg, "reorder").reorder(old2new)

    @_recorded
    def parallelize(self, tensor: TensorView, axis: int, parallel_type: ParallelType | str) -> None:
        domain = self._domain(tensor, "parallelize")
        chosen = _supported(ParallelType, parallel_type, "parallelize")
        domain.loop[domain.position(axis, "parallelize")].parallel_type = chosen

    @_recorded
    def rfactor(self, arg: TensorView, dims: Sequence[int]) -> TensorView:
        if not isinstance(dims, Sequence):
            raise TypeError(f"rfactor: expected a list of axes, got {dims!r}")
        domain, partials = self._domain(arg, "rfactor"), self._graph.tensor(arg._value)
        self._graph.recording.domains[partials] = domain.rfactor(dims, partials)
        return partials

    reduction_factor = rfactor

    @_recorded
    def cache_after(
        self,
        tensor: TensorView,
        op_type: LoadStoreOpType | str = LoadStoreOpType.set,
        cache_op: CacheOp | str = CacheOp.unspecified,
    ) -> TensorView:
        domain = self._cacheable(tensor, "cache_after")
        _supported(CacheOp, cache_op, "cache_after")
        if not tensor._value.uses:
            raise RuntimeError(f"cache_after: no op reads {domain.name}")
        return self._cache(domain, op_type, 1, "cache_after").tensor

    @_recorded
    def cache_before(
        self, tensor: TensorView, op_type: LoadStoreOpType | str = LoadStoreOpType.set
    ) -> TensorView:
        """The new tensor takes over the axes, and `tensor` gets those that are not reduced."""
        old = self._cacheable(tensor, "cache_before")
        if tensor in self._graph.inputs:
            raise RuntimeError(f"cache_before: {old.name} is an input; use cache_after")
        new = self._cache(old, op_type, -1, "cache_before")
        for field in ("tensor", "memory", "needs_shared", "copies", "mesh"):
            vars(old)[field], vars(new)[field] = vars(new)[field], vars(old)[field]
        self._graph.recording.domains.update({old.tensor: old, new.tensor: new})
        propagation.transform_like(old, [new], len(old.loop))
        return old.tensor

    @_recorded
    def cache_fork(self, tensor: TensorView) -> TensorView:
        """For an output that ops read too: a tensor that stands for its store."""
        domain = self._cacheable(tensor, "cache_fork")
        if all(tensor is not output for output, _ in self._graph.outputs) or not tensor._value.uses:
            raise RuntimeError(f"cache_fork: {domain.name} must be an output that an op reads")
        fork = self._cache(domain, LoadStoreOpType.set, 1, "cache_fork")
        fork.memory, domain.memory = None, MemoryType.local
        outputs = self._graph.outputs
        outputs[:] = [(fork.tensor if old is tensor else old, kind) for old, kind in outputs]
        return fork.tensor

    @_recorded
    def set_memory_type(self, tensor: TensorView, memory_type: MemoryType | str) -> None:
        domain = self._domain(tensor, "set_memory_type")
        memory = _supported(MemoryType, memory_type, "set_memory_type")
        if domain.is_factored and memory is not MemoryType.local:
            raise refusal(f"{memory} for an rfactor", "partial results wait in registers")
        domain.memory = memory

    @_recorded
    def set_allocation_as_loop(self, arg: TensorView) -> None:
        domain = self._domain(arg, "set_allocation_as_loop")
        set_memory_order(domain, domain.loop)

    @_recorded
    def transform_like(self, reference_tv: TensorView, selected_tensors: Tensors = ()) -> None:
        reference = self._domain(reference_tv, "transform_like")
        targets = self._selected(selected_tensors, "transform_like")
        propagation.transform_like(reference, targets, len(reference.loop))

    @_recorded
    def parallelize_like(
        self,
        reference_tv: TensorView,
        pos: int = -1,
        selected_tensors: Tensors = (),
        selected_parallel_types: Collection[ParallelType | str] = (),
        propagate_padding: bool = True,
    ) -> None:
        """No axis is ever padded, so there is no padding to propagate."""
        op = "parallelize_like"
        reference = self._domain(reference_tv, op)
        types = {member(ParallelType, each, op) for each in selected_parallel_types}
        targets = self._computed(selected_tensors, op)
        count = _count(reference, pos, op)
        propagation.parallelize_like(reference, targets, count, types or set(ParallelType))

    @_recorded
    def bounded_transform_backward(
        self, source: TensorView, pos: int, to: Tensors, propagate_parallel_type: bool = False
    ) -> None:
        op = "bounded_transform_backward"
        reference = self._domain(source, op)
        count, ends = (
            _count(reference, pos, op),
            {self._domain(end, op).tensor._value for end in to},
        )
        if not ends:
            raise RuntimeError(f"{op}: expected at least one tensor to stop at")
        cone = upstream([source._value])
        between = [
            domain
            for domain in self._selected((), op)
            if domain.tensor._value in cone
            and not ends.isdisjoint(upstream([domain.tensor._value]))
        ]
        propagation.transform_like(reference, between, count)
        if propagate_parallel_type:
            types = set(ParallelType) - {ParallelType.vectorize}
            propagation.parallelize_like(reference, between, count, types)

    @_recorded
    def inline_most(self, selected_tensors: Tensors = ()) -> None:
        for domain in self._computed(selected_tensors, "inline_most"):
            domain.inlined = _inlinable(domain)

    @_recorded
    def inline_at(
        self,
        reference_tv: TensorView,
        pos: int = -1,
        best_effort: bool = False,
        selected_tensors: Tensors = (),
    ) -> None:
        """Every value is computed in the loops of its use, so any position can be met."""
        count = _count(self._domain(reference_tv, "inline_at"), pos, "inline_at")
        for domain in self._computed(selected_tensors, "inline_at"):
            domain.inlined = min(count, _inlinable(domain))

    @_recorded
    def tensors(self) -> list[TensorView]:
        """With the reductions that ops such as `var_mean` keep to themselves."""
        return [domain.tensor for domain in self._selected((), "tensors")]

    def is_reduction(self, tensor: TensorView) -> bool:
        return self._domain(tensor, "is_reduction").has_reduction

    def to_string(self, tensor: TensorView) -> str:
        return self._domain(tensor, "to_string").describe()

    def set_device_mesh(self, tensor: TensorView, mesh: object) -> None:
        self._set_mesh(tensor, DeviceMesh(mesh).tolist())

    @_recorded
    def _extent(self, tensor: TensorView, number: int) -> Val:
        return self._graph.size(domain_of(tensor).axes[number]._size)

    @_recorded
    def _set_allocation_domain(self, tensor: TensorView, numbers: Sequence[int]) -> None:
        domain = domain_of(tensor)
        set_memory_order(domain, [domain.axes[number] for number in numbers])

    @_recorded
    def _set_mesh(self, tensor: TensorView, ranks: list[Any]) -> None:
        self._domain(tensor, "set_device_mesh").mesh = ranks

    def _domain(self, tensor: TensorView, op: str) -> TensorDomain:
        return domain_of(self._graph.tensor_operand(tensor, op))

    def _selected(self, tensors: Tensors, op: str) -> list[TensorDomain]:
        if not isinstance(tensors, Collection):
            raise TypeError(f"{op}: expected a list of tensors, got {tensors!r}")
        if tensors:
            return [self._domain(tensor, op) for tensor in tensors]
        recording = self._graph.recording
        known = [*(v for v in recording.numbers if isinstance(v, TensorView)), *recording.domains]
        reduced = {tensor._value.owner for tensor in known if tensor._was_reduced}
        for each in self._graph.block.ops:
            if isinstance(each, ReductionOp) and each not in reduced:
                known.append(hidden := self._graph.tensor(each.results[0]))
                hidden._was_reduced = True
        return [domain_of(tensor) for tensor in dict.fromkeys(known)]

    def _computed(self, tensors: Tensors, op: str) -> list[TensorDomain]:
        return [d for d in self._selected(tensors, op) if d.tensor not in self._graph.inputs]

    def _cacheable(self, tensor: TensorView, op: str) -> TensorDomain:
        domain = self._domain(tensor, op)
        if domain.inlined:
            raise RuntimeError(f"{op}: {domain.name} is inlined already; cache before inlining")
        if domain.is_factored:
            raise refusal(f"{op} of an rfactor", "partial results wait in registers")
        return domain

    def _cache(self, of: TensorDomain, op_type: object, step: int, op: str) -> TensorDomain:
        is_async = _supported(LoadStoreOpType, op_type, op) is LoadStoreOpType.cp_async
        cache = TensorDomain(self._graph.tensor(of.tensor._value))
        cache.memory, cache.copies, cache.needs_shared = (
            MemoryType.local,
            of.copies + step,
            is_async,
        )
        self._graph.recording.domains[cache.tensor] = cache
        return cache


def _count(reference: TensorDomain, pos: int, op: str) -> int:
    """How many axes lie before a position. -1 is the one after the last."""
    if type(pos) is not int:
        raise TypeError(f"{op}: pos must be an int, got {pos!r}")
    if not -len(reference.loop) - 1 <= pos <= len(reference.loop):
        raise RuntimeError(f"{op}: there is no position {pos} in {reference}")
    return pos % (len(reference.loop) + 1)


def _inlinable(domain: TensorDomain) -> int:
    stops = ParallelType.vectorize, ParallelType.unroll
    ends = (at for at, a in enumerate(domain.loop) if a.is_reduction() or a.parallel_type in stops)
    return next(ends, len(domain.loop))
