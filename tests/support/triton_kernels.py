"""Importing this needs Triton."""

import torch
import triton
import triton.language as tl


@triton.jit
def double(x, out, length, block: tl.constexpr):
    index = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + index, 2 * tl.load(x + index, index < length), index < length)


def doubled(x):
    out = torch.empty_like(x)
    double[(triton.cdiv(x.numel(), 128),)](x, out, x.numel(), block=128)
    return out
