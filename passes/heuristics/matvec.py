"""Kernels that multiply a matrix by a few rows, and so are bound by the bytes of that matrix.

A thread loads each vector of the matrix once and uses it for all the rows. It also takes several
rows of the matrix, which share what it loads and computes of the other factor, the *prologue*. If
that has a reduction of its own, as a norm does, each block repeats it while its part of the matrix
is on the way to its registers.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from math import prod

from xdsl.ir import Operation

from fuser.dialects.common.expr import Expr
from fuser.dialects.common.integers import ceil_div, previous_power_of_two, round_up
from fuser.dialects.fusion.ops import ELEMENTWISE_OPS, CastOp, ElementwiseOp
from fuser.dialects.sched.body import LoadOp, ReduceOp
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.schedule import Binding, EarlyFetchOp, Memory
from fuser.passes.heuristics import columns
from fuser.passes.heuristics.problem import Problem, Vectorization
from fuser.passes.heuristics.rows import spread_over_grid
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
_WAVE_THREADS_PER_SM = 1024
# The prologue may take this many instructions for each element of the matrix. A norm may take more,
# since it would else need a launch.
_MAX_PROLOGUE_SHARE = 1
_MAX_NORM_SHARE = 5
_LAUNCH_INSTRUCTIONS_PER_SM = 200_000  # These take about a microsecond.
_DEAR_INSTRUCTIONS = 12
_SMALL_ELEMENTS_PER_SM = 32768


def matvec(problem: Problem) -> Tiling | None:
    """None for any other kernel, and where the other factor is one plain row that is no wider."""
    if not is_product(problem):
        return None
    is_inner = problem.innermost in problem.reduced
    sharing = _sharing(problem, _MAX_SHARING if is_inner else _MAX_COLUMN_SHARING)
    if sharing is None:
        return None
    rows = _rows(problem, sharing)
    matrix = problem.sharing_loads({axis for each in sharing for axis in each.axes}, rows)
    if problem.walks_rows_again:
        tiling = _held(matrix) if is_inner and rows == 1 else None
        if tiling and _prologue_share(problem, tiling) > _MAX_NORM_SHARE:
            return None
    elif not is_inner:
        tiling = _across(matrix)
    else:
        tiling = _looped(matrix) if sharing or _has_costly_row(matrix) else None
    return tiling and replace(tiling, sharing=sharing, is_unswitched=True)


def repeats_prologue(problem: Problem) -> bool:
    """Whether the kernel is a product whose other factor should rather be read from memory."""
    if not is_product(problem):
        return False
    tiling = matvec(problem)
    if tiling is None:
        return any(map(_instructions, _prologue(problem)))
    share = _prologue_share(problem, tiling)
    if tiling.keep or share <= _MAX_PROLOGUE_SHARE:
        return False
    launch = problem.device.sms * _LAUNCH_INSTRUCTIONS_PER_SM
    return problem.at_least(_elements(problem), int(launch / share))


def early_fetches(problem: Problem, tiling: Tiling) -> list[Operation]:
    """The first wave of a product's blocks keeps memory busy while the previous kernel ends."""
    device, loads = problem.device, [access.op for access in problem.bulk_loads]
    if not (is_product(problem) and device.has_dependent_launch):
        return []
    wave = device.sms * ceil_div(min(_WAVE_THREADS_PER_SM, device.sm_threads), tiling.threads)
    values = [op.results[0] for op in loads if problem.flow.is_plain_load(op)]
    return [EarlyFetchOp.of(values, blocks=wave)] if values else []


def is_product(problem: Problem) -> bool:
    """Whether the kernel walks its rows only for products, and for the norm of their factor."""
    flow, sums = problem.flow, _sums(problem)
    if not sums or flow.carried or flow.is_ordered:
        return False
    if problem.has_bulk_stores or not _matrix_axes(problem):
        return False
    prologue, last = _prologue(problem), flow.row_stages[-1]
    others = (op for op in flow.row_sinks if op not in sums)
    return (
        len({access.axes for access in problem.bulk_loads}) == 1
        and all(flow.stage[op] == last and _multiplies(op, prologue, problem) for op in sums)
        and all(
            isinstance(op, ReduceOp) and flow.stage[op] < last and op in prologue for op in others
        )
    )


def _multiplies(op: ReduceOp, prologue: Container[Operation], problem: Problem) -> bool:
    """Whether `op` sums a value of the prologue times an element of a matrix. With one row, a
    matrix that is computed from several tensors is rather a gradient, and an ordinary reduction."""
    term = op.operands[0].owner
    if op.kind.data != "sum" or not isinstance(term, ELEMENTWISE_OPS["mul"]):
        return False
    needed = problem.flow.needed_for([op])
    tensors = {access.op.buffer for access in problem.bulk_loads if access.op in needed}
    is_matrix = len(tensors) == 1 or not _matrix_axes(problem).issuperset(problem.kept)
    return is_matrix and any(factor.owner in prologue for factor in term.operands)


