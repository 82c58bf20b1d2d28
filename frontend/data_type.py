"""nvFuser's names for the element types."""

from __future__ import annotations

from enum import Enum

import torch

from fuser.dialects.dtypes import DType
from fuser.runtime.torch_types import DTYPES


class DataType(Enum):
    Null = "unspecified"
    Bool = "i1"
    UInt8 = "u8"
    Int8 = "i8"
    Int16 = "i16"
    Int32 = "i32"
    Int = "i64"
    Index = "index"
    Half = "f16"
    BFloat16 = "bf16"
    Float = "f32"
    Double = "f64"

    def __repr__(self) -> str:
        return f"DataType.{self.name}"


def to_dtype(value: DataType) -> DType:
    if not isinstance(value, DataType):
        raise TypeError(f"expected a DataType, got {value!r}")
    if value is DataType.Null:
        raise RuntimeError("DataType.Null cannot be the type of a value")
    return DType.i64 if value is DataType.Index else DType[value.value]


def from_torch(dtype: torch.dtype) -> DataType:
    if dtype not in DTYPES:
        raise KeyError(f"{dtype} is not supported")
    return DataType(DTYPES[dtype].name)
