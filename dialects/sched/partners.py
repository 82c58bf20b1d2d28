"""Lets an epilogue read a product at a nearby column, as rotary embedding does."""

from __future__ import annotations

from math import lcm

from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def

from fuser.dialects.common.attributes import CountAttr, ExprAttr
from fuser.dialects.common.base import ClauseOp, require
from fuser.dialects.common.expr import Expr, as_expr
from fuser.dialects.common.tensor import TensorType, tensor
from fuser.dialects.sched.body import ContractOp, ReduceOp
from fuser.dialects.sched.nest import LoopNest
from fuser.dialects.sched.schedule import Binding

LANE_COLUMNS = 8
"""Of so many columns of a product, each of four lanes holds a pair."""


@irdl_op_definition
class PartnerOp(ClauseOp):
    """The product at another place `along` an axis. The axis falls into groups of `within` places,
    and `at` maps a place within a group to that of its partner."""

    name = "sched.partner"
    value = operand_def(TensorType)
    along = prop_def(ExprAttr)
    within = prop_def(CountAttr)
    at = prop_def(ExprAttr)
    result = result_def(TensorType)

    @property
    def axis(self) -> str:
        return str(self.along.data.name)

    @property
    def is_streamed(self) -> bool:
        """Whether the product is a reduction. The axis is then one group, and is unrolled."""
        source = self.value.owner
        return isinstance(source, ReduceOp) and source.kind.data == "sum" and not source.partial

    def of_place(self, place: Expr) -> Expr:
        """The partner of a place on the whole axis."""
        size = self.within.data
        return place // size * size + self.at.data.substitute({self.axis: place % size})

    def verify_(self) -> None:
        source = self.value.owner
        is_bare = isinstance(source, ContractOp) and not source.onto
        require(is_bare or self.is_streamed, "expected a bare product")
        require(tensor(self.value) == tensor(self.result), "expected the product's type")
        is_plain = self.along.data.name and self.at.data.names <= {self.axis}
        require(is_plain and self.within.data, "expected an axis, and a place that only it decides")
        group = range(self.within.data)
        is_inside = all(self.at.data.evaluate({self.axis: place}) in group for place in group)
        require(is_inside, "a partner must be in the same group")


def verify_streamed(op: PartnerOp, nest: LoopNest) -> None:
    source = op.value.owner
    assert isinstance(source, ReduceOp)
    loops = [(k.name, k.binding, k.extent) for k in nest.loops if op.axis in k.axes]
    require(
        loops == [(op.axis, Binding.UNROLL, as_expr(op.within.data))]
        and op.axis not in source.axes,
        f"one thread needs both a sum and its partner, so unroll all of {op.axis}",
    )
    is_spread = any(loop.axes & source.axes for loop in nest.bound_to(Binding.GRID))
    require(not is_spread, "a sum across the grid has no partner")


def stays_in_its_thread(op: PartnerOp) -> bool:
    """Whether each thread holds the partners of its columns, and all in the same registers."""
    partner = op.of_place(op.along.data)
    for column in range(lcm(op.within.data, LANE_COLUMNS)):
        lane = column % LANE_COLUMNS // 2 * 2
        own, first = (partner.evaluate({op.axis: each}) for each in (column, column - lane))
        if own != first + lane or first % LANE_COLUMNS > 1:
            return False
    return True
