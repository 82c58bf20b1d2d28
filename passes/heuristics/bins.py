"""Kernels that reduce rows into bins.

A block holds whole rows in its registers, and their bins in its shared memory. Where the rows run
across the innermost axis, it takes as many neighbours as fit, so that it reads whole sectors.
"""

from __future__ import annotations

from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.integers import ceil_div, next_power_of_two, previous_power_of_two
from fuser.dialects.sched.device import WARP, DeviceSpec
from fuser.dialects.sched.schedule import Memory
from fuser.passes.heuristics.problem import SCALAR, Problem
from fuser.passes.heuristics.tiling import Dimension, Scheduler, Tiling, fine_ladder, powers_of_two

_BLOCK_THREADS = 128
_MAX_THREADS = 512
_POINTS_PER_THREAD = 12  # With fewer, a block spends more of its time at barriers.
_MAX_BYTES_PER_THREAD = 64  # The elements and their bins then stay in registers.
_TABLES_OF_FLOAT_SUM = 3


def longest_binned_row(device: DeviceSpec, dtype: DType) -> int:
    in_registers = min(_MAX_THREADS, device.block_threads) * _MAX_BYTES_PER_THREAD
    in_shared = device.block_shared // _TABLES_OF_FLOAT_SUM
    return previous_power_of_two(min(in_registers, in_shared) // dtype.itemsize)


def bins(problem: Problem) -> Tiling:
    device, longest = problem.device, _most_points(problem)
    is_inner = problem.innermost in problem.reduced
    vectorization = problem.vectorization(problem.reduced) if is_inner else SCALAR
    width, most_threads = vectorization.width, min(_MAX_THREADS, device.block_threads)
    length = problem.vectors(problem.reduced, vectorization)
    vectors = problem.bucket(length, [1, 2, 3, *fine_ladder(longest // width)])
    if vectors is None:
        raise PassFailedException(f"a block takes rows of at most {longest} elements into bins")
    threads = next_power_of_two(ceil_div(vectors * width, _POINTS_PER_THREAD))
    rows = max(min(_BLOCK_THREADS, most_threads) // threads, 1)
    if not is_inner:
        widest = min(previous_power_of_two(longest // vectors), WARP)
        neighbours = problem.axes[problem.innermost]
        rows = max(rows, problem.bucket(neighbours, powers_of_two(widest)) or widest)
    threads = min(threads, previous_power_of_two(most_threads // rows))
    unroll = ceil_div(vectors, threads)
    row = Dimension(problem.reduced, vectorization, threads=threads, unroll=unroll, rest=None)
    others = Dimension(problem.kept, threads=rows if problem.kept else 1)
    outer, inner = (others, row) if is_inner else (row, others)
    return Tiling(Scheduler.BINS, outer, inner, keep=Memory.REGISTERS)


def objection(problem: Problem) -> str | None:
    flow = problem.flow
    if flow.sorts or flow.scans or len(flow.binnings) > 1:
        return "bins share a kernel with no other bins, scan or sort"
    if flow.domain[flow.binnings[0]] != flow.space:
        return "the same bins would be filled again for each row"
    return None


def _most_points(problem: Problem) -> int:
    return min(longest_binned_row(problem.device, op.dtype) for op in problem.flow.binnings)
