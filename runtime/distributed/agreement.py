"""Before a call, the ranks of a mesh compare what they are about to do.

A collective between ranks that disagree hangs, aborts the process or returns garbage. So the ranks
meet in the process group's store, which takes no collective and never waits for a GPU.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import count
from weakref import WeakKeyDictionary

from fuser.runtime.collectives.world import Grid, RankError, World
from fuser.runtime.common.torch_private import Store
from fuser.runtime.compile.identity import digest

_FAILURE = "failure"
# The rest of the timeout is left for raising the error within it.
_PATIENCE = 0.8


class Meetings:
    """Those of one set of ranks, whatever mesh each takes them for."""

    def __init__(self, store: Store, rank: int, ranks: Sequence[int]) -> None:
        self._rank, self._ranks, self._numbers = rank, ranks, count()
        name = f"fuser/{digest(str(ranks))[:16]}"
        # A store can outlive a process group, and then holds the notes of its last meeting.
        self._name = f"{name}/{store.add(f'{name}/era/{rank}', 1)}"

    def hold(self, store: Store, note: str, timeout: timedelta) -> dict[int, bytes]:
        """Gives every rank's note."""
        number = next(self._numbers)
        keys = [self._key(number, rank) for rank in self._ranks]
        store.set(self._key(number, self._rank), note)
        try:
            store.wait(keys, timeout)
        except RuntimeError:
            if missing := [r for r, key in zip(self._ranks, keys) if not store.check([key])]:
                raise RankError(
                    f"rank {', '.join(map(str, missing))} did not join this call within "
                    f"{timeout.total_seconds():g} s: it has died, is stuck, or has a mesh with "
                    f"other ranks than {list(self._ranks)}"
                ) from None
        notes = store.multi_get(keys)
        if number:  # all have read it, or they would not be here
            store.delete_key(self._key(number - 1, self._rank))
        return dict(zip(self._ranks, notes))

    def _key(self, number: int, rank: int) -> str:
        return f"{self._name}/{number}/{rank}"


_meetings: WeakKeyDictionary[World, dict[frozenset[int], Meetings]] = WeakKeyDictionary()


def note_of(facts: Mapping[str, str]) -> str:
    return json.dumps(facts)


def agree(world: World, grid: Grid, note: str, timeout: timedelta) -> None:
    """Raises `RankError` on all ranks unless their notes are equal."""
    if len(grid.ranks) == 1 or os.environ.get("FUSER_CHECK_RANKS") == "0":
        return
    assert world.group is not None
    store = world.group.get_group_store()
    known, ranks = _meetings.setdefault(world, {}), frozenset(grid.ranks)
    try:
        if ranks not in known:
            known[ranks] = Meetings(store, world.rank, sorted(ranks))
        notes = known[ranks].hold(store, note, timeout * _PATIENCE)
    except RankError:
        raise
    except RuntimeError as error:
        raise RankError(
            f"the process group's store is lost, so the rank that held it has died: {error}"
        ) from error
    if len(set(notes.values())) > 1:
        raise RankError(_difference({rank: json.loads(each) for rank, each in notes.items()}))


def announce_failure(world: World, grid: Grid, error: Exception, timeout: timedelta) -> None:
    """Spares the other ranks their wait."""
    with suppress(RankError):
        agree(world, grid, note_of({_FAILURE: f"{type(error).__name__}: {error}"}), timeout)


def _difference(notes: Mapping[int, Mapping[str, str]]) -> str:
    for rank, facts in notes.items():
        if _FAILURE in facts:
            return f"rank {rank} cannot run this call: {facts[_FAILURE]}"
    (first, expected), *others = notes.items()
    return next(
        f"the ranks disagree on {topic}: rank {first} has {expected.get(topic, 'none')}, "
        f"but rank {rank} has {facts.get(topic, 'none')}"
        for rank, facts in others
        for topic in (*expected, *facts)
        if expected.get(topic) != facts.get(topic)
    )
