"""Scalar arguments that torch refuses. The op then stays with ATen, which raises torch's error."""

from __future__ import annotations

import math

import torch

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr
from fuser.frontend.torch_backend.aten.rules import refuse_if
from fuser.runtime.common.torch_types import TORCH_DTYPES


def refuse_overflow(dtype: DType, *arguments: object) -> None:
    for argument in arguments:
        number = argument.constant if isinstance(argument, Expr) else argument
        if isinstance(number, int | float):
            refuse_if(not _fits(number, dtype), f"{number} overflows {dtype.torch_name}")


def _fits(number: float, dtype: DType) -> bool:
    if dtype is DType.i1:
        return True
    if not dtype.is_integer:
        return not math.isfinite(number) or abs(number) <= torch.finfo(TORCH_DTYPES[dtype]).max
    low, high = (limit.real for limit in dtype.limits)
    if dtype.is_unsigned and isinstance(number, int):  # torch lets a negative integer wrap
        low = -high
    return low <= number <= high
