"""Kernels that scan or sort.

A scan along the innermost axis is tiled like a reduction there. Across it, a thread takes a few
neighbouring rows, and the block walks down its columns. Where that would leave the device idle,
each block takes one tile, and `start-grid-scans` gives it its start. A sort holds its row in the
registers of a part of a block.
"""

from __future__ import annotations

from dataclasses import replace

from xdsl.utils.exceptions import PassFailedException, VerifyException

from fuser.dialects.common.expr import at_most
from fuser.dialects.common.integers import previous_power_of_two
from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.sched.nest import LoopNest
from fuser.dialects.sched.ordered import verify_order
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.passes.heuristics import bins, rows
from fuser.passes.heuristics.buffered import scanned_rows
from fuser.passes.heuristics.problem import REGISTER_BYTES, SCALAR, Problem
from fuser.passes.heuristics.tiling import Dimension, Scheduler, Tiling, powers_of_two

_THREADS = 256
_HELD_BYTES = 64  # A thread has this much of the states in hand, so that they stay in registers.
_MAX_UNROLL = 8
_LINE_BYTES = 128
_MAX_SPAN_BYTES = 512
# A block waits for its loads and then for its warps, so an SM needs several to keep memory busy.
_BLOCKS_PER_SM = 6
# The grid reads a row twice and takes three launches, which pays only for this many tiles.
_MIN_GRID_TILES = 16

_SORT_BLOCK_THREADS = 128
# Steps within a thread are the cheapest, but each key takes two or three registers.
_KEYS_PER_THREAD = 16
_KEYS_OF_FIRST_FEW = 32  # Half of them are dropped at each merge.
_KEYS_IN_FEW_ROWS = 4


def longest_sorted_row(device: DeviceSpec) -> int:
    return previous_power_of_two(min(_THREADS, device.block_threads)) * _KEYS_PER_THREAD


def ordered(problem: Problem) -> Tiling:
    if problem.flow.binnings:
        return bins.bins(problem)
    if problem.flow.sorts:
        return _sort(problem)
    tiling = _scan(problem)
    if not (_leaves_device_idle(problem, tiling) and _may_use_grid(problem)):
        return tiling
    if problem.innermost in problem.reduced:
        return replace(tiling, inner=replace(tiling.inner, rest=Binding.GRID))
    return replace(tiling, outer=replace(tiling.outer, rest=Binding.GRID))


def objection(problem: Problem) -> str | None:
    if problem.flow.binnings:
        return bins.objection(problem)
    if problem.flow.sorts:
        return None
    tiling = _scan(problem)
    if problem.flow.scans_both_ways and Binding.SERIAL in (tiling.inner.rest, tiling.outer.rest):
        return "one walk along a long row cannot scan in both directions"
    could_spread = not any(scan.by for scan in problem.flow.scans)  # each in a kernel of its own
    if could_spread and _leaves_device_idle(problem, tiling) and not _may_use_grid(problem):
        return "the rows are too few or too long for a block"
    if problem.walks_rows_again and problem.innermost not in problem.reduced:
        return "the columns would be read and scanned again"
    return None


def check(problem: Problem, tiling: Tiling) -> None:
    """Raises `PassFailedException` if an edited tiling cannot scan or sort."""
    steps = replace(tiling, keep=None, is_buffered=False).steps(problem)
    try:
        verify_order(problem.flow, LoopNest(problem.axes, steps))
    except VerifyException as error:
        raise PassFailedException(str(error)) from None


def _may_use_grid(problem: Problem) -> bool:
    scan, *others = problem.flow.scans
    return problem.may_use_grid and not (others or scan.exclusive or scan.by)


def _leaves_device_idle(problem: Problem, tiling: Tiling) -> bool:
    is_inner = problem.innermost in problem.reduced
    along, across = (tiling.inner, tiling.outer) if is_inner else (tiling.outer, tiling.inner)
    tile = along.threads * along.unroll * along.width
    if along.rest is None or not problem.at_least(
        problem.extent(along.axes), _MIN_GRID_TILES * tile
    ):
        return False
    half_of_device = problem.device.sms * across.threads * across.width // 2
    return not problem.at_least(problem.extent(across.axes), half_of_device + 1)


