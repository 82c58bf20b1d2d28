"""Pointwise ops. A formula gets its operands in the type that torch computes in."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr
from fuser.dialects.fusion.values import Operand, Value, apply, compute_type, where
from fuser.frontend.torch_backend.aten.rules import Result, refuse_if, rule
from fuser.frontend.torch_backend.aten.scalars import refuse_overflow
from fuser.runtime.common.torch_private import register_inductor_prims
from fuser.runtime.common.torch_types import DTYPES, TORCH_DTYPES

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_Formula = Callable[..., Value]


def _pointwise(
    names: str, formula: _Formula, *, is_discontinuous: bool = False, takes_complex: bool = False
) -> None:
    """A discontinuous op would turn a skipped rounding into a large error, so its operands are
    rounded as torch's are, even the scalars."""

    @rule(names, takes_complex)
    def translate(out: Result, *args: Any) -> Value:
        return formula(*(_operand(out, arg, out.dtype, is_discontinuous) for arg in args))


def _operand(out: Result, arg: Any, dtype: DType, is_rounded: bool) -> Any:
    """`arg` in the type in which torch computes an op on `dtype`."""
    if arg is None or isinstance(arg, str):
        return arg
    has_dimensions = isinstance(arg, Value) and arg.rank > 0
    if is_rounded:
        arg = out.body.value(arg.rounded() if isinstance(arg, Value) else arg, dtype).rounded()
    elif has_dimensions and arg.dtype is not DType.i1:  # a mask needs no rounding
        arg = arg.to(dtype)
    value = out.body.value(arg, compute_type(dtype))
    return value.expand(out.shape) if has_dimensions else value


def _on_operand_type(names: str, formula: _Formula) -> None:
    """For ops whose result has another dtype than their operands."""

    @rule(names, takes_complex=True)
    def translate(out: Result, *args: Operand) -> Value:
        dtype = _result_type(args[0], args[-1])
        return formula(*(_operand(out, arg, dtype, is_rounded=True) for arg in args))


def _result_type(a: Operand, b: Operand) -> DType:
    def stand_in(x: Operand) -> Any:
        if not isinstance(x, Value):
            return 0 if isinstance(x, Expr) else x
        if x.is_scalar:
            return x.dtype.coerce(0)
        return torch.empty([0] * min(x.rank, 1), dtype=TORCH_DTYPES[x.dtype], device="meta")

    dtype = torch.result_type(stand_in(a), stand_in(b))
    refuse_if(dtype not in DTYPES, f"{dtype} is not supported")
    return DTYPES[dtype]


def _with_factor(names: str, formula: _Formula) -> None:
    """For ops whose last argument is a factor, such as `alpha`, which must fit their dtype."""

    @rule(names, takes_complex=True)
    def translate(out: Result, *args: Operand) -> Value:
        refuse_overflow(compute_type(out.dtype), args[-1])
        return formula(*(_operand(out, arg, out.dtype, is_rounded=False) for arg in args))


def _logical(names: str, formula: _Formula) -> None:
    rule(names, takes_complex=True)(lambda out, *args: formula(*map(out.of, args)))


def _floored_quotient(a: Value, b: Value) -> Value:
    rest = a.fmod(b)
    borrows = (rest.ne(0) & ((b < 0) ^ (rest < 0))).to(a.dtype)
    if not a.dtype.is_float:
        return a / b - borrows
    # `a / b` may round up to an integer that the exact quotient does not reach.
    whole = ((a - rest) / b - borrows).round()
    return where(b.eq(0), a / b, where(whole.eq(0), _copysign(whole, a / b), whole))


def _copysign(a: Value, b: Value) -> Value:
    return where(b.signbit(), -a.abs(), a.abs())


_POWERS: dict[Any, _Formula] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: x.rsqrt(),
    -1: lambda x: x.reciprocal(),
    -2: lambda x: (x * x).reciprocal(),
}
"""torch's shortcuts for a scalar exponent. Its roots differ from `pow` at -0.0 and -inf."""


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    """Measures from the nearer end, so that weights of 0 and 1 are exact."""
    gap = end - start
    return where(weight.abs() < 0.5, start + weight * gap, end - gap * (1 - weight))