def _sums(problem: Problem) -> list[ReduceOp]:
    return [op for op in problem.flow.reductions if problem.flow.domain[op] == problem.flow.space]


def _matrix_axes(problem: Problem) -> frozenset[str]:
    """Those that run across the rows of the matrix."""
    return problem.bulk_accesses[0].axes.intersection(problem.kept)


def _prologue(problem: Problem) -> list[Operation]:
    """The ops that run along a row of the matrix, and are the same for several of its rows."""
    flow, across = problem.flow, _matrix_axes(problem)
    return [op for op in flow.ops if flow.domain[op] & flow.reduced and across - flow.domain[op]]


def _instructions(op: Operation) -> int:
    if isinstance(op, ElementwiseOp) and op.ROW.name not in ("add", "sub", "mul", "neg"):
        return _DEAR_INSTRUCTIONS
    if isinstance(op, CastOp):
        return int(not isinstance(op.input.owner, LoadOp))  # any factor is widened
    return int(isinstance(op, ElementwiseOp | ReduceOp))


def _prologue_share(problem: Problem, tiling: Tiling) -> float:
    """The prologue's instructions for each element of the matrix."""
    is_inner = problem.innermost in problem.reduced
    served = tiling.outer.unroll * len(_sums(problem)) if is_inner else tiling.inner.width
    return _rows(problem, tiling.sharing) * sum(map(_instructions, _prologue(problem))) / served


def _has_costly_row(problem: Problem) -> bool:
    """Whether the other factor would take longer than the matrix, were it read for each row."""
    prologue = _prologue(problem)
    is_wider = any(a.op in prologue and a.itemsize > problem.itemsize for a in problem.accesses)
    return is_wider or any(isinstance(op, ElementwiseOp) for op in prologue)


def _sharing(problem: Problem, most: int) -> list[Dimension] | None:
    """The axes that the matrix lacks, unrolled. None if they are too long."""
    dimensions = []
    if rows := [axis for axis in problem.kept if axis not in _matrix_axes(problem)]:
        count = problem.bucket(problem.extent(rows), range(1, MAX_ROWS + 1))
        if count is None:
            return None
        dimensions.append(Dimension(rows, unroll=ceil_div(count, ceil_div(count, most))))
    # Packed weights lack the axis that counts the values in one word.
    addressed = {name for access in problem.bulk_loads for name in access.address.names}
    for axis in (axis for axis in problem.reduced if axis not in addressed):
        count = problem.bucket(problem.axes[axis], range(1, MAX_ROWS + 1))
        if count is None:
            return None
        dimensions.append(Dimension([axis], unroll=count, rest=None))
    return dimensions


def _rows(problem: Problem, sharing: Sequence[Dimension]) -> int:
    return prod(each.unroll for each in sharing if each.axes[0] in problem.kept)


def _elements(problem: Problem) -> Expr:
    """Those of one matrix."""
    return problem.extent(list(problem.bulk_accesses[0].axes))


def _slots(matrix: Problem, vectorization: Vectorization) -> int:
    """How many vectors of each matrix a thread has in flight."""
    return min(previous_power_of_two(_HELD_BYTES // matrix.loaded_bytes(vectorization)), _MAX_SLOTS)


def _rows_per_thread(matrix: Problem, most: int, row_threads: int) -> int:
    """Fewer than `most` if the device would else stay partly idle."""
    busy = matrix.device.sms * min(_BUSY_THREADS_PER_SM, matrix.device.sm_threads)
    plenty = matrix.extent(matrix.kept) * row_threads
    return next((n for n in powers_of_two(most)[::-1] if matrix.at_least(plenty, n * busy)), 1)


def _held(matrix: Problem) -> Tiling | None:
    """The threads of a block hold whole rows of the matrix, if at least two fit."""
    device = matrix.device
    vectorization = matrix.vectorization(matrix.reduced)
    slots, matrices = _slots(matrix, vectorization), len(_sums(matrix))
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


def _across(matrix: Problem) -> Tiling:
    """Threads own columns of the matrix. A small one is cut finer than other sums of columns are,
    since each iteration of a block's loop is a wait for memory."""
    is_small = not matrix.at_least(_elements(matrix), matrix.device.sms * _SMALL_ELEMENTS_PER_SM)
    tiling = columns.columns(matrix, min_iterations=2) if is_small else columns.columns(matrix)
    return replace(tiling, occupancy=0) if matrix.sharing_rows > 1 else tiling


def _looped(matrix: Problem) -> Tiling:
    """Threads walk along the rows of the matrix. The more rows share it, the fewer threads take
    one of its rows, since each has more sums to exchange at the end."""
    device = matrix.device
    vectorization = matrix.vectorization(matrix.reduced)
    slots, length = _slots(matrix, vectorization), matrix.vectors(matrix.reduced, vectorization)
    widths = powers_of_two(min(_ROW_THREADS, device.block_threads))
    widest = matrix.bucket(length, widths) or widths[-1]
    accumulators = matrix.sharing_rows * len(_sums(matrix))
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
