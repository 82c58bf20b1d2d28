"""What `fd.ops` functions take and return."""

from __future__ import annotations

from typing import TYPE_CHECKING

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import Number
from fuser.dialects.expr import Expr
from fuser.dialects.tensor import Tensor, tensor
from fuser.frontend.data_type import DataType
from fuser.frontend.unsupported import MANUAL_SCHEDULING, MULTI_DEVICE, refused_function

if TYPE_CHECKING:
    from fuser.frontend.graph import Graph
    from fuser.frontend.recording import Call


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

    def _sizes(self) -> list[Val]:
        return [self._graph.size(extent) for extent in self._type.shape]

    def _size_of(self, dim: int) -> Val:
        return self._graph.size(self._type.shape[wrap_dim(dim, self.ndim, "size")])


for _names, _remedy in (
    ("split inner_split outer_split merge reorder rfactor swizzle swizzle1d", MANUAL_SCHEDULING),
    ("cache_before cache_after set_memory_type set_allocation_domain", MANUAL_SCHEDULING),
    ("axis domain has_root get_loop_domain get_logical_domain get_root_domain", MANUAL_SCHEDULING),
    ("set_device_mesh", MULTI_DEVICE),
):
    for _name in _names.split():
        setattr(TensorView, _name, refused_function(f"TensorView.{_name}", _remedy))


Operand = Val | Number


def wrap_dim(dim: int, rank: int, op: str) -> int:
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"{op}: a dimension must be an int, got {dim!r}")
    if not -rank <= dim < rank:
        raise RuntimeError(f"{op}: dimension {dim} is out of range for a tensor of rank {rank}")
    return dim % rank
