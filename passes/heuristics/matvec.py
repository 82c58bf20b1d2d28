"""Schedules a streamed product: on tensor cores if they help, and else with plain multiply-adds.

A thread loads each vector of the matrix once and uses it for all the rows. It also takes several
rows of the matrix, which share the prologue. If that has a reduction of its own, as a norm does,
each block repeats it while its part of the matrix is on the way to its registers.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from fuser.dialects.common.integers import ceil_div, previous_power_of_two, round_up
from fuser.dialects.fusion.ops import ElementwiseOp
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.passes.heuristics import columns
from fuser.passes.heuristics.mma import on_tensor_cores
from fuser.passes.heuristics.problem import Problem, Vectorization
from fuser.passes.heuristics.rows import spread_over_grid
from fuser.passes.heuristics.streamed import StreamedProduct
from fuser.passes.heuristics.tiling import Dimension, Scheduler, Tiling, powers_of_two

MAX_ROWS = 16
"""Beyond this many rows, arithmetic takes longer than any weights do."""

_HELD_BYTES = 128  # A thread has this much of the matrix in flight.
_MAX_ACCUMULATORS = 32
_MAX_SLOTS = 8
_MAX_SHARING = 8
_MAX_COLUMN_SHARING = 4  # Here each element of a vector has its own accumulators.
_BLOCK_THREADS = 128
_ROW_THREADS = 256
_MAX_ROW_THREADS = 512
_LINE_THREADS = 8  # The vectors of this many threads fill a 128-byte line.
# With this many threads for each SM, about twice the bytes are in flight that memory needs.
_BUSY_THREADS_PER_SM = 512
# The prologue may take this many instructions for each element of the matrix. A norm may take more,
# since it would else need a launch.
_MAX_PROLOGUE_SHARE = 1
_MAX_NORM_SHARE = 5
_LAUNCH_INSTRUCTIONS_PER_SM = 200_000  # These take about a microsecond.
_SMALL_ELEMENTS_PER_SM = 32768


def matvec(problem: Problem) -> Tiling | None:
    """None for any other kernel, and where the other factor is one plain row that is no wider."""
    product = StreamedProduct.of(problem)
    return _tiling(product) if product else None


def repeats_prologue(problem: Problem) -> bool:
    """Whether the kernel is a product whose other factor should rather be read from memory."""
    if not (product := StreamedProduct.of(problem)):
        return False
    if not (tiling := _tiling(product)):
        return product.prologue_instructions > 0
    return not tiling.keep and _is_too_dear(product, tiling, _MAX_PROLOGUE_SHARE)


def _tiling(product: StreamedProduct) -> Tiling | None:
    problem = product.problem
    if problem.paired and not (product.is_inner and len(problem.paired) == 1):
        return None
    if tiling := on_tensor_cores(product):
        return tiling
    rows = problem.bucket(problem.extent(product.row_axes), range(1, MAX_ROWS + 1))
    if rows is None or (packing := product.packing()) is None:
        return None
    rows = ceil_div(rows, ceil_div(rows, _MAX_SHARING if product.is_inner else _MAX_COLUMN_SHARING))
    sharing = [Dimension(product.row_axes, unroll=rows)] if product.row_axes else []
    sharing += *product.pairing, *packing
    matrix = problem.sharing_loads({axis for each in sharing for axis in each.axes}, rows)
    if problem.walks_rows_again:
        if not product.has_plain_weights:
            return None  # Decoding leaves no time for a norm, and tensor cores take none.
        tiling = (
            (_held if product.is_inner else _held_across)(matrix, product) if rows == 1 else None
        )
        if tiling and _is_too_dear(product, tiling, _MAX_NORM_SHARE):
            return None
    elif not product.is_inner:
        tiling = _across(matrix, product)
    elif sharing or _has_costly_row(product):
        tiling = _looped(matrix, product)
    return tiling and replace(tiling, sharing=sharing, is_unswitched=True)


def _is_too_dear(product: StreamedProduct, tiling: Tiling, most: int) -> bool:
    """Whether the prologue takes over `most` instructions for each element of the matrix, and in
    all takes longer than a launch."""
    problem = product.problem
    served = (tiling.outer if product.is_inner else tiling.inner).span * product.matrices
    rows = prod(each.span for each in tiling.sharing if each.axes == product.row_axes)
    share = rows * product.prologue_instructions / served
    launch = problem.device.sms * _LAUNCH_INSTRUCTIONS_PER_SM
    return share > most and problem.at_least(product.elements, int(launch / share))


def _has_costly_row(product: StreamedProduct) -> bool:
    """Whether the other factor would take longer than the matrix, were it read for each row."""
    problem, prologue = product.problem, product.prologue
    is_wider = any(a.op in prologue and a.itemsize > problem.itemsize for a in problem.accesses)
    return is_wider or any(isinstance(op, ElementwiseOp) for op in prologue)


def _slots(matrix: Problem, vectorization: Vectorization) -> int:
    """How many vectors of each matrix a thread has in flight."""
    size = matrix.loaded_bytes(vectorization) << len(matrix.paired)
    return min(previous_power_of_two(_HELD_BYTES // size), _MAX_SLOTS)


def _rows_per_thread(matrix: Problem, most: int, row_threads: int) -> int:
    """Fewer than `most` if the device would else stay partly idle."""
    busy = matrix.device.sms * min(_BUSY_THREADS_PER_SM, matrix.device.sm_threads)
    plenty = matrix.extent(matrix.kept) * row_threads
    return next((n for n in powers_of_two(most)[::-1] if matrix.at_least(plenty, n * busy)), 1)


def _held_across(matrix: Problem, product: StreamedProduct) -> Tiling | None:
    """The threads of a block hold whole columns of the matrix. A cluster may, if that is small."""
    tiling = columns.columns(matrix)
    is_held = tiling.keep and (tiling.outer.cluster == 1 or _is_small(product))
    return replace(tiling, keeps_weights=True) if is_held else None


def _is_small(product: StreamedProduct) -> bool:
    problem = product.problem
    return not problem.at_least(product.elements, problem.device.sms * _SMALL_ELEMENTS_PER_SM)


def _held(matrix: Problem, product: StreamedProduct) -> Tiling | None:
    """The threads of a block hold whole rows of the matrix, if at least two fit."""
    device = matrix.device
    vectorization = matrix.vectorization(matrix.reduced)
    slots, matrices = _slots(matrix, vectorization), product.matrices
    least_rows = ceil_div(2, matrices)
    most_unroll = slots // least_rows
    length = matrix.vectors(matrix.reduced, vectorization)
    most_threads = min(_MAX_ROW_THREADS, device.block_threads)
    if not most_unroll or matrix.bucket(length, [most_threads * most_unroll]) is None:
        return None
    vectors = matrix.bound(length)
    unroll = ceil_div(vectors, min(_ROW_THREADS, most_threads))
    if unroll > most_unroll // 2:
        unroll = ceil_div(vectors, most_threads)
    threads = round_up(ceil_div(vectors, unroll), WARP)
    rows = max(_rows_per_thread(matrix, slots // unroll, threads), least_rows)
    teams = max(min(_BLOCK_THREADS, most_threads) // threads, 1)
    return Tiling(
        Scheduler.INNER_PERSISTENT,
        Dimension(matrix.kept, threads=teams, unroll=rows),
        Dimension(matrix.reduced, vectorization, threads=threads, unroll=unroll, rest=None),
        keep=Memory.REGISTERS,
        keeps_weights=True,
    )


def _across(matrix: Problem, product: StreamedProduct) -> Tiling:
    """Threads own columns of the matrix. A small one is cut finer than other sums of columns are,
    since each iteration of a block's loop is a wait for memory."""
    is_small = _is_small(product)
    tiling = columns.columns(matrix, min_iterations=2) if is_small else columns.columns(matrix)
    return replace(tiling, occupancy=0) if matrix.sharing_rows > 1 else tiling


