"""Grouped products, as in a mixture of experts: data cuts one axis into runs of any length."""

from __future__ import annotations

from xdsl.ir import Block, BlockArgument
from xdsl.irdl import irdl_op_definition, operand_def, prop_def

from fuser.dialects.common.attributes import ExprAttr, NameAttr
from fuser.dialects.common.base import ClauseOp, require
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Condition, Expr, less, symbol
from fuser.dialects.common.tensor import TensorType, tensor
from fuser.dialects.sched.body import LoadOp
from fuser.dialects.sched.dataflow import Dataflow
from fuser.dialects.sched.prologues import tiles_of

MAX_GROUPS = 1024


@irdl_op_definition
class GroupOp(ClauseOp):
    """Names the group that a place `along` an axis lies in, for the addresses and masks of factors.

    The end of each of `count` groups is stored `at` an address that names the group. It is an error
    unless they ascend. Places past the last end are in group `count`.
    """

    name = "sched.group"
    ends = operand_def(TensorType)
    at = prop_def(ExprAttr)
    named = prop_def(NameAttr)
    count = prop_def(ExprAttr)
    along = prop_def(ExprAttr)

    @property
    def axis(self) -> str:
        return str(self.along.data.name)

    @property
    def variable(self) -> Expr:
        return symbol(self.named.data)

    @property
    def end(self) -> Expr:
        """A name for the end of the group."""
        return symbol(f"{self.named.data}.end")

    @property
    def exists(self) -> Condition:
        return less(self.variable, self.count.data)

    def selected_by(self, op: LoadOp) -> Expr | None:
        """The one group that the mask of `op` leaves, if that is all it does."""
        match op.conditions:
            case [Condition(expr, True)] if (slope := expr.slope(self.named.data)) in (1, -1):
                assert slope is not None
                return self.variable - expr * slope
        return None

    def verify_(self) -> None:
        is_given = isinstance(self.ends, BlockArgument) and tensor(self.ends).dtype is DType.i32
        require(is_given, "expected a kernel argument of i32")


def group_of(body: Block | None) -> GroupOp | None:
    return next((op for op in (body.ops if body else ()) if isinstance(op, GroupOp)), None)


def group_objection(flow: Dataflow, row_axis: str) -> str | None:
    """Why the tiles cannot each stay within one group. Either the rows are grouped, and a factor
    has a matrix for each group, or a sum is, and each group gives a matrix of the result."""
    groups = [op for op in flow.ops if isinstance(op, GroupOp)]
    if len(groups) != 1:
        return "its products have different groups" if groups else None
    (group,), factors = groups, [k for op in flow.contractions for k in tiles_of(op, flow)]
    if group.axis == row_axis:
        if row_axis in flow.reduced:
            return "it reduces across its groups"
        naming = [op for op in factors if group.named.data in op.at.data.names]
        is_plain = naming and all(op.conditions == (group.exists,) for op in naming)
    else:
        chosen = {group.selected_by(op) for op in factors if group.axis in op.at.data.names}
        is_plain = len(chosen) == 1 and None not in chosen
    return None if is_plain else "its groups run along neither its rows nor its sum"
