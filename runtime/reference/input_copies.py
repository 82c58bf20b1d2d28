"""Copies of a call's inputs, for runs that must leave the real ones alone."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from fuser.runtime.common.signature import misalignment
from fuser.runtime.common.torch_types import Input


class InputCopies:
    """They have the same strides and alignments, so they get the same kernels."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.values = [copy_of(x) for x in inputs]
        self._spans = [
            (_span(copy), _span(original))
            for copy, original in zip(self.values, inputs)
            if isinstance(copy, torch.Tensor) and isinstance(original, torch.Tensor)
        ]

    def have_changed(self) -> bool:
        return not all(torch.equal(bytes_of(a), bytes_of(b)) for a, b in self._spans)

    def reset(self) -> None:
        for copy, original in self._spans:
            copy.copy_(original)


def keeping_random_state(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def bytes_of(x: torch.Tensor) -> torch.Tensor:
    """A copy, in which NaNs compare equal."""
    return x.new_empty(x.shape).copy_(x).view(-1).view(torch.uint8)


def _span(x: torch.Tensor) -> torch.Tensor:
    """The memory from the first element to the last."""
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return x.detach().as_strided([reach + 1 if x.numel() else 0], [1])


def copy_of(x: Input) -> Input:
    """With the same strides and alignment, so that the same plan serves it."""
    if not isinstance(x, torch.Tensor):
        return x
    span, shift = _span(x), misalignment(x)
    memory = span.new_empty(shift + len(span))
    memory[shift:] = span
    return memory.as_strided(x.shape, x.stride(), shift)
