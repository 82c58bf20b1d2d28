"""Kernels that reduce across the innermost axis.

Neighbouring threads own neighbouring columns, each with an accumulator for every element of its
vector. The rest of the block, and if need be of a cluster or of the grid, shares the rows. A *span*
is the part of a row that one block takes, and a *wave* is the blocks that the device runs at once.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.dialects.common.expr import Expr, as_expr, minimum
from fuser.dialects.common.integers import ceil_div, previous_power_of_two
from fuser.dialects.common.tensor import ALIGNMENT
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.passes.heuristics.buffered import short_columns
from fuser.passes.heuristics.problem import REGISTER_BYTES, Problem, Vectorization, bytes_of
from fuser.passes.heuristics.tiling import Dimension, Scheduler, Tiling, fine_ladder, powers_of_two

_THREADS = 256
_MAX_SM_THREADS = 1024  # Asked for more, the CUDA compiler issues the loads one by one.
_BASE_REGISTERS = 16
_SPAN_BYTES = 512  # Memory delivers a stretch of this length at its full rate.
_MIN_SPAN_THREADS = 4
_FEW_SPANS = 4
_BYTES_IN_FLIGHT = 64
_HELD_BYTES = 128
_MAX_UNROLL = 16
_MAX_LOADS_IN_FLIGHT = 24  # Each part of a cat counts.
_MIN_ITERATIONS = 4  # With a shorter serial loop, a block's partial results cost too much.
_MAX_CLUSTER = 8  # Larger clusters are not portable, and leave SMs idle.
_HEAVY_COLUMN_BYTES = 16
_HEAVY_WIDTH = 4
_SECTOR_COLUMNS = 8  # This many partial results in float32 fill a 32-byte sector.
_FINISH_UNROLL = 4
_DEEP_COLUMN = 512

_FEW_WAVES = 4
_MANY_WAVES = 8
# A wave holds only whole rows of blocks. If a row is this share of it, much of it may stay empty.
_LONG_ROW_SHARE_OF_WAVE = 1 / 16
# Several waves replace a full one only if the work fills this share of them.
_MIN_SHARE_OF_WAVES = 3 / 4


def columns(problem: Problem, min_iterations: int = _MIN_ITERATIONS) -> Tiling:
    if _finishes_deep_columns(problem):
        return _finish(problem)
    if not problem.may_use_grid:
        outer, inner = _block(problem, problem.vectorization(problem.kept))
        if problem.walks_rows_again:
            return _persistent(problem, outer, inner)
        return Tiling(Scheduler.OUTER_REDUCTION, outer, inner)
    if tiling := short_columns(problem):
        return tiling
    outer, inner = _block(problem, _vectorization(problem))
    is_narrow = _is_narrow(problem, inner)
    resident = _resident_blocks(problem, outer, inner)
    wave = problem.device.sms * resident
    chunks = _chunks(problem, outer, min_iterations)
    waves = _waves(problem, outer, inner, chunks, wave)
    outer = replace(outer, blocks=_blocks_per_column(problem, outer, inner, chunks, wave * waves))
    # Short blocks of whole vectors do best with the registers that the CUDA compiler gives them.
    occupancy = resident if waves < _MANY_WAVES or is_narrow else 0
    tiling = Tiling(Scheduler.OUTER_REDUCTION, outer, inner, occupancy=occupancy)
    if problem.is_launch_bound():
        return tiling
    return replace(tiling, is_unswitched=is_narrow, is_in_lockstep=True)


def fills_device(problem: Problem) -> bool:
    """A kernel that walks its columns again needs many of them, or little work, to beat a cut."""
    if not problem.walks_rows_again:
        return True
    device = problem.device
    if not problem.at_least(problem.points, device.sm_registers):
        return True
    threads = problem.extent(problem.kept) * min(device.cluster_blocks, _MAX_CLUSTER)
    return problem.at_least(threads, device.sms * WARP) and columns(problem).keep is not None


def _vectorization(problem: Problem) -> Vectorization:
    """Where each column holds much, as in a batch norm, registers are better spent on more rows."""
    widest = problem.column_vectorization(problem.kept, problem.reduced)
    is_heavy = problem.sharing_rows == 1 and problem.column_bytes >= _HEAVY_COLUMN_BYTES
    # Four bytes at a time would be too few, as for the places that a pooling has saved.
    has_bytes = any(a.itemsize == 1 for a in problem.accesses if a.axes & problem.flow.reduced)
    if is_heavy and widest.width > _HEAVY_WIDTH and not (widest.is_peeled or has_bytes):
        return Vectorization(_HEAVY_WIDTH)
    return widest


def _finishes_deep_columns(problem: Problem) -> bool:
    """Whether a few blocks would each have many partial results to fold, or heavy ones."""
    if problem.walks_rows_again or not any(op.resumes for op in problem.flow.reductions):
        return False
    block_columns = _MIN_SPAN_THREADS * ALIGNMENT // REGISTER_BYTES
    if problem.at_least(problem.extent(problem.kept), problem.device.sms * block_columns):
        return False
    is_heavy = problem.state_bytes >= _HEAVY_COLUMN_BYTES
    return is_heavy or problem.at_least(problem.extent(problem.reduced), _DEEP_COLUMN)


def _finish(problem: Problem) -> Tiling:
    """The blocks' partial results are in the L2 cache, and the time goes into waiting for them. So
    many threads each load a few at once."""
    depth = problem.device.block_threads // _SECTOR_COLUMNS
    trips = problem.extent(problem.reduced).ceil_div(_FINISH_UNROLL)
    depth = problem.bucket(trips, powers_of_two(depth // 2, start=WARP // _SECTOR_COLUMNS)) or depth
    outer = Dimension(problem.reduced, threads=depth, unroll=_FINISH_UNROLL, rest=Binding.SERIAL)
    return Tiling(
        Scheduler.OUTER_REDUCTION, outer, Dimension(problem.kept, threads=_SECTOR_COLUMNS)
    )


def _is_narrow(problem: Problem, inner: Dimension) -> bool:
    """Whether the tests and addresses for a vector take about as long as moving it."""
    wide_enough = ALIGNMENT // 2 if problem.has_bulk_stores else ALIGNMENT
    return inner.width * problem.itemsize < wide_enough


def _resident_blocks(problem: Problem, outer: Dimension, inner: Dimension) -> int:
    """The blocks that fit on an SM, by the registers for their loads and for each column."""
    device = problem.device
    load_bytes = (access.itemsize * inner.width for access in problem.bulk_loads)
    load_registers = sum(max(size // REGISTER_BYTES, 1) for size in load_bytes)
    column_registers = problem.column_bytes * inner.width // REGISTER_BYTES
    registers = _BASE_REGISTERS + outer.unroll * load_registers + column_registers
    sm_threads = min(device.sm_registers // registers, _MAX_SM_THREADS, device.sm_threads)
    block_warps = ceil_div(outer.threads * inner.threads, WARP)
    return max(sm_threads // WARP // block_warps, 1)


def _block(problem: Problem, vectorization: Vectorization) -> tuple[Dimension, Dimension]:
    """How one block covers the rows, and how it covers the columns."""
    device = problem.device
    threads = min(_THREADS, device.block_threads)
    max_unroll = min(_MAX_UNROLL, _MAX_LOADS_IN_FLIGHT // max(len(problem.bulk_loads), 1))
    wanted_unroll = _BYTES_IN_FLIGHT // problem.loaded_bytes(vectorization)
    unroll = previous_power_of_two(min(wanted_unroll, max_unroll))

    vectors = problem.vectors(problem.kept, vectorization)
    vector_bytes = vectorization.width * min(access.itemsize for access in problem.bulk_accesses)
    span = min(_SPAN_BYTES // vector_bytes, threads)
    if not problem.may_use_grid:
        # Only the columns can fill the device, so a block takes fewer of them.
        narrower = powers_of_two(span, start=_MIN_SPAN_THREADS)
        span = problem.bucket(vectors // device.sms, narrower) or span
        span = problem.bucket(vectors, powers_of_two(span)) or span
    else:
        span = even_span(problem, vectors, span)

    phases = vectorization.phase_period(problem.reduced)
    iterations = problem.extent(problem.reduced).ceil_div(unroll * phases)
    depth = threads // span
    if shallow := problem.bucket(iterations, powers_of_two(depth // 2)):
        depth, span = shallow, threads // shallow
    outer = Dimension(
        problem.reduced, threads=depth, unroll=unroll, rest=Binding.SERIAL, phases=phases
    )
    return outer, Dimension(problem.kept, vectorization, threads=span)


def even_span(problem: Problem, vectors: Expr, widest: int) -> int:
    """The threads of a block along a row. If a few blocks cover the row, they share it evenly."""
    row = problem.bucket(vectors, [1, 2, *fine_ladder(_FEW_SPANS * widest)]) or widest
    return ceil_div(row, ceil_div(row, widest))


def _spans(problem: Problem, inner: Dimension) -> Expr:
    """How many blocks a row takes."""
    return problem.vectors(problem.kept, inner.vectorization).ceil_div(inner.threads)


def _chunks(problem: Problem, outer: Dimension, min_iterations: int) -> Expr:
    """The most blocks that could share a column."""
    block_rows = outer.phases * outer.threads * outer.unroll * min_iterations
    return problem.extent(problem.reduced) // block_rows


def _waves(problem: Problem, outer: Dimension, inner: Dimension, chunks: Expr, wave: int) -> int:
    """Blocks that only read whole vectors stay in step, and one wave of them is best. Others drift
    apart, so they come in several short waves."""
    is_narrow = _is_narrow(problem, inner)
    if not (problem.has_bulk_stores or is_narrow or inner.vectorization.is_peeled):
        return 1
    row_blocks = outer.phases * _spans(problem, inner)
    one_wave_is_full = not problem.at_least(row_blocks, int(wave * _LONG_ROW_SHARE_OF_WAVE))
    if problem.has_bulk_stores:
        waves = 2 * _MANY_WAVES if is_narrow else _MANY_WAVES
    elif is_narrow and one_wave_is_full:
        return 1
    else:
        waves = _FEW_WAVES
    # The last of only a few waves also leaves SMs idle.
    min_waves = int(waves * _MIN_SHARE_OF_WAVES) if one_wave_is_full else 2
    return waves if problem.at_least(row_blocks * chunks, min_waves * wave) else 1


def _blocks_per_column(
    problem: Problem, outer: Dimension, inner: Dimension, chunks: Expr, grid_blocks: int
) -> Expr | None:
    """How many blocks share a column, for about `grid_blocks` in all. None if one takes it."""
    spans = _spans(problem, inner)
    wanted = ceil_div(grid_blocks, outer.phases)
    if not problem.at_least(chunks, 2) or problem.at_least(spans, wanted // 2 + 1):
        return None
    return problem.at_least_one(minimum(chunks, as_expr(wanted) // spans))


def _persistent(problem: Problem, outer: Dimension, inner: Dimension) -> Tiling:
    """Holds the columns in the registers of a cluster, or else reads them again."""
    held = max(bytes_of(problem.row_values) * inner.width, REGISTER_BYTES)
    max_unroll = min(previous_power_of_two(_HELD_BYTES // held), _MAX_UNROLL)
    max_cluster = min(problem.device.cluster_blocks, _MAX_CLUSTER)
    height = problem.extent(problem.reduced).ceil_div(outer.threads)
    iterations = problem.bucket(height, powers_of_two(max_unroll * max_cluster))
    if iterations is None:
        return Tiling(Scheduler.OUTER_REREAD, replace(outer, cluster=max_cluster), inner)
    unroll = min(iterations, max_unroll)
    outer = replace(outer, unroll=unroll, cluster=iterations // unroll, rest=None)
    return Tiling(Scheduler.OUTER_PERSISTENT, outer, inner, keep=Memory.REGISTERS)
