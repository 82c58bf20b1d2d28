"""Moves pads up to the tensors in memory, and merges pads that meet.

    %a = fusion.mul %x, %y : f32[n]                    %p = fusion.pad %x, %zero low [1]
    %b = fusion.pad %a, %zero low [1] : f32[n + 1]  -> %q = fusion.pad %y, %zero low [1]
                                                       %b = fusion.mul %p, %q : f32[n + 1]

A masked load gives zero, so a pad with zero costs nothing there. It moves through the ops that turn
zeros into zero. It moves only if it reaches the loads, since it would otherwise become several.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.common.expr import at_most
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion.ops import CastOp, ConstantOp, ElementwiseOp, PadOp, PointwiseOp, ViewOp
from fuser.dialects.fusion.program import FuncOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.cse import op_key
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns
from fuser.passes.graph.layouts import is_in_memory

# `neg` is left out, since it gives -0.0. `_passable` refuses scalars, since one may be infinite.
_KEEP_ZERO = {
    *("abs", "relu", "sign", "ceil", "floor", "trunc", "round", "sqrt", "sin", "tanh"),
    *("add", "sub", "mul", "minimum", "maximum", "bitwise_and", "bitwise_or", "bitwise_xor"),
}


@dataclass(frozen=True)
class MovePadPass(GraphPass):
    """Move pads with zero to the loads, and merge consecutive pads."""

    name = "move-pad"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        apply_patterns(func, [MovePadUp(), MergePads(facts.known)])


def is_zero(value: SSAValue) -> bool:
    """Whether `value` is a constant with no bit set."""
    if not isinstance(value.owner, ConstantOp):
        return False
    number = complex(value.owner.number)
    return number == 0 and all(math.copysign(1, part) > 0 for part in (number.real, number.imag))


class MovePadUp(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: PadOp, rewriter: PatternRewriter, /) -> None:
        if not is_zero(op.fill) or not op.type.rank:
            return
        values, passed = [op.input], {}
        for value in values:
            if owner := _passable(value):
                passed[value] = owner
                values += dict.fromkeys(owner.operands)
            elif not _is_free_to_pad(value):
                return
        if not passed:
            return
        padded: dict[SSAValue, SSAValue] = {}
        for value in dict.fromkeys(reversed(values)):
            type_ = Tensor(tensor(value).dtype, op.type.shape)
            if owner := passed.get(value):
                new = owner.of([padded[operand] for operand in owner.operands], [type_])
                padded[value] = rewriter.insert(new).results[0]
            else:
                zero = rewriter.insert(ConstantOp.get(0, type_.dtype)).result
                padded[value] = rewriter.insert(PadOp.of([value, zero], [type_], low=op.low)).result
        rewriter.replace(op, (), (padded[op.input],))


def _passable(value: SSAValue) -> PointwiseOp | None:
    """The op that gives `value`, if it keeps zeros and has no other user."""
    op = value.owner
    if not isinstance(op, CastOp | ElementwiseOp):
        return None
    if isinstance(op, ElementwiseOp) and op.ROW.name not in _KEEP_ZERO:
        return None
    types = [tensor(operand) for operand in op.operands]
    is_plain = all(type_.rank and not type_.dtype.is_complex for type_ in types)
    return op if is_plain and len({use.operation for use in value.uses}) == 1 else None


def _is_free_to_pad(value: SSAValue) -> bool:
    if isinstance(value.owner, PadOp):
        return is_zero(value.owner.fill)
    while isinstance(value.owner, ViewOp):
        value = value.owner.input
    return is_in_memory(value)


@dataclass
class MergePads(RewritePattern):
    """Merges two pads unless the inner one trims, since that would bring elements back."""

    known: Simplifier

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: PadOp, rewriter: PatternRewriter, /) -> None:
        inner = op.input.owner
        if not isinstance(inner, PadOp) or not _are_equal(op.fill, inner.fill):
            return
        bounds = zip(inner.low.data, tensor(inner.input).shape, inner.type.shape)
        widths = (width for low, size, padded in bounds for width in (low, padded - size - low))
        if all(self.known.proves(at_most(0, width)) for width in widths):
            low = [a + b for a, b in zip(inner.low.data, op.low.data)]
            rewriter.replace(op, PadOp.of([inner.input, op.fill], [op.type], low=low))


def _are_equal(a: SSAValue, b: SSAValue) -> bool:
    if isinstance(a.owner, ConstantOp) and isinstance(b.owner, ConstantOp):
        return op_key(a.owner) == op_key(b.owner)
    return a is b
