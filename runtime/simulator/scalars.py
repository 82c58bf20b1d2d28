"""The pure ops, on arrays with an element for each thread. Narrow floats and complex64 are held
as their bits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack
from xdsl.dialects import arith, math
from xdsl.dialects.builtin import IndexType, IntegerType, MemRefType, VectorType
from xdsl.ir import Attribute, Operation

from fuser.dialects import cuda
from fuser.dialects.common.dtypes import DType
from fuser.dialects.text import IRError
from fuser.lowering.emit.types import storage_type
from fuser.runtime.common.torch_types import BITS, TORCH_DTYPES
from fuser.runtime.library.torch_elementwise import convert, elementwise

Array = Any
_NARROW: dict[Attribute, torch.dtype] = {
    storage_type(dtype): TORCH_DTYPES[dtype] for dtype in DType if dtype.is_narrow_float
}
_NATIVE = {
    storage_type(dtype): np.dtype(dtype.torch_name) for dtype in (DType.f32, DType.f64, DType.c128)
}


def numpy_type(type_: Attribute, index_bits: int) -> np.dtype[Any]:
    while isinstance(type_, VectorType | MemRefType):
        type_ = type_.element_type
    if isinstance(type_, IndexType | cuda.DivisorType):
        return np.dtype(f"int{index_bits}")
    if isinstance(type_, IntegerType):
        return np.dtype("bool" if type_.bitwidth == 1 else f"int{type_.bitwidth}")
    if type_ in _NARROW:
        return np.dtype(f"int{8 * _NARROW[type_].itemsize}")
    if type_ not in _NATIVE:
        raise IRError(f"error: the simulator has no type {type_}")
    return _NATIVE[type_]


def as_array(value: torch.Tensor) -> Array:
    """A view of the tensor's memory, in the type that the simulator holds it in."""
    is_native = value.dtype in (torch.bool, torch.float32, torch.float64, torch.complex128)
    # `numpy` forbids resizing a storage for ever, and FSDP frees its weights that way.
    return from_dlpack(value if is_native else value.view(BITS[value.itemsize])).numpy()


def _unsigned(x: Array) -> Array:
    return x if x.dtype == bool else x.view(f"u{x.dtype.itemsize}")


def _complex(z: Array) -> Array:
    return z.view(np.complex64) if z.dtype == np.int64 else z


def _tensor(x: Array) -> torch.Tensor:
    return torch.from_numpy(np.array(x))


def widened(bits: Array, type_: Attribute) -> Array:
    """The float32 values of narrow floats, or of vectors of them."""
    return _tensor(bits).view(_NARROW[_scalar(type_)]).float().numpy()


def _narrow_fma(type_: Attribute, *operands: Array) -> Array:
    a, b, c = (_tensor(widened(each, type_)).double() for each in operands)
    return as_array((a * b + c).to(_NARROW[_scalar(type_)]))


def _byte_pair(vector: Array, first: Array) -> Array:
    low, high = (vector[..., int(first) + n].astype(np.int32) & 0xFF for n in range(2))
    return low | high << 16


def _masked_pair(bits: Array, mask: Array, flips: Array) -> Array:
    return np.array(bits & mask ^ flips, np.int32)[..., None].view(np.int16)


def _through_torch(name: str) -> Callable[..., Array]:
    return lambda *args: elementwise(name, [_tensor(a) for a in args]).numpy()


