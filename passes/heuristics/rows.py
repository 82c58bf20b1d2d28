"""Kernels that reduce along the innermost axis.

A row gets as many threads as leave each a few vectors: part of a warp, or a block. If a later stage
walks the row again, the vectors wait in registers or, for longer rows, in the shared memory of a
cluster. Rows too long even for that are read again, and rows too few to fill the device are spread
over the grid.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.dialects.common.expr import minimum
from fuser.dialects.common.integers import (
    ceil_div,
    largest_power_of_two_dividing,
    next_power_of_two,
    previous_power_of_two,
)
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.passes.heuristics.buffered import scanned_rows, short_rows
from fuser.passes.heuristics.problem import (
    REGISTER_BYTES,
    SCALAR,
    Problem,
    Vectorization,
    bytes_of,
)
from fuser.passes.heuristics.tiling import Dimension, Scheduler, Tiling, fine_ladder, ladder

_BLOCK_THREADS = 128  # Small blocks finish at different times, so loads and stores overlap.
_ROW_THREADS = 256
_MAX_ROW_THREADS = 512  # An SM then holds a second row, which loads while the first reduces.
_LINE_THREADS = 8  # The vectors of this many threads fill a 128-byte line.
_BYTES_IN_FLIGHT = 64
_HELD_BYTES = 128  # A thread holds this much of its row, in half of its registers.
_THREAD_REGISTERS = 64  # An SM then runs 1,024 threads.
_MAX_WEIGHT_BYTES = _HELD_BYTES // 2
_MAX_UNROLL = 8
_MAX_ROWS_PER_THREAD = 4
_MIN_PEELED_VECTORS = 8  # Shorter rows have as many elements in their ends as in their body.

# Of this many blocks with rows in shared memory, some are always loading.
_BLOCKS_PER_SM = 6
# Partial results and mbarriers need the rest of a block's shared memory.
_ROW_SHARE_OF_SHARED = 15 / 16

# A row is spread over the grid if that gives this many blocks at least two iterations each.
_MIN_GRID_BLOCKS = 4
_MIN_GRID_ITERATIONS = 2
_GRID_WAVES = 2


def rows(problem: Problem) -> Tiling:
    if tiling := in_block(problem):
        return tiling
    vectorization, outer = _vectorization(problem), Dimension(problem.kept)
    if not problem.walks_rows_again:
        return Tiling(Scheduler.INNER_REDUCTION, outer, _looped(problem, vectorization))
    if row := _in_shared(problem, vectorization):
        return Tiling(Scheduler.INNER_PERSISTENT, outer, row, keep=Memory.SHARED)
    # With few rows under way at once, the second read may find them in the L2 cache.
    row = replace(
        _looped(problem, vectorization),
        threads=min(_MAX_ROW_THREADS, problem.device.block_threads),
        cluster=problem.device.cluster_blocks,
    )
    return Tiling(Scheduler.INNER_REREAD, outer, row)


def in_block(problem: Problem) -> Tiling | None:
    """A tiling in which a block takes whole rows at once, if they are short enough."""
    if tiling := short_rows(problem):
        return tiling
    row = _in_registers(problem, _vectorization(problem))
    return _register_tiling(problem, row) if row else None


def fills_device(problem: Problem) -> bool:
    """Whether a kernel that walks its rows again beats two kernels."""
    if not problem.walks_rows_again:
        return True
    device = problem.device
    is_large = len(problem.reduced) > 1 and not problem.is_launch_bound()
    # After a cut, at least the second walk can take whole vectors.
    if is_large and not holds_rows(problem) and _vectorization(problem).width == 1:
        return False
    # One cluster takes this much in the time of the launches that a cut would add.
    quick_bytes = device.cluster_blocks * min(_MAX_ROW_THREADS, device.block_threads) * _HELD_BYTES
    row_bytes = problem.extent(problem.reduced) * problem.loaded_bytes(SCALAR)
    if not problem.at_least(row_bytes, quick_bytes + 1):
        return True
    return problem.at_least(problem.extent(problem.kept) * device.cluster_blocks, device.sms // 2)


def holds_rows(problem: Problem) -> bool:
    """Whether a row would stay on the chip, so that walking it once more costs no read.

    It leaves no guard. The schedule asks again where the row goes, and so fixes its length.
    """
    with problem.facts.trial():
        vectorization = _vectorization(problem)
        if problem.flow.needs_row_in_block or _in_registers(problem, vectorization):
            return True
        if problem.flow.scans:  # A scan cannot span a cluster.
            return scanned_rows(problem) is not None
        return problem.walks_rows_again and _in_shared(problem, vectorization) is not None


def _vectorization(problem: Problem) -> Vectorization:
    peel_from = None if problem.flow.is_ordered else _MIN_PEELED_VECTORS
    return problem.vectorization(problem.reduced, peel_from)


def _register_tiling(problem: Problem, row: Dimension) -> Tiling:
    device = problem.device
    rows_per_block = max(min(_BLOCK_THREADS, device.block_threads) // row.threads, 1)
    outer = Dimension(problem.kept, threads=rows_per_block, unroll=_rows_per_thread(problem, row))
    if not problem.walks_rows_again:
        return Tiling(Scheduler.INNER_REDUCTION, outer, row)
    # Left alone, the CUDA compiler spends registers on long rows until few blocks fit.
    resident = device.sm_registers // (row.threads * _THREAD_REGISTERS)
    prefix_bytes = row.unroll * row.width * sum(op.state_bytes for op in problem.flow.scans)
    # Under that limit a scan's prefixes may spill, which only the largest blocks make up for.
    least_threads = _MAX_ROW_THREADS if prefix_bytes else _ROW_THREADS
    is_limited = row.threads >= least_threads and prefix_bytes <= _HELD_BYTES
    weight_bytes = row.unroll * row.width * bytes_of(problem.late_loads)
    return Tiling(
        Scheduler.INNER_PERSISTENT,
        outer,
        row,
        keep=Memory.REGISTERS,
        occupancy=resident if is_limited else 0,
        keeps_weights=weight_bytes <= _MAX_WEIGHT_BYTES and problem.has_few_rows(),
    )


def _in_registers(problem: Problem, vectorization: Vectorization) -> Dimension | None:
    """A tiling that gives each vector of a row its own slot, if the row is short enough."""
    device = problem.device
    loaded = problem.loaded_bytes(vectorization)
    held = max(bytes_of(problem.row_values) * vectorization.width, loaded, REGISTER_BYTES)
    # A scan has narrower vectors, and no cluster to take a longer row.
    most = 2 * _MAX_UNROLL if problem.flow.scans and vectorization.width > 2 else _MAX_UNROLL
    max_unroll = min(previous_power_of_two(_HELD_BYTES // held), most)
    max_threads = _MAX_ROW_THREADS if problem.walks_rows_again else _BLOCK_THREADS
    max_threads = min(max_threads, device.block_threads)
    length = problem.vectors(problem.reduced, vectorization)
    vectors = problem.bucket(length, ladder(max_threads * max_unroll))
    if vectors is None:
        return None

    if problem.has_few_rows() and vectors >= 2 * WARP:
        # More threads make a shorter wait, so they unroll only what a block cannot take at once.
        unroll = previous_power_of_two(2 * (vectors - 1) // max_threads)
        threads = vectors // unroll
        return Dimension(problem.reduced, vectorization, threads=threads, unroll=unroll, rest=None)

    # Start from the most threads that divide the bucket, but enough to read whole lines. Peeled
    # rows are out of line anyway, and have too many instructions to afford idle threads.
    min_threads = _LINE_THREADS // 2 if vectorization.is_peeled else _LINE_THREADS
    threads = max(
        largest_power_of_two_dividing(vectors), min(next_power_of_two(vectors), min_threads)
    )
    wanted_unroll = min(previous_power_of_two(_BYTES_IN_FLIGHT // loaded), max_unroll)
    while threads > _LINE_THREADS and vectors // threads * 2 <= wanted_unroll:
        threads //= 2
    while threads > _ROW_THREADS and vectors // threads * 2 <= max_unroll:
        threads //= 2
    if vectors // threads > max_unroll:
        threads *= 4  # The bucket is three times a power of two, and a thread cannot hold three.
    threads = min(threads, device.block_threads)
    unroll = ceil_div(vectors, threads)
    return Dimension(problem.reduced, vectorization, threads=threads, unroll=unroll, rest=None)


def _rows_per_thread(problem: Problem, row: Dimension) -> int:
    if row.threads > WARP or problem.has_few_rows():
        return 1
    in_flight = row.unroll * problem.loaded_bytes(row.vectorization)
    return min(previous_power_of_two(_BYTES_IN_FLIGHT // 2 // in_flight), _MAX_ROWS_PER_THREAD)


def _in_shared(problem: Problem, vectorization: Vectorization) -> Dimension | None:
    """A tiling that holds a row in the shared memory of a cluster, if it fits."""
    device = problem.device
    vector_bytes = bytes_of(problem.row_loads) * vectorization.width
    if vectorization.width == 1 or not vector_bytes:  # cp.async copies only vectors.
        return None
    two_per_sm = min(device.sm_shared // 2, device.block_shared)
    block_vectors = int(two_per_sm * _ROW_SHARE_OF_SHARED) // vector_bytes
    length = problem.vectors(problem.reduced, vectorization)
    vectors = problem.bucket(length, fine_ladder(block_vectors * device.cluster_blocks))
    if vectors is None:
        return None
    row_bytes = vectors * vector_bytes
    share = device.sm_shared // _BLOCKS_PER_SM
    cluster = min(previous_power_of_two(2 * row_bytes // share), device.cluster_blocks)
    # A thread waits for its weights vector by vector, so such rows gain sooner from more threads.
    is_large = row_bytes // cluster > (share if problem.late_loads else 2 * share)
    threads = min(_MAX_ROW_THREADS if is_large else _ROW_THREADS, device.block_threads)
    unroll = ceil_div(vectors, threads * cluster)
    if unroll * threads * vector_bytes > device.block_shared * _ROW_SHARE_OF_SHARED:
        return None
    return Dimension(
        problem.reduced, vectorization, threads=threads, unroll=unroll, cluster=cluster, rest=None
    )


def _looped(problem: Problem, vectorization: Vectorization) -> Dimension:
    """A tiling for rows of any length."""
    device = problem.device
    wanted_unroll = previous_power_of_two(_BYTES_IN_FLIGHT // problem.loaded_bytes(vectorization))
    unroll = min(wanted_unroll, _MAX_UNROLL)
    threads = min(_ROW_THREADS, device.block_threads)
    row = Dimension(
        problem.reduced, vectorization, threads=threads, unroll=unroll, rest=Binding.SERIAL
    )
    return spread_over_grid(problem, row)


def spread_over_grid(problem: Problem, row: Dimension) -> Dimension:
    """Gives each row several blocks, if the rows are long and too few to fill the device."""
    if not problem.may_use_grid:
        return row
    device, threads = problem.device, row.threads
    row_count = problem.extent(problem.kept)
    wanted_blocks = _GRID_WAVES * device.sms * device.sm_threads // threads
    vectors = problem.vectors(problem.reduced, row.vectorization)
    chunks = vectors // (threads * row.unroll * _MIN_GRID_ITERATIONS)
    if not problem.at_least(chunks, _MIN_GRID_BLOCKS) or problem.at_least(row_count, wanted_blocks):
        return row
    blocks = minimum(chunks, (row_count + wanted_blocks - 1) // row_count)
    return replace(row, blocks=problem.at_least_one(blocks))
