"""How types and pure ops are spelled in CUDA C++."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects import arith, builtin, vector
from xdsl.dialects.builtin import (
    FloatAttr,
    IndexType,
    IntegerAttr,
    IntegerType,
    MemRefType,
    VectorType,
)
from xdsl.dialects.utils import FastMathFlag
from xdsl.ir import Attribute, Operation
from xdsl.utils.hints import isa

from fuser.dialects import cuda, ptx
from fuser.dialects.text import IRError

_NARROW: dict[Attribute, str] = {
    builtin.f8E4M3FN: "f8e4m3",
    builtin.f8E5M2: "f8e5m2",
    builtin.f16: "f16",
    builtin.bf16: "bf16",
}
_FLOATS: dict[Attribute, str] = {
    **_NARROW,
    builtin.f32: "float",
    builtin.f64: "double",
    builtin.ComplexType(builtin.f64): "c128",
}

# {0}, {1} and {2} are the operands, {T} is the result's type and {U} the first operand's, unsigned.
_TEMPLATES = {
    "arith.addf": "{0} + {1}",
    "arith.subf": "{0} - {1}",
    "arith.mulf": "{0} * {1}",
    "arith.divf": "{0} / {1}",
    "arith.negf": "-{0}",
    "arith.maximumf": "maximum({0}, {1})",
    "arith.minimumf": "minimum({0}, {1})",
    "arith.addi": "{0} + {1}",
    "arith.subi": "{0} - {1}",
    "arith.muli": "{0} * {1}",
    "arith.divsi": "{0} / {1}",
    "arith.remsi": "{0} % {1}",
    "arith.divui": "({T})(({U}){0} / ({U}){1})",
    "arith.remui": "({T})(({U}){0} % ({U}){1})",
    "arith.minui": "({T})min(({U}){0}, ({U}){1})",
    "arith.maxui": "({T})max(({U}){0}, ({U}){1})",
    "arith.minsi": "min({0}, {1})",
    "arith.maxsi": "max({0}, {1})",
    "arith.andi": "{0} & {1}",
    "arith.ori": "{0} | {1}",
    "arith.xori": "{0} ^ {1}",
    "arith.shli": "({T})(({U}){0} << {1})",
    "arith.shrsi": "{0} >> {1}",
    "arith.shrui": "({T})(({U}){0} >> {1})",
    "arith.select": "{0} ? {1} : {2}",
    "arith.index_cast": "({T}){0}",
    "arith.bitcast": "bit_cast<{T}>({0})",
    "arith.extsi": "({T}){0}",
    "arith.extui": "({T})({U}){0}",
    "arith.trunci": "({T}){0}",
    "arith.sitofp": "({T}){0}",
    "arith.uitofp": "({T})({U}){0}",
    "arith.fptosi": "({T}){0}",
    "arith.fptoui": "({T})(u64){0}",
    "arith.extf": "({T}){0}",
    "arith.truncf": "({T}){0}",
    "math.absi": "magnitude({0})",
    "math.ipowi": "integer_power({0}, {1})",
    "vector.broadcast": "{T}::splat({0})",
    "cuda.find_entry": "find_entry({0}, {1})",
    "cuda.entry_value": "{0}.values[{1}]",
    "cuda.byte_pair": "byte_pair({0}, {1})",
    "cuda.masked_pair": "masked_pair<{T}>({0}, {1}, {2})",
    "cuda.divide": "divide({0}, {1})",
    "gpu.thread_id": "(Index)threadIdx.x",
    "gpu.block_id": "(Index)blockIdx.x",
}
_WRAPPING = {"arith.addi": "+", "arith.subi": "-", "arith.muli": "*"}
_QUICK = {"math.exp": "quick_exp", "math.tanh": "quick_tanh", "arith.divf": "quick_divide"}
_C_NAMES = {"absf": "fabs", "powf": "pow", "roundeven": "rint"}
_LIBM_CALLS = {"erfc", "erfinv", "erfcinv", "lgamma", "nextafter", "fmod", "hypot"}
_PRELUDE_CALLS = {
    *("gcd", "unsigned_gcd", "unsigned_pow", "philox"),
    *("complex", "real", "imag"),
    *("quick_reciprocal", "flushing_exp", "flushing_exp2"),
}
_INTEGER_RELATIONS = {0: "==", 1: "!=", 2: "<", 3: "<=", 4: ">", 5: ">="}
_UNSIGNED_RELATIONS = {6: "<", 7: "<=", 8: ">", 9: ">="}
_FLOAT_RELATIONS = {1: "==", 2: ">", 3: ">=", 4: "<", 5: "<=", 13: "!="}


def type_name(type_: Attribute) -> str:
    if isinstance(type_, IndexType):
        return "Index"
    if isinstance(type_, IntegerType) and type_.bitwidth in (1, 8, 16, 32, 64):
        return "bool" if type_.bitwidth == 1 else f"i{type_.bitwidth}"
    if isa(type_, VectorType):
        return f"Vector<{type_name(type_.element_type)}, {type_.element_count()}>"
    if isa(type_, MemRefType):
        return f"{type_name(type_.element_type)}*"
    if isinstance(type_, cuda.ColumnType):
        return f"Column<{type_name(type_.element)}, {type_.length.value.data}>"
    if isinstance(type_, ptx.TensorMapType):
        return "TensorMap"
    if isinstance(type_, cuda.DivisorType):
        return "Divisor"
    if type_ not in _FLOATS:
        raise IRError(f"error: the type {type_} has no spelling in CUDA")
    return _FLOATS[type_]


def _unsigned(type_: Attribute) -> str:
    name = type_name(type_)
    return "UIndex" if name == "Index" else f"u{name[1:]}" if name.startswith("i") else name


def literal(op: arith.ConstantOp) -> str:
    value, name = op.value, type_name(op.result.type)
    if isa(value, IntegerAttr):
        number = value.value.data
        if name == "bool":
            return "true" if number else "false"
        is_plain = name == "i32" or name == "Index"
        if is_plain and 0 <= number < 2**31:
            return str(number)
        return f"({name}){number}LL" if number > -(2**63) else f"({name})(1ULL << 63)"
    if not isa(value, FloatAttr) or name not in ("float", "double"):
        raise IRError.at(op, "only integers, f32 and f64 can be constants")
    real = value.value.data
    if math.isfinite(real):
        return f"{real!r}f" if name == "float" else repr(real)
    bits = "0x7fc00000" if math.isnan(real) else "0x7f800000" if real > 0 else "0xff800000"
    return f"({name})__uint_as_float({bits})"


def expression(op: Operation, args: Sequence[str]) -> str | None:
    """The C++ for a pure op, or None for any other op."""
    name, listed = op.name, ", ".join(args)
    if len(op.results) != 1 or op.regions:
        return None
    type_ = op.results[0].type
    source = op.operands[0].type if op.operands else type_
    flags = op.properties.get("fastmath")
    allowed = flags.data if isinstance(flags, arith.FastMathFlagsAttr) else ()
    suffix = "f" if type_ == builtin.f32 else ""
    if name in _QUICK and FastMathFlag.APPROX_FUNC in allowed and suffix:
        return f"{_QUICK[name]}({listed})"
    if name == "arith.mulf" and FastMathFlag.ALLOW_CONTRACT not in allowed:
        return f"__{'f' if suffix else 'd'}mul_rn({listed})"
    if name in _WRAPPING and not isinstance(
        type_, IndexType
    ):  # signed overflow is undefined in C++
        unsigned = _unsigned(type_)
        return (
            f"({type_name(type_)})(({unsigned}){args[0]} {_WRAPPING[name]} ({unsigned}){args[1]})"
        )
    if name in ("arith.minsi", "arith.maxsi") and isinstance(type_, IndexType):
        return _TEMPLATES[name].format(*(f"(Index){arg}" for arg in args))
    if name == "arith.extf" and isa(type_, VectorType):
        return f"widen_pair<{type_name(type_)}>({listed})"
    if name == "arith.extf" and source in _NARROW:
        return f"widen({listed})"
    if name == "arith.truncf" and type_name(type_) not in ("float", "double"):
        return (
            f"{type_name(type_)}::narrow({listed})"
            if isa(type_, VectorType)
            else f"narrow<{type_name(type_)}>({listed})"
        )
    if isinstance(op, arith.CmpiOp | arith.CmpfOp):
        return _comparison(op, args)
    if isinstance(op, vector.ExtractOp):
        return f"{args[0]}[{args[1] if len(args) > 1 else op.static_position.get_values()[0]}]"
    if isinstance(op, cuda.CallOp):
        callee = op.callee.data
        if callee not in _LIBM_CALLS | _PRELUDE_CALLS:
            raise IRError.at(op, f"there is no device function {callee!r}")
        return f"{callee}{suffix if callee in _LIBM_CALLS else ''}({listed})"
    if name in _TEMPLATES:
        return _TEMPLATES[name].format(*args, T=type_name(type_), U=_unsigned(source))
    if name.startswith("math."):
        function = name.removeprefix("math.")
        return f"{_C_NAMES.get(function, function)}{suffix}({listed})"
    return None


def _comparison(op: arith.CmpiOp | arith.CmpfOp, args: Sequence[str]) -> str:
    predicate = op.predicate.value.data
    if isinstance(op, arith.CmpiOp) and predicate in _UNSIGNED_RELATIONS:
        unsigned = _unsigned(op.lhs.type)
        return f"({unsigned}){args[0]} {_UNSIGNED_RELATIONS[predicate]} ({unsigned}){args[1]}"
    relations = _INTEGER_RELATIONS if isinstance(op, arith.CmpiOp) else _FLOAT_RELATIONS
    if predicate not in relations:
        raise IRError.at(op, "this predicate has no spelling in CUDA")
    return f"{args[0]} {relations[predicate]} {args[1]}"
