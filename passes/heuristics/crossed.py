"""Reductions along the innermost axis, of which a large operand runs along another axis.

Each element of that operand lies in a sector of its own. So the threads that need the rest of the
sector are put in the same warp, or at least in the same block, and L2 then sends it only once.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.schedule import Binding
from fuser.passes.heuristics.problem import Problem
from fuser.passes.heuristics.rows import spread_over_grid
from fuser.passes.heuristics.tiling import Dimension, Tiling, Weave

_LANES = 8  # The other four lanes along the row fill two sectors with their vectors.


def sharing_sectors(problem: Problem, tiling: Tiling) -> Tiling:
    axis, row = _crossed_axis(problem), tiling.inner
    if not axis or tiling.is_buffered or problem.is_launch_bound():
        return tiling
    if axis in problem.reduced:
        if row.vectorization.is_peeled:
            return tiling
        extent = problem.axes[axis]
        is_long = problem.at_least(extent, 2 * _LANES) and problem.divides(_LANES, extent)
        return replace(tiling, inner=replace(row, weave=Weave(axis, _LANES if is_long else None)))
    is_looped = row.rest is Binding.SERIAL and not problem.walks_rows_again
    if axis != problem.kept[-1] or not is_looped or row.threads < _LANES * WARP:
        return tiling
    if not problem.at_least(problem.axes[axis], _LANES):
        return tiling
    row = replace(row, threads=row.threads // _LANES, blocks=None)
    row = spread_over_grid(problem, row)
    return replace(tiling, outer=Dimension(problem.kept, threads=_LANES), inner=row)


def _crossed_axis(problem: Problem) -> str | None:
    inner = problem.innermost
    accesses = (each for each in problem.bulk_accesses if not each.runs_along(inner))
    crossed = (axis for each in accesses for axis in problem.axes if each.runs_along(axis))
    return next(crossed, None)
