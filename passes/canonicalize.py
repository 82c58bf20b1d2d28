"""Local simplifications. Each keeps NaN, infinities, signed zeros and every explicit rounding."""

from __future__ import annotations

import math
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.dtypes import DType, Number
from fuser.dialects.fusion.ops import (
    CastOp,
    CatOp,
    ConstantOp,
    CopyOp,
    ElementwiseOp,
    SizeOp,
    WhereOp,
)
from fuser.dialects.fusion.program import FuncOp, ReturnOp
from fuser.dialects.tensor import tensor
from fuser.passes.facts import Facts
from fuser.passes.graph_pass import GraphPass, apply_patterns

# A kernel takes 4 KiB of parameters, and tests each element against every part of a cat.
MAX_CAT_PARTS = 16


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
            LimitCatParts(),
        ]
        apply_patterns(func, patterns)


def constant_of(value: SSAValue) -> Number | None:
    return value.owner.number if isinstance(value.owner, ConstantOp) else None


def forward(op: Operation, value: SSAValue, rewriter: PatternRewriter) -> None:
    """Replaces an arithmetic op by `value`. If returned, the result still gets its own memory."""
    if any(isinstance(use.operation, ReturnOp) for use in op.results[0].uses):
        rewriter.replace(op, CopyOp.get(value))
    else:
        rewriter.replace(op, (), (value,))


class FoldConstantSize(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: SizeOp, rewriter: PatternRewriter, /) -> None:
        if (value := op.value.data.constant) is not None:
            rewriter.replace(op, ConstantOp.get(value, DType.i64))


class FoldCast(RewritePattern):
    """Drops a cast to the same type, casts constants, and skips a cast that loses nothing."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CastOp, rewriter: PatternRewriter, /) -> None:
        source, target, inner = tensor(op.input).dtype, op.type.dtype, op.input.owner
        if source is target:
            rewriter.replace(op, (), (op.input,))
        elif isinstance(inner, ConstantOp) and _is_held_exactly(inner.number, source, target):
            rewriter.replace(op, ConstantOp.get(inner.number, target))
        elif isinstance(inner, CastOp) and _is_lossless(first := tensor(inner.input).dtype, source):
            if first is target:
                forward(op, inner.input, rewriter)
            elif first.category is source.category:
                rewriter.replace(op, CastOp.get(inner.input, target))


def _is_held_exactly(value: Number, source: DType, target: DType) -> bool:
    """Constants are rounded where they are used, so only an unrounded one may change its type."""
    if source.is_float:
        return source is DType.f64 and target.is_float
    return not target.is_float or abs(value) < 2**53


def _is_lossless(source: DType, target: DType) -> bool:
    if source is DType.i1:
        return True
    if source.category is not target.category:
        return False
    if source.is_integer:
        return target.limits[0].real <= source.limits[0].real and source.itemsize < target.itemsize
    return source.itemsize < target.itemsize


class DropNeutralOperand(RewritePattern):
    """x * 1, x / 1, x - 0 and, for integers, x + 0. For floats, -0.0 + 0.0 is not -0.0."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ElementwiseOp, rewriter: PatternRewriter, /) -> None:
        name = op.ROW.name
        if name not in ("add", "sub", "mul", "div"):
            return
        neutral = {"add": -0.0, "sub": 0.0}.get(name, 1.0)
        for side in (1, 0) if name in ("add", "mul") else (1,):
            value = constant_of(op.operands[side])
            if value == neutral and (
                not isinstance(value, float) or math.copysign(1, value) == math.copysign(1, neutral)
            ):
                forward(op, op.operands[1 - side], rewriter)
                return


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
    """A copy matters only to a caller who gets it, or a view of it."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CopyOp, rewriter: PatternRewriter, /) -> None:
        if all(isinstance(use.operation, ElementwiseOp | WhereOp) for use in op.result.uses):
            rewriter.replace(op, (), (op.input,))


class LimitCatParts(RewritePattern):
    """A cat of one part is that part, and a cat of very many is a cat of cats."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CatOp, rewriter: PatternRewriter, /) -> None:
        parts, dim = list(op.parts), op.dim.data
        if len(parts) == 1:
            forward(op, parts[0], rewriter)
        elif len(parts) > MAX_CAT_PARTS:
            starts = range(0, len(parts), MAX_CAT_PARTS)
            cats = [CatOp.get(parts[start : start + MAX_CAT_PARTS], dim) for start in starts]
            whole = CatOp.of([cat.result for cat in cats], [op.type], dim=dim)
            rewriter.replace(op, [*cats, whole])
