"""Kernels that reduce along the rows and along the columns, as the backward of a norm does.

Just enough blocks to fill the device loop over the rows. Each thread owns the same columns in every
row, and carries their partial results in registers. If each sample of a batch has sums of its own,
the samples share out the blocks.
"""

from __future__ import annotations

from typing import NamedTuple

from fuser.dialects.common.expr import Expr, ExprLike, as_expr, maximum, minimum
from fuser.dialects.common.integers import (
    ceil_div,
    largest_power_of_two_dividing,
    next_power_of_two,
    previous_power_of_two,
    round_up,
)
from fuser.dialects.common.tensor import ALIGNMENT
from fuser.dialects.sched.device import WARP, DeviceSpec
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.passes.heuristics.problem import (
    REGISTER_BYTES,
    Problem,
    Vectorization,
    bytes_of,
    state_bytes_of,
)
from fuser.passes.heuristics.tiling import Dimension, Scheduler, Tiling, ladder, powers_of_two

MIN_SAMPLE_ROWS = 32
"""With fewer rows in a sample, its sums are nearly as large as what they add up."""

_COLUMN_REGISTERS = 96  # A thread has this many for its operands and accumulators.
# NVRTC takes these besides: once, and for each row that a thread has in hand.
_BASE_REGISTERS = 10
_ROW_REGISTERS = 8
_MAX_COLUMNS_PER_THREAD = 16
_MAX_ROWS_PER_THREAD = 4

_BLOCK_THREADS = 128
_ROW_THREADS = 384  # Above this, an SM holds only one block, which cannot overlap with another.
_MAX_ROW_THREADS = 512
_MANY_ROWS_PER_SM = 256
_OVERLAPPING_BLOCKS = 3  # This many full blocks on an SM hide each other's waits.
_LARGE_CLUSTER = 8
_LONG_ROW = 1024  # From this length on, rows of 16-bit elements are peeled.

# A cluster of more than two blocks must fit one group of SMs, so some SMs stay idle.
_SHARE_OF_SMS_IN_CLUSTERS = 7 / 8
_MIN_BLOCKS_PER_EMPTY_SLOT = 5  # The last wave may leave a sixth of all the slots empty.
_WEIGHT_SHARE_OF_SHARED = 1 / 4  # The L1 cache and the partial results need the rest.


class _Registers(NamedTuple):
    """What one vector of columns takes."""

    per_row: int
    for_all_rows: int


