"""The vectors of kernels that read a window along their innermost axis."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from fuser.dialects.common.expr import Expr
from fuser.dialects.common.integers import previous_power_of_two
from fuser.dialects.common.tensor import tensor
from fuser.dialects.sched.body import LoadOp
from fuser.passes.analysis.facts import Facts

# Fewer loads of one tensor are no window, but the halves of pairs, as in a rotary embedding.
_MIN_TAPS = 3
# With lanes this far apart, a warp's load takes two lines of the cache, and so two cycles.
_MAX_LANE_BYTES = 8
# A load that steps further than a sector runs along another axis.
_SECTOR_BYTES = 32
_MEASURED_POINTS = 32


def widest_under_taps(loads: Iterable[LoadOp], axis: str, extent: Expr, facts: Facts) -> int | None:
    """How many neighbours along `axis` a thread should take at most. None if any number may.

    A tap that does not step by one element is loaded element by element. The longer a thread's
    vector, the further apart the lanes of such a load are, and the more cache lines it takes.
    """
    distance = min(facts.estimate(extent) - 1, _MEASURED_POINTS)
    steps = {
        load: _bytes_per_step(load, axis, distance, facts)
        for load in loads
        if distance > 0 and not load.conditions and load.at.data.slope(axis) not in (0, 1)
    }
    taps = Counter(load.buffer for load, step in steps.items() if step <= _SECTOR_BYTES)
    windows = [step for load, step in steps.items() if taps[load.buffer] >= _MIN_TAPS]
    if not any(windows):
        return None
    return previous_power_of_two(int(_MAX_LANE_BYTES / fmean(windows)))


def _bytes_per_step(load: LoadOp, axis: str, distance: int, facts: Facts) -> float:
    address = load.at.data
    origin = {name: facts.hints.get(name, 0) for name in address.names}
    moved = abs(address.evaluate(origin | {axis: distance}) - address.evaluate(origin))
    return moved * tensor(load.buffer).dtype.itemsize / distance
