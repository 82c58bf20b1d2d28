"""Elementwise ops and casts, as `arith` and `math` ops on 32- and 64-bit values."""

from __future__ import annotations

import math as pymath
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import AnyFloat, FloatAttr, IntegerAttr, IntegerType, StringAttr, i1, i64
from xdsl.dialects.utils import FastMathFlag
from xdsl.ir import Operation, SSAValue
from xdsl.utils.hints import isa

from fuser.dialects import cuda
from fuser.dialects.common.dtypes import DType, Number
from fuser.dialects.fusion.elementwise import ELEMENTWISE
from fuser.lowering.emit.complex_numbers import complex_op
from fuser.lowering.emit.emitter import Emitter
from fuser.lowering.emit.types import storage_type

_FLOAT_OPS: dict[str, type[Operation]] = {
    **{op.name.removeprefix("math."): op for op in math.Math.operations},
    "abs": math.AbsFOp,
    "pow": math.PowFOp,
    "round": math.RoundEvenOp,
    "add": arith.AddfOp,
    "sub": arith.SubfOp,
    "mul": arith.MulfOp,
    "div": arith.DivfOp,
    "neg": arith.NegfOp,
    "minimum": arith.MinimumfOp,
    "maximum": arith.MaximumfOp,
}
_INTEGER_OPS: dict[str, type[Operation]] = {
    "abs": math.AbsIOp,
    "pow": math.IPowIOp,
    "add": arith.AddiOp,
    "sub": arith.SubiOp,
    "mul": arith.MuliOp,
    "div": arith.DivSIOp,
    "fmod": arith.RemSIOp,
    "minimum": arith.MinSIOp,
    "maximum": arith.MaxSIOp,
    "bitwise_and": arith.AndIOp,
    "bitwise_or": arith.OrIOp,
    "bitwise_xor": arith.XOrIOp,
}
_UNSIGNED_OPS: dict[str, type[Operation]] = {
    **_INTEGER_OPS,
    "div": arith.DivUIOp,
    "fmod": arith.RemUIOp,
    "minimum": arith.MinUIOp,
    "maximum": arith.MaxUIOp,
}
_FLOAT_PREDICATES = {"eq": 1, "gt": 2, "ge": 3, "lt": 4, "le": 5, "ne": 13}
# The coefficients of x, x^2, ... in log(erfc(x)), fitted so that erfc is within 4e-8 for all x > 0.
_LOG_ERFC = (
    -1.12838132,
    -0.636578998,
    -0.103025359,
    0.0198539774,
    -0.0008900132,
    -0.000788720109,
    0.000224874088,
    -2.01405684e-05,
)
_BITS_OF_2_TO_23 = 0x4B000000
_APPROXIMATE = arith.FastMathFlagsAttr([FastMathFlag.APPROX_FUNC])
_CONTRACT = arith.FastMathFlagsAttr([FastMathFlag.ALLOW_CONTRACT])


def constant(out: Emitter, value: Number, dtype: DType) -> SSAValue:
    if dtype.is_narrow_float:
        return cast(out, constant(out, value, DType.f32), DType.f32, dtype)
    if dtype.is_complex:
        return Arithmetic(out, dtype.component).apply("complex", value.real, value.imag)
    type_, value = storage_type(dtype), dtype.coerce(value)
    if isa(type_, AnyFloat):
        return out.constant(FloatAttr(_rounded(float(value.real), dtype), type_))
    assert isinstance(type_, IntegerType)
    return out.constant(IntegerAttr(int(value.real), type_, truncate_bits=True))


def _rounded(value: float, dtype: DType) -> float:
    try:
        return (
            value if dtype is DType.f64 else float(struct.unpack("f", struct.pack("f", value))[0])
        )
    except OverflowError:
        return pymath.copysign(pymath.inf, value)