def _on_unsigned(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *args: function(*map(_unsigned, args))


def _truncated_quotient(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


def _saturate(x: Array, dtype: np.dtype[Any]) -> Array:
    limits = np.iinfo(dtype)
    low, end = float(limits.min), float(limits.max + 1)
    inside = np.where((x > low) & (x < end), x, 0).astype(dtype)
    return np.where(x >= end, limits.max, np.where(x <= low, limits.min, inside))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("arith.addf", "arith.addi"), np.add),
    **dict.fromkeys(("arith.subf", "arith.subi"), np.subtract),
    **dict.fromkeys(("arith.mulf", "arith.muli"), np.multiply),
    **dict.fromkeys(("arith.maximumf", "arith.maxsi"), np.maximum),
    **dict.fromkeys(("arith.minimumf", "arith.minsi"), np.minimum),
    **dict.fromkeys(("math.absf", "math.absi"), np.abs),
    **dict.fromkeys(
        ("arith.extsi", "arith.trunci", "arith.sitofp", "arith.index_cast"), np.asarray
    ),
    **dict.fromkeys(("arith.extui", "arith.uitofp"), _unsigned),
    **dict.fromkeys(("arith.divui", "cuda.divide"), _on_unsigned(np.floor_divide)),
    **dict.fromkeys(("math.powf", "math.ipowi"), _through_torch("pow")),
    "cuda.byte_pair": _byte_pair,
    "cuda.masked_pair": _masked_pair,
    "arith.divf": np.divide,
    "arith.negf": np.negative,
    "arith.divsi": _truncated_quotient,
    "arith.remsi": np.fmod,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": _on_unsigned(np.right_shift),
    "arith.remui": _on_unsigned(np.fmod),
    "arith.minui": _on_unsigned(np.minimum),
    "arith.maxui": _on_unsigned(np.maximum),
    "unsigned_gcd": _on_unsigned(np.gcd),
    "unsigned_pow": _on_unsigned(np.power),
    "complex": lambda re, im: as_array(elementwise("complex", [_tensor(re), _tensor(im)])),
    "real": lambda z: _complex(z).real,
    "imag": lambda z: _complex(z).imag,
    "arith.select": np.where,
    "math.roundeven": np.rint,
    "math.exp": np.exp,
    "flushing_exp": np.exp,
    "flushing_exp2": np.exp2,
    "quick_reciprocal": np.reciprocal,
}
_RELATIONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_FLOAT_RELATIONS = {1: 0, 13: 1, 4: 2, 5: 3, 2: 4, 3: 5}


def semantics(op: Operation, index_bits: int) -> Callable[..., Array]:
    """The function that a pure op computes."""
    if len(op.results) != 1:
        raise IRError.at(op, "the simulator does not know this op")
    dtype = numpy_type(op.results[0].type, index_bits)
    function = _function(op, dtype)
    return lambda *args: np.asarray(function(*args)).astype(dtype, copy=False)


def _function(op: Operation, dtype: np.dtype[Any]) -> Callable[..., Array]:
    match op:
        case arith.CmpiOp():
            predicate = op.predicate.value.data
            if predicate < len(_RELATIONS):
                return _RELATIONS[predicate]
            return _on_unsigned(_RELATIONS[predicate - 4])
        case arith.CmpfOp():
            return _RELATIONS[_FLOAT_RELATIONS[op.predicate.value.data]]
        case arith.BitcastOp():
            return lambda x: x.view(dtype)
        case math.FmaOp() if _scalar(op.result.type) in _NARROW:
            return partial(_narrow_fma, op.result.type)
        case arith.FPToSIOp():
            return lambda x: _saturate(x, dtype)
        case arith.FPToUIOp():
            return lambda x: _saturate(x, np.dtype(f"u{dtype.itemsize}"))
        case arith.ExtFOp() | arith.TruncFOp():
            source, target = (_NARROW.get(_scalar(v.type)) for v in (op.input, op.result))
            if source and target:
                return lambda x: as_array(convert(_tensor(widened(x, op.input.type)), target))
            if source:
                return lambda x: widened(x, op.input.type)
            return (lambda x: as_array(convert(_tensor(x), target))) if target else np.asarray
    name = op.callee.data if isinstance(op, cuda.CallOp) else op.name
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    if not isinstance(op, cuda.CallOp) and not name.startswith("math."):
        raise IRError.at(op, "the simulator does not know this op")
    return _through_torch(name.removeprefix("math."))


def _scalar(type_: Attribute) -> Attribute:
    return type_.element_type if isinstance(type_, VectorType) else type_
