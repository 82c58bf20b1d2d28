"""How element types are held at the GPU level."""

from __future__ import annotations

from xdsl.dialects import builtin
from xdsl.dialects.builtin import VectorType
from xdsl.ir import Attribute

from fuser.dialects.common.dtypes import DType

_STORAGE: dict[DType, Attribute] = {
    DType.i1: builtin.i1,
    DType.u8: builtin.i8,
    DType.i8: builtin.i8,
    DType.i16: builtin.i16,
    DType.i32: builtin.i32,
    DType.i64: builtin.i64,
    DType.u64: builtin.i64,
    DType.f8e4m3: builtin.f8E4M3FN,
    DType.f8e5m2: builtin.f8E5M2,
    DType.f16: builtin.f16,
    DType.bf16: builtin.bf16,
    DType.f32: builtin.f32,
    DType.f64: builtin.f64,
    DType.c64: builtin.i64,  # as bits, since MLIR has no vectors of complex numbers
    DType.c128: builtin.ComplexType(builtin.f64),
}


def storage_type(dtype: DType, width: int = 1) -> Attribute:
    return _STORAGE[dtype] if width == 1 else VectorType(_STORAGE[dtype], [width])