def inner_outer(problem: Problem) -> Tiling | None:
    """None if the rows are too long for a cluster's registers, or nearly so and odd."""
    rows = [axis for axis in problem.kept if axis in problem.flow.carried]
    samples = [axis for axis in problem.kept if axis not in rows]
    if len(rows) < len(problem.flow.carried):
        return None
    if samples and not problem.at_least(problem.extent(rows), MIN_SAMPLE_ROWS):
        return None
    if (row := _best_row(problem)) is None or row.vectorization.phase_period(samples) > 1:
        return None
    device, vectorization = problem.device, row.vectorization
    row_count = problem.extent(problem.kept)
    # Each block writes its columns' partial results, so with few rows the blocks are larger.
    is_tall = problem.at_least(row_count, device.sms * _MANY_ROWS_PER_SM)
    block_threads = min(_BLOCK_THREADS if is_tall else 2 * _BLOCK_THREADS, device.block_threads)
    rows_per_block = max(block_threads // row.threads, 1)
    threads = rows_per_block * row.threads
    spare_room = _vectors_per_thread(problem, vectorization) // row.unroll
    unroll = min(previous_power_of_two(spare_room), _MAX_ROWS_PER_THREAD)

    per_row, for_all_rows = _registers(problem, vectorization)
    registers = _BASE_REGISTERS + unroll * _ROW_REGISTERS
    registers += row.unroll * (unroll * per_row + for_all_rows)
    resident = max(min(device.sm_registers // registers, device.sm_threads) // threads, 1)
    clusters = device.sms * resident // row.cluster
    if row.cluster > 2:
        clusters = int(clusters * _SHARE_OF_SMS_IN_CLUSTERS)
    phases = vectorization.phase_period(rows)
    if phases > clusters and row.cluster > _LARGE_CLUSTER:
        return None  # A second read beats several waves.
    iterations = problem.extent(rows).ceil_div(phases * rows_per_block * unroll)
    outer = Dimension(
        rows,
        threads=rows_per_block,
        unroll=unroll,
        blocks=minimum(
            iterations, _blocks_per_share(phases * problem.extent(samples), max(clusters, 1))
        ),
        rest=Binding.SERIAL,
        phases=phases,
    )

    # Where the blocks hide each other's waits, a prefetch only gets in the way.
    has_waits = row.cluster > 1 or resident < _OVERLAPPING_BLOCKS or rows_per_block > 1
    has_whole_vectors = problem.itemsize * row.width >= ALIGNMENT
    # The weights of a peeled row would have to be shifted into phase at each use.
    weight_bytes = bytes_of(problem.weights) * row.width * row.unroll * threads
    weights_fit = resident * weight_bytes <= device.sm_shared * _WEIGHT_SHARE_OF_SHARED
    return Tiling(
        Scheduler.INNER_OUTER,
        outer,
        row,
        sharing=[Dimension(samples)] if samples else (),
        keep=Memory.REGISTERS if problem.walks_rows_again else None,
        occupancy=resident,
        prefetches=has_waits and (has_whole_vectors or row.threads > WARP),
        shares_weights=vectorization.is_peeled and weights_fit,
    )


def _best_row(problem: Problem) -> Dimension | None:
    """Long rows are peeled, for the sake of whole vectors."""
    columns, rows = problem.reduced, problem.kept
    has_narrow_elements = problem.itemsize < REGISTER_BYTES
    if not (has_narrow_elements and problem.at_least(problem.extent(columns), _LONG_ROW)):
        with problem.facts.trial() as asked:
            row = _row(problem, problem.column_vectorization(columns, rows))
        if row and row.cluster < _LARGE_CLUSTER:
            problem.facts.guard(*asked)
            return row
    return _row(problem, problem.column_vectorization(columns, rows, peel_below=ALIGNMENT))


def _blocks_per_share(shares: Expr, slots: int) -> ExprLike:
    """The fewest that nearly fill a whole number of waves, of `slots` blocks each."""
    if shares.constant is None:
        return maximum(as_expr(slots) // shares, 1)
    blocks = max(slots // shares.constant, 1)
    while True:
        launched = blocks * shares.constant
        empty = round_up(launched, slots) - launched
        if launched >= empty * _MIN_BLOCKS_PER_EMPTY_SLOT:
            return blocks
        blocks += 1


def _registers(problem: Problem, vectorization: Vectorization) -> _Registers:
    width = vectorization.width
    loads = sum(max(access.itemsize * width, REGISTER_BYTES) for access in problem.bulk_loads)
    flow = problem.flow
    along = (op for op in flow.ops if flow.is_plain_load(op) and flow.axes(op) >= flow.reduced)
    alike = (op for op in along if flow.axes(op).isdisjoint(flow.carried))
    weights = sum(max(bytes_of([op]) * width, REGISTER_BYTES) for op in alike)
    states = width * state_bytes_of(op for op in problem.flow.reductions if op.carried)
    address, predicate = 2, 1
    return _Registers(
        per_row=loads // REGISTER_BYTES + address,
        for_all_rows=(weights + states) // REGISTER_BYTES + predicate,
    )


def _vectors_per_thread(problem: Problem, vectorization: Vectorization) -> int:
    fitting = _COLUMN_REGISTERS // sum(_registers(problem, vectorization))
    return previous_power_of_two(min(fitting, _MAX_COLUMNS_PER_THREAD // vectorization.width))


def _row_buckets(device: DeviceSpec, unroll: int) -> list[int]:
    """The lengths of a row, in vectors. A cluster goes at the pace of its fullest block, so from
    four warps on, each bucket gives the blocks one warp more."""
    limit = min(_MAX_ROW_THREADS, device.block_threads) * device.cluster_blocks * unroll
    sizes = {vectors for vectors in ladder(limit) if vectors < 4 * WARP * unroll}
    for cluster in powers_of_two(device.cluster_blocks):
        max_threads = _MAX_ROW_THREADS if cluster == device.cluster_blocks else _ROW_THREADS
        sizes |= {threads * unroll * cluster for threads in range(4 * WARP, max_threads + 1, WARP)}
    return sorted(size for size in sizes if size <= limit)


def _row(problem: Problem, vectorization: Vectorization) -> Dimension | None:
    device = problem.device
    max_unroll = _vectors_per_thread(problem, vectorization)
    length = problem.vectors(problem.reduced, vectorization)
    vectors = problem.bucket(length, _row_buckets(device, max_unroll))
    if vectors is None:
        return None
    threads, cluster = ceil_div(vectors, max_unroll), 1
    while threads > min(_ROW_THREADS, device.block_threads) and cluster < device.cluster_blocks:
        threads, cluster = ceil_div(threads, 2), 2 * cluster
    if threads > WARP:
        threads = round_up(threads, WARP)
    else:
        # Part of a warp must be a power of two, and should be wide enough to read whole sectors.
        sector_threads = 8 if vectorization.width > 1 else 4
        evenly_busy = min(largest_power_of_two_dividing(vectors), sector_threads)
        threads = max(next_power_of_two(threads), evenly_busy)
    unroll = ceil_div(vectors, threads * cluster)
    return Dimension(
        problem.reduced, vectorization, threads=threads, unroll=unroll, cluster=cluster, rest=None
    )