def cast(out: Emitter, value: SSAValue, source: DType, target: DType) -> SSAValue:
    """As in torch: narrow floats convert by way of f32, and a float becomes a narrow integer by
    way of a wider one."""
    if source is target:
        return value
    if DType.f32 not in (source, target) and (source.is_narrow_float or target.is_narrow_float):
        return cast(out, cast(out, value, source, DType.f32), DType.f32, target)
    if target is DType.i1:
        return Arithmetic(out, source).apply("ne", value, 0)
    if source.is_complex or target.is_complex:
        return _cast_parts(out, value, source, target)
    if source.is_float and target.is_integer and target.itemsize < 4:
        return cast(out, cast(out, value, source, DType.i64), DType.i64, target)
    if source in (DType.i8, DType.u8) and target is DType.f32:
        return _byte_to_float(out, value, source)
    op_class: type[Operation]
    if source.is_float and target.is_float:
        op_class = arith.ExtFOp if target.itemsize > source.itemsize else arith.TruncFOp
    elif source.is_float:
        op_class = arith.FPToUIOp if target.is_unsigned else arith.FPToSIOp
    elif target.is_float:
        op_class = arith.UIToFPOp if source.is_unsigned else arith.SIToFPOp
    elif source is DType.i1 or target.itemsize > source.itemsize:
        op_class = arith.ExtUIOp if source.is_unsigned else arith.ExtSIOp
    elif target.itemsize < source.itemsize:
        op_class = arith.TruncIOp
    else:
        return value
    result: SSAValue = out.op(op_class, (value,), storage_type(target))
    return result


def _byte_to_float(out: Emitter, value: SSAValue, source: DType) -> SSAValue:
    """The instruction that converts a byte is too slow to keep up with memory. So the byte becomes
    the low bits of the float 2^23, which is then taken away."""
    least = int(source.limits[0].real)
    word = out.op(arith.ExtUIOp, (value,), storage_type(DType.i32))
    bits = Arithmetic(out, DType.i32).apply("bitwise_xor", word, _BITS_OF_2_TO_23 - least)
    shifted = out.op(arith.BitcastOp, (bits,), storage_type(DType.f32))
    return Arithmetic(out, DType.f32).apply("sub", shifted, 2**23 - least)


def _cast_parts(out: Emitter, value: SSAValue, source: DType, target: DType) -> SSAValue:
    before, after = Arithmetic(out, source.component), Arithmetic(out, target.component)

    def part(name: str) -> SSAValue:
        taken = before.call(name, value) if source.is_complex else value
        return cast(out, taken, before.dtype, after.dtype)

    if not target.is_complex:
        return part("real")
    return after.apply("complex", part("real"), part("imag") if source.is_complex else 0)


def select(out: Emitter, condition: SSAValue, a: SSAValue, b: SSAValue) -> SSAValue:
    result: SSAValue = out.op(arith.SelectOp, (condition, a, b), a.type)
    return result


