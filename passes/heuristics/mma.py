"""Products with few rows on tensor cores, which still read each weight once, into registers.

The quads of a warp take rows of the weights, and its lanes the rows of the other factor. The warps
of a block, and then the blocks of a cluster, share out the sum until the device is full.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.dialects.common.expr import Expr, as_expr
from fuser.dialects.common.integers import ceil_div, previous_power_of_two
from fuser.dialects.sched.dataflow import producer
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.mma import LANE_DEPTH, LANES, PAIR, QUADS, factor_dtype
from fuser.dialects.sched.schedule import Binding
from fuser.passes.heuristics.problem import Problem, Vectorization
from fuser.passes.heuristics.streamed import StreamedProduct
from fuser.passes.heuristics.tiling import Digit, Dimension, Mma, Scheduler, Tiling

MAX_ROWS = 64
MIN_DEPTH = 256
"""A shorter sum would leave most of a warp's loads unused."""

_COLUMNS = LANES * PAIR
BY_QUAD = Digit("quad", QUADS, Binding.THREAD)
BY_LANE = Digit("lane", LANES, Binding.THREAD)
BY_DEPTH = Digit("depth", LANES, Binding.UNROLL)
BY_PAIR = Digit("pair", PAIR, Binding.UNROLL)

_VECTORS_IN_FLIGHT = 8
_WARPS_PER_SM = 8  # Twice as many would need a second wave.
_LIGHT_WARPS_PER_SM = 12
_MIN_WARPS = 4
_MAX_WARPS = 8
_MAX_CLUSTER = 8
_MAX_SUMS = 32  # Each takes a register, and a slot of shared memory for each warp.
_MAX_TILES = 16  # Those of the other factor, for all sums. Further blocks take any more.
_LONG_ROWS_PER_SM = 64
_SM_THREADS = 512  # These have 128 registers each.
_MOST_SM_THREADS = 896  # These have 72.


