"""Our element types as torch's."""

import torch

from fuser.dialects.common.dtypes import DType, Number

TORCH_DTYPES: dict[DType, torch.dtype] = {d: getattr(torch, d.torch_name) for d in DType}
DTYPES: dict[torch.dtype, DType] = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""By size in bytes, a dtype that every torch op can move."""

Input = torch.Tensor | Number


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4
