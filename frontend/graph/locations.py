"""Finds the line of the user's code that is defining ops."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from types import FrameType

import torch
from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr

from fuser.dialects.common.locations import location_at

_OURS = str(Path(__file__).parents[2]) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_TRACEBACK_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_given: ContextVar[LocationAttr | None] = ContextVar("location", default=None)


def current_location(depth: int) -> LocationAttr:
    """The line of the innermost frame outside this package, skipping `depth` more frames."""
    if (given := _given.get()) is not None:
        return given
    frame: FrameType | None = sys._getframe(depth + 1)  # noqa: SLF001
    while frame is not None and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    if frame is None or not (line := frame.f_lineno):
        return UNKNOWN_LOC
    return location_at(frame.f_code.co_filename, line)


@contextmanager
def located_at(location: LocationAttr) -> Iterator[None]:
    """Gives `location` to the ops of the block, which defines them on behalf of other code."""
    token = _given.set(location)
    try:
        yield
    finally:
        _given.reset(token)


@lru_cache(maxsize=4096)  # A model's layers repeat their lines.
def from_stack_trace(trace: str | None) -> LocationAttr:
    """The innermost frame of a printed traceback, such as an FX node's, that is not in torch."""
    frames = _TRACEBACK_FRAME.findall(trace or "")
    frames = [frame for frame in frames if not frame[0].startswith((_TORCH, _OURS))] or frames
    return location_at(frames[-1][0], int(frames[-1][1])) if frames else UNKNOWN_LOC