def on_tensor_cores(product: StreamedProduct) -> Tiling | None:
    """None if they cannot take the factors. One row of plain weights does not need them."""
    problem, sums, rows = product.problem, product.sums, product.row_axes
    is_needed = rows or not product.has_plain_weights
    if problem.walks_rows_again or not (is_needed and all(map(factor_dtype, sums))):
        return None
    across = _axes_across(product)
    if not across or problem.innermost not in (*problem.reduced, across[-1]):
        return None
    if not problem.at_least(problem.extent(problem.reduced), MIN_DEPTH):
        return None
    count = problem.bucket(problem.extent(rows), range(_COLUMNS, MAX_ROWS + 1, _COLUMNS))
    if count is None or (packing := product.packing()) is None:
        return None
    unrolled = [*product.pairing, *packing]
    matrix = problem.sharing_loads({*rows, *(each.axes[0] for each in unrolled)}, count)
    # With no rows to take, the lanes run along the sum themselves.
    depth, columns = (BY_DEPTH, (BY_LANE.name, BY_PAIR.name)) if rows else (BY_LANE, ())
    tiles = min(count // _COLUMNS, max(_MAX_TILES // len(sums), 1))
    tiling = (_along if product.is_inner else _across)(matrix, product, across, depth, tiles)
    tokens = Dimension(rows, fragment=[BY_PAIR, BY_LANE], unroll=tiles)
    batches = Dimension([axis for axis in matrix.kept if axis not in across])
    mmas = [Mma(op, depth.name, columns) for op in sums]
    return replace(tiling, sharing=[tokens, batches, *unrolled], mmas=mmas)


def _axes_across(product: StreamedProduct) -> list[str]:
    """The kept axes that only the weights have, if each factor keeps to its own side."""
    flow, rows = product.problem.flow, set(product.row_axes)
    factors = [producer(v) for op in product.sums for v in producer(op.operands[0]).operands]
    others = [flow.axes(op) for op in factors if op in product.prologue]
    weights = [flow.axes(op) for op in factors if op not in product.prologue]
    across = product.matrix_axes.difference(*others)
    is_apart = all(axes >= across and axes.isdisjoint(rows) for axes in weights)
    is_whole = len(weights) == len(others) and all(axes >= rows for axes in others)
    paired = set(product.problem.paired)
    if not (is_apart and is_whole and paired <= across):
        return []
    return [axis for axis in product.problem.kept if axis in across - paired]


def _along(
    matrix: Problem, product: StreamedProduct, across: list[str], depth: Digit, tiles: int
) -> Tiling:
    """The vectors run along the sum. A warp takes a few hundred bytes of each row at once."""
    vectorization, device = matrix.vectorization(matrix.reduced), matrix.device
    own, steps = _loads(matrix, product, tiles)
    least_steps = ceil_div(LANE_DEPTH, vectorization.width)
    weights = Dimension(across, fragment=[BY_QUAD], unroll=own >> len(matrix.paired))
    summed = Dimension(matrix.reduced, vectorization, fragment=[depth], is_blocked=True)
    summed = replace(summed, unroll=max(steps, least_steps))
    # A second wave that is mostly empty costs more than half the loads in flight do.
    if product.has_plain_weights:
        may_halve = steps // 2 >= max(least_steps, 2)
        warps = _LIGHT_WARPS_PER_SM if may_halve else _WARPS_PER_SM
    else:
        may_halve = steps // 2 >= least_steps and tiles == 1 and not product.is_packed
        warps = _WARPS_PER_SM
    summed = _shared_out(matrix, weights, summed, warps)
    threads = _sm_threads(2 * tiles * len(product.sums) if product.is_packed else tiles)
    if may_halve:
        waves = [device.sms * threads, device.sms * _MOST_SM_THREADS]
        if matrix.bucket(_blocks(matrix, weights) * summed.threads * WARP, waves) == waves[1]:
            summed, threads = replace(summed, unroll=steps // 2), _MOST_SM_THREADS
    occupancy = _occupancy(matrix, summed, threads)
    return Tiling(Scheduler.INNER_REDUCTION, weights, summed, occupancy=occupancy)


def _loads(matrix: Problem, product: StreamedProduct, tiles: int) -> tuple[int, int]:
    """How many rows of each matrix a thread loads at once, and how many vectors of each row."""
    sums, rows = len(product.sums), PAIR
    is_crowded = tiles > 2 or product.is_packed  # The other factor takes most of the registers.
    # That is read again for each tile of the weights, so it should have the fewer bytes.
    if sums == 1 and (is_crowded or tiles > matrix.itemsize):
        is_long = matrix.at_least(
            product.problem.extent(sorted(product.matrix_axes)),
            matrix.device.sms * _LONG_ROWS_PER_SM,
        )
        rows *= 2 if is_long else 1
    if is_crowded:
        return rows, 1 if tiles > 4 else 2
    return rows, max(_VECTORS_IN_FLIGHT // (rows * sums), 2)


def _across(
    matrix: Problem, product: StreamedProduct, across: list[str], depth: Digit, tiles: int
) -> Tiling:
    """The vectors run across the sums, so a quad takes as many rows as a vector has elements."""
    vectorization = matrix.vectorization(across)
    width = min(vectorization.width, max(_MAX_SUMS // (PAIR * tiles * len(product.sums)), PAIR))
    weights = Dimension(across, Vectorization(previous_power_of_two(width)), fragment=[BY_QUAD])
    # Neighbouring steps share the scale of their group.
    summed = Dimension(matrix.reduced, fragment=[depth], unroll=_VECTORS_IN_FLIGHT, is_blocked=True)
    summed = _shared_out(matrix, weights, summed, _WARPS_PER_SM)
    occupancy = _occupancy(matrix, summed, _sm_threads(tiles))
    return Tiling(Scheduler.OUTER_REDUCTION, summed, weights, occupancy=occupancy)


def _blocks(matrix: Problem, weights: Dimension) -> Expr:
    return matrix.extent(matrix.kept).ceil_div(weights.span)


def _sm_threads(tiles: int) -> int:
    """With many tiles of the other factor, fewer threads leave each more registers."""
    return _SM_THREADS * (4 if tiles < 4 else 3 if tiles == 4 else 2) // 4


def _occupancy(matrix: Problem, summed: Dimension, sm_threads: int) -> int:
    """Without this limit, the CUDA compiler saves registers and issues the loads one by one."""
    return max(min(sm_threads, matrix.device.sm_threads) // (summed.threads * WARP), 1)


def _shared_out(matrix: Problem, weights: Dimension, summed: Dimension, sm_warps: int) -> Dimension:
    """A cluster costs about a microsecond, so only blocks that would leave SMs idle form one. If
    even that is too few, the sum spans the grid."""
    device, blocks = matrix.device, _blocks(matrix, weights)
    steps = matrix.extent(matrix.reduced).ceil_div(summed.span)
    most_warps, warps, parts = min(_MAX_WARPS, device.block_threads // WARP), 1, 1
    while 2 * warps <= most_warps and matrix.at_least(steps, 2 * warps):
        if warps >= _MIN_WARPS and matrix.at_least(blocks * warps, device.sms * sm_warps):
            break
        warps *= 2
    busy = max(device.sms * 3 // 4, 1)
    while matrix.at_least(steps, 2 * parts * warps) and not matrix.at_least(blocks * parts, busy):
        parts *= 2
    summed = replace(summed, threads=warps, rest=Binding.SERIAL)
    largest = min(_MAX_CLUSTER, device.cluster_blocks)
    if parts <= largest or matrix.paired:
        return replace(summed, cluster=min(parts, largest))
    return replace(summed, blocks=as_expr(parts))
