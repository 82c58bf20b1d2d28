"""Kernels that reduce along the innermost axis.

A row gets as many threads as leave each a few packs: part of a warp, or a block. If a later stage
walks the row again, the packs wait in registers or, for longer rows, in the shared memory of a
cluster. Rows too long even for that are read again, and rows too few to fill the device are spread
over the grid.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.dialects.common.expr import minimum
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.passes.heuristics.buffered import short_rows
from fuser.passes.heuristics.problem import Packing, Problem, bytes_of
from fuser.passes.heuristics.tiling import (
    Side,
    Tiling,
    fine_ladder,
    ladder,
    power_of_two_above,
    power_of_two_below,
)

_BLOCK = 128  # small blocks finish at different times, so loads and stores overlap
_ROW_THREADS = 256
_MAX_ROW_THREADS = 512  # so that an SM holds a second row, which loads while the first reduces
_BYTES_IN_FLIGHT = 64
_HELD_BYTES = 128  # 32 registers; with twice that in all, an SM still runs 1,024 threads
_MAX_UNROLL = 8
_BLOCKS_PER_SM = 6  # for rows in shared memory: enough that some are always loading
_LINE_THREADS = 8  # packs to a 128-byte line
_PEEL_FROM = 8  # packs; shorter rows have as many elements in their ends as in their body


def rows(problem: Problem) -> Tiling:
    if tiling := short_rows(problem):
        return tiling
    packing = problem.packing(problem.reduced, _PEEL_FROM)
    if side := _in_registers(problem, packing):
        per_block = max(min(_BLOCK, problem.device.block_threads) // side.threads, 1)
        outer = Side(problem.kept, threads=per_block, unroll=_rows_per_thread(problem, side))
        if not problem.walks_rows_again:
            return Tiling("inner_reduction", outer, side)
        # Left alone, the CUDA compiler spends registers on long rows until few blocks fit.
        blocks = problem.device.sm_registers // (side.threads * _HELD_BYTES // 2)
        occupancy = blocks if side.threads >= _ROW_THREADS else 0
        tiling = Tiling("inner_persistent", outer, side, Memory.REGISTERS, occupancy)
        is_light = (side.unroll * packing.width) * bytes_of(problem.late_loads) <= _HELD_BYTES // 2
        return replace(tiling, keeps_weights=is_light and problem.has_few_rows())
    if not problem.walks_rows_again:
        return Tiling("inner_reduction", Side(problem.kept), _looped(problem, packing))
    if side := _in_shared(problem, packing):
        return Tiling("inner_persistent", Side(problem.kept), side, Memory.SHARED)
    # With few rows under way at once, the second read may find them in the L2 cache.
    threads = min(_MAX_ROW_THREADS, problem.device.block_threads)
    side = replace(
        _looped(problem, packing), threads=threads, cluster=problem.device.cluster_blocks
    )
    return Tiling("inner_reread", Side(problem.kept), side)


def fills_device(problem: Problem) -> bool:
    if not problem.walks_rows_again:
        return True
    device = problem.device
    if len(problem.reduced) > 1 and not problem.is_brief() and not holds_rows(problem):
        is_packed = problem.packing(problem.reduced, _PEEL_FROM).width > 1
        if not is_packed:  # after a cut, at least the second walk can take whole packs
            return False
    # One cluster takes this much in the time of the launches that a cut would add.
    quick = device.cluster_blocks * min(_MAX_ROW_THREADS, device.block_threads) * _HELD_BYTES
    row_bytes = problem.extent(problem.reduced) * problem.loaded_bytes(Packing())
    if not problem.at_least(row_bytes, quick + 1):
        return True
    return problem.at_least(problem.extent(problem.kept) * device.cluster_blocks, device.sms // 2)


def holds_rows(problem: Problem) -> bool:
    """Whether a row would stay on the chip, so that walking it once more costs no read."""
    packing = problem.packing(problem.reduced, _PEEL_FROM)
    is_short = _in_registers(problem, packing) is not None
    return is_short or (problem.walks_rows_again and _in_shared(problem, packing) is not None)


def _in_registers(problem: Problem, packing: Packing) -> Side | None:
    """A tiling that gives each pack of a row its own slot, if the row is short enough."""
    device, loaded = problem.device, problem.loaded_bytes(packing)
    per_pack = max(bytes_of(problem.row_values) * packing.width, loaded, 4)
    most = min(power_of_two_below(_HELD_BYTES // per_pack), _MAX_UNROLL)
    limit = min(_MAX_ROW_THREADS if problem.walks_rows_again else _BLOCK, device.block_threads)
    packs = problem.facts.bucket(problem.packs(problem.reduced, packing), ladder(limit * most))
    if packs is None:
        return None
    wanted = min(power_of_two_below(_BYTES_IN_FLIGHT // loaded), most)
    if problem.has_few_rows() and packs >= 2 * WARP:  # more threads make a shorter wait
        unroll = power_of_two_below(2 * (packs - 1) // limit)
        return Side(problem.reduced, packing, packs // unroll, unroll, rest=None)
    # The most that divide the bucket, but enough for a warp to read whole lines. Peeled rows are
    # not in line anyway, and have too many instructions to afford idle threads.
    least = _LINE_THREADS if packing.phase is None else _LINE_THREADS // 2
    threads = max(packs & -packs, min(power_of_two_above(packs), least))
    while threads > _LINE_THREADS and packs // threads * 2 <= wanted:
        threads //= 2
    while threads > _ROW_THREADS and packs // threads * 2 <= most:
        threads //= 2
    threads = min(threads * 4 if packs // threads > most else threads, device.block_threads)
    return Side(problem.reduced, packing, threads, -(-packs // threads), rest=None)


def _rows_per_thread(problem: Problem, side: Side) -> int:
    if side.threads > WARP or problem.has_few_rows():
        return 1
    in_flight = side.unroll * problem.loaded_bytes(side.packing)
    return min(power_of_two_below(_BYTES_IN_FLIGHT // 2 // in_flight), 4)


def _in_shared(problem: Problem, packing: Packing) -> Side | None:
    device = problem.device
    pack_bytes = bytes_of(problem.row_loads) * packing.width
    if packing.width == 1 or not pack_bytes:  # only packs can be copied past the registers
        return None
    room = min(device.sm_shared // 2, device.block_shared) * 15 // 16 // pack_bytes
    buckets = fine_ladder(room * device.cluster_blocks)
    packs = problem.facts.bucket(problem.packs(problem.reduced, packing), buckets)
    if packs is None:
        return None
    share = device.sm_shared // _BLOCKS_PER_SM
    cluster = min(power_of_two_below(2 * packs * pack_bytes // share), device.cluster_blocks)
    # Weights are waited for pack by pack, so those rows gain sooner from more threads.
    is_large = packs * pack_bytes // cluster > (share if problem.late_loads else 2 * share)
    threads = min(_MAX_ROW_THREADS if is_large else _ROW_THREADS, device.block_threads)
    unroll = -(-packs // (threads * cluster))
    if unroll * threads * pack_bytes > device.block_shared * 15 // 16:
        return None
    return Side(problem.reduced, packing, threads, unroll, cluster, rest=None)


def _looped(problem: Problem, packing: Packing) -> Side:
    device = problem.device
    unroll = min(power_of_two_below(_BYTES_IN_FLIGHT // problem.loaded_bytes(packing)), _MAX_UNROLL)
    threads = min(_ROW_THREADS, device.block_threads)
    side = Side(problem.reduced, packing, threads, unroll, rest=Binding.SERIAL)
    count, wanted = problem.extent(problem.kept), 2 * device.sms * device.sm_threads // threads
    chunks = problem.packs(problem.reduced, packing) // (threads * unroll * 2)
    if problem.may_use_grid and problem.at_least(chunks, 4) and not problem.at_least(count, wanted):
        return replace(side, blocks=minimum(chunks, (count + wanted - 1) // count))
    return side
