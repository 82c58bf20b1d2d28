"""Made-up inputs of a declared type."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from fuser.dialects.common.tensor import Passing, Tensor
from fuser.runtime.common.torch_types import TORCH_DTYPES, Input

_NUMPY_FLOATS = torch.float16, torch.float32, torch.float64


def file_dtype(dtype: torch.dtype) -> torch.dtype:
    """The floats that NumPy lacks, such as bfloat16, are drawn and stored as float32."""
    return torch.float32 if dtype.is_floating_point and dtype not in _NUMPY_FLOATS else dtype


def random_input(type_: Tensor, sizes: Mapping[str, int], device: torch.device) -> Input:
    """It is drawn on the CPU, so that a seed gives the same values on every device."""
    if type_.binds is not None:
        return type_.binds.evaluate(sizes)
    dtype, count = TORCH_DTYPES[type_.dtype], element_count(type_, sizes)
    if dtype.is_floating_point or dtype.is_complex:
        memory = torch.randn(count, dtype=file_dtype(dtype), device="cpu").to(dtype)
    else:  # 0 or 1, since they might be indices
        memory = torch.randint(0, 2, (count,), device="cpu").to(dtype)
    if type_.passing is not Passing.MEMORY:
        return memory[0] if type_.passing is Passing.HOST else memory.item()
    return view_as(memory.to(device), type_, sizes)


def element_count(type_: Tensor, sizes: Mapping[str, int]) -> int:
    """The length of the memory that such a tensor lies in."""
    return type_.end.evaluate(sizes) if type_.numel.evaluate(sizes) else 0


def view_as(memory: torch.Tensor, type_: Tensor, sizes: Mapping[str, int]) -> torch.Tensor:
    shape, strides = ([e.evaluate(sizes) for e in exprs] for exprs in (type_.shape, type_.layout))
    return memory.as_strided(shape, strides, type_.offset.evaluate(sizes))
