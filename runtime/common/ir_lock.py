"""The runtime works on IR in one thread at a time."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Threads gain nothing by running passes side by side, and xDSL's lazy tables have no locks.
_lock = threading.RLock()


@contextmanager
def working_on_ir() -> Iterator[None]:
    with _lock, garbage_collector_paused():
        yield


@contextmanager
def garbage_collector_paused() -> Iterator[None]:
    """Building a graph would set off full collections, which walk all of torch's objects too."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
