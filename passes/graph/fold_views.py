"""Shortens chains of views.

    %a = fusion.reshape %x : f32[3, 4, 20]
    %b = fusion.reshape %a : f32[3, 80]      ->   %b = fusion.reshape %x : f32[3, 80]

Two views of the same op become one, and a view that changes nothing is dropped. A broadcast that
only adds dimensions of size 1 counts as a reshape, so it cancels against a squeeze.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import Block, Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import BroadcastOp, PadOp, PermuteOp, ReshapeOp, SliceOp, ViewOp
from fuser.dialects.fusion.program import FuncOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns, forward


@dataclass(frozen=True)
class FoldViewsPass(GraphPass):
    """Merge consecutive views, and drop those that change nothing."""

    name = "fold-views"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        apply_patterns(func, [DropIdleView(), DropIdlePad(), ComposeViews()])


def _keeps_order(op: Operation | Block) -> bool:
    """Whether `op` has the same elements as its operand, in the same row-major order."""
    if isinstance(op, BroadcastOp | SliceOp):
        sizes = [[size for size in side.shape if size != 1] for side in (op.source, op.type)]
        return sizes[0] == sizes[1]
    if isinstance(op, PermuteOp):
        moved = [dim for dim in op.dims.data if op.source.shape[dim] != 1]
        return moved == sorted(moved)
    return isinstance(op, ReshapeOp)


class DropIdleView(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ViewOp, rewriter: PatternRewriter, /) -> None:
        if op.source.logical() == op.type.logical() and _keeps_order(op):
            rewriter.replace(op, (), (op.input,))


class DropIdlePad(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: PadOp, rewriter: PatternRewriter, /) -> None:
        if tensor(op.input).shape == op.type.shape and all(low == 0 for low in op.low.data):
            forward(op, op.input, rewriter)


class ComposeViews(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ViewOp, rewriter: PatternRewriter, /) -> None:
        inner = op.input.owner
        if isinstance(inner, ViewOp) and (composed := _compose(inner, op)):
            if op.type.expanded <= composed.uniform_dims():
                rewriter.replace(op, composed)
            else:
                composed.erase()


def _compose(inner: ViewOp, outer: ViewOp) -> ViewOp | None:
    operands, results = [inner.input], [outer.type]
    if isinstance(inner, PermuteOp) and isinstance(outer, PermuteOp):
        return PermuteOp.of(operands, results, dims=[inner.dims.data[d] for d in outer.dims.data])
    if isinstance(inner, BroadcastOp) and isinstance(outer, BroadcastOp):
        return BroadcastOp.of(operands, results, dims=[outer.dims.data[d] for d in inner.dims.data])
    if isinstance(inner, SliceOp) and isinstance(outer, SliceOp):
        start = [a + b * s for a, b, s in zip(inner.start.data, outer.start.data, inner.step.data)]
        step = [a * b for a, b in zip(inner.step.data, outer.step.data)]
        return SliceOp.of(operands, results, start=start, step=step)
    if _keeps_order(inner) and _keeps_order(outer):
        return ReshapeOp.of(operands, results)
    return None
