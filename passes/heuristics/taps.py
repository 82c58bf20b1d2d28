"""The vectors of kernels that read the taps of a window."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from fuser.dialects.common.expr import Expr
from fuser.dialects.common.integers import previous_power_of_two
from fuser.dialects.common.tensor import ALIGNMENT, tensor
from fuser.dialects.sched.body import LoadOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.index_maps import distance_along

# Fewer loads of one tensor are no window, but the halves of pairs, as in a rotary embedding.
_MIN_TAPS = 3
# With this many, the registers hold only one vector of each, even if a narrower result wants two.
_MANY_TAPS = 6
# With lanes this far apart, a warp's load takes two lines of the cache, and so two cycles.
_MAX_LANE_BYTES = 8
# A load that steps further than a sector runs along another axis.
_SECTOR_BYTES = 32
_MEASURED_POINTS = 32


def widest_under_taps(loads: Iterable[LoadOp], axis: str, extent: Expr, facts: Facts) -> int | None:
    """How many neighbours along `axis` a thread should take at most. None if any number may."""
    plain = [load for load in loads if not load.conditions]
    counts = Counter(load.buffer for load in plain)
    widths = [ALIGNMENT // tensor(x).dtype.itemsize for x, n in counts.items() if n >= _MANY_TAPS]
    if step := _mean_step(plain, axis, min(facts.estimate(extent) - 1, _MEASURED_POINTS), facts):
        widths.append(previous_power_of_two(round(_MAX_LANE_BYTES / step)))
    return min(widths, default=None)


def _mean_step(loads: Iterable[LoadOp], axis: str, distance: int, facts: Facts) -> float | None:
    """In bytes, of the taps that do not step by one element. Those are loaded element by element,
    so the longer a thread's vector is, the more cache lines each load of a warp takes."""
    steps = {
        load: _bytes_per_step(load, axis, distance, facts)
        for load in loads
        if distance > 0 and load.at.data.slope(axis) not in (0, 1)
    }
    taps = Counter(load.buffer for load, step in steps.items() if step <= _SECTOR_BYTES)
    windows = [step for load, step in steps.items() if taps[load.buffer] >= _MIN_TAPS]
    return fmean(windows) if windows else None


def _bytes_per_step(load: LoadOp, axis: str, distance: int, facts: Facts) -> float:
    moved = distance_along(load.at.data, axis, distance, facts)
    return moved * tensor(load.buffer).dtype.itemsize / distance
