"""The ops that only the kernels of attention have: three of a body, and one of a schedule."""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import UnitAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def

from fuser.dialects.common.attributes import (
    BindingsAttr,
    CountAttr,
    ExprAttr,
    NameAttr,
    NumberAttr,
)
from fuser.dialects.common.base import ClauseOp, require
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import TensorType, tensor
from fuser.dialects.sched.schedule import ScheduleOp

STEP_UNIT = 64
"""A step is a whole number of the panels in which its tiles lie."""


class OwnAxisOp(ClauseOp):
    """Runs along an axis that is no part of the iteration space, as `sched.contract` does."""

    over = prop_def(BindingsAttr)

    @property
    def axis(self) -> str:
        return self.over.data[0][0]

    @property
    def length(self) -> Expr:
        return self.over.data[0][1]

    def _verify_dtypes(self, operands: DType, results: DType) -> None:
        require(len(self.over.data) == 1, "expected one axis")
        for values, dtype in ((self.operands, operands), (self.results, results)):
            require(all(tensor(each).dtype is dtype for each in values), f"expected {dtype}")


@irdl_op_definition
class SoftmaxOp(OwnAxisOp):
    """The maximum `top`, or 0 if that is minus infinity, and the sum of `exp(x - top)`.

    With a `scale`, `x` is that many times the operand, and is so far from the limits of f32 that
    one multiply-add can form each exponent.
    """

    name = "sched.softmax"
    scores = operand_def(TensorType)
    scale = opt_prop_def(NumberAttr)
    top = result_def(TensorType)
    total = result_def(TensorType)

    @property
    def factor(self) -> float:
        return float(self.scale.value.real) if self.scale else 1.0

    def verify_(self) -> None:
        self._verify_dtypes(DType.f32, DType.f32)
        require(self.factor > 0, "the scale must be positive")


@irdl_op_definition
class TotalOp(OwnAxisOp):
    """Adds up a function of some products over an axis that their factors vary along."""

    name = "sched.total"
    term = operand_def(TensorType)
    result = result_def(TensorType)

    def verify_(self) -> None:
        self._verify_dtypes(DType.f32, DType.f32)


@irdl_op_definition
class ListedOp(OwnAxisOp):
    """Whether `block` is among the first `count` values of `index` or the first `full_count` of
    `full_index`, and whether it is among the latter."""

    name = "sched.listed"
    count = operand_def(TensorType)
    index = operand_def(TensorType)
    full_count = operand_def(TensorType)
    full_index = operand_def(TensorType)
    block = prop_def(ExprAttr)
    is_listed = result_def(TensorType)
    is_full = result_def(TensorType)

    def verify_(self) -> None:
        self._verify_dtypes(DType.i32, DType.i1)


@irdl_op_definition
class WalkOp(ScheduleOp):
    """Walks the axis of a chain `by` so many elements at a time.

    With `overlap`, a step's outer products run on while the next step's inner ones are issued. With
    `turns`, the warpgroups issue those in turn. With `folded`, a block takes its tiles in pairs
    from both ends of the rows, which evens out the work under a causal mask.
    """

    name = "sched.walk"
    LEADING: ClassVar = "axis"
    axis = prop_def(NameAttr)
    by = prop_def(CountAttr)
    overlap = opt_prop_def(UnitAttr)
    turns = opt_prop_def(UnitAttr)
    folded = opt_prop_def(UnitAttr)

    def verify_(self) -> None:
        steps = range(STEP_UNIT, 257, STEP_UNIT)
        require(self.by.data in steps, f"a step is one of {', '.join(map(str, steps))}")
