"""Kernels that reduce along the rows and along the columns, as the backward of a norm does.

Just enough blocks to fill the device loop over the rows. Each thread owns the same columns in every
row, and carries their partial results in registers.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.dialects.common.expr import minimum
from fuser.dialects.common.tensor import ALIGNMENT
from fuser.dialects.sched.device import WARP, DeviceSpec
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.passes.heuristics.problem import Packing, Problem, bytes_of
from fuser.passes.heuristics.tiling import (
    Side,
    Tiling,
    ladder,
    power_of_two_above,
    power_of_two_below,
    powers_of_two,
)

_COLUMN_REGISTERS = 96  # for a thread's operands and accumulators
_BASE_REGISTERS, _ROW_REGISTERS = 10, 8  # what NVRTC takes besides, once and for each row in hand
_MAX_COLUMNS = 16
_BLOCK = 128
_TALL_ROWS = 256  # for each SM
_ROW_THREADS = 384  # above this, an SM holds only one block, which cannot overlap with another
_MAX_ROW_THREADS = 512
_LARGE_CLUSTER = 8
_LONG_ROW = 1024  # of 16-bit elements


def inner_outer(problem: Problem) -> Tiling | None:
    """None if the rows are too long for a cluster's registers, or nearly so and odd."""
    side = _best_row(problem)
    if side is None or problem.flow.carried != set(problem.kept):
        return None
    device, packing = problem.device, side.packing
    # Each block writes its columns' partial results, which counts where it gets only a few rows.
    is_tall = problem.at_least(problem.extent(problem.kept), device.sms * _TALL_ROWS)
    per_block = max(min(_BLOCK if is_tall else 2 * _BLOCK, device.block_threads) // side.threads, 1)
    unroll = min(power_of_two_below(_packs_per_thread(problem, packing) // side.unroll), 4)
    loads, fixed = _registers(problem, packing)
    registers = _BASE_REGISTERS + unroll * _ROW_REGISTERS + side.unroll * (unroll * loads + fixed)
    threads = per_block * side.threads
    resident = max(min(device.sm_registers // registers, device.sm_threads) // threads, 1)
    clusters = device.sms * resident // side.cluster
    if side.cluster > 2:  # a cluster must fit one group of SMs, so some places stay empty
        clusters = clusters * 7 // 8
    phases = packing.phases_along(problem.kept)
    turns = problem.extent(problem.kept).ceil_div(phases * per_block * unroll)
    if phases > clusters and side.cluster > _LARGE_CLUSTER:  # a second read beats several waves
        return None
    blocks = minimum(turns, _blocks_for_each(phases, max(clusters, 1)))
    outer = Side(problem.kept, Packing(), per_block, unroll, 1, blocks, Binding.SERIAL, phases)
    keep = Memory.REGISTERS if problem.walks_rows_again else None
    # Three full blocks on an SM hide each other's waits, and a prefetch then only gets in the way.
    has_gaps = side.cluster > 1 or resident < 3 or per_block > 1
    is_whole = problem.itemsize * packing.width >= ALIGNMENT
    prefetches = has_gaps and (is_whole or side.threads > WARP)
    # The weights of a peeled row would have to be shifted into phase at each use.
    weight_bytes = bytes_of(problem.weights) * packing.width * side.unroll * threads
    shares = packing.phase is not None and resident * weight_bytes <= device.sm_shared // 4
    tiling = Tiling("inner_outer", outer, side, keep, resident)
    return replace(tiling, prefetches=prefetches, shares_weights=shares)


def _best_row(problem: Problem) -> Side | None:
    columns, rows = problem.reduced, problem.kept
    side = _row(problem, problem.column_packing(columns, rows))
    is_long = problem.itemsize < 4 and problem.at_least(problem.extent(columns), _LONG_ROW)
    if side is None or side.cluster >= _LARGE_CLUSTER or is_long:  # peel, for whole packs
        return _row(problem, problem.column_packing(columns, rows, peel_below=ALIGNMENT))
    return side


def _blocks_for_each(phases: int, places: int) -> int:
    """Enough to leave at most a sixth of the places empty, in as few waves as that takes."""
    blocks = max(places // phases, 1)
    while 5 * (-blocks * phases % places) > blocks * phases:
        blocks += 1
    return blocks


def _registers(problem: Problem, packing: Packing) -> tuple[int, int]:
    """For one pack: those that each row needs, and those that all rows share."""
    flow, width = problem.flow, packing.width
    streams = sum(max(access.itemsize * width, 4) for access in problem.streamed_loads)
    shared = sum(max(bytes_of([op]) * width, 4) for op in problem.weights)
    states = sum(op.state_size * op.dtype.itemsize for op in flow.reductions if op.carried)
    return streams // 4 + 2, (shared + states * width) // 4 + 1  # with an address and a predicate


def _packs_per_thread(problem: Problem, packing: Packing) -> int:
    fit = _COLUMN_REGISTERS // sum(_registers(problem, packing))
    return power_of_two_below(min(fit, _MAX_COLUMNS // packing.width))


def _sizes(device: DeviceSpec, unroll: int) -> list[int]:
    """Of a row, in packs. A cluster goes at the pace of its fullest block, so from four warps on,
    each size gives the blocks one warp more."""
    limit = min(_MAX_ROW_THREADS, device.block_threads) * device.cluster_blocks * unroll
    sizes = {packs for packs in ladder(limit) if packs < 4 * WARP * unroll}
    for cluster in powers_of_two(device.cluster_blocks):
        most = _MAX_ROW_THREADS if cluster == device.cluster_blocks else _ROW_THREADS
        sizes |= {threads * unroll * cluster for threads in range(4 * WARP, most + 1, WARP)}
    return sorted(size for size in sizes if size <= limit)


def _row(problem: Problem, packing: Packing) -> Side | None:
    device, unroll = problem.device, _packs_per_thread(problem, packing)
    packs = problem.facts.bucket(problem.packs(problem.reduced, packing), _sizes(device, unroll))
    if packs is None:
        return None
    threads, cluster = -(-packs // unroll), 1
    while threads > min(_ROW_THREADS, device.block_threads) and cluster < device.cluster_blocks:
        threads, cluster = -(-threads // 2), 2 * cluster
    if threads > WARP:
        threads = -(-threads // WARP) * WARP
    else:  # a power of two, and wide enough for a warp to read whole sectors
        threads = max(
            power_of_two_above(threads), min(packs & -packs, 8 if packing.width > 1 else 4)
        )
    unroll = -(-packs // (threads * cluster))
    return Side(problem.reduced, packing, threads, unroll, cluster, rest=None)
