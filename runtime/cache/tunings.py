"""What autotuning found for a definition: the settings that won, for exact sizes on one GPU model.

They are kept apart from the plans. A plan serves all the sizes that its guards allow, whereas a
winner is known to be faster only where it was timed.
"""

from __future__ import annotations

import json
from dataclasses import dataclass

from fuser.dialects.sched.params import Settings, Value, complaint
from fuser.runtime.common.encoding import decode, encode
from fuser.runtime.compile import disk_cache
from fuser.runtime.compile.identity import COMPILER_ID, digest, sources_are_unchanged


@dataclass(frozen=True)
class Edit:
    kernel: str
    name: str
    value: Value
    follows_segmenting: bool = False
    """If so, it is for every call of the kernel, and has no say in what is fused or batched."""

    def __post_init__(self) -> None:
        if reason := complaint(self.name, self.value):
            raise ValueError(reason)


Edits = tuple[Edit, ...]


def edits_of(by_kernel: dict[str, Settings]) -> Edits:
    kernels = sorted(by_kernel)
    return tuple(Edit(k, *pair) for k in kernels for pair in sorted(by_kernel[k].items()))


def by_kernel(edits: Edits) -> dict[str, Settings]:
    kernels = dict.fromkeys(edit.kernel for edit in edits)
    return {k: {edit.name: edit.value for edit in edits if edit.kernel == k} for k in kernels}


@dataclass(frozen=True)
class Occasion:
    """All that a winner depends on, besides the definition."""

    machine: str
    numbers: tuple[int, ...]
    """The inputs' sizes, strides and alignments."""
    by_value: tuple[int, ...]


@dataclass(frozen=True)
class Tuning:
    occasion: Occasion
    edits: Edits


class Tunings:
    """The disk is read once, so a running process does not see what another finds later."""

    def __init__(self, key: str) -> None:
        self._disk_key = digest("tuning", COMPILER_ID, key)
        self._winners: dict[Occasion, Edits] | None = None

    @property
    def winners(self) -> dict[Occasion, Edits]:
        if (winners := self._winners) is None:
            winners = self._winners = self._read()
        return winners

    def add(self, tuning: Tuning) -> None:
        self._winners = self.winners | {tuning.occasion: tuning.edits}

    def write(self, tuning: Tuning) -> None:
        if disk_cache.capacity() and sources_are_unchanged():
            data = json.dumps(encode(tuning, Tuning)).encode()
            disk_cache.store(self._disk_key, data, variant=repr(tuning.occasion))

    def clear(self) -> None:
        self._winners = None

    def _read(self) -> dict[Occasion, Edits]:
        winners = {}
        for path, data in disk_cache.entries(self._disk_key):
            try:
                tuning = decode(json.loads(data), Tuning)
            except ValueError as error:
                disk_cache.discard(path, str(error))
            else:
                disk_cache.mark_used(path)
                winners[tuning.occasion] = tuning.edits
        return winners
