"""Kernels that reduce along the innermost axis.

A row gets as many threads as leave each a few packs: part of a warp, a block, or a cluster. If a
later stage walks the row again, the packs wait in registers. Rows too long for that are read again,
and rows too few to fill the card are spread over the grid.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.dialects.expr import Expr, minimum
from fuser.dialects.sched.card import WARP
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.passes.heuristics.problem import Packing, Problem, bytes_of
from fuser.passes.heuristics.tiling import Side, Tiling, ladder, power_of_two_below

_BLOCK = 128  # small blocks finish at different times, so loads and stores overlap
_ROW_THREADS = 256
_BYTES_IN_FLIGHT = 64
_HELD_BYTES = 128  # 32 registers; with twice that in all, an SM still runs 1,024 threads
_MAX_UNROLL = 8
_LINE_THREADS = 8  # packs to a 128-byte line
_PEEL_FROM = 8  # packs; shorter rows have as many elements in their ends as in their body


def rows(problem: Problem) -> Tiling:
    packing = problem.packing(problem.reduced, None if problem.flow.carried else _PEEL_FROM)
    held = held_row(problem, packing)
    if problem.flow.carried:
        assert held is not None, "segmentation admits no other"
        return _inner_outer(problem, held)
    side = held or _looped_row(problem, packing)
    per_block = max(min(_BLOCK, problem.card.block_threads) // side.threads, 1)
    in_flight = side.unroll * problem.loaded_bytes(packing)
    is_short = side.threads <= WARP and side.rest is None and not _has_few_rows(problem)
    unroll = min(power_of_two_below(_BYTES_IN_FLIGHT // 2 // in_flight), 4) if is_short else 1
    outer = Side(problem.kept, threads=per_block, unroll=unroll)
    if not problem.walks_rows_again:
        return Tiling("inner_reduction", outer, side)
    if held is None:
        return Tiling("inner_reread", outer, side)
    return Tiling("inner_persistent", outer, side, Memory.REGISTERS, _occupancy(problem, side))


def fills_card(problem: Problem) -> bool:
    if not (problem.walks_rows_again or problem.flow.carried):
        return True
    # Judged without asking about alignment, for a merge that may not happen.
    width = max(16 // min(access.itemsize for access in problem.streams), 1)
    row = problem.extent(problem.reduced)
    if problem.flow.carried:
        packing = problem.packing(problem.reduced)
        return problem.flow.carried == set(problem.kept) and bool(held_row(problem, packing))
    if not problem.at_least(row, _capacity(problem, Packing(width)) * width + 1):
        return True
    blocks = problem.extent(problem.kept) * problem.card.cluster_blocks
    return problem.at_least(blocks, problem.card.sms // 2)


def holds_rows(problem: Problem) -> bool:
    return held_row(problem, problem.packing(problem.reduced, _PEEL_FROM)) is not None


def held_row(problem: Problem, packing: Packing) -> Side | None:
    """A tiling that gives each pack of a row its own slot, if the row is short enough."""
    card, most = problem.card, _most_unroll(problem, packing)
    packs = problem.facts.bucket(_packs(problem, packing), ladder(_capacity(problem, packing)))
    if packs is None:
        return None
    wanted = min(power_of_two_below(_BYTES_IN_FLIGHT // problem.loaded_bytes(packing)), most)
    block = min(_ROW_THREADS, card.block_threads)
    if _has_few_rows(problem) or problem.flow.carried:
        wanted, block = 1, min(2 * _ROW_THREADS, card.block_threads)
    threads = packs & -packs  # the most that divide the bucket
    while threads > _LINE_THREADS and packs // threads * 2 <= wanted:
        threads //= 2
    while threads > block and packs // threads * 2 <= most:
        threads //= 2
    if packs // threads > most:
        threads *= 4
    cluster = min(max(threads // block, 1), 1 if problem.flow.carried else card.cluster_blocks)
    while threads // cluster > card.block_threads:
        threads //= 2
    unroll = -(-packs // threads)
    return Side(problem.reduced, packing, threads // cluster, unroll, cluster, rest=None)


def _packs(problem: Problem, packing: Packing) -> Expr:
    return problem.facts.known.simplify(problem.extent(problem.reduced) // packing.width)


def _most_unroll(problem: Problem, packing: Packing) -> int:
    held = bytes_of(problem.row_values) + 4 * sum(
        bool(op.carried) for op in problem.flow.reductions
    )
    per_pack = max(held * packing.width, problem.loaded_bytes(packing), 4)
    budget = _HELD_BYTES * (2 if problem.flow.carried else 1)
    return min(power_of_two_below(budget // per_pack), _MAX_UNROLL)


def _capacity(problem: Problem, packing: Packing) -> int:
    """The most packs that a row can have and be held."""
    card = problem.card
    if problem.flow.carried:
        threads = min(2 * _ROW_THREADS, card.block_threads)
    elif not problem.walks_rows_again:
        threads = min(_BLOCK, card.block_threads)
    elif card.cluster_blocks > 1:
        threads = min(2 * _ROW_THREADS, card.block_threads) * card.cluster_blocks
    else:
        threads = card.block_threads
    return threads * _most_unroll(problem, packing)


def _has_few_rows(problem: Problem) -> bool:
    """Then latency counts for more than throughput."""
    return not problem.at_least(problem.extent(problem.kept), 4 * problem.card.sms)


def _occupancy(problem: Problem, side: Side) -> int:
    """Left alone, the CUDA compiler spends registers on long rows until few blocks fit."""
    card = problem.card
    if side.threads < _ROW_THREADS:
        return 0
    return max(card.sm_registers // (side.threads * _HELD_BYTES // 2), 1)


def _looped_row(problem: Problem, packing: Packing) -> Side:
    card = problem.card
    unroll = min(power_of_two_below(_BYTES_IN_FLIGHT // problem.loaded_bytes(packing)), _MAX_UNROLL)
    threads = min(_ROW_THREADS, card.block_threads)
    side = Side(problem.reduced, packing, threads, unroll, rest=Binding.SERIAL)
    if problem.walks_rows_again:
        # With few rows under way at once, the second read may find them in the L2 cache.
        threads = min(2 * _ROW_THREADS, card.block_threads)
        return replace(side, threads=threads, cluster=card.cluster_blocks)
    count, wanted = (problem.extent(problem.kept), 2 * card.sms * card.sm_threads // threads)
    chunks = _packs(problem, packing) // (threads * unroll * 2)
    if problem.may_use_grid and problem.at_least(chunks, 4) and not problem.at_least(count, wanted):
        return replace(side, blocks=minimum(chunks, (count + wanted - 1) // count))
    return side


def _inner_outer(problem: Problem, side: Side) -> Tiling:
    """A block loops over rows and carries a partial result for each column."""
    card = problem.card
    per_block = max(min(_ROW_THREADS, card.block_threads) // side.threads, 1)
    resident = max(card.sm_registers // (per_block * side.threads * 128), 1)
    if side.unroll == 1:
        resident *= 2
    blocks = minimum(problem.extent(problem.kept).ceil_div(per_block), card.sms * resident)
    outer = Side(problem.kept, threads=per_block, blocks=blocks, rest=Binding.SERIAL)
    keep = Memory.REGISTERS if problem.walks_rows_again else None
    return Tiling("inner_outer", outer, side, keep, resident)
