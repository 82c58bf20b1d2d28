"""Copies of tensors that the same plan serves as the originals."""

from __future__ import annotations

import torch

from fuser.runtime.common.signature import misalignment


def span_of(x: torch.Tensor) -> torch.Tensor:
    """The memory from the first element to the last."""
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return x.detach().as_strided([reach + 1 if x.numel() else 0], [1])


def exact_copy(x: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and the same alignment."""
    span, shift = span_of(x), misalignment(x)
    memory = span.new_empty(shift + len(span))
    memory[shift:] = span
    return memory.as_strided(x.shape, x.stride(), shift)
