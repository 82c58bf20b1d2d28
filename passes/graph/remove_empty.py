"""Leaves no op with an empty operand or result, so that no kernel has an empty space.

An empty result is an allocation. A reduction of nothing is its identity, a pad of nothing is its
fill, a cat skips its empty parts, and a write of nothing is its destination.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion.accumulation import CombiningOp
from fuser.dialects.fusion.ops import (
    BroadcastOp,
    CatOp,
    ConstantOp,
    GraphOp,
    PadOp,
    ReductionOp,
    WelfordOp,
    reduction_identity,
)
from fuser.dialects.fusion.program import AllocOp, FuncOp
from fuser.dialects.fusion.writes import WriteOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns, forward


@dataclass(frozen=True)
class RemoveEmptyPass(GraphPass):
    """Replace ops on tensors without elements."""

    name = "remove-empty"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        apply_patterns(func, [RemoveEmpty()])


def _filled(fill: SSAValue, like: Tensor) -> Operation:
    return BroadcastOp.of([fill], [Tensor(like.dtype, like.shape)], dims=())


class RemoveEmpty(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: GraphOp, rewriter: PatternRewriter, /) -> None:
        if op.type.is_empty:
            allocs = [AllocOp.of((), [tensor(result)]) for result in op.results]
            rewriter.replace(op, allocs, [alloc.result for alloc in allocs])
        elif not any(tensor(operand).is_empty for operand in op.operands):
            return
        elif isinstance(op, CatOp):
            parts = [part for part in op.parts if not tensor(part).is_empty]
            rewriter.replace(op, CatOp.of(parts, [op.type], dim=op.dim))
        elif isinstance(op, WriteOp):
            forward(op, op.destination, rewriter)
        elif isinstance(op, CombiningOp):
            forward(op, op.initial, rewriter)
        elif isinstance(op, PadOp):
            rewriter.replace(op, _filled(op.fill, op.type))
        elif isinstance(op, ReductionOp):
            dtype = op.type.dtype
            is_welford = isinstance(op, WelfordOp)
            numbers = [float("nan"), 0.0] if is_welford else [reduction_identity(op.KIND, dtype)]
            fills = [rewriter.insert(ConstantOp.get(number, dtype)).result for number in numbers]
            filled = [_filled(fill, op.type) for fill in fills]
            rewriter.replace(op, filled, [each.results[0] for each in filled])
