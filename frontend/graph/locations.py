"""Finds the line of the user's code that is defining ops."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

import torch
from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr

import fuser
from fuser.dialects.common.locations import location_at

_OURS = os.path.dirname(fuser.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_TRACEBACK_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_given: ContextVar[LocationAttr | None] = ContextVar("location", default=None)


def current_location(depth: int) -> LocationAttr:
    """That of the innermost caller outside this package, from `depth` frames above the caller."""
    if (given := _given.get()) is not None:
        return given
    frame: FrameType | None = sys._getframe(depth + 1)
    while frame is not None and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    if frame is None or not (line := frame.f_lineno):
        return UNKNOWN_LOC
    return location_at(frame.f_code.co_filename, line)


@contextmanager
def located_at(location: LocationAttr) -> Iterator[None]:
    """For code that defines ops on behalf of other code: those of the block get `location`."""
    token = _given.set(location)
    try:
        yield
    finally:
        _given.reset(token)


def from_stack_trace(trace: str | None) -> LocationAttr:
    """The innermost frame of a printed traceback, such as an FX node's, that is not in torch."""
    frames = _TRACEBACK_FRAME.findall(trace or "")
    frames = [frame for frame in frames if not frame[0].startswith((_TORCH, _OURS))] or frames
    return location_at(frames[-1][0], int(frames[-1][1])) if frames else UNKNOWN_LOC
