"""The pure ops, on arrays with an element for each thread. Narrow floats are held as their bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from xdsl.dialects import arith, builtin
from xdsl.dialects.builtin import IndexType, IntegerType, MemRefType, VectorType
from xdsl.ir import Attribute, Operation

from fuser.dialects import cuda
from fuser.dialects.text import IRError
from fuser.runtime.reference import elementwise

Array = Any
_NARROW: dict[Attribute, torch.dtype] = {builtin.f16: torch.float16, builtin.bf16: torch.bfloat16}
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def numpy_type(kind: Attribute, index_bits: int) -> np.dtype[Any]:
    while isinstance(kind, VectorType | MemRefType):
        kind = kind.element_type
    if isinstance(kind, IndexType | cuda.DivisorType):
        return np.dtype(f"int{index_bits}")
    if isinstance(kind, IntegerType):
        return np.dtype("bool" if kind.bitwidth == 1 else f"int{kind.bitwidth}")
    if kind in _NARROW:
        return np.dtype(f"int{8 * _NARROW[kind].itemsize}")
    if kind not in (builtin.f32, builtin.f64):
        raise IRError(f"error: the simulator has no type {kind}")
    return np.dtype("float32" if kind == builtin.f32 else "float64")


def as_array(value: torch.Tensor) -> Array:
    """A view of the tensor's memory, in the type that the simulator holds it in."""
    is_native = value.dtype in (torch.bool, torch.float32, torch.float64)
    return (value if is_native else value.view(_BITS[value.itemsize])).numpy()


def _unsigned(x: Array) -> Array:
    return x if x.dtype == bool else x.view(f"u{x.dtype.itemsize}")


def _tensor(x: Array) -> torch.Tensor:
    return torch.from_numpy(np.array(x))


def _through_torch(name: str) -> Callable[..., Array]:
    return lambda *args: elementwise(name, [_tensor(a) for a in args]).numpy()


def _truncated_quotient(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


def _saturate(x: Array, dtype: np.dtype[Any]) -> Array:
    limits = np.iinfo(dtype)
    inside = np.where(np.abs(x) < -float(limits.min), x, 0).astype(dtype)
    return np.where(
        x >= -float(limits.min), limits.max, np.where(x <= limits.min, limits.min, inside)
    )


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
    **dict.fromkeys(("arith.divui", "cuda.divide"), lambda a, b: _unsigned(a) // _unsigned(b)),
    **dict.fromkeys(("math.powf", "math.ipowi"), _through_torch("pow")),
    "arith.divf": np.divide,
    "arith.negf": np.negative,
    "arith.divsi": _truncated_quotient,
    "arith.remsi": np.fmod,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": lambda a, b: _unsigned(a) >> _unsigned(b),
    "arith.select": np.where,
    "math.roundeven": np.rint,
    "math.exp": np.exp,
    "flushing_exp": np.exp,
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
            return lambda a, b: _RELATIONS[predicate - 4](_unsigned(a), _unsigned(b))
        case arith.CmpfOp():
            return _RELATIONS[_FLOAT_RELATIONS[op.predicate.value.data]]
        case arith.FPToSIOp():
            return lambda x: _saturate(x, dtype)
        case arith.ExtFOp() | arith.TruncFOp():
            source, target = (_NARROW.get(_scalar(v.type)) for v in (op.input, op.result))
            if source:
                return lambda x: _tensor(x).view(source).float().numpy()
            return (lambda x: as_array(_tensor(x).to(target))) if target else np.asarray
    name = op.callee.data if isinstance(op, cuda.CallOp) else op.name
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    if not isinstance(op, cuda.CallOp) and not name.startswith("math."):
        raise IRError.at(op, "the simulator does not know this op")
    return _through_torch(name.removeprefix("math."))


def _scalar(kind: Attribute) -> Attribute:
    return kind.element_type if isinstance(kind, VectorType) else kind
