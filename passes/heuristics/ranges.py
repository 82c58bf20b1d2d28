"""Kernels that reduce over ranges of positions.

A few threads own a row of the result, and walk its range together. Their time goes into waiting
for loads that depend on each other, so each takes several vectors, and several positions at once.
"""

from __future__ import annotations

from itertools import takewhile

from fuser.dialects.common.expr import ONE
from fuser.dialects.common.integers import ceil_div, previous_power_of_two
from fuser.dialects.sched.body import SubscriptOp
from fuser.passes.heuristics.problem import Problem
from fuser.passes.heuristics.tiling import Dimension, Scheduler, Tiling, fine_ladder

_THREADS = 128
# Each thread finds the address of a position for itself, which is worth it for this many bytes.
_BYTES_PER_POSITION = 32
_MAX_UNROLL = 4
_MIN_LOAD_BYTES = 32  # The threads of a row fill a sector with each load.
# A batch of positions is as dear if it is short, so long ones are for long ranges.
_POSITIONS, _POSITIONS_OF_LONG = 2, 4
_LONG_RANGE = 16
# With this few vectors for each multiprocessor, only the longest walk counts.
_FEW_VECTORS_PER_SM, _POSITIONS_OF_FEW = 512, 8


def ranges(problem: Problem) -> Tiling:
    flow = problem.flow
    bounded = frozenset[str]().union(*(flow.axes(op.range) for op in flow.range_reductions))
    columns = [*takewhile(lambda axis: axis not in bounded, reversed(problem.axes))][::-1]
    rows = [axis for axis in problem.axes if axis not in columns]
    vectorization = problem.vectorization(columns[-1:])
    threads = previous_power_of_two(min(_THREADS, problem.device.block_threads))
    vector_bytes = vectorization.width * min(each.itemsize for each in problem.bulk_accesses)
    unroll = min(previous_power_of_two(_BYTES_PER_POSITION // vector_bytes), _MAX_UNROLL)
    vectors = problem.vectors(columns, vectorization)
    work = vectors * problem.extent(rows)
    is_idle = not problem.at_least(work, _FEW_VECTORS_PER_SM * problem.device.sms)
    unroll = 1 if is_idle else unroll
    widest = threads * unroll
    span = problem.bucket(vectors, [1, 2, 3, *fine_ladder(widest)]) or widest
    unroll = min(unroll, max(span * vector_bytes // _MIN_LOAD_BYTES, 1), span)
    inner = Dimension(columns, vectorization, threads=ceil_div(span, unroll), unroll=unroll)
    outer = Dimension(rows, threads=threads // inner.threads if rows else 1)
    lengths = (op.below.data for op in flow.ranges if isinstance(op, SubscriptOp))
    mean = next(lengths, ONE) // problem.extent([axis for axis in rows if axis in bounded])
    positions = _POSITIONS_OF_LONG if problem.at_least(mean, _LONG_RANGE) else _POSITIONS
    return Tiling(
        Scheduler.RANGES, outer, inner, positions=_POSITIONS_OF_FEW if is_idle else positions
    )
