"""Our element types as torch's."""

import torch

from fuser.dialects.dtypes import DType, Number

TORCH_DTYPES: dict[DType, torch.dtype] = {d: getattr(torch, d.torch_name) for d in DType}
DTYPES: dict[torch.dtype, DType] = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

Input = torch.Tensor | Number
