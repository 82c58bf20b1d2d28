"""The handles of tensors and their axes. Their scheduling methods are those of `fd.sched`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar
from weakref import WeakValueDictionary

from xdsl.ir import SSAValue

from fuser.frontend.graph.handles import Statement, Val, type_of, wrap_dim
from fuser.frontend.graph.recording import RecordedCall
from fuser.frontend.graph.unsupported import refusal, refused_function
from fuser.frontend.scheduling import calls
from fuser.frontend.scheduling.domains import Axis, Domain, Transform
from fuser.frontend.scheduling.types import CacheOp, LoadStoreOpType, MemoryType, ParallelType
from fuser.runtime.common.facade import Facade, facade_of

if TYPE_CHECKING:
    from fuser.frontend.scheduling.graph import SchedulableGraph

H = TypeVar("H", bound=Facade[Any])

_NO_SWIZZLES = "fuser lays out shared memory itself"
_HANDLES: WeakValueDictionary[object, Any] = WeakValueDictionary()


def _handle(cls: type[H], state: Axis | Domain | Transform) -> H:
    """Gives the same object for as long as the user holds it, so that handles can be compared."""
    handle: H = _HANDLES.setdefault(state, facade_of(cls, state))
    return handle


def _axis_handles(axes: Sequence[Axis]) -> list[IterDomain]:
    return [_handle(IterDomain, axis) for axis in axes]


class TensorView(Val):
    """A tensor of a definition."""

    def __init__(self, graph: SchedulableGraph, value: SSAValue) -> None:
        super().__init__(graph, value)
        self._graph = graph

    def is_tensor(self) -> bool:
        return True

    @property
    def ndim(self) -> int:
        return type_of(self).rank

    def shape(self) -> list[Val]:
        def sizes(tensor: TensorView) -> list[Val]:
            return [self._graph.size(extent) for extent in type_of(tensor).shape]

        return self._graph.recording.call("ops.shape", sizes, self)

    def size(self, dim: int) -> Val:
        def size(tensor: TensorView, dim: int) -> Val:
            return self._graph.size(type_of(tensor).shape[wrap_dim(dim, tensor.ndim, "size")])

        return self._graph.recording.call("ops.size", size, self, dim)

    def split(self, axis: int, factor: int | Val, inner_split: bool = True) -> Self:
        self._graph.sched.split(self, axis, factor, inner_split)
        return self

    def inner_split(self, axis: int, factor: int | Val) -> Self:
        return self.split(axis, factor, True)

    def outer_split(self, axis: int, factor: int | Val) -> Self:
        return self.split(axis, factor, False)

    def merge(self, axis_o: int, axis_i: int | None = None) -> Self:
        self._graph.sched.merge(self, axis_o, axis_i)
        return self

    def reorder(self, old2new: Mapping[int, int] | None = None) -> Self:
        self._graph.sched.reorder(self, {} if old2new is None else old2new)
        return self

    def rfactor(self, axes: Sequence[int]) -> TensorView:
        return self._graph.sched.rfactor(self, axes)

    def cache_before(self, op_type: LoadStoreOpType = LoadStoreOpType.set) -> TensorView:
        return self._graph.sched.cache_before(self, op_type)

    def cache_after(
        self,
        op_type: LoadStoreOpType = LoadStoreOpType.set,
        cache_op: CacheOp = CacheOp.unspecified,
        propagate_allocation_domain: bool = True,
        cached_uses: Sequence[RecordedCall] = (),
    ) -> TensorView:
        """A cache has no layout, so there is none to propagate."""
        if cached_uses and set(cached_uses) != set(self.uses()):
            raise refusal("caching for some uses", "all ops that read a tensor share its cache")
        return self._graph.sched.cache_after(self, op_type, cache_op)

    def set_memory_type(self, memory_type: MemoryType) -> None:
        self._graph.sched.set_memory_type(self, memory_type)

    def circular_buffer(self, number_of_stages: int) -> None:
        self._graph.sched.circular_buffer(self, number_of_stages)

    def set_allocation_domain(
        self, new_allocation_domain: Sequence[IterDomain], new_contiguity: bool = True
    ) -> None:
        """Kernels are compiled for the real strides, so they need no promise of contiguity."""
        axes = _axis_handles(self._domain.axes)
        if not all(axis in axes for axis in new_allocation_domain):
            raise RuntimeError(f"set_allocation_domain: expected axes of {self._domain}")
        numbers = [axes.index(axis) for axis in new_allocation_domain]
        calls.set_allocation_domain(self._graph, self, numbers)

    def set_device_mesh(self, mesh: object) -> None:
        self._graph.sched.set_device_mesh(self, mesh)

    swizzle = refused_function("TensorView.swizzle", _NO_SWIZZLES)
    swizzle1d = refused_function("TensorView.swizzle1d", _NO_SWIZZLES)

    def domain(self) -> TensorDomain:
        return _handle(TensorDomain, self._domain)

    def axis(self, index: int) -> IterDomain:
        return _handle(IterDomain, self._domain.loop[self._domain.position(index, "axis")])

    def get_loop_domain(self) -> list[IterDomain]:
        return _axis_handles(self._domain.loop)

    def get_logical_domain(self) -> list[IterDomain]:
        return _axis_handles(self._domain.logical)

    def get_root_domain(self) -> list[IterDomain]:
        return _axis_handles(self._domain.root or ())

    def has_root(self) -> bool:
        return self._domain.root is not None

    @property
    def _domain(self) -> Domain:
        return self._graph.domain(self, "domain")


class TensorDomain(Statement, Facade[Domain]):
    """The axes of a tensor."""

    def __repr__(self) -> str:
        return repr(self._state)


class IterDomain(Statement, Facade[Axis]):
    """One axis of a tensor."""

    def parallelize(self, parallel_type: ParallelType | str) -> None:
        axis, domain = self._state, self._state.domain
        if axis not in domain.loop:
            raise RuntimeError(f"parallelize: {self} has been split or merged; use tv.axis(index)")
        domain.graph.sched.parallelize(domain.tensor, domain.loop.index(axis), parallel_type)

    def extent(self) -> Val:
        axis, domain = self._state, self._state.domain
        return calls.extent(domain.graph, domain.tensor, domain.axes.index(axis))

    def is_reduction(self) -> bool:
        return self._state.is_reduction

    def is_broadcast(self) -> bool:
        return self._state.is_broadcast

    def definition(self) -> Split | Merge | None:
        if (transform := self._state.definition) is None:
            return None
        return _handle(Split, transform) if transform.is_split else _handle(Merge, transform)

    def __repr__(self) -> str:
        return repr(self._state)


class _TransformHandle(Statement, Facade[Transform]):
    def input(self, index: int) -> IterDomain:
        inputs = self._state.inputs
        return _handle(IterDomain, inputs[wrap_dim(index, len(inputs), "input")])

    def output(self, index: int) -> IterDomain:
        outputs = self._state.outputs
        return _handle(IterDomain, outputs[wrap_dim(index, len(outputs), "output")])

    def __repr__(self) -> str:
        transform = self._state
        return f"{type(self).__name__}({list(transform.inputs)} -> {list(transform.outputs)})"


class Split(_TransformHandle):
    def outer(self) -> IterDomain:
        return self.output(0)

    def inner(self) -> IterDomain:
        return self.output(1)


class Merge(_TransformHandle):
    def outer(self) -> IterDomain:
        return self.input(0)

    def inner(self) -> IterDomain:
        return self.input(1)
