"""Copies of a call's inputs, for runs that must leave the real ones alone."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from fuser.runtime.common.copies import exact_copy, span_of
from fuser.runtime.common.torch_types import Input


class InputCopies:
    """The copies keep the originals' strides and alignments, so they get the same kernels."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.values = [copy_of(x) for x in inputs]
        self._spans = [
            (span_of(copy), span_of(original))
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
    """A copy of the bytes of `x`. In that form, NaNs compare equal."""
    return x.new_empty(x.shape).copy_(x).view(-1).view(torch.uint8)


def copy_of(x: Input) -> Input:
    return exact_copy(x) if isinstance(x, torch.Tensor) else x
