"""The scheduling calls of `fd.sched`. A tensor's methods make them too, so `repr` prints them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from enum import Enum
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from fuser.dialects.common.expr import at_most
from fuser.frontend.graph.handles import Val, value_of
from fuser.frontend.graph.unsupported import refusal
from fuser.frontend.scheduling import propagation
from fuser.frontend.scheduling.allocation import set_memory_order
from fuser.frontend.scheduling.dim_maps import upstream
from fuser.frontend.scheduling.domains import Domain
from fuser.frontend.scheduling.meshes import grid_of
from fuser.frontend.scheduling.types import (
    CacheOp,
    E,
    LoadStoreOpType,
    MemoryType,
    ParallelType,
    member,
)

if TYPE_CHECKING:
    from fuser.frontend.scheduling.graph import SchedulableGraph
    from fuser.frontend.scheduling.handles import TensorView

P = ParamSpec("P")
T = TypeVar("T")
Tensors = Collection["TensorView"]

_REFUSED: dict[Enum, str] = {
    ParallelType.stream: "a hand schedule is one launch, on the current stream",
    MemoryType.tensor: "MMA results stay in registers",
    MemoryType.symmetric: "kernels do not reach the memory of other devices",
    LoadStoreOpType.load_matrix: "a tile reaches the registers by ldmatrix wherever it can",
    CacheOp.streaming: "loads take no cache hints; leave cache_op unspecified",
    CacheOp["global"]: "loads take no cache hints; leave cache_op unspecified",
}


def _recorded(
    method: Callable[Concatenate[SchedulingCalls, P], T],
) -> Callable[Concatenate[SchedulingCalls, P], T]:
    @wraps(method)
    def call(self: SchedulingCalls, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _record(self._graph, method.__name__, partial(method, self), *args, **kwargs)

    return call


def _record(
    graph: SchedulableGraph, name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    named = {key: _spelled(value) for key, value in kwargs.items()}
    result = graph.recording.call(f"sched.{name}", function, *map(_spelled, args), **named)
    graph.version += 1
    return result


def _spelled(value: Any) -> Any:
    """Enums become their names, so that the source of a definition needs only `DataType`."""
    if isinstance(value, Set | list | tuple):
        items = [_spelled(item) for item in value]
        return sorted(items, key=repr) if isinstance(value, Set) else items
    return value.name if isinstance(value, Enum) else value


def _supported(enum: type[E], value: object, op: str) -> E:
    if (chosen := member(enum, value, op)) in _REFUSED:
        raise refusal(str(chosen), _REFUSED[chosen])
    return chosen


class SchedulingCalls:
    """Has the calls of every generation of nvFuser. An empty `selected_tensors` means all."""

    def __init__(self, graph: SchedulableGraph) -> None:
        self._graph = graph

    @_recorded
    def split(self, arg: TensorView, dim: int, factor: int | Val, inner_split: bool = True) -> None:
        domain = self._graph.domain(arg, "split")
        if not isinstance(factor, int | Val) or isinstance(factor, bool):
            raise TypeError(f"split: the factor must be an int or a scalar, got {factor!r}")
        (size,) = self._graph.sizes([factor], "split")
        self._graph.require(at_most(1, size), f"split: the factor must be positive, got {size}")
        domain.split(dim, size, bool(inner_split))

    @_recorded
    def merge(self, arg: TensorView, dim: int, other: int | None = None) -> None:
        """`other` becomes the inner part. Without it, that is the next axis."""
        domain = self._graph.domain(arg, "merge")
        domain.merge(dim, domain.position(dim, "merge") + 1 if other is None else other)

    @_recorded
    def reorder(self, arg: TensorView, old2new: Mapping[int, int]) -> None:
        if not isinstance(old2new, Mapping):
            raise TypeError(f"reorder: expected a dict from old to new positions, got {old2new!r}")
        self._graph.domain(arg, "reorder").reorder(old2new)

    @_recorded
    def parallelize(self, tensor: TensorView, axis: int, parallel_type: ParallelType | str) -> None:
        domain = self._graph.domain(tensor, "parallelize")
        chosen = _supported(ParallelType, parallel_type, "parallelize")
        domain.loop[domain.position(axis, "parallelize")].parallel_type = chosen

    @_recorded
    def rfactor(self, arg: TensorView, dims: Sequence[int]) -> TensorView:
        if not isinstance(dims, Sequence):
            raise TypeError(f"rfactor: expected a list of axes, got {dims!r}")
        domain, partials = self._graph.domain(arg, "rfactor"), self._graph.tensor(value_of(arg))
        self._graph.domains[partials] = domain.rfactor(dims, partials)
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
        if not value_of(tensor).uses:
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
        for field in ("tensor", "memory", "copied_by", "stages", "copies", "mesh"):
            vars(old)[field], vars(new)[field] = vars(new)[field], vars(old)[field]
        self._graph.domains.update({old.tensor: old, new.tensor: new})
        propagation.transform_like(old, [new], len(old.loop))
        return old.tensor

    @_recorded
    def cache_fork(self, tensor: TensorView) -> TensorView:
        """Gives a tensor that stands for the store of an output which ops read too."""
        domain = self._cacheable(tensor, "cache_fork")
        if (
            all(tensor is not output for output, _ in self._graph.outputs)
            or not value_of(tensor).uses
        ):
            raise RuntimeError(f"cache_fork: {domain.name} must be an output that an op reads")
        fork = self._cache(domain, LoadStoreOpType.set, 1, "cache_fork")
        fork.memory, domain.memory = None, MemoryType.local
        outputs = self._graph.outputs
        outputs[:] = [(fork.tensor if old is tensor else old, type_) for old, type_ in outputs]
        return fork.tensor

    @_recorded
    def set_memory_type(self, tensor: TensorView, memory_type: MemoryType | str) -> None:
        domain = self._graph.domain(tensor, "set_memory_type")
        memory = _supported(MemoryType, memory_type, "set_memory_type")
        if domain.is_factored and memory is not MemoryType.local:
            raise refusal(f"{memory} for an rfactor", "partial results wait in registers")
        domain.memory = memory

    @_recorded
    def circular_buffer(self, tensor: TensorView, number_of_stages: int) -> None:
        """The loads of an input's cache run up to that many tiles ahead of their use."""
        domain = self._graph.domain(tensor, "circular_buffer")
        if type(number_of_stages) is not int:
            raise TypeError(f"circular_buffer: expected an int, got {number_of_stages!r}")
        if number_of_stages < 2:
            raise RuntimeError(
                f"circular_buffer: expected 2 or more stages, got {number_of_stages}"
            )
        if domain.copies < 1 or value_of(tensor) not in map(value_of, self._graph.inputs):
            raise RuntimeError(f"circular_buffer: {domain.name} is no cache of an input")
        domain.stages = number_of_stages

    def warp_specialize(
        self,
        tv: TensorView,
        number_of_stages: int,
        prefetch_distance: int,
        parallel_type: ParallelType | str,
        num_registers: object = None,
    ) -> None:
        """A circular buffer that TMA fills always has a warp of its own."""
        op = "warp_specialize"
        if not self._graph.domain(tv, op).by_tma:
            raise refusal(f"{op} without TMA", "only a cache that TMA fills gets its own warp")
        if not member(ParallelType, parallel_type, op).name.startswith("block_"):
            raise RuntimeError(f"{op}: expected block_x, block_y or block_z")
        if type(number_of_stages) is int and prefetch_distance != number_of_stages - 1:
            raise refusal("that prefetch_distance", "loads run number_of_stages - 1 ahead")
        if num_registers is not None:
            raise refusal("num_registers", "the loading warps give up all that they can")
        self.circular_buffer(tv, number_of_stages)

    @_recorded
    def set_allocation_as_loop(self, arg: TensorView) -> None:
        domain = self._graph.domain(arg, "set_allocation_as_loop")
        set_memory_order(domain, domain.loop)

    @_recorded
    def transform_like(self, reference_tv: TensorView, selected_tensors: Tensors = ()) -> None:
        reference = self._graph.domain(reference_tv, "transform_like")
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
        reference = self._graph.domain(reference_tv, op)
        types = {member(ParallelType, each, op) for each in selected_parallel_types}
        targets = self._computed(selected_tensors, op)
        count = _count(reference, pos, op)
        propagation.parallelize_like(reference, targets, count, types or set(ParallelType))

    @_recorded
    def bounded_transform_backward(
        self, source: TensorView, pos: int, to: Tensors, propagate_parallel_type: bool = False
    ) -> None:
        op = "bounded_transform_backward"
        reference = self._graph.domain(source, op)
        count = _count(reference, pos, op)
        ends = {value_of(self._graph.domain(end, op).tensor) for end in to}
        if not ends:
            raise RuntimeError(f"{op}: expected at least one tensor to stop at")
        cone = upstream([value_of(source)])
        between = [
            domain
            for domain in self._selected((), op)
            if value_of(domain.tensor) in cone
            and not ends.isdisjoint(upstream([value_of(domain.tensor)]))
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
        count = _count(self._graph.domain(reference_tv, "inline_at"), pos, "inline_at")
        for domain in self._computed(selected_tensors, "inline_at"):
            domain.inlined = min(count, _inlinable(domain))

    @_recorded
    def tensors(self) -> list[TensorView]:
        """Includes the reductions that ops such as `var_mean` do not return."""
        return [domain.tensor for domain in self._selected((), "tensors")]

    def is_reduction(self, tensor: TensorView) -> bool:
        return self._graph.domain(tensor, "is_reduction").has_reduction

    def to_string(self, tensor: TensorView) -> str:
        return self._graph.domain(tensor, "to_string").describe()

    def set_device_mesh(self, tensor: TensorView, mesh: object) -> None:
        self._set_mesh(tensor, grid_of(mesh).tolist())

    # The next three are how `repr` spells calls on handles, which it and `clone` must repeat.

    def _extent(self, tensor: TensorView, number: int) -> Val:
        return extent(self._graph, tensor, number)

    def _set_allocation_domain(self, tensor: TensorView, numbers: Sequence[int]) -> None:
        set_allocation_domain(self._graph, tensor, numbers)

    @_recorded
    def _set_mesh(self, tensor: TensorView, ranks: list[Any]) -> None:
        self._graph.domain(tensor, "set_device_mesh").mesh = ranks

    def _selected(self, tensors: Tensors, op: str) -> list[Domain]:
        if not isinstance(tensors, Collection):
            raise TypeError(f"{op}: expected a list of tensors, got {tensors!r}")
        return [self._graph.domain(tensor, op) for tensor in tensors or self._graph.tensors()]

    def _computed(self, tensors: Tensors, op: str) -> list[Domain]:
        return [d for d in self._selected(tensors, op) if d.tensor not in self._graph.inputs]

    def _cacheable(self, tensor: TensorView, op: str) -> Domain:
        domain = self._graph.domain(tensor, op)
        if domain.inlined:
            raise RuntimeError(f"{op}: {domain.name} is inlined already; cache before inlining")
        if domain.is_factored:
            raise refusal(f"{op} of an rfactor", "partial results wait in registers")
        return domain

    def _cache(self, of: Domain, op_type: object, step: int, op: str) -> Domain:
        copied_by = _supported(LoadStoreOpType, op_type, op)
        cache = Domain(self._graph, self._graph.tensor(value_of(of.tensor)))
        cache.memory = MemoryType.local
        cache.copies = of.copies + step
        cache.copied_by = copied_by
        self._graph.domains[cache.tensor] = cache
        return cache


def extent(graph: SchedulableGraph, tensor: TensorView, number: int) -> Val:
    """`IterDomain.extent`, for the axis with that number among all that `tensor` has had."""

    def size(tensor: TensorView, number: int) -> Val:
        return graph.size(graph.domain(tensor, "extent").axes[number].size)

    return _record(graph, "_extent", size, tensor, number)


def set_allocation_domain(
    graph: SchedulableGraph, tensor: TensorView, numbers: Sequence[int]
) -> None:
    """`TensorView.set_allocation_domain`, with axes numbered as for `extent`."""

    def lay_out(tensor: TensorView, numbers: Sequence[int]) -> None:
        domain = graph.domain(tensor, "set_allocation_domain")
        set_memory_order(domain, [domain.axes[number] for number in numbers])

    _record(graph, "_set_allocation_domain", lay_out, tensor, numbers)


def _count(reference: Domain, pos: int, op: str) -> int:
    """How many axes lie before a position. -1 is the one after the last."""
    if type(pos) is not int:
        raise TypeError(f"{op}: pos must be an int, got {pos!r}")
    if not -len(reference.loop) - 1 <= pos <= len(reference.loop):
        raise RuntimeError(f"{op}: there is no position {pos} in {reference}")
    return pos % (len(reference.loop) + 1)


def _inlinable(domain: Domain) -> int:
    stops = ParallelType.vectorize, ParallelType.unroll
    ends = (at for at, a in enumerate(domain.loop) if a.is_reduction or a.parallel_type in stops)
    return next(ends, len(domain.loop))
