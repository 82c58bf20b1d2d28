"""Local simplifications. Each keeps NaN, infinities, signed zeros and every explicit rounding."""

from __future__ import annotations

import math
from dataclasses import dataclass

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.common.dtypes import DType, Number
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import (
    CastOp,
    CatOp,
    ConstantOp,
    CopyOp,
    ElementwiseOp,
    GraphOp,
    SizeOp,
    WhereOp,
)
from fuser.dialects.fusion.program import FuncOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns, forward, is_seen


@dataclass(frozen=True)
class CanonicalizePass(GraphPass):
    """Fold constants, drop ops that change nothing, and remove dead ops."""

    name = "fusion-canonicalize"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        patterns = [
            FoldConstantSize(),
            FoldCast(),
            DropNeutralOperand(),
            DropDoubleNegation(),
            FoldKnownWhere(),
            DropUnseenCopy(),
            DropLoneCat(),
        ]
        apply_patterns(func, patterns)


def constant_of(value: SSAValue) -> Number | None:
    return value.owner.number if isinstance(value.owner, ConstantOp) else None


class FoldConstantSize(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: SizeOp, rewriter: PatternRewriter, /) -> None:
        if (value := op.value.data.constant) is not None:
            rewriter.replace(op, ConstantOp.get(value, DType.i64))


class FoldCast(RewritePattern):
    """Drops a cast to the same type, and casts constants."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CastOp, rewriter: PatternRewriter, /) -> None:
        source, target, inner = tensor(op.input).dtype, op.type.dtype, op.input.owner
        if source is target:
            rewriter.replace(op, (), (op.input,))
        elif isinstance(inner, ConstantOp) and _is_held_exactly(inner.number, source, target):
            rewriter.replace(op, ConstantOp.get(inner.number, target))


def _is_held_exactly(value: Number, source: DType, target: DType) -> bool:
    """A constant is rounded to its type where it is used. Folding a cast must skip no rounding."""
    if source.is_float:
        return source is DType.f64 and target.is_float
    if source.is_complex or target.is_complex:
        return False
    return not target.is_float or abs(value) < 2**53


class DropNeutralOperand(RewritePattern):
    """Drops x * 1, x / 1 and x - 0. x + 0 goes only for integers, since -0.0 + 0.0 is 0.0."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ElementwiseOp, rewriter: PatternRewriter, /) -> None:
        name = op.ROW.name
        if name not in ("add", "sub", "mul", "div") or op.type.dtype.is_complex:
            return  # (inf + 0i) * 1 has a NaN part
        neutral = {"add": -0.0, "sub": 0.0}.get(name, 1.0)
        for side in (1, 0) if name in ("add", "mul") else (1,):
            if _is_exactly(constant_of(op.operands[side]), neutral):
                forward(op, op.operands[1 - side], rewriter)
                return


def _is_exactly(value: Number | None, wanted: float) -> bool:
    """For a float, the sign of a zero counts too."""
    if isinstance(value, float):
        return value == wanted and math.copysign(1, value) == math.copysign(1, wanted)
    return value == wanted


class DropDoubleNegation(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ElementwiseOp, rewriter: PatternRewriter, /) -> None:
        inner = op.operands[0].owner
        if op.ROW.name in ("neg", "bitwise_not") and isinstance(inner, type(op)):
            forward(op, inner.operands[0], rewriter)


class FoldKnownWhere(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: WhereOp, rewriter: PatternRewriter, /) -> None:
        if (condition := constant_of(op.condition)) is not None:
            taken = op.if_true if condition else op.if_false
            if tensor(taken).rank == op.type.rank:
                forward(op, taken, rewriter)


class DropUnseenCopy(RewritePattern):
    """Drops a copy that only kernels read. It matters only to the host and to the caller."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CopyOp, rewriter: PatternRewriter, /) -> None:
        users = (use.operation for use in op.result.uses)
        if all(isinstance(user, GraphOp) for user in users) and not is_seen(op.result):
            rewriter.replace(op, (), (op.input,))


class DropLoneCat(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CatOp, rewriter: PatternRewriter, /) -> None:
        if len(op.parts) == 1:
            forward(op, op.parts[0], rewriter)
