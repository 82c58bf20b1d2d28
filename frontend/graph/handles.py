"""What `fd.ops` functions take and return. `TensorView` adds the scheduling calls to these."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from xdsl.ir import SSAValue

from fuser.dialects.common.dtypes import Number
from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.frontend.graph.data_type import DataType
from fuser.frontend.graph.reals import Ratio, Real
from fuser.runtime.common.facade import Facade, state_of

if TYPE_CHECKING:
    from fuser.frontend.graph.graph import RecordedGraph
    from fuser.frontend.graph.recording import RecordedCall


class Statement:
    """A handle, or a call that made one."""


@dataclass(eq=False, slots=True)
class ValState:
    graph: RecordedGraph
    value: SSAValue
    size: Expr | None = None
    """The value of an integer scalar as a size expression, so that it can stand in a shape."""
    number: Number | None = None
    """The value of a constant."""
    real: Real | None = None
    """The value of a floating-point scalar that was computed from sizes and constants."""
    was_reduced: bool = False
    """In promotion, the result of a reduction counts as having dimensions."""
    stride_order: tuple[int, ...] | None = None
    """The layout that a tensor gets if it is returned."""


class Val(Statement, Facade[ValState]):
    """A scalar of a definition, or a tensor if it is a `TensorView`."""

    def __init__(
        self,
        graph: RecordedGraph,
        value: SSAValue,
        size: Expr | None = None,
        number: Number | None = None,
    ) -> None:
        self._state = ValState(graph, value, size, number)

    def dtype(self) -> DataType:
        return DataType(type_of(self).dtype.name)

    def is_tensor(self) -> bool:
        return False

    def is_symbolic(self) -> bool:
        return self._state.number is None

    def definition(self) -> RecordedCall | None:
        """The op that made this value. An input or a constant has none."""
        calls = self._state.graph.recording.calls
        first = next((call for call in calls if self in call.outputs()), None)
        return first if first and first.is_op else None

    def uses(self) -> list[RecordedCall]:
        calls = self._state.graph.recording.calls
        return [call for call in calls if call.is_op and self in call.inputs()]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {type_of(self).logical()}>"


Operand = Val | Number


def value_of(handle: Val) -> SSAValue:
    return state_of(handle).value


def type_of(handle: Val) -> Tensor:
    return tensor(state_of(handle).value)


def real_value_of(handle: Val) -> Real | None:
    """The value of a scalar, if it depends only on sizes and constants."""
    state = state_of(handle)
    number = state.number if state.size is None else state.size.constant
    if isinstance(number, int | float):
        return float(number)
    return state.real if state.size is None else Ratio(state.size)


def wrap_dim(dim: int, rank: int, op: str) -> int:
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"{op}: a dimension must be an int, got {dim!r}")
    if not -rank <= dim < rank:
        raise RuntimeError(f"{op}: dimension {dim} is out of range for a tensor of rank {rank}")
    return dim % rank
