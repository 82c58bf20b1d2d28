"""Builds the unscheduled kernel of a segment."""

from __future__ import annotations

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block
from xdsl.utils.exceptions import VerifyException

from fuser.dialects.common.base import exprs_of
from fuser.dialects.common.expr import Expr
from fuser.dialects.sched.body import ReduceOp
from fuser.dialects.sched.dataflow import Dataflow
from fuser.dialects.sched.kernel import KernelOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.kernels.axes import coalesce, order_by_stride, rename
from fuser.passes.kernels.body import BodyBuilder
from fuser.passes.kernels.segment import Segment, Unfusable
from fuser.passes.kernels.space import Homes, Space


def build_kernel(name: str, segment: Segment, facts: Facts) -> KernelOp:
    """Raises `Unfusable` if the segment's ops cannot share a kernel."""
    space = Space(segment, facts)
    while True:
        known = facts.known.over(space.axes)
        body = BodyBuilder(segment, Homes(segment, space, known), known).block
        if not space.refine([expr for op in body.ops for expr in exprs_of(op)], known):
            break
    axes = order_by_stride(coalesce(space.axes, body, facts.known), body, facts)
    mark_carried(axes, body)
    return KernelOp.get(name, rename(axes, body, facts), body)


def mark_carried(axes: dict[str, Expr], body: Block) -> None:
    """With reductions over two sets of axes, the set with the innermost axis makes the rows. The
    other reductions are carried from row to row."""
    reductions = [op for op in body.ops if isinstance(op, ReduceOp)]
    if len({op.axes for op in reductions}) > 1:
        innermost = next(reversed(axes))
        for op in reductions:
            if innermost not in op.axes:
                op.carried = UnitAttr()
    try:
        Dataflow(axes, body)
    except VerifyException as error:
        raise Unfusable(str(error)) from None
