"""Shortens chains of casts.

    %a = fusion.cast %x : f32[n]      with %x: bf16[n]
    %b = fusion.cast %a : f64[n]      ->   %b = fusion.cast %x : f64[n]

Only a cast that keeps every value is skipped, so each rounding that was asked for remains. A cast
that narrows the result of a scatter moves ahead of it, where it may meet the one that widened it.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import CastOp
from fuser.dialects.fusion.program import FuncOp
from fuser.dialects.fusion.writes import ScatterOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns, forward


@dataclass(frozen=True)
class FoldCastsPass(GraphPass):
    """Merge consecutive casts where the first loses nothing."""

    name = "fold-casts"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        apply_patterns(func, [SkipLosslessCast(), CastBeforeScatter()])


class SkipLosslessCast(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CastOp, rewriter: PatternRewriter, /) -> None:
        inner = op.input.owner
        if not isinstance(inner, CastOp):
            return
        first, middle = tensor(inner.input).dtype, inner.type.dtype
        if not is_lossless(first, middle):
            return
        if first is op.type.dtype:
            forward(op, inner.input, rewriter)
        elif first.category is middle.category or (first.is_integer and op.type.dtype.is_float):
            rewriter.replace(op, CastOp.of([inner.input], [op.type]))


class CastBeforeScatter(RewritePattern):
    """A scatter's destination is in memory, so it should have the narrower of two dtypes."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CastOp, rewriter: PatternRewriter, /) -> None:
        scatter, dtype = op.input.owner, op.type.dtype
        if not isinstance(scatter, ScatterOp) or scatter.view or scatter.by:
            return
        if op.input.has_one_use() and dtype.itemsize < scatter.type.dtype.itemsize:
            casts = [CastOp.get(each, dtype) for each in (scatter.destination, scatter.update)]
            target, update = (each.result for each in casts)
            narrow = ScatterOp.get(target, update, scatter.indices, scatter.dims.data)
            rewriter.replace(op, [*casts, inherit(narrow, scatter)])


def before_casts(value: SSAValue) -> tuple[SSAValue, list[DType]]:
    """The value before a chain of casts, and their dtypes."""
    dtypes: list[DType] = []
    while isinstance(value.owner, CastOp):
        dtypes.insert(0, value.owner.type.dtype)
        value = value.owner.input
    return value, dtypes


def is_lossless(source: DType, target: DType) -> bool:
    if source is DType.i1:
        return True
    if source.is_integer and target.is_float:
        return source.itemsize < target.itemsize  # even bfloat16 has 8 significant bits
    if source.category is not target.category:
        return False
    if source.is_integer:
        return target.limits[0].real <= source.limits[0].real and source.itemsize < target.itemsize
    return source.itemsize < target.itemsize
