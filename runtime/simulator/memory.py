"""Memory that checks each access: bounds, alignment, unwritten elements and races."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from fuser.runtime.simulator.scalars import Array

COLLIDING_THREAD = 1 << 60
"""Stands for all threads whose stores may collide."""
_COMBINERS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


class SimulationError(RuntimeError):
    """A kernel did something that is undefined on a GPU."""


@dataclass
class Traffic:
    """Bytes moved through each kernel argument, keyed by its name and the width of the access."""

    loaded: Counter[tuple[str, int]] = field(default_factory=Counter)
    stored: Counter[tuple[str, int]] = field(default_factory=Counter)


TRAFFIC: ContextVar[Traffic | None] = ContextVar("traffic", default=None)


@contextmanager
def record_traffic() -> Iterator[Traffic]:
    """Counts the global memory accesses of the launches that are simulated inside the block."""
    token = TRAFFIC.set(traffic := Traffic())
    try:
        yield traffic
    finally:
        TRAFFIC.reset(token)


class _Footprint:
    """For each element, the least and the greatest of the groups of threads that touched it."""

    def __init__(self, size: int) -> None:
        self._low = np.full(size, np.iinfo(np.int64).max)
        self._high = np.full(size, -1)
        self._touched: list[Array] = []

    def add(self, at: Array, groups: Array) -> None:
        np.minimum.at(self._low, at, groups)
        np.maximum.at(self._high, at, groups)
        self._touched.append(at)

    def has_others(self, at: Array, groups: Array) -> Array:
        return (self._low[at] < groups) | (self._high[at] > groups) if self._touched else False

    def clear(self) -> None:
        for at in self._touched:
            self._low[at], self._high[at] = np.iinfo(np.int64).max, -1
        self._touched.clear()

    def clear_where(self, is_done: Callable[[Array], Array]) -> None:
        for at in self._touched:
            done = at[is_done(self._high[at])]
            self._low[done], self._high[done] = np.iinfo(np.int64).max, -1


class Races:
    """Lockstep execution hides races, so each access is compared with the earlier ones.

    The first level tells threads apart, and a barrier clears it. The second tells blocks apart, and
    nothing clears it; memory that each block has to itself needs none.
    """

    def __init__(self, size: int, block_threads: int, is_global: bool) -> None:
        self._block_threads = block_threads
        group_sizes = (1, block_threads) if is_global else (1,)
        self._levels = [(n, _Footprint(size), _Footprint(size)) for n in group_sizes]

    def record(self, at: Array, threads: Array, is_write: bool) -> int | None:
        """An element that another thread touches too, with a write and no barrier in between."""
        for group_size, reads, writes in self._levels:
            groups = threads // group_size
            (writes if is_write else reads).add(at, groups)
            clash = writes.has_others(at, groups) | (is_write and reads.has_others(at, groups))
            if np.any(clash):
                return int(at[np.argmax(clash)])
        return None

    def barrier(self, blocks: Array | None) -> None:
        """Notes that `blocks` have passed a barrier. None stands for all blocks."""
        for footprint in self._levels[0][1:]:
            if blocks is None:
                footprint.clear()
            else:
                footprint.clear_where(lambda thread: np.isin(thread // self._block_threads, blocks))


@dataclass
class CheckedMemory:
    """An array, of which kernels may touch `[first, first + size)`. There may be several copies of
    it side by side in `data`: one for each block, or for each thread."""

    name: str
    data: Array
    size: int
    first: int = 0
    start: int = 0
    """Where element `first` is in `data`."""
    written: Array | None = None
    races: Races | None = None
    traffic: Traffic | None = None
    _in_flight: Array | None = None
    """Marks the elements that an asynchronous copy has started to write."""

    def read(self, at: Array, width: int, copies: Array, threads: Array, aligned: bool) -> Array:
        places = self._places(at, width, copies, threads, aligned, is_write=False)
        if self.written is not None and not self.written[places].all():
            raise SimulationError(f"read of unwritten memory in {self.name}")
        self._require_landed(places)
        return self.data[places]

    def write(self, at: Array, values: Array, copies: Array, threads: Array, aligned: bool) -> None:
        places = self._places(at, values.shape[1], copies, threads, aligned, is_write=True)
        self._require_landed(places)
        if self.written is not None:
            self.written[places] = True
        self.data[places] = values

    def combine(self, kind: str, at: Array, values: Array, copies: Array) -> None:
        """An atomic update, which races with any other access but not with another such update."""
        threads = np.full(len(at), COLLIDING_THREAD)
        places = self._places(at, 1, copies, threads, aligned=True, is_write=True)[:, 0]
        if self.written is not None and not self.written[places].all():
            raise SimulationError(f"atomic update of unwritten memory in {self.name}")
        _COMBINERS[kind].at(self.data, places, values)

    def start_write(
        self, at: Array, values: Array, copies: Array, threads: Array
    ) -> Callable[[], None]:
        """Starts an asynchronous write, and returns the function that ends it. The data can land at
        any time in between, so no thread may touch those elements until then."""
        places = self._places(at, values.shape[1], copies, threads, aligned=True, is_write=True)
        self._require_landed(places)
        if self._in_flight is None:
            self._in_flight = np.zeros(len(self.data), bool)
        in_flight = self._in_flight
        in_flight[places] = True

        def finish() -> None:
            in_flight[places] = False
            self.write(at, values, copies, threads, aligned=True)

        return finish

    def _require_landed(self, places: Array) -> None:
        if self._in_flight is not None and self._in_flight[places].any():
            raise SimulationError(f"race on {self.name}: an asynchronous copy to it is in flight")

    def _places(
        self, at: Array, width: int, copies: Array, threads: Array, aligned: bool, is_write: bool
    ) -> Array:
        at = at.astype(np.int64)
        verb = "write" if is_write else "read"
        outside = (at < self.first) | (at + width > self.first + self.size)
        if outside.any():
            raise SimulationError(
                f"out-of-bounds {verb} of {self.name}[{at[outside][0]}] by thread "
                f"{threads[outside][0]}; the bounds are [{self.first}, {self.first + self.size})"
            )
        if aligned and width > 1 and (at % width).any():
            raise SimulationError(
                f"misaligned {verb} of {width} elements at {self.name}[{at[at % width != 0][0]}]"
            )
        places = (at - self.first + self.start + copies * self.size)[:, None] + np.arange(width)
        if self.races:
            clash = self.races.record(places.ravel(), threads.repeat(width), is_write)
            if clash is not None:
                element = (clash - self.start) % self.size + self.first
                raise SimulationError(
                    f"race on {self.name}[{element}]: two threads touch it, one of them writes, "
                    "and no barrier lies between"
                )
        if self.traffic:
            counter = self.traffic.stored if is_write else self.traffic.loaded
            counter[self.name, width * self.data.itemsize] += places.size * self.data.itemsize
        return places
