"""Takes dimensions of size 1 out of reductions.

    %s = fusion.sum %x dims [1, 2] : f32[m]   ->   %r = fusion.reshape %x : f32[m, n]
    with %x: f32[m, n, 1]                          %s = fusion.sum %r dims [1] : f32[m]

With no dimension left to reduce, only the reshape remains. A sum of floats still adds its initial
0.0, which turns -0.0 into 0.0.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.fusion.ops import (
    ELEMENTWISE_OPS,
    ConstantOp,
    CopyOp,
    GraphOp,
    ReductionOp,
    ReshapeOp,
    SumOp,
    WelfordOp,
)
from fuser.dialects.fusion.program import FuncOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns


@dataclass(frozen=True)
class TrivialReductionsPass(GraphPass):
    """Turn reductions over dimensions of size 1 into reshapes."""

    name = "remove-trivial-reductions"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        apply_patterns(func, [SqueezeUnitDims()])


class SqueezeUnitDims(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ReductionOp, rewriter: PatternRewriter, /) -> None:
        shape, dims = op.source.shape, op.dims.data
        stay = [dim for dim, size in enumerate(shape) if dim not in dims or size != 1]
        if len(stay) == len(shape):
            return
        squeezed = rewriter.insert(ReshapeOp.get(op.input, [shape[dim] for dim in stay])).result
        if rest := [position for position, dim in enumerate(stay) if dim in dims]:
            rewriter.replace(op, type(op).get(squeezed, rest))
            return
        dtype = op.type.dtype
        first: GraphOp
        if isinstance(op, SumOp) and (dtype.is_float or dtype.is_complex):
            zero = rewriter.insert(ConstantOp.get(0, dtype)).result
            first = ELEMENTWISE_OPS["add"].get(squeezed, zero)
        else:
            first = CopyOp.get(squeezed)
        results: list[SSAValue] = [rewriter.insert(first).results[0]]
        if isinstance(op, WelfordOp):  # the deviation is 0, or NaN for what is not finite
            results.append(rewriter.insert(ELEMENTWISE_OPS["sub"].get(squeezed, squeezed)).result)
        rewriter.replace(op, (), results)