@dataclass(frozen=True)
class Arithmetic:
    """Arithmetic in one dtype. Operands may be Python numbers."""

    out: Emitter
    dtype: DType
    is_approximate: bool = False
    """Lets `exp`, `tanh` and division use the hardware's quick instructions, right to a few ulp."""
    may_contract: bool = True
    """Lets a product go unrounded into the sum that uses it."""

    @property
    def logic(self) -> Arithmetic:
        return Arithmetic(self.out, DType.i1)

    def value(self, operand: SSAValue | Number) -> SSAValue:
        return operand if isinstance(operand, SSAValue) else constant(self.out, operand, self.dtype)

    def where(self, condition: SSAValue, a: SSAValue | Number, b: SSAValue | Number) -> SSAValue:
        return select(self.out, condition, self.value(a), self.value(b))

    def call(self, function: str, *args: SSAValue, gives: DType | None = None) -> SSAValue:
        type_ = storage_type(gives or self.dtype)
        result: SSAValue = self.out.op(cuda.CallOp, args, type_, callee=StringAttr(function))
        return result

    def exp_beside_one(self, x: SSAValue) -> SSAValue:
        """`exp(x)` for a result that is added to at least 1, so subnormals may be flushed."""
        is_quick = self.is_approximate and self.dtype is DType.f32
        return self.call("flushing_exp", x) if is_quick else self.apply("exp", x)

    def erf_beside_one(self, x: SSAValue) -> SSAValue:
        """`erf(x)` for a result that is added to 1, as in GELU, so only the absolute error counts.
        That takes half the instructions, as no second polynomial is needed near zero."""
        if not self.is_approximate or self.dtype is not DType.f32:
            return self.apply("erf", x)
        size = self.apply("abs", x)
        exponent = self.apply("mul", size, _LOG_ERFC[-1])
        for coefficient in reversed(_LOG_ERFC[:-1]):
            exponent = self.apply("mul", size, self.apply("add", exponent, coefficient))
        return self.apply("copysign", self.apply("sub", 1, self.exp_beside_one(exponent)), x)

    def apply(self, name: str, *operands: SSAValue | Number) -> SSAValue:
        out, dtype = self.out, self.dtype
        args = [self.value(operand) for operand in operands]
        if dtype is DType.i1 and name == "bitwise_not":
            return self.apply("bitwise_xor", args[0], True)
        if dtype.widened is not dtype and not (dtype is DType.i1 and name.startswith("bitwise")):
            return self._in_wider_type(name, args)
        if dtype.is_complex:
            return complex_op(Arithmetic(out, dtype.component, may_contract=False), name, args)
        formulas, ops = _tables_for(dtype)
        if formula := formulas.get(name):
            return formula(self, *args)
        if name in _FLOAT_PREDICATES and not dtype.is_float:
            return out.compare(name, *args)
        result: SSAValue
        if name in _FLOAT_PREDICATES:
            predicate = IntegerAttr(_FLOAT_PREDICATES[name], i64)
            result = out.op(arith.CmpfOp, args, i1, predicate=predicate)
        elif op_class := ops.get(name):
            result = out.op(op_class, args, args[0].type, **self._flags(name))
        else:
            result = self.call(name, *args)
        return result

    def _flags(self, name: str) -> dict[str, arith.FastMathFlagsAttr]:
        if name == "mul" and self.dtype.is_float and self.may_contract:
            return {"fastmath": _CONTRACT}
        is_quick = (
            self.is_approximate and self.dtype is DType.f32 and name in ("exp", "tanh", "div")
        )
        return {"fastmath": _APPROXIMATE} if is_quick else {}

    def _in_wider_type(self, name: str, args: list[SSAValue]) -> SSAValue:
        dtype, wide = self.dtype, replace(self, dtype=self.dtype.widened)
        args = [cast(self.out, arg, dtype, wide.dtype) for arg in args]
        if name == "logical_right_shift":
            args[0] = wide.apply("bitwise_and", args[0], (1 << 8 * dtype.itemsize) - 1)
        result = wide.apply(name, *args)
        return (
            result if ELEMENTWISE[name].is_predicate else cast(self.out, result, wide.dtype, dtype)
        )


def _sign(m: Arithmetic, x: SSAValue) -> SSAValue:
    return m.where(m.apply("gt", x, 0), 1, m.where(m.apply("lt", x, 0), -1, 0))


def _remainder(m: Arithmetic, a: SSAValue, b: SSAValue) -> SSAValue:
    rest, logic = m.apply("fmod", a, b), m.logic
    signs_differ = logic.apply("bitwise_xor", m.apply("lt", rest, 0), m.apply("lt", b, 0))
    wraps = logic.apply("bitwise_and", m.apply("ne", rest, 0), signs_differ)
    return m.where(wraps, m.apply("add", rest, b), rest)


def _one_plus_exp_of_minus(m: Arithmetic, x: SSAValue) -> SSAValue:
    return m.apply("add", m.exp_beside_one(m.apply("neg", x)), 1)


def _shift(op_class: type[Operation]) -> Callable[..., SSAValue]:
    """Shifting by the width or more, or by a negative amount, shifts everything out."""

    def formula(m: Arithmetic, x: SSAValue, amount: SSAValue) -> SSAValue:
        bits = 8 * m.dtype.itemsize
        is_in_range = m.out.compare("ult", amount, m.value(bits))
        shifted = m.out.op(op_class, (x, m.where(is_in_range, amount, bits - 1)), x.type)
        return m.value(shifted) if op_class is arith.ShRSIOp else m.where(is_in_range, shifted, 0)

    return formula


