"""Loops whose bounds are data. Their positions are no part of the iteration space."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import Operation
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def

from fuser.dialects.common.attributes import NameAttr
from fuser.dialects.common.base import ClauseOp, require
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.tensor import TensorType, tensor
from fuser.dialects.fusion.accumulation import verify_combiner


@irdl_op_definition
class RangeOp(ClauseOp):
    """Each position from `start` up to `end` in turn. Only a `sched.reduce_range` can end what is
    computed from it."""

    name = "sched.range"
    start = operand_def(TensorType)
    end = operand_def(TensorType)
    position = result_def(TensorType)

    def verify_(self) -> None:
        dtypes = {tensor(value).dtype for value in (self.start, self.end, self.position)}
        require(dtypes in ({DType.i32}, {DType.i64}), "expected only i32, or only i64")


@irdl_op_definition
class ReduceRangeOp(ClauseOp):
    """Combines `initial` with `element` at each of a range's positions, in order. The rest of the
    body takes the result as it would a load's."""

    name = "sched.reduce_range"
    LEADING: ClassVar = "kind"
    kind = prop_def(NameAttr)
    initial = operand_def(TensorType)
    element = operand_def(TensorType)
    position = operand_def(TensorType)
    result = result_def(TensorType)

    @property
    def range(self) -> RangeOp:
        assert isinstance(self.position.owner, RangeOp)
        return self.position.owner

    @property
    def dtype(self) -> DType:
        return tensor(self.result).dtype

    def verify_(self) -> None:
        require(isinstance(self.position.owner, RangeOp), "the last operand must be a sched.range")
        is_alike = tensor(self.initial).dtype is tensor(self.element).dtype is self.dtype
        require(is_alike, f"the first two operands must be {self.dtype}")
        verify_combiner(self.kind.data, self.dtype)


def enclosing_range(op: Operation, producers: Sequence[Operation], known: Ranges) -> RangeOp | None:
    """The range at each of whose positions `op` runs. `known` has those of the earlier ops."""
    around = {known[producer] for producer in producers if producer in known}
    if isinstance(op, ReduceRangeOp):
        is_own = around <= {op.position.owner} and op.initial.owner not in known
        require(is_own, "only the element can vary along a range, and only along its own")
        return None
    require(len(around) + isinstance(op, RangeOp) <= 1, "ranges cannot be nested or mixed")
    return op if isinstance(op, RangeOp) else next(iter(around), None)


Ranges = dict[Operation, RangeOp]