def _scaled(x: Value, alpha: Value) -> Value:
    return x if alpha.number == 1 else x * alpha


def _unless_nan(name: str, a: Value, b: Value) -> Value:
    return where(a.isnan(), b, where(b.isnan(), a, apply(name, a, b)))


def _hypot(a: Value, b: Value) -> Value:
    return where(a.isinf() | b.isinf(), math.inf, a.complex(b).abs())


def _gelu_tanh(x: Value) -> Value:
    return (x * (x * x * (_GELU_SCALE * _GELU_CUBIC) + _GELU_SCALE)).tanh()


def _gelu(x: Value, approximate: str) -> Value:
    step = _gelu_tanh(x) if approximate == "tanh" else (x * math.sqrt(0.5)).erf()
    return x * 0.5 * (step + 1)


def _gelu_backward(grad: Value, x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        step = _gelu_tanh(x)
        slope = (1 - step * step) * (x * x * (3 * _GELU_SCALE * _GELU_CUBIC) + _GELU_SCALE)
    else:
        step, slope = (x * math.sqrt(0.5)).erf(), (x * x * -0.5).exp() * _GELU_SCALE
    return grad * ((step + 1 + x * slope) * 0.5)


def _silu_backward(grad: Value, x: Value) -> Value:
    gate = x.sigmoid()
    return grad * gate * (1 + x * (1 - gate))


def _elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


for _name in """acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh exp exp2 expm1 log log10
    log1p log2 reciprocal rsqrt sqrt sigmoid neg mul""".split():  # noqa: SIM905
    _pointwise(_name, partial(apply, _name), takes_complex=True)
for _name in """erf erfc erfinv lgamma silu relu atan2 minimum maximum gcd bitwise_not bitwise_and
    bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift""".split():  # noqa: SIM905
    _pointwise(_name, partial(apply, _name))
for _name in ("ceil", "floor", "trunc", "round.default", "frac", "sign", "fmod", "remainder"):
    _pointwise(_name, partial(apply, _name.partition(".")[0]), is_discontinuous=True)
for _name in "eq ne lt le gt ge isnan isinf isneginf isposinf signbit abs".split():  # noqa: SIM905
    _on_operand_type(_name, partial(apply, _name))

_with_factor("add", lambda a, b, alpha: a + _scaled(b, alpha))
_with_factor("sub", lambda a, b, alpha: a - _scaled(b, alpha))
_with_factor("rsub", lambda a, b, alpha: b - _scaled(a, alpha))
_pointwise("div.Tensor div.Scalar", operator.truediv, takes_complex=True)
_with_factor("addcmul", lambda a, b, c, value: a + _scaled(b, value) * c)
_with_factor("addcdiv", lambda a, b, c, value: a + _scaled(b / c, value))
register_inductor_prims()  # Dynamo writes `addcmul_` with one of them.
_pointwise("prims::fma", lambda a, b, c: a * b + c, takes_complex=True)
_pointwise("sgn", lambda x: x.sign(), is_discontinuous=True, takes_complex=True)
_pointwise("pow.Tensor_Tensor pow.Scalar", partial(apply, "pow"))
_pointwise("__lshift__", partial(apply, "bitwise_left_shift"))
_pointwise("__rshift__", partial(apply, "bitwise_right_shift"))
_pointwise("copysign", _copysign)
_pointwise("hypot", _hypot)
_pointwise("fmax", partial(_unless_nan, "maximum"))
_pointwise("fmin", partial(_unless_nan, "minimum"))
_pointwise("lerp", _lerp)
_pointwise("gelu", _gelu)
_pointwise("gelu_backward", _gelu_backward)
_pointwise("silu_backward.default", _silu_backward)
_pointwise("sigmoid_backward", lambda grad, y: grad * (1 - y) * y)
_pointwise("tanh_backward", lambda grad, y: grad * (1 - y * y))
_pointwise("elu", _elu)
_pointwise("leaky_relu", lambda x, slope: where(x > 0, x, x * slope))
_pointwise(
    "threshold_backward", lambda grad, x, limit: where(x <= limit, 0, grad), is_discontinuous=True
)
_logical("logical_not", operator.invert)
_logical("logical_and", operator.and_)
_logical("logical_or", operator.or_)
_logical("logical_xor", operator.xor)


@rule("div.Tensor_mode div.Scalar_mode floor_divide")
def _divide(out: Result, a: Operand, b: Operand, mode: str | None = "floor") -> Value:
    # torch does not round a scalar to the tensor's dtype before it divides.
    x, y = (
        _operand(out, each, out.dtype, is_rounded=isinstance(each, Value) and not each.is_scalar)
        for each in (a, b)
    )
    if mode == "floor":
        return _floored_quotient(x, y)
    quotient = apply("div", x, y)
    return quotient.trunc() if mode == "trunc" else quotient


@rule("pow.Tensor_Scalar")
def _power(out: Result, x: Value, exponent: Operand) -> Value:
    base, power = (_operand(out, each, out.dtype, is_rounded=False) for each in (x, exponent))
    if out.dtype.is_integer:
        refuse_overflow(out.dtype, exponent)
        is_negative = isinstance(exponent, int) and exponent < 0
        refuse_if(is_negative, "an integer has no negative powers")
    if power.number in _POWERS and (out.dtype.is_float or power.number > 0):
        return _POWERS[power.number](base)
    return apply("pow", base, power)


@rule("threshold")
def _threshold(out: Result, *args: Operand) -> Value:
    refuse_overflow(out.dtype, *args)
    x, limit, value = (_operand(out, arg, out.dtype, is_rounded=True) for arg in args)
    return where(x <= limit, value, x)


@rule("clamp hardtanh")
def _clamp(out: Result, x: Value, low: Operand | None, high: Operand | None) -> Value:
    refuse_overflow(compute_type(out.dtype), low, high)
    x = _operand(out, x, out.dtype, is_rounded=False)
    low, high = (_operand(out, limit, out.dtype, is_rounded=False) for limit in (low, high))
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


rule("clamp_min")(lambda out, x, low: _clamp(out, x, low, None))
rule("clamp_max")(lambda out, x, high: _clamp(out, x, None, high))


@rule("nextafter")
def _nextafter(out: Result, a: Value, b: Value) -> Value:
    refuse_if(out.dtype.is_narrow_float, "no translation for floats narrower than 32 bits")
    return out.of(a).nextafter(b)


@rule("where.self", takes_complex=True)
def _where(out: Result, condition: Value, a: Operand, b: Operand) -> Value:
    return where(condition.to(DType.i1).expand(out.shape), out.of(a), out.of(b))


@rule("masked_fill", takes_complex=True)
def _masked_fill(out: Result, x: Value, mask: Value, fill: Operand) -> Value:
    refuse_overflow(out.dtype, fill)
    return _where(out, mask, fill, x)


@rule("_to_copy clone lift_fresh_copy prims::convert_element_type", takes_complex=True)
def _convert(out: Result, x: Value) -> Value:
    return x if x.dtype is out.dtype else out.of(x.rounded())


@rule("copy", takes_complex=True)
def _copy(out: Result, target: Value, source: Operand) -> Value:
    value = out.of(source)  # it may have extra leading dimensions of size 1
    return value.reshape(value.shape[max(value.rank - target.rank, 0) :])


@rule("complex", takes_complex=True)
def _complex(out: Result, real: Value, imag: Value) -> Value:
    refuse_if(real.dtype is not imag.dtype, "its parts have different dtypes")
    return real.complex(imag)


@rule("_conj_physical", takes_complex=True)
def _conjugate(out: Result, x: Value) -> Value:
    return x.real().complex(-x.imag()) if x.dtype.is_complex else x
