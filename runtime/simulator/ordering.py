"""What happens before what, among the warps of a cluster and their asynchronous operations.

Each warp and each mbarrier is a *party* with a time of its own. A warp's clock holds the latest
time of each party that it is ordered after. An access to shared memory must be ordered after those
that it conflicts with, so a race is found in whichever order the simulator runs the warps.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from fuser.dialects.common.integers import ceil_div
from fuser.runtime.simulator.memory import SimulationError
from fuser.runtime.simulator.scalars import Array

MAX_PARTIES = 512
WORD = 4
_UNWRITTEN = -1


class Party:
    """A warp, as far as ordering goes."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.clock: Array = np.zeros(MAX_PARTIES, np.int64)
        self.clock[number] = 1
        self.unfenced: list[Array] = []
        """The words that it has touched since its last proxy fence."""
        self.fenced: list[Array] = []
        """Those that it has fenced since its lanes last synchronised."""

    @property
    def time(self) -> int:
        return int(self.clock[self.number])

    def release(self, into: Array) -> None:
        np.maximum(into, self.clock, out=into)
        self.clock[self.number] += 1

    def acquire(self, clock: Array) -> None:
        np.maximum(self.clock, clock, out=self.clock)


class Mbarrier:
    """Its time is the number of phases that have ended."""

    def __init__(self, name: str, number: int, arrivals: int) -> None:
        self.name, self.number = name, number
        self._arrivals = self._missing = arrivals
        self.phase = self._bytes = 0
        self._gathered: Array = np.zeros(MAX_PARTIES, np.int64)
        self.clock = self._gathered.copy()
        """What a warp learns when its wait passes."""

    def arrive(self, party: Party, expected_bytes: int = 0) -> None:
        if not self._missing:
            raise SimulationError(f"{self.name} gets more arrivals than one phase takes")
        self._missing -= 1
        self._count(party, expected_bytes)

    def deliver(self, party: Party, size: int) -> None:
        self._count(party, -size)

    def _count(self, party: Party, size: int) -> None:
        party.release(self._gathered)
        self._bytes += size
        if not self._missing and not self._bytes:
            self.phase, self._missing = self.phase + 1, self._arrivals
            self._gathered[self.number] = self.phase
            self.clock = self._gathered.copy()

    def __str__(self) -> str:
        lacks = f"{self._missing} arrivals and {self._bytes} bytes"
        return f"{self.name}, whose phase {self.phase} lacks {lacks}"


@dataclass
class Meeting:
    """One use of a barrier."""

    threads: int
    arrived: int = 0
    clock: Array = field(default_factory=lambda: np.zeros(MAX_PARTIES, np.int64))

    @property
    def is_over(self) -> bool:
        return self.arrived >= self.threads


class SharedMemory:
    """The bytes of one block, and for each word the accesses that later ones must follow."""

    def __init__(self, size: int, warps: range) -> None:
        """`warps` are the numbers of the block's own parties."""
        words = ceil_div(size, WORD)
        self.data: Array = np.zeros(words * WORD, np.uint8)
        self._writer = np.full(words, _UNWRITTEN)
        self._write_time = np.zeros(words, np.int64)
        self._read_times = np.zeros((len(warps), words), np.int64)
        self._running_reads = np.zeros(words, np.int32)
        self._is_awaited = np.zeros(words, bool)
        self._unfenced = np.zeros(words, np.int32)
        self._warps = warps

    def read(self, party: Party, words: Array, name: str) -> None:
        self.require_written(party, words, name)
        self._note_read(party, words)
        self._note_unfenced(party, words)

    def write(self, party: Party, words: Array, name: str) -> None:
        self._require_free(party, words, name)
        self._writer[words], self._write_time[words] = party.number, party.time
        self._note_unfenced(party, words)

    def start_read(self, party: Party, words: Array, name: str) -> None:
        """By TMA or the tensor cores. Nothing may write the words until `finish_read`."""
        self.require_written(party, words, name)
        self._require_fenced(words, name, only_writes=True)
        self._running_reads[words] += 1

    def finish_read(self, party: Party, words: Array) -> None:
        self._running_reads[words] -= 1
        self._note_read(party, words)

    def start_write(self, party: Party, words: Array, name: str, mbarrier: Mbarrier) -> None:
        """By TMA. The words may be used by whoever has waited for the mbarrier's present phase."""
        self._require_free(party, words, name)
        self._require_fenced(words, name, only_writes=False)
        self._writer[words], self._write_time[words] = mbarrier.number, mbarrier.phase + 1

    def start_copy(self, party: Party, words: Array, name: str) -> None:
        """By `cp.async`. Nothing may touch the words until `finish_copy`."""
        self._require_free(party, words, name)
        self._is_awaited[words] = True

    def finish_copy(self, party: Party, words: Array) -> None:
        self._is_awaited[words] = False
        self._writer[words], self._write_time[words] = party.number, party.time

    def require_written(self, party: Party, words: Array, name: str) -> None:
        if self._is_awaited[words].any():
            raise SimulationError(f"race on {name}: a read does not wait for a copy")
        writers = self._writer[words]
        if (writers == _UNWRITTEN).any():
            raise SimulationError(f"read of unwritten memory in {name}")
        if (party.clock[writers] < self._write_time[words]).any():
            raise SimulationError(f"race on {name}: a read does not wait for the write before it")

    def fence(self, party: Party) -> None:
        party.fenced += party.unfenced
        party.unfenced = []

    def synchronize(self, party: Party) -> None:
        """The lanes of a warp meet, so that one of them can speak for the fences of all."""
        for words in party.fenced:
            self._unfenced[words] -= 1
        party.fenced = []

    def _require_free(self, party: Party, words: Array, name: str) -> None:
        if self._is_awaited[words].any():
            raise SimulationError(f"race on {name}: a write does not wait for a copy")
        if self._running_reads[words].any():
            raise SimulationError(f"race on {name}: a write while TMA or wgmma still reads it")
        if (self._read_times[:, words] > party.clock[self._warps, None]).any():
            raise SimulationError(f"race on {name}: a write does not wait for a read before it")
        if (party.clock[self._writer[words]] < self._write_time[words]).any():
            raise SimulationError(f"race on {name}: a write does not wait for the write before it")

    def _require_fenced(self, words: Array, name: str, only_writes: bool) -> None:
        unfenced = self._unfenced[words] > 0
        if only_writes:
            unfenced &= self._writer[words] < self._warps.stop
        if unfenced.any():
            raise SimulationError(
                f"TMA or wgmma follows a thread's access to {name} without a proxy fence and a "
                "synchronisation between them"
            )

    def _note_read(self, party: Party, words: Array) -> None:
        self._read_times[party.number - self._warps.start, words] = party.time

    def _note_unfenced(self, party: Party, words: Array) -> None:
        self._unfenced[words] += 1
        party.unfenced.append(words)


class Groups:
    """Asynchronous operations that complete in groups, the oldest first."""

    def __init__(self) -> None:
        self.open: list[Array] = []
        self.committed: deque[list[Array]] = deque()

    def commit(self) -> None:
        self.committed.append(self.open)
        self.open = []

    def wait(self, pending: int) -> list[Array]:
        done = max(len(self.committed) - pending, 0)
        return [each for _ in range(done) for each in self.committed.popleft()]

    def __bool__(self) -> bool:
        return bool(self.open or any(self.committed))
