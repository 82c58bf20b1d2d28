"""Scalar arithmetic on sizes, as size expressions, so that its results can stand in shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuser.dialects.common.expr import ONE, Expr, at_most, maximum, minimum, product
from fuser.dialects.common.simplify import Simplifier

_MAX_EXPONENT = 64


def size_of(name: str, sizes: Sequence[Expr], are_flags: bool, known: Simplifier) -> Expr | None:
    """The elementwise op `name` of `sizes`, if it has an expression. A boolean is 0 or 1."""
    a, b = sizes[0], sizes[-1]

    def magnitude(x: Expr) -> Expr:
        return known.simplify(maximum(x, -x))

    def sign(x: Expr) -> Expr:
        return ONE if known.proves(at_most(0, x)) else maximum(minimum(x, 1), -1)

    def is_positive(x: Expr) -> Expr:
        return known.simplify(minimum(maximum(x, 0), 1))

    formulas: dict[str, Callable[[], Expr]] = {
        "minimum": lambda: minimum(a, b),
        "maximum": lambda: maximum(a, b),
        "mul": lambda: a * b,
        "lt": lambda: is_positive(b - a),
        "gt": lambda: is_positive(a - b),
        "le": lambda: 1 - is_positive(a - b),
        "ge": lambda: 1 - is_positive(b - a),
        "ne": lambda: is_positive(magnitude(a - b)),
        "eq": lambda: 1 - is_positive(magnitude(a - b)),
    }
    if are_flags:
        formulas |= {
            "bitwise_not": lambda: 1 - a,
            "bitwise_and": lambda: minimum(a, b),
            "bitwise_or": lambda: maximum(a, b),
            "bitwise_xor": formulas["ne"],
        }
    else:
        formulas |= {
            **dict.fromkeys(("ceil", "floor", "round", "trunc"), lambda: a),
            "add": lambda: a + b,
            "sub": lambda: a - b,
            "neg": lambda: -a,
            "abs": lambda: magnitude(a),
            "relu": lambda: maximum(a, 0),
            "div": lambda: magnitude(a) // magnitude(b) * sign(a) * sign(b),
            "fmod": lambda: magnitude(a) % magnitude(b) * sign(a),
            "remainder": lambda: a * sign(b) % magnitude(b) * sign(b),
        }
        if (count := b.constant) is not None and 0 <= count < _MAX_EXPONENT:
            formulas |= {
                "pow": lambda: product([a] * count),
                "bitwise_left_shift": lambda: a * (1 << count),
                "bitwise_right_shift": lambda: a // (1 << count),
            }
    return formulas[name]() if name in formulas else None
