"""Guards the fact that no input which a plan writes overlaps another input.

A plan is compiled as if that were so. A call that breaks it runs on copies of the inputs
concerned, so every step still reads the values that the inputs had when the call began. A caller
whose ops would have seen each other's writes has the call refused instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fuser.dialects.common.tensor import Passing, Tensor
from fuser.runtime.common.copies import exact_copy
from fuser.runtime.common.torch_types import Input

Run = Callable[[Sequence[Input]], list[torch.Tensor]]

_MAX_REMEMBERED = 64


class InputsOverlap(RuntimeError):
    """Raised before anything has run."""


class Footprint(NamedTuple):
    """The bytes of a tensor, counted from its first."""

    itemsize: int
    dims: tuple[tuple[int, int], ...]
    """The stride in bytes and the size of each dimension that has several addresses."""

    @staticmethod
    def of(layout: Tensor, values: Mapping[str, int]) -> Footprint:
        itemsize = layout.dtype.itemsize
        pairs = zip(layout.layout, layout.shape)
        dims = ((itemsize * a.evaluate(values), b.evaluate(values)) for a, b in pairs)
        return Footprint(itemsize, tuple(dim for dim in dims if dim[0] and dim[1] > 1))

    def length(self, period: int | None = None) -> int:
        """From the first byte to the last, without the steps that are multiples of `period`."""
        dims = (dim for dim in self.dims if period is None or dim[0] % period)
        return self.itemsize + sum(stride * (size - 1) for stride, size in dims)

    def interleaves_with(self, other: Footprint, distance: int) -> bool:
        """Whether `other`, which starts `distance` bytes later, lies in the gaps of this one."""
        return any(
            self.length(period) <= distance % period <= period - other.length(period)
            for period, _ in (*self.dims, *other.dims)
        )


class OverlapGuard:
    def __init__(
        self,
        run: Run,
        inputs: Sequence[Tensor],
        written: Sequence[int],
        values: Mapping[str, int],
        refuses: bool,
    ) -> None:
        """`written` lists the inputs that `run` writes, in the order in which it does."""
        self._run, self._written, self._refuses = run, dict.fromkeys(written), refuses
        self._footprints = {
            position: Footprint.of(layout, values)
            for position, layout in enumerate(inputs)
            if layout.passing is Passing.MEMORY and layout.numel.evaluate(values)
        }
        self._lengths = [footprint.length() for footprint in self._footprints.values()]
        self._positions = list(self._footprints)
        self._known_apart: set[tuple[int, ...]] = set()
        """The addresses of recent calls without overlap. The allocator tends to repeat them."""

    def __call__(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        addresses = tuple([inputs[position].data_ptr() for position in self._positions])
        if addresses not in self._known_apart:
            if clashes := list(self._clashes(addresses)):
                if self._refuses:
                    raise InputsOverlap("an input that is updated overlaps another input")
                return self._run_on_copies(inputs, clashes)
            if len(self._known_apart) >= _MAX_REMEMBERED:
                self._known_apart.clear()
            self._known_apart.add(addresses)
        return self._run(inputs)

    def _clashes(self, addresses: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Sweeps through memory, past the inputs whose ranges are still open."""
        footprints, written = self._footprints, self._written
        unfinished: list[tuple[int, int, int]] = []
        for start, length, position in sorted(zip(addresses, self._lengths, self._positions)):
            unfinished = [each for each in unfinished if each[1] > start]
            for earlier, _, other in unfinished:
                if (position in written or other in written) and not (
                    footprints[other].interleaves_with(footprints[position], start - earlier)
                ):
                    yield other, position
            unfinished.append((start, start + length, position))

    def _run_on_copies(
        self, inputs: Sequence[Any], clashes: list[tuple[int, int]]
    ) -> list[torch.Tensor]:
        """It is enough to copy the input that is only read. If both are written, each is copied
        back afterwards, and the later one wins."""
        copied = {
            position
            for pair in clashes
            for position in pair
            if position not in self._written or all(each in self._written for each in pair)
        }
        copies = {position: exact_copy(inputs[position]) for position in copied}
        outputs = self._run([copies.get(position, x) for position, x in enumerate(inputs)])
        for position in (position for position in self._written if position in copies):
            original, copy = inputs[position], copies[position]
            original.detach().copy_(copy)
            outputs = [_moved(output, copy, original) for output in outputs]
        return outputs


def _moved(output: Any, copy: torch.Tensor, original: torch.Tensor) -> Any:
    """`output`, but in the memory of `original` if it is a view of `copy`."""
    if output is copy:
        return original
    is_dense = isinstance(output, torch.Tensor) and output.layout is torch.strided
    if not is_dense or output.untyped_storage() is not copy.untyped_storage():
        return output
    offset = output.storage_offset() - copy.storage_offset() + original.storage_offset()
    return original.detach().as_strided(output.shape, output.stride(), offset)
