"""A forked child has none of its parent's other threads, so no lock of theirs may stay held."""

from __future__ import annotations

import os
from typing import Any, TypeVar
from weakref import WeakSet

LockT = TypeVar("LockT")

MAX_WAIT_SECONDS = 30
"""How long a fork waits for work that the child could not find half done."""
_locks: WeakSet[Any] = WeakSet()


def free_after_fork(lock: LockT) -> LockT:
    _locks.add(lock)
    return lock


def _free_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # noqa: SLF001 (as `logging` does for its own)


os.register_at_fork(after_in_child=_free_locks)
