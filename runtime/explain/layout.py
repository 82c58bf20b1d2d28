"""Places the boxes of a directed graph in rows, so that all edges point down and few cross.

Each group of boxes takes whole rows, which makes it a band across the picture. A value that skips
rows passes them in one narrow track, however many boxes read it further down.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

_GAP, _TRACK_GAP = 12.0, 7.0
_SWEEPS = 6
_PULL = 0.9  # pulls boxes towards the middle, so that a long graph does not drift sideways
_MAX_TRACK_ROWS = 64  # a longer edge goes straight, which keeps the number of waypoints linear


@dataclass(eq=False)
class Box:
    width: float = 0.0
    """0 for a waypoint of a track, which is not drawn."""
    sources: list[Box] = field(default_factory=list)
    row: int = 0
    x: float = 0.0
    """The position of its middle."""


def assign_rows(groups: Sequence[Sequence[Box]]) -> None:
    """Sources come before their readers. A box without sources goes just above its first reader."""
    top = 0
    for group in groups:
        first_reader: dict[Box, int] = {}
        for box in group:
            box.row = max([top, *(source.row + 1 for source in box.sources)])
        for box in reversed(group):
            box.row = first_reader.get(box, box.row + 1) - 1
            for source in box.sources:
                first_reader[source] = min(first_reader.get(source, box.row), box.row)
        top = max((box.row + 1 for box in group), default=top)


def arrange(boxes: Sequence[Box]) -> list[Box]:
    """Gives each box its `x`, from 0, and returns them with the waypoints of the tracks."""
    boxes = [*boxes, *_tracks(boxes)]
    rows: list[list[Box]] = [[] for _ in range(max((box.row + 1 for box in boxes), default=0))]
    readers: dict[Box, list[Box]] = {box: [] for box in boxes}
    for box in boxes:
        rows[box.row].append(box)
        for source in box.sources:
            readers[source].append(box)
    for row in rows:
        _spread(row, dict.fromkeys(row, 0.0))
    for sweep in range(2 * _SWEEPS + 1):
        for row in reversed(rows) if sweep % 2 else rows:
            near = {box: readers[box] if sweep % 2 else box.sources for box in row}
            if sweep >= _SWEEPS:  # the order has settled; now straighten the edges
                near = {box: [*box.sources, *readers[box]] for box in row}
            wanted = {box: _PULL * fmean(other.x for other in near[box] or [box]) for box in row}
            row.sort(key=wanted.__getitem__)
            _spread(row, wanted)
    left = min((box.x - box.width / 2 for box in boxes), default=0.0)
    for box in boxes:
        box.x -= left
    return boxes


def _tracks(boxes: Sequence[Box]) -> list[Box]:
    tracks: dict[Box, list[Box]] = {}
    for box in boxes:
        for n, source in enumerate(box.sources):
            skipped = box.row - source.row - 1
            if 0 < skipped <= _MAX_TRACK_ROWS:
                track = tracks.setdefault(source, [])
                while len(track) < skipped:
                    above = track[-1] if track else source
                    track.append(Box(sources=[above], row=above.row + 1))
                box.sources[n] = track[skipped - 1]
    return [point for track in tracks.values() for point in track]


def _spread(row: list[Box], wanted: dict[Box, float]) -> None:
    """Moves the boxes as near to `wanted` as their order allows. Overlapping ones move as a run."""
    offsets = [0.0]
    for left, right in pairwise(row):
        gap = _GAP if left.width or right.width else _TRACK_GAP
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + gap)
    runs: list[tuple[float, int]] = []
    for box, offset in zip(row, offsets):
        shift, count = wanted[box] - offset, 1
        while runs and runs[-1][0] > shift:
            other, others = runs.pop()
            shift = (shift * count + other * others) / (count + others)
            count += others
        runs.append((shift, count))
    shifts = (shift for shift, count in runs for _ in range(count))
    for box, offset, shift in zip(row, offsets, shifts):
        box.x = offset + shift
