"""Keeps deep calls from being slowed by the way that CPython stores their frames.

Frames lie in chunks of 16 KiB, and a chunk is given back to the system as soon as it is empty. So a
loop whose calls happen to cross the end of a chunk maps and unmaps memory for each of them. Under
Dynamo, that has made the passes four times as slow.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# Chunks are powers of two, so a frame of this many words leaves as many for its callees. Only the
# pages that they touch take memory.
_WORDS = 1 << 16


def with_room_for_frames(function: Callable[P, T]) -> Callable[P, T]:
    def roomy(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    roomy.__code__ = roomy.__code__.replace(co_stacksize=_WORDS)
    return wraps(function)(roomy)