_SHARED_FORMULAS: dict[str, Callable[..., SSAValue]] = {
    "relu": lambda m, x: m.apply("maximum", x, 0),
    "sign": _sign,
    "remainder": _remainder,
}
_FLOAT_FORMULAS: dict[str, Callable[..., SSAValue]] = {
    **_SHARED_FORMULAS,
    "complex": lambda m, re, im: m.call("complex", re, im, gives=m.dtype.as_complex),
    "reciprocal": lambda m, x: m.apply("div", 1, x),
    "sigmoid": lambda m, x: m.apply("div", 1, _one_plus_exp_of_minus(m, x)),
    "silu": lambda m, x: m.apply("div", x, _one_plus_exp_of_minus(m, x)),
    "frac": lambda m, x: m.apply("sub", x, m.apply("trunc", x)),
    "isnan": lambda m, x: m.apply("ne", x, x),
    "isinf": lambda m, x: m.apply("eq", m.apply("abs", x), pymath.inf),
    "isfinite": lambda m, x: m.apply("lt", m.apply("abs", x), pymath.inf),
    "isposinf": lambda m, x: m.apply("eq", x, pymath.inf),
    "isneginf": lambda m, x: m.apply("eq", x, -pymath.inf),
    "signbit": lambda m, x: m.apply("lt", m.apply("copysign", 1, x), 0),
}
_INTEGER_FORMULAS: dict[str, Callable[..., SSAValue]] = {
    **_SHARED_FORMULAS,
    **dict.fromkeys(("ceil", "floor", "trunc", "round"), lambda m, x: x),
    **dict.fromkeys(
        ("isnan", "isinf", "isposinf", "isneginf"), lambda m, x: constant(m.out, False, DType.i1)
    ),
    "isfinite": lambda m, x: constant(m.out, True, DType.i1),
    "frac": lambda m, x: m.value(0),
    "signbit": lambda m, x: m.apply("lt", x, 0),
    "neg": lambda m, x: m.apply("sub", 0, x),
    "silu": lambda m, x: cast(
        m.out,
        Arithmetic(m.out, DType.f64).apply("silu", cast(m.out, x, m.dtype, DType.f64)),
        DType.f64,
        m.dtype,
    ),
    "bitwise_not": lambda m, x: m.apply("bitwise_xor", x, -1),
    "bitwise_left_shift": _shift(arith.ShLIOp),
    "bitwise_right_shift": _shift(arith.ShRSIOp),
    "logical_right_shift": _shift(arith.ShRUIOp),
}
_UNSIGNED_FORMULAS: dict[str, Callable[..., SSAValue]] = {
    **_INTEGER_FORMULAS,
    "lt": lambda m, a, b: m.out.compare("ult", a, b),
    "gt": lambda m, a, b: m.apply("lt", b, a),
    "le": lambda m, a, b: m.apply("ge", b, a),
    "ge": lambda m, a, b: m.logic.apply("bitwise_not", m.apply("lt", a, b)),
    "abs": lambda m, x: x,
    "pow": lambda m, a, b: m.call("unsigned_pow", a, b),
    "gcd": lambda m, a, b: m.call("unsigned_gcd", a, b),
    "bitwise_right_shift": _shift(arith.ShRUIOp),
}


def _tables_for(
    dtype: DType,
) -> tuple[dict[str, Callable[..., SSAValue]], dict[str, type[Operation]]]:
    """The formulas for ops that are made of others, and the classes of those that are one op."""
    if dtype.is_float:
        return _FLOAT_FORMULAS, _FLOAT_OPS
    if dtype.is_unsigned:
        return _UNSIGNED_FORMULAS, _UNSIGNED_OPS
    return _INTEGER_FORMULAS, _INTEGER_OPS
