"""Elementwise ops on complex numbers, as real arithmetic on their parts.

The square root, `tanh` and the inverse functions take Kahan's forms, which do not cancel and
which let the sign of a zero choose the side of a branch cut. Infinite and NaN parts give the values
of C99's Annex G, as torch's GPU kernels do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from xdsl.ir import SSAValue

if TYPE_CHECKING:
    from fuser.lowering.emit.arithmetic import Arithmetic

_TANH_IS_ONE = 20  # above this, tanh rounds to 1 even in f64


@dataclass(frozen=True)
class _Real:
    """A value whose operators emit ops. `x("exp")` applies an op by its name."""

    m: Arithmetic
    value: SSAValue

    def __call__(self, name: str, *others: _Real | float) -> _Real:
        return _Real(self.m, self.m.apply(name, self.value, *map(_operand, others)))

    def __add__(self, other: _Real | float) -> _Real:
        return self("add", other)

    def __sub__(self, other: _Real | float) -> _Real:
        return self("sub", other)

    def __mul__(self, other: _Real | float) -> _Real:
        return self("mul", other)

    def __truediv__(self, other: _Real | float) -> _Real:
        return self("div", other)

    def __neg__(self) -> _Real:
        return self("neg")

    def __and__(self, other: _Real) -> _Real:
        return _Real(self.m, self.m.logic.apply("bitwise_and", self.value, other.value))

    def __or__(self, other: _Real) -> _Real:
        return _Real(self.m, self.m.logic.apply("bitwise_or", self.value, other.value))

    def __invert__(self) -> _Real:
        return _Real(self.m, self.m.logic.apply("bitwise_not", self.value))

    def choose(self, if_true: _Real | float, if_false: _Real | float) -> _Real:
        return _Real(self.m, self.m.where(self.value, _operand(if_true), _operand(if_false)))

    def number(self, number: float) -> _Real:
        return _Real(self.m, self.m.value(number))


def _with_sign_of(sign: _Real, magnitude: float) -> _Real:
    return sign.number(magnitude)("copysign", sign)


def _operand(x: _Real | float) -> SSAValue | float:
    return x.value if isinstance(x, _Real) else x


class _Complex(NamedTuple):
    re: _Real
    im: _Real

    def each(self, function: Callable[[_Real], _Real]) -> _Complex:
        return _Complex(function(self.re), function(self.im))

    def shifted(self, amount: float) -> _Complex:
        return _Complex(self.re + amount, self.im)

    def negated(self) -> _Complex:
        return _Complex(-self.re, -self.im)

    def times_i(self) -> _Complex:
        return _Complex(-self.im, self.re)

    def norm(self) -> _Real:
        return self.re("hypot", self.im)

    def is_zero(self) -> _Real:
        return self.re("eq", 0) & self.im("eq", 0)

    def is_infinite(self) -> _Real:
        return self.re("isinf") | self.im("isinf")

    def unless(self, condition: _Real, re: _Real | float, im: _Real | float) -> _Complex:
        return _Complex(condition.choose(re, self.re), condition.choose(im, self.im))


def complex_op(m: Arithmetic, name: str, args: Sequence[SSAValue]) -> SSAValue:
    """`m` does the arithmetic of the parts."""
    operands = (_Complex(*(_Real(m, m.call(part, z)) for part in ("real", "imag"))) for z in args)
    result = _FORMULAS[name](*operands)
    if isinstance(result, _Real):
        return result.value
    return m.apply("complex", result.re.value, result.im.value)


def _mul(a: _Complex, b: _Complex) -> _Complex:
    return _Complex(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def _div(a: _Complex, b: _Complex) -> _Complex:
    """Scales by the divisor's larger part, so that no square overflows."""
    is_tall = b.re("abs")("lt", b.im("abs"))
    x, y = a.unless(is_tall, a.im, -a.re)
    large, small = b.unless(is_tall, b.im, -b.re)
    ratio = small / large
    divisor = large + small * ratio
    quotient = _Complex((x + y * ratio) / divisor, (y - x * ratio) / divisor)
    return quotient.unless(b.is_zero(), a.re / 0, a.im / 0)


