"""Floating-point arithmetic on sizes and constants, so that its results can stand in shapes.

Constants are folded as doubles. Where a size takes part, the value is an exact fraction, so that
`192 * reciprocal(n)` is whole for each `n` that divides 192.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from fuser.dialects.common.expr import ONE, Expr, as_expr, at_most, maximum, minimum
from fuser.dialects.common.simplify import Simplifier

_MAX_DENOMINATOR = 10**6
_MAX_NODES = 48


class Ratio(NamedTuple):
    numerator: Expr
    denominator: Expr = ONE
    """Never negative."""


Real = float | Ratio

_ON_CONSTANTS: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "pow", "fmod")},
    "div": operator.truediv,
    "reciprocal": lambda x: 1 / x,
    "round": round,
    "minimum": min,
    "maximum": max,
}


def real_of(name: str, operands: Sequence[Real], known: Simplifier) -> Real | None:
    """The elementwise op `name` of `operands`, if it can be worked out."""
    if all(isinstance(operand, float) for operand in operands):
        try:
            value = float(_ON_CONSTANTS[name](*operands)) if name in _ON_CONSTANTS else math.nan
        except (ArithmeticError, ValueError):
            return None
        return value if math.isfinite(value) else None
    ratios = [ratio for operand in operands if (ratio := _as_ratio(operand))]
    result = _on_ratios(name, ratios, known) if len(ratios) == len(operands) else None
    return result if result and sum(part.size for part in result) <= _MAX_NODES else None


def truncated(real: Real, known: Simplifier) -> Expr | None:
    """`real` as a cast to an integer leaves it."""
    if not isinstance(real, Ratio):
        return as_expr(int(real)) if abs(real) < 2**31 else None
    sign = _sign(real.numerator, known)
    return real.numerator * sign // real.denominator * sign


def _on_ratios(name: str, ratios: Sequence[Ratio], known: Simplifier) -> Ratio | None:
    (a, b), (c, d) = ratios[0], ratios[-1]

    def quotient(dividend: Expr, divisor: Expr) -> Ratio:
        sign = _sign(divisor, known)
        return Ratio(dividend * sign, divisor * sign)

    formulas: dict[str, Callable[[], Ratio]] = {
        "add": lambda: Ratio(a * d + c * b, b * d),
        "sub": lambda: Ratio(a * d - c * b, b * d),
        "mul": lambda: Ratio(a * c, b * d),
        "div": lambda: quotient(a * d, b * c),
        "reciprocal": lambda: quotient(b, a),
        "neg": lambda: Ratio(-a, b),
        "abs": lambda: Ratio(a * _sign(a, known), b),
        "minimum": lambda: Ratio(minimum(a * d, c * b), b * d),
        "maximum": lambda: Ratio(maximum(a * d, c * b), b * d),
        "floor": lambda: Ratio(a // b),
        "ceil": lambda: Ratio(a.ceil_div(b)),
        "trunc": lambda: Ratio(a * _sign(a, known) // b * _sign(a, known)),
    }
    return formulas[name]() if name in formulas else None


def _as_ratio(real: Real) -> Ratio | None:
    """0.1 is a tenth. A constant that is the nearest double to no short fraction has none."""
    if isinstance(real, Ratio):
        return real
    if not math.isfinite(real):
        return None
    fraction = Fraction(real).limit_denominator(_MAX_DENOMINATOR)
    return Ratio(*map(as_expr, fraction.as_integer_ratio())) if float(fraction) == real else None


def _sign(x: Expr, known: Simplifier) -> Expr:
    return ONE if known.proves(at_most(0, x)) else maximum(minimum(x, 1), -1)
