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
from fuser.dialects.sched.partners import PartnerOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.kernels.axes import coalesce, order_by_stride, rename
from fuser.passes.kernels.body import BodyBuilder
from fuser.passes.kernels.chains import chain_body, needs_chain_body
from fuser.passes.kernels.segment import Segment, Unfusable
from fuser.passes.kernels.space import Homes, Space


def build_kernel(name: str, segment: Segment, facts: Facts) -> KernelOp:
    """Raises `Unfusable` if the segment's ops cannot share a kernel."""
    axes, body = (chain_body if needs_chain_body(segment) else _plain_body)(segment, facts)
    axes = order_by_stride(coalesce(axes, body, facts.known), body, facts)
    mark_carried(axes, body)
    return KernelOp.get(name, rename(axes, body, facts), body)


def _plain_body(segment: Segment, facts: Facts) -> tuple[dict[str, Expr], Block]:
    space = Space(segment, facts)
    while True:
        known = facts.known.over(space.axes)
        body = BodyBuilder(segment, Homes(segment, space, known), known).block
        if not space.refine([expr for op in body.ops for expr in exprs_of(op)], known):
            break
    if not all(op.along.data.name for op in body.ops if isinstance(op, PartnerOp)):
        raise Unfusable("a reduction's result is used outside its own row")
    return space.axes, body


def mark_carried(axes: dict[str, Expr], body: Block) -> None:
    """With reductions over two sets of axes, the set with the innermost axis makes the rows. The
    other reductions are carried from row to row. If their results are needed sooner than that,
    they make the rows instead, and a product along the innermost axis is nested in them."""
    reductions = [op for op in body.ops if isinstance(op, ReduceOp)]
    inner, outer = reductions, list[ReduceOp]()
    if len({op.axes for op in reductions}) > 1:
        inner = [op for op in reductions if next(reversed(axes)) in op.axes]
        outer = [op for op in reductions if op not in inner]
    for op in outer:
        op.carried = UnitAttr()
    reason = _objection(axes, body)
    if reason and outer and len(inner) == 1 and inner[0].is_product:
        inner[0].nested = UnitAttr()
        for op in outer:
            op.carried = None
        reason = _objection(axes, body) and reason
    if reason:
        raise Unfusable(reason)


def _objection(axes: dict[str, Expr], body: Block) -> str | None:
    try:
        Dataflow(axes, body)
    except VerifyException as error:
        return str(error)
    return None
