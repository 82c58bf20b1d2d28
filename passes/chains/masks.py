"""Finds where the weights of a chain are zero, so that its walk can leave those steps out.

    where(i >= r, x, -inf)      ->      a tile of the rows i0 to i1 walks r from 0 to i1,
                                        and needs no mask while r stays at or below i0

As in any fused attention, a weight that the mask hides counts as zero even if its score is NaN.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import cache, reduce
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ZERO, Condition, Expr, maximum, minimum, symbol
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import WhereOp
from fuser.dialects.sched.body import HoldsOp
from fuser.dialects.sched.chains import Chain, name_of, number_of


class Flag(NamedTuple):
    """Says that a boolean value has this truth."""

    value: SSAValue
    truth: bool

    @property
    def parts(self) -> list[Flag]:
        """If the value is a conjunction, a disjunction or a negation."""
        op = self.value.owner
        if not isinstance(op, Operation) or not name_of(op).startswith("bitwise_"):
            return []
        truth = self.truth != (name_of(op) == "bitwise_not")
        return [] if name_of(op) == "bitwise_xor" else [Flag(each, truth) for each in op.operands]

    @property
    def needs_all_parts(self) -> bool:
        return name_of(self.value.owner) != ("bitwise_or" if self.truth else "bitwise_and")

    @property
    def conditions(self) -> list[Condition] | None:
        """Inequalities between indices that say the same, if there are any."""
        op = self.value.owner
        if not isinstance(op, HoldsOp) or any(each.is_equality for each in op.conditions):
            return None
        if self.truth:
            return list(op.conditions)
        return [Condition(-op.conditions[0].expr - 1)] if len(op.conditions) == 1 else None


Flags = tuple[Flag, ...]


def support(chain: Chain) -> Flags:
    """What holds wherever any of the weights is not zero."""

    @cache
    def unless(value: SSAValue, neutral: float) -> Flags:
        """`value` is `neutral`, which is 0 or minus infinity, unless all these hold."""
        op, name = value.owner, name_of(value.owner)
        if not isinstance(op, Operation):
            return ()
        if isinstance(op, WhereOp):
            for truth in (True, False):
                taken, other = (op.if_true, op.if_false) if truth else (op.if_false, op.if_true)
                if number_of(other) == neutral:
                    return *_conjuncts(Flag(op.condition, truth)), *unless(taken, neutral)
            return _common(unless(op.if_true, neutral), unless(op.if_false, neutral))
        if name == "cast" and tensor(op.operands[0]).dtype is DType.i1 and neutral == 0:
            return tuple(_conjuncts(Flag(op.operands[0], True)))
        if name in ("exp", "exp2") and neutral == 0:
            return unless(op.operands[0], -math.inf)
        if not name or not all(tensor(each).dtype.is_float for each in (value, *op.operands)):
            return ()
        found = [unless(operand, neutral) for operand in op.operands]
        if name == ("mul" if neutral == 0 else "add"):
            return *found[0], *found[1]
        if neutral == 0 and name in ("add", "sub"):
            return _common(*found)
        if neutral == 0:
            return found[0] if name in ("cast", "div", "neg") else ()
        is_scaled = name in ("mul", "div") and 0 < (number_of(op.operands[1]) or 0) < math.inf
        return found[0] if is_scaled or name in ("cast", "sub") else ()

    each = [unless(weights, 0) for weights in chain.weights]
    if chain.softmax:  # dropout hides weights that still count in the sum
        each.append(unless(chain.softmax.scores, -math.inf))
    return tuple(dict.fromkeys(reduce(_common, each)))


def _common(a: Flags, b: Flags) -> Flags:
    return tuple(flag for flag in a if flag in b)


def _conjuncts(flag: Flag) -> Iterator[Flag]:
    if flag.parts and flag.needs_all_parts:
        for part in flag.parts:
            yield from _conjuncts(part)
    else:
        yield flag


class Span(NamedTuple):
    """Both ends belong to it."""

    first: Expr
    last: Expr


class TileMask:
    """The mask of a chain, seen from some of its rows."""

    def __init__(self, chain: Chain, spans: Mapping[str, Span], symbols: set[str]) -> None:
        """`spans` has each axis of the space."""
        self._chain, self._spans = chain, spans
        self._names = {*spans, *symbols, chain.axis}
        self._whole = Span(ZERO, chain.length - 1)
        self.flags = support(chain)

    def reach(self) -> Span:
        """The part of the walk outside which all weights are zero. It may be empty."""
        return reduce(_intersection, map(self._reach, self.flags), self._whole)

    def certain(self, step: Span) -> dict[Flag, list[Condition]]:
        """For some of the flags, conditions under which they hold throughout a step."""
        spans, found = {**self._spans, self._chain.axis: step}, dict[Flag, list[Condition]]()
        for flag in self.flags:
            bounds = [_bounds(each.expr, spans) for each in self._conditions(flag)]
            if bounds and all(bounds):
                found[flag] = [Condition(each.first) for each in bounds if each]
        return found

    def _conditions(self, flag: Flag) -> list[Condition]:
        conditions = flag.conditions or []
        return conditions if all(each.expr.names <= self._names for each in conditions) else []

    def _reach(self, flag: Flag) -> Span:
        if flag.parts:
            return reduce(
                _intersection if flag.needs_all_parts else _hull, map(self._reach, flag.parts)
            )
        return reduce(_intersection, map(self._solve, self._conditions(flag)), self._whole)

    def _solve(self, condition: Condition) -> Span:
        """Solves `slope * (r / divisor) + rest >= 0` for `r`."""
        axis, whole = symbol(self._chain.axis), self._whole
        terms = [
            Expr({m: c}) for m, c in condition.expr.terms.items() if axis.names & Expr({m: c}).names
        ]
        if len(terms) != 1 or len(terms[0].atoms) != 1:
            return whole
        (atom,), (slope,) = terms[0].atoms, terms[0].terms.values()
        is_quotient = atom.kind == "div" and atom.args[0] == axis
        divisor = atom.args[1].constant if is_quotient else int(atom.expr == axis)
        rest = _bounds(condition.expr - terms[0], self._spans)
        if not divisor or not rest or terms[0] != slope * atom.expr:
            return whole
        if slope > 0:
            return Span(-(rest.last // slope) * divisor, whole.last)
        return Span(whole.first, (rest.last // -slope + 1) * divisor - 1)


def _intersection(a: Span, b: Span) -> Span:
    return Span(maximum(a.first, b.first), minimum(a.last, b.last))


def _hull(a: Span, b: Span) -> Span:
    return Span(minimum(a.first, b.first), maximum(a.last, b.last))


def _bounds(expr: Expr, spans: Mapping[str, Span]) -> Span | None:
    """None unless each term grows or falls steadily along the axes that span several points."""
    fixed = {name: span.first for name, span in spans.items() if span.first == span.last}
    low = high = ZERO
    for monomial, coefficient in expr.terms.items():
        term = Expr({monomial: 1})
        if term.names.isdisjoint(spans.keys() - fixed.keys()):
            ends: Span | None = Span(*[term.substitute(fixed)] * 2)
        elif term.name:
            ends = spans[term.name]
        elif (atom := term.atom) and atom.kind == "div" and (atom.args[1].constant or 0) > 0:
            ends = _bounds(atom.args[0], spans)
            ends = ends and Span(ends.first // atom.args[1], ends.last // atom.args[1])
        else:
            return None
        if not ends:
            return None
        least, most = ends if coefficient > 0 else reversed(ends)
        low, high = low + coefficient * least, high + coefficient * most
    return Span(low, high)
