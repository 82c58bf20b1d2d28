"""Copies of tensors that the same plan serves as the originals."""

from __future__ import annotations

import torch

from fuser.dialects.common.integers import span
from fuser.runtime.common.signature import misalignment


def span_of(x: torch.Tensor) -> torch.Tensor:
    """The memory from the first element to the last."""
    return x.detach().as_strided([span(x.shape, x.stride())], [1])


def exact_copy(x: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and the same alignment."""
    span, shift = span_of(x), misalignment(x)
    memory = span.new_empty(shift + len(span))
    memory[shift:] = span
    return memory.as_strided(x.shape, x.stride(), shift)
