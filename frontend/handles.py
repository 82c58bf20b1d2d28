"""What `fd.ops` functions take and return."""

from __future__ import annotations

from typing import TYPE_CHECKING

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import Number
from fuser.dialects.expr import Expr
from fuser.dialects.tensor import Tensor, tensor
from fuser.frontend.data_type import DataType

if TYPE_CHECKING:
    from fuser.frontend.graph import Graph


class Val:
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

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._type.logical()}>"


class TensorView(Val):
    _was_reduced = False
    """In promotion, the result of a reduction counts as having dimensions."""

    @property
    def ndim(self) -> int:
        return self._type.rank

    def shape(self) -> list[Val]:
        return [self._graph.size(extent) for extent in self._type.shape]

    def size(self, dim: int) -> Val:
        return self._graph.size(self._type.shape[wrap_dim(dim, self.ndim, "size")])


Operand = Val | Number


def wrap_dim(dim: int, rank: int, op: str) -> int:
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"{op}: a dimension must be an int, got {dim!r}")
    if not -rank <= dim < rank:
        raise RuntimeError(f"{op}: dimension {dim} is out of range for a tensor of rank {rank}")
    return dim % rank