def _reciprocal(z: _Complex) -> _Complex:
    return _div(_Complex(z.re.number(1), z.re.number(0)), z)


def _sign(z: _Complex) -> _Complex:
    norm = z.norm()
    return z.each(lambda part: part / norm).unless(z.is_zero(), 0, 0)


def _times_sine(magnitude: _Real, angle: _Real) -> _Real:
    """An angle of zero gives zero, even if the magnitude has overflowed."""
    return angle("eq", 0).choose(angle, magnitude * angle("sin"))


def _exp(z: _Complex) -> _Complex:
    magnitude = z.re("exp")
    turned = _Complex(magnitude * z.im("cos"), _times_sine(magnitude, z.im))
    # At the limits the magnitude is 0 or infinite, whatever the angle.
    return turned.unless(z.re("isinf") & ~z.im("isfinite"), magnitude, magnitude * 0)


def _sigmoid(z: _Complex) -> _Complex:
    divisor = _exp(z.negated()).shifted(1)
    return _reciprocal(divisor).unless(divisor.is_infinite(), 0, 0)


def _expm1(z: _Complex) -> _Complex:
    half = (z.im * 0.5)("sin")
    return _Complex(z.re("expm1") * z.im("cos") - half * half * 2, _times_sine(z.re("exp"), z.im))


def _log_near_one(z: _Complex, excess: _Real) -> _Complex:
    """The logarithm of `z`. `excess` is its real part minus 1, with more digits than `z` has."""
    x, y = z
    is_near = excess("hypot", y)("lt", 0.5)
    near = (excess * (excess + 2) + y * y)("log1p") * 0.5
    return _Complex(is_near.choose(near, z.norm()("log")), y("atan2", x))


def _log(z: _Complex) -> _Complex:
    return _log_near_one(z, z.re - 1)


def _log1p(z: _Complex) -> _Complex:
    return _log_near_one(z.shifted(1), z.re)


def _pow(base: _Complex, exponent: _Complex) -> _Complex:
    vanishes = base.is_zero() & exponent.re("gt", 0)
    power = _exp(_mul(exponent, _log(base)))
    return power.unless(vanishes, 0, 0).unless(exponent.is_zero(), 1, 0)


def _sqrt(z: _Complex) -> _Complex:
    x, y = z
    large = (x("abs") * 0.5 + z.norm() * 0.5)("sqrt")
    small = large("eq", 0).choose(0, y("abs") / (large * 2))
    re, im = _Complex(large, small).unless(x("lt", 0), small, large)
    return _Complex(re, im("copysign", y)).unless(y("isinf"), math.inf, y)


def _sinh(z: _Complex) -> _Complex:
    x, y = z
    usual = _Complex(x("sinh") * y("cos"), _times_sine(x("cosh"), y))
    return usual.unless((x("eq", 0) | x("isinf")) & ~y("isfinite"), x, math.nan)


def _cosh(z: _Complex) -> _Complex:
    x, y = z
    usual = _Complex(x("cosh") * y("cos"), _times_sine(x("sinh"), y))
    limit = _Complex(x("isinf").choose(math.inf, math.nan), x("eq", 0).choose(0, math.nan))
    return usual.unless(~y("isfinite"), *limit)


def _tanh(z: _Complex) -> _Complex:
    x, y = z
    tangent, sine = y("tan"), x("sinh")
    stretch = tangent * tangent + 1
    divisor = stretch * sine * sine + 1
    near = _Complex(stretch * x("cosh") * sine / divisor, tangent / divisor)
    tail = tangent / stretch * 4 * (x("abs") * -2)("exp")
    usual = near.unless(x("abs")("gt", _TANH_IS_ONE), x("sign"), tail)
    re, im = usual.unless(x("isinf") & ~y("isfinite"), x("sign"), 0)
    return _Complex(re, y("eq", 0).choose(y, im))


