"""Kernels on many short rows, which go through shared memory.

A block moves its rows as one run of whole vectors, whatever their length. Its threads are then free
to divide the rows as suits the arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.dialects.common.expr import minimum
from fuser.dialects.common.integers import ceil_div, next_power_of_two, previous_power_of_two
from fuser.dialects.common.tensor import ALIGNMENT, tensor
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.passes.heuristics.problem import REGISTER_BYTES, Problem, Vectorization
from fuser.passes.heuristics.tiling import Dimension, Scheduler, Tiling, powers_of_two

_BLOCK_THREADS = 128
# A thread has this many bytes of each operand in hand, and this many of all of them together.
_MIN_OPERAND_BYTES = 32
_MAX_OPERAND_BYTES = 80
_MAX_BYTES_IN_HAND = 120
_HELD_REGISTERS = 80
_MIN_ITEMSIZE = 2  # Bytes take as many registers as 16-bit elements do.
_MIN_BLOCKS_PER_SM = 4  # Some then load while the others compute.
_RESERVED_SHARED = 1024  # The driver takes this much shared memory for each block.

# Where the rows are reduced:
_MAX_ROW_VECTORS = 24
_MIN_PEELED_VECTORS = 15  # From this length on, peeling is as good as a buffer.

# Where the rows are scanned:
_SCANNED_RUN, _MAX_SCANNED_RUN = 9, 17
_SCAN_BLOCK_THREADS = 256
_MAX_SCAN_THREADS = 512

# Where the columns are reduced:
_MAX_COLUMNS = 512
_COLUMN_BLOCKS_PER_SM = 6

# Where those columns are the parts of a cat:
_CAT_BLOCK_THREADS = 256
_CAT_SM_THREADS = 1280
_CAT_LOADS_IN_FLIGHT = 24  # Each part counts.


def short_rows(problem: Problem) -> Tiling | None:
    """A row gets so few threads that little time goes into combining their results."""
    if not problem.kept or problem.has_few_rows():
        return None
    widest = Vectorization(ALIGNMENT // max(problem.itemsize, _MIN_ITEMSIZE))
    length = problem.vectors(problem.reduced, widest)
    if problem.at_least(length, _MAX_ROW_VECTORS + 1) or not _can_buffer(problem, problem.kept):
        return None
    vectorization = problem.vectorization(problem.reduced)
    vector_bytes = vectorization.width * problem.itemsize
    # Whole vectors that fall evenly on the threads are as quick without a buffer.
    has_whole_vectors = vector_bytes >= ALIGNMENT or problem.at_least(length, _MIN_PEELED_VECTORS)
    if has_whole_vectors and problem.bound(length) in powers_of_two(_MAX_ROW_VECTORS):
        return None

    with problem.facts.trial() as asked:
        outer, inner = _block_of_rows(problem, vectorization)
        fits = _blocks_in_shared(problem, outer, inner) >= _MIN_BLOCKS_PER_SM
    row_count = problem.extent(problem.kept)
    if not (fits and problem.at_least(row_count, problem.device.sms * outer.threads)):
        return None
    problem.facts.guard(*asked)
    if problem.walks_rows_again:
        keep = Memory.REGISTERS
        return Tiling(Scheduler.INNER_PERSISTENT, outer, inner, keep=keep, is_buffered=True)
    return Tiling(Scheduler.INNER_REDUCTION, outer, inner, is_buffered=True)


def _block_of_rows(problem: Problem, vectorization: Vectorization) -> tuple[Dimension, Dimension]:
    """How one block covers the rows, and how it covers each."""
    vector_bytes = vectorization.width * problem.itemsize
    vectors = problem.bound(problem.vectors(problem.reduced, vectorization))
    registers = len(problem.bulk_loads) * max(vector_bytes // REGISTER_BYTES, 1)
    max_unroll = min(_MAX_OPERAND_BYTES // vector_bytes, _HELD_REGISTERS // max(registers, 1))
    block_threads = min(_BLOCK_THREADS, problem.device.block_threads)
    threads = min(next_power_of_two(ceil_div(vectors, max(max_unroll, 1))), block_threads)
    unroll = ceil_div(vectors, threads)
    inner = Dimension(problem.reduced, vectorization, threads=threads, unroll=unroll, rest=None)
    row_bytes = unroll * problem.loaded_bytes(vectorization)
    rows_per_thread = previous_power_of_two(_MIN_OPERAND_BYTES // row_bytes)
    outer = Dimension(problem.kept, threads=block_threads // threads, unroll=rows_per_thread)
    return outer, inner


def scanned_rows(problem: Problem) -> Tiling | None:
    """Threads trade totals once for each run of neighbours that they hold, and without vectors
    a run would be one element. From a buffer, each takes one long run. An odd length keeps the
    threads on different banks."""
    if not problem.kept or problem.has_few_rows() or not _can_buffer(problem, problem.kept):
        return None
    vectorization, device = problem.vectorization(problem.reduced), problem.device
    if vectorization.width > 1:
        return None
    length = problem.extent(problem.reduced)
    count = length.constant or problem.bound(length)
    most = min(_MAX_SCAN_THREADS, device.block_threads)
    threads = min(next_power_of_two(ceil_div(count, _SCANNED_RUN)), previous_power_of_two(most))
    if not 4 * _SCANNED_RUN < count <= threads * _MAX_SCANNED_RUN:
        return None
    unroll, height = ceil_div(count, threads) | 1, min(_SCAN_BLOCK_THREADS, device.block_threads)
    inner = Dimension(
        problem.reduced, vectorization, threads=threads, unroll=unroll, rest=None, is_blocked=True
    )
    outer = Dimension(problem.kept, threads=max(height // threads, 1))
    if _blocks_in_shared(problem, outer, inner) < _MIN_BLOCKS_PER_SM:
        return None
    keep = Memory.REGISTERS if problem.walks_rows_again else None
    return Tiling(Scheduler.INNER_SCAN, outer, inner, keep=keep, is_buffered=True)


def short_columns(problem: Problem) -> Tiling | None:
    """A buffer helps kernels that also store, since narrow stores fill a sector bit by bit."""
    if not problem.has_bulk_stores or problem.is_launch_bound():
        return None
    has_parts = bool(problem.edges(problem.innermost))
    max_cat_columns = min(_CAT_SM_THREADS // 2, problem.device.block_threads)
    max_columns = max_cat_columns if has_parts else _MAX_COLUMNS
    if problem.at_least(problem.extent(problem.kept), max_columns + 1):
        return None
    vectorization = problem.vectorization(problem.kept)
    has_whole_vectors = vectorization.width * problem.itemsize >= ALIGNMENT
    if has_whole_vectors or not _can_buffer(problem, problem.reduced):
        return None
    vectors = problem.bound(problem.vectors(problem.kept, vectorization))
    return (_by_column if has_parts else _by_stretch)(problem, vectorization, vectors)


def _can_buffer(problem: Problem, rows: Sequence[str]) -> bool:
    """Whether all that varies along the rows and across them would be read from a buffer."""
    buffered = {op for run in problem.runs(rows) for op in run.accesses}
    varying = (
        access
        for access in problem.accesses
        if access.runs_along(problem.innermost) and not access.axes.isdisjoint(rows)
    )
    return all(access.op in buffered for access in (*problem.bulk_accesses, *varying))


def _by_stretch(problem: Problem, vectorization: Vectorization, vectors: int) -> Tiling | None:
    """A thread takes much of one row, for which one address will do."""
    width = vectorization.width
    block_threads = min(_BLOCK_THREADS, problem.device.block_threads)
    point_bytes = sum(max(access.itemsize, _MIN_ITEMSIZE) for access in problem.bulk_accesses)
    max_points = min(_MAX_OPERAND_BYTES // problem.column_bytes, _MAX_BYTES_IN_HAND // point_bytes)
    threads = next_power_of_two(ceil_div(vectors * width, max(max_points, 1)))
    if max_points < 2 * width or threads > block_threads // 2:
        return None
    inner = Dimension(
        problem.kept, vectorization, threads=threads, unroll=ceil_div(vectors, threads), rest=None
    )
    columns = inner.unroll * width
    depth = block_threads // threads
    unroll = previous_power_of_two(max_points // columns)
    to_fill_threads = ceil_div(_MIN_OPERAND_BYTES, unroll * columns * problem.itemsize)
    to_end_on_a_vector = ALIGNMENT // (width * problem.itemsize * depth * unroll)
    batch = max(to_fill_threads, to_end_on_a_vector)
    outer = Dimension(problem.reduced, threads=depth, unroll=unroll, batch=batch)
    return _one_wave(problem, outer, inner, blocks_per_sm=_COLUMN_BLOCKS_PER_SM)


def _by_column(problem: Problem, vectorization: Vectorization, vectors: int) -> Tiling | None:
    """Where the row is made of parts, a thread takes one column, and so finds its part once."""
    if vectors > problem.device.block_threads:
        return None
    vector_bytes = vectorization.width * problem.itemsize
    depth = max(min(_CAT_BLOCK_THREADS, problem.device.block_threads) // vectors, 1)
    unroll_without_spills = 8 if vector_bytes < ALIGNMENT // 2 else 2
    wanted_unroll = previous_power_of_two(_CAT_LOADS_IN_FLIGHT // max(len(problem.bulk_loads), 1))
    unroll = min(wanted_unroll, unroll_without_spills)
    # Narrow vectors come in longer batches, which spread the cost of filling the buffer.
    batch_bytes = _MIN_OPERAND_BYTES if vector_bytes >= REGISTER_BYTES else 2 * _MIN_OPERAND_BYTES
    batch = max(batch_bytes // (unroll * vector_bytes), 1)
    outer = Dimension(problem.reduced, threads=depth, unroll=unroll, batch=batch)
    inner = Dimension(problem.kept, vectorization, threads=vectors, rest=None)
    blocks_per_sm = round(_CAT_SM_THREADS / (depth * vectors))
    tiling = _one_wave(problem, outer, inner, blocks_per_sm)
    return tiling and replace(tiling, is_unswitched=True)


def _one_wave(
    problem: Problem, outer: Dimension, inner: Dimension, blocks_per_sm: int
) -> Tiling | None:
    """Launches only as many blocks as run at once, each of which loops over the rows."""
    device = problem.device
    by_threads = device.sm_threads // (outer.threads * inner.threads)
    resident = min(blocks_per_sm, by_threads, _blocks_in_shared(problem, outer, inner))
    if not resident:
        return None
    iterations = problem.extent(outer.axes).ceil_div(outer.threads * outer.unroll * outer.batch)
    outer = replace(outer, blocks=minimum(iterations, device.sms * resident), rest=Binding.SERIAL)
    return Tiling(Scheduler.OUTER_REDUCTION, outer, inner, occupancy=resident, is_buffered=True)


def _blocks_in_shared(problem: Problem, outer: Dimension, inner: Dimension) -> int:
    """How many blocks an SM's shared memory holds, with their buffers and partial results."""
    facts, device = problem.facts, problem.device
    rows = outer.threads * outer.unroll * outer.batch
    columns = inner.threads * inner.unroll * inner.width
    row_bytes = 0
    for run in problem.runs(outer.axes):
        is_whole = facts.known.same(run.row_length, problem.extent(inner.axes))
        length = columns if is_whole else facts.bound(run.row_length)
        row_bytes += length * tensor(run.argument).dtype.itemsize
    partials = outer.threads * (columns if outer.axes == problem.reduced else inner.threads)
    size = rows * row_bytes + partials * problem.state_bytes + _RESERVED_SHARED
    return device.sm_shared // size if size <= device.block_shared else 0
