"""nvFuser's names for the element types."""

from __future__ import annotations

from enum import Enum

import torch

from fuser.dialects.common.dtypes import DType
from fuser.frontend.graph.enums import add_entries
from fuser.frontend.graph.unsupported import refusal
from fuser.runtime.common.torch_types import DTYPES


class DataType(Enum):
    Null = "unspecified"
    Bool = "i1"
    UInt8 = "u8"
    Int8 = "i8"
    Int16 = "i16"
    Int32 = "i32"
    Int = "i64"
    Index = "index"
    UInt64 = "u64"
    Float8_e4m3fn = "f8e4m3"
    Float8_e5m2 = "f8e5m2"
    Half = "f16"
    BFloat16 = "bf16"
    Float = "f32"
    Double = "f64"
    ComplexFloat = "c64"
    ComplexDouble = "c128"
    # These exist only by name. Their values are torch's names for them.
    Float8_e8m0fnu = "float8_e8m0fnu"
    Float4_e2m1fn = "float4_e2m1fn"
    Float4_e2m1fn_x2 = "float4_e2m1fn_x2"

    def __repr__(self) -> str:
        return f"DataType.{self.name}"


add_entries(DataType)


def to_dtype(value: DataType) -> DType:
    if not isinstance(value, DataType):
        raise TypeError(f"expected a DataType, got {value!r}")
    if value is DataType.Null:
        raise RuntimeError("DataType.Null cannot be the type of a value")
    if value is DataType.Index:
        return DType.i64
    if value.value not in DType.__members__:
        raise refusal(repr(value), "convert the data to another dtype in torch")
    return DType[value.value]


def from_torch(dtype: torch.dtype) -> DataType:
    name = DTYPES[dtype].name if dtype in DTYPES else str(dtype).removeprefix("torch.")
    try:
        return DataType(name)
    except ValueError:
        raise KeyError(f"{dtype} is not supported") from None
