"""What `fd.ops` functions take and return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

from xdsl.ir import SSAValue

from fuser.dialects.common.dtypes import Number
from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.frontend.graph.data_type import DataType
from fuser.frontend.graph.unsupported import NO_TMA_OR_MMA, refusal, refused_function
from fuser.frontend.scheduling.types import CacheOp, LoadStoreOpType, MemoryType

if TYPE_CHECKING:
    from fuser.frontend.graph.graph import Graph
    from fuser.frontend.graph.recording import Call
    from fuser.frontend.scheduling.calls import Sched
    from fuser.frontend.scheduling.domains import IterDomain, TensorDomain

_NO_SWIZZLES = f"fuser lays out shared memory itself, and {NO_TMA_OR_MMA}"


class Statement:
    """A handle, or a call that made one."""


class Val(Statement):
    """A scalar. `_size` is its value as a size expression, and `_number` its constant value."""

    def __init__(
        self, graph: Graph, value: SSAValue, size: Expr | None = None, number: Number | None = None
    ) -> None:
        self._graph, self._value, self._size, self._number = graph, value, size, number

    @property
    def _type(self) -> Tensor:
        return tensor(self._value)

    def dtype(self) -> DataType:
        return DataType(self._type.dtype.name)

    def is_tensor(self) -> bool:
        return isinstance(self, TensorView)

    def is_symbolic(self) -> bool:
        return self._number is None

    def definition(self) -> Call | None:
        """The op that made this value. An input or a constant has none."""
        first = next((c for c in self._graph.recording.calls if self in c.outputs()), None)
        return first if first and first.is_op else None

    def uses(self) -> list[Call]:
        return [c for c in self._graph.recording.calls if c.is_op and self in c.inputs()]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._type.logical()}>"


class TensorView(Val):
    _was_reduced = False
    """In promotion, the result of a reduction counts as having dimensions."""
    _stride_order: tuple[int, ...] | None = None
    """How it is laid out if it is returned."""

    @property
    def ndim(self) -> int:
        return self._type.rank

    def shape(self) -> list[Val]:
        return self._graph.recording.call("ops.shape", TensorView._sizes, self)

    def size(self, dim: int) -> Val:
        return self._graph.recording.call("ops.size", TensorView._size_of, self, dim)

    def split(self, axis: int, factor: int | Val, inner_split: bool = True) -> Self:
        self._sched.split(self, axis, factor, inner_split)
        return self

    def inner_split(self, axis: int, factor: int | Val) -> Self:
        return self.split(axis, factor, True)

    def outer_split(self, axis: int, factor: int | Val) -> Self:
        return self.split(axis, factor, False)

    def merge(self, axis_o: int, axis_i: int | None = None) -> Self:
        self._sched.merge(self, axis_o, axis_i)
        return self

    def reorder(self, old2new: Mapping[int, int] | None = None) -> Self:
        self._sched.reorder(self, {} if old2new is None else old2new)
        return self

    def rfactor(self, axes: Sequence[int]) -> TensorView:
        return self._sched.rfactor(self, axes)

    def cache_before(self, op_type: LoadStoreOpType = LoadStoreOpType.set) -> TensorView:
        return self._sched.cache_before(self, op_type)

    def cache_after(
        self,
        op_type: LoadStoreOpType = LoadStoreOpType.set,
        cache_op: CacheOp = CacheOp.unspecified,
        propagate_allocation_domain: bool = True,
        cached_uses: Sequence[Call] = (),
    ) -> TensorView:
        """A cache has no layout, so there is none to propagate."""
        if cached_uses and set(cached_uses) != set(self.uses()):
            raise refusal("caching for some uses", "all ops that read a tensor share its cache")
        return self._sched.cache_after(self, op_type, cache_op)

    def set_memory_type(self, memory_type: MemoryType) -> None:
        self._sched.set_memory_type(self, memory_type)

    def set_allocation_domain(
        self, new_allocation_domain: Sequence[IterDomain], new_contiguity: bool = True
    ) -> None:
        """Kernels are compiled for the real strides, so they need no promise of contiguity."""
        axes = self.domain().axes
        if not all(axis in axes for axis in new_allocation_domain):
            raise RuntimeError(f"set_allocation_domain: expected axes of {self.domain()}")
        self._sched._set_allocation_domain(self, list(map(axes.index, new_allocation_domain)))

    def set_device_mesh(self, mesh: object) -> None:
        self._sched.set_device_mesh(self, mesh)

    swizzle = refused_function("TensorView.swizzle", _NO_SWIZZLES)
    swizzle1d = refused_function("TensorView.swizzle1d", _NO_SWIZZLES)

    def domain(self) -> TensorDomain:
        return self._sched._domain(self, "domain")

    def axis(self, index: int) -> IterDomain:
        domain = self.domain()
        return domain.loop[domain.position(index, "axis")]

    def get_loop_domain(self) -> list[IterDomain]:
        return list(self.domain().loop)

    def get_logical_domain(self) -> list[IterDomain]:
        return list(self.domain().logical)

    def get_root_domain(self) -> list[IterDomain]:
        return list(self.domain().root or ())

    def has_root(self) -> bool:
        return self.domain().root is not None

    @property
    def _sched(self) -> Sched:
        from fuser.frontend.scheduling.calls import Sched  # which needs the handles

        return Sched(self._graph)

    def _sizes(self) -> list[Val]:
        return [self._graph.size(extent) for extent in self._type.shape]

    def _size_of(self, dim: int) -> Val:
        return self._graph.size(self._type.shape[wrap_dim(dim, self.ndim, "size")])


Operand = Val | Number


def wrap_dim(dim: int, rank: int, op: str) -> int:
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"{op}: a dimension must be an int, got {dim!r}")
    if not -rank <= dim < rank:
        raise RuntimeError(f"{op}: dimension {dim} is out of range for a tensor of rank {rank}")
    return dim % rank