def _asin(z: _Complex) -> _Complex:
    a, b = _sqrt(z.negated().shifted(1)), _sqrt(z.shifted(1))
    x, y = z
    usual = _Complex(x("atan2", a.re * b.re - a.im * b.im), (a.re * b.im - a.im * b.re)("asinh"))
    re, im = usual.unless(z.is_infinite(), x("atan2", y("abs")), _with_sign_of(y, math.inf))
    return _Complex(x("eq", 0).choose(x, re), im)


def _acos(z: _Complex) -> _Complex:
    a, b = _sqrt(z.negated().shifted(1)), _sqrt(z.shifted(1))
    x, y = z
    usual = _Complex(a.re("atan2", b.re) * 2, (b.re * a.im - b.im * a.re)("asinh"))
    re, im = usual.unless(z.is_infinite(), y("abs")("atan2", x), -_with_sign_of(y, math.inf))
    return _Complex(x("eq", 0).choose(math.pi / 2, re), im)


def _acosh(z: _Complex) -> _Complex:
    a, b = _sqrt(z.shifted(-1)), _sqrt(z.shifted(1))
    usual = _Complex((a.re * b.re + a.im * b.im)("asinh"), a.im("atan2", b.re) * 2)
    return usual.unless(z.is_infinite(), math.inf, z.im("atan2", z.re))


def _atanh(z: _Complex) -> _Complex:
    a, b = _log1p(z), _log1p(z.negated())
    x, y = z
    is_flat = z.is_infinite() | x("eq", 0)
    re = is_flat.choose(_with_sign_of(x, 0), (a.re - b.re) * 0.5)
    return _Complex(re, y("isinf").choose(_with_sign_of(y, math.pi / 2), (a.im - b.im) * 0.5))


def _rotated(function: Callable[[_Complex], _Complex]) -> Callable[[_Complex], _Complex]:
    """`i f(z / i)`, which turns a hyperbolic function into a circular one, and back."""
    return lambda z: function(z.times_i().negated()).times_i()


def _on_each_part(name: str) -> Callable[[_Complex], _Complex]:
    return lambda z: z.each(lambda part: part(name))


_FORMULAS: dict[str, Callable[..., _Complex | _Real]] = {
    **{name: _on_each_part(name) for name in ("neg", "ceil", "floor", "trunc", "round", "frac")},
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "abs": _Complex.norm,
    "sign": _sign,
    "isnan": lambda z: z.re("isnan") | z.im("isnan"),
    "isinf": _Complex.is_infinite,
    "isfinite": lambda z: z.re("isfinite") & z.im("isfinite"),
    "eq": lambda a, b: a.re("eq", b.re) & a.im("eq", b.im),
    "ne": lambda a, b: a.re("ne", b.re) | a.im("ne", b.im),
    "add": lambda a, b: _Complex(a.re + b.re, a.im + b.im),
    "sub": lambda a, b: _Complex(a.re - b.re, a.im - b.im),
    "mul": _mul,
    "div": _div,
    "reciprocal": _reciprocal,
    "pow": _pow,
    "sqrt": _sqrt,
    "rsqrt": lambda z: _reciprocal(_sqrt(z)),
    "exp": _exp,
    "exp2": lambda z: _exp(z.each(lambda part: part * math.log(2))),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _log(z).each(lambda part: part / math.log(2)),
    "log10": lambda z: _log(z).each(lambda part: part / math.log(10)),
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "silu": lambda z: _div(z, _exp(z.negated()).shifted(1)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _rotated(_sinh),
    "cos": lambda z: _cosh(z.times_i()),
    "tan": _rotated(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _rotated(_atanh),
    "asinh": _rotated(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
}
