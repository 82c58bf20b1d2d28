"""The runtime works on IR in one thread at a time."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fuser.runtime.common.forking import MAX_WAIT_SECONDS, free_after_fork

# Threads gain nothing by running passes side by side, and xDSL's lazy tables have no locks.
_lock = free_after_fork(threading.RLock())
_pausing: set[int] = set()
"""The threads that have turned the collector off."""


@contextmanager
def working_on_ir() -> Iterator[None]:
    with _lock, garbage_collector_paused():
        yield


@contextmanager
def garbage_collector_paused() -> Iterator[None]:
    """Building a graph would set off full collections, which walk all of torch's objects too."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:
            _pausing.add(threading.get_ident())
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
            _pausing.discard(threading.get_ident())


def _finish_passes() -> None:
    """A pass also holds locks that are not ours, such as those of `cached_property`."""
    _lock.acquire(timeout=MAX_WAIT_SECONDS)


def _resume_passes() -> None:
    with suppress(RuntimeError):  # The wait may have timed out.
        _lock.release()


def _resume_collecting() -> None:
    if _pausing - {threading.get_ident()}:
        gc.enable()
    _pausing.clear()


os.register_at_fork(
    before=_finish_passes, after_in_parent=_resume_passes, after_in_child=_resume_collecting
)
