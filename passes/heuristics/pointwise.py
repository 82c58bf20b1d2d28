"""Kernels without reductions: each thread takes a few vectors, and the grid takes the rest."""

from __future__ import annotations

from fuser.dialects.common.integers import previous_power_of_two
from fuser.dialects.common.tensor import ALIGNMENT
from fuser.dialects.sched.device import WARP
from fuser.passes.heuristics.columns import even_span
from fuser.passes.heuristics.problem import REGISTER_BYTES, MemoryAccess, Problem, Vectorization
from fuser.passes.heuristics.tiling import Dimension, Scheduler, Tiling, powers_of_two

_THREADS = 256
# With every thread resident, this much in flight for each covers the latency of memory.
_BYTES_IN_FLIGHT = 32
_MAX_UNROLL = 8
_LONG_CHAIN = 8
_LONG_ROW_VECTORS = 4 * WARP
# The last tile of a peeled row is partly idle, which costs little if the row has this many.
_TILES_PER_ROW = 8
_COLUMN_BLOCK_THREADS = 128
_ROWS_PER_THREAD = 4


def pointwise(problem: Problem) -> Tiling:
    axes = list(problem.axes)
    threads = min(_THREADS, problem.device.block_threads)
    if _chases_pointers(problem) and problem.is_launch_bound():
        return Tiling(Scheduler.POINTWISE, Dimension(), Dimension(axes, threads=threads))
    if len(axes) > 1:
        # A long odd row is peeled by itself, so that operands which repeat along it stay vectors.
        along_rows = problem.vectorization(axes[-1:], peel_from=_LONG_ROW_VECTORS)
        if along_rows.is_peeled:
            return _row_by_row(problem, along_rows, threads)
        if _has_heavy_columns(problem, along_rows):
            return _by_columns(problem, along_rows)
        if narrow := _between_edges(problem, along_rows):
            inner = Dimension(axes, narrow, threads=threads, unroll=_unroll(problem, narrow))
            return Tiling(Scheduler.POINTWISE, Dimension(), inner, is_unswitched=inner.unroll > 2)
    vectorization = problem.vectorization(axes, peel_from=2)
    inner = Dimension(axes, vectorization, threads=threads, unroll=_unroll(problem, vectorization))
    return Tiling(Scheduler.POINTWISE, Dimension(), inner)


def _chases_pointers(problem: Problem) -> bool:
    """Whether each element waits for a long chain of loads, as in a binary search."""
    gathers = sum(not problem.flow.is_plain_load(each.op) for each in problem.bulk_loads)
    return gathers >= _LONG_CHAIN


def _row_by_row(problem: Problem, vectorization: Vectorization, threads: int) -> Tiling:
    *rows, columns = problem.axes
    vectors = problem.extent([columns]) // vectorization.width
    unroll = _unroll(problem, vectorization)
    wanted = vectors // (_TILES_PER_ROW * unroll)
    row_threads = problem.bucket(wanted, powers_of_two(threads, start=WARP)) or threads
    outer = Dimension(rows, threads=threads // row_threads)
    inner = Dimension([columns], vectorization, threads=row_threads, unroll=unroll)
    return Tiling(Scheduler.POINTWISE, outer, inner)


def _column_loads(problem: Problem) -> list[MemoryAccess]:
    """Those that are alike for every row, such as the statistics of a batch norm."""
    column = {problem.innermost}
    return [each for each in problem.accesses if not each.is_store and each.axes == column]


def _has_heavy_columns(problem: Problem, vectorization: Vectorization) -> bool:
    """Whether loading a column's values for each row would keep the L1 cache busier than memory."""
    repeated = sum(access.itemsize for access in _column_loads(problem))
    moved = sum(access.itemsize for access in problem.bulk_accesses)
    if repeated < 2 * moved or vectorization.width == 1 or problem.edges(problem.innermost):
        return False
    wave = problem.device.sms * problem.device.sm_threads
    rows = problem.extent(list(problem.axes)[:-1])
    return problem.at_least(rows, _COLUMN_BLOCK_THREADS) and problem.at_least(problem.points, wave)


def _by_columns(problem: Problem, widest: Vectorization) -> Tiling:
    """A thread loads the values of its columns once, and uses them for several rows."""
    *rows, columns = problem.axes
    itemsize = max(access.itemsize for access in _column_loads(problem))
    vectorization = Vectorization(min(widest.width, ALIGNMENT // itemsize))
    threads = min(_COLUMN_BLOCK_THREADS, problem.device.block_threads)
    span = even_span(problem, problem.vectors([columns], vectorization), threads)
    outer = Dimension(rows, threads=threads // span, unroll=_ROWS_PER_THREAD)
    return Tiling(Scheduler.POINTWISE, outer, Dimension([columns], vectorization, threads=span))


def _between_edges(problem: Problem, widest: Vectorization) -> Vectorization | None:
    """In short rows that are made of parts, narrow vectors beat those that straddle two parts or
    two rows, as each element of those needs its own tests and addresses."""
    axis, itemsize = problem.innermost, problem.itemsize
    edges = problem.edges(axis)
    # Wide elements take so long to move that the tests cost nothing.
    if not edges or itemsize >= REGISTER_BYTES or problem.is_launch_bound():
        return None
    if problem.at_least(problem.axes[axis], _LONG_ROW_VECTORS * ALIGNMENT // itemsize):
        return None
    width = widest.width
    while width * itemsize > REGISTER_BYTES:
        if all(problem.is_multiple(edge, width) for edge in edges):
            break
        width //= 2
    return Vectorization(width)


def _unroll(problem: Problem, vectorization: Vectorization) -> int:
    wanted = previous_power_of_two(_BYTES_IN_FLIGHT // problem.loaded_bytes(vectorization))
    one_wave = problem.device.sms * problem.device.sm_threads * vectorization.width
    if wanted > 1 and problem.at_least(problem.points, one_wave):
        return min(wanted, _MAX_UNROLL)
    return 1