def _looped(matrix: Problem, product: StreamedProduct) -> Tiling:
    """Threads walk along the rows of the matrix. The more rows share it, the fewer threads take
    one of its rows, since each has more sums to exchange at the end."""
    device = matrix.device
    vectorization = matrix.vectorization(matrix.reduced)
    slots, length = _slots(matrix, vectorization), matrix.vectors(matrix.reduced, vectorization)
    widths = powers_of_two(min(_ROW_THREADS, device.block_threads))
    widest = matrix.bucket(length, widths) or widths[-1]
    accumulators = matrix.sharing_rows * product.matrices
    most_rows = min(slots, previous_power_of_two(_MAX_ACCUMULATORS // accumulators))
    rows = _rows_per_thread(matrix, most_rows, widest)
    unroll = matrix.bucket(length // widest, powers_of_two(slots // rows)) or slots // rows

    def has_few_iterations(threads: int) -> bool:
        """Whether a thread's shuffles would take long beside its loop."""
        return not matrix.at_least(length, threads * unroll * 2 * matrix.sharing_rows)

    def fills_device(threads: int) -> bool:
        return rows > 1 and _rows_per_thread(matrix, rows, threads) == rows

    threads = widest
    while threads > _LINE_THREADS and has_few_iterations(threads) and fills_device(threads // 2):
        threads //= 2
    teams = max(min(_BLOCK_THREADS, device.block_threads) // threads, 1)
    row = Dimension(
        matrix.reduced, vectorization, threads=threads, unroll=unroll, rest=Binding.SERIAL
    )
    row = spread_over_grid(matrix, row) if rows == 1 else row
    outer = Dimension(matrix.kept, threads=teams, unroll=rows)
    return Tiling(Scheduler.INNER_REDUCTION, outer, row)