def _scan(problem: Problem) -> Tiling:
    if problem.innermost not in problem.reduced:
        return _scan_down_columns(problem)
    if tiling := scanned_rows(problem) or rows.in_block(problem):
        return replace(tiling, scheduler=Scheduler.INNER_SCAN)
    vectorization = problem.vectorization(problem.reduced)
    threads = min(_THREADS, problem.device.block_threads)
    unroll = _unroll(problem, vectorization.width)
    row = Dimension(
        problem.reduced, vectorization, threads=threads, unroll=unroll, rest=Binding.SERIAL
    )
    return Tiling(Scheduler.INNER_SCAN, Dimension(problem.kept), row)


def _scan_down_columns(problem: Problem) -> Tiling:
    device, vectorization = problem.device, problem.vectorization(problem.kept)
    threads = previous_power_of_two(min(_THREADS, device.block_threads))
    vectors = problem.vectors(problem.kept, vectorization)
    vector_bytes = vectorization.width * min(access.itemsize for access in problem.bulk_accesses)
    widest = min(_MAX_SPAN_BYTES // vector_bytes, threads)
    spans = powers_of_two(widest, start=min(_LINE_BYTES // vector_bytes, widest))
    span = problem.bucket(vectors // (device.sms * _BLOCKS_PER_SM), spans) or widest
    span = problem.bucket(vectors, powers_of_two(span)) or span
    unroll, depth = _unroll(problem, vectorization.width), threads // span
    runs = problem.extent(problem.reduced).ceil_div(unroll)
    # With columns enough, each thread walks down its own, and none has to wait for another.
    if problem.at_least(vectors, device.sms * device.sm_threads // 2):
        depth = 1
    depth = problem.bucket(runs, powers_of_two(depth)) or depth
    outer = Dimension(
        problem.reduced, threads=depth, unroll=unroll, rest=Binding.SERIAL, is_blocked=True
    )
    inner = Dimension(problem.kept, vectorization, threads=threads // depth)
    return Tiling(Scheduler.OUTER_SCAN, outer, inner)


def _unroll(problem: Problem, width: int) -> int:
    states = sum(op.state_bytes for op in problem.flow.scans)
    held = max(states * width // 2, problem.loaded_bytes(SCALAR) * width)
    return min(previous_power_of_two(_HELD_BYTES // held), _MAX_UNROLL)


def _sort(problem: Problem) -> Tiling:
    device, length = problem.device, problem.extent(problem.reduced)
    longest = longest_sorted_row(device)
    if not problem.facts.holds(at_most(length, longest)):
        raise PassFailedException(f"a block sorts at most {longest} elements; run split-long-rows")
    places = problem.bucket(length, powers_of_two(longest)) or longest
    is_inner = problem.innermost in problem.reduced
    vectorization = problem.vectorization(problem.reduced) if is_inner else SCALAR
    keys = _keys_per_thread(problem, places, vectorization.width)
    most_threads = previous_power_of_two(device.block_threads)
    keys = min(max(keys, vectorization.width, places // most_threads), places)
    row = Dimension(
        problem.reduced,
        vectorization,
        threads=places // keys,
        unroll=keys // vectorization.width,
        rest=None,
        is_blocked=True,
    )
    block_threads = previous_power_of_two(min(_SORT_BLOCK_THREADS, device.block_threads))
    others = Dimension(problem.kept, threads=max(block_threads // row.threads, 1))
    outer, inner = (others, row) if is_inner else (row, others)
    return Tiling(Scheduler.SORT, outer, inner, keep=Memory.REGISTERS)


def _keys_per_thread(problem: Problem, places: int, width: int) -> int:
    if problem.has_few_rows():
        return _KEYS_IN_FEW_ROWS
    are_few = all(op.first and op.first.data <= _KEYS_PER_THREAD for op in problem.flow.sorts)
    is_narrow = all(op.dtype.itemsize <= REGISTER_BYTES for op in problem.flow.sorts)
    # Without vectors, the more keys a thread takes, the more cache lines each load touches.
    is_long = places > 2 * _KEYS_OF_FIRST_FEW and width > 1
    return _KEYS_OF_FIRST_FEW if are_few and is_narrow and is_long else _KEYS_PER_THREAD
