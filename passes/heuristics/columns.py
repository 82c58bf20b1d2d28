"""Kernels that reduce across the innermost axis.

Neighbouring threads own neighbouring columns, each with an accumulator for every element of its
pack. The rest of the block, and if need be of a cluster or of the grid, shares the rows.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.dialects.expr import Expr, as_expr, minimum
from fuser.dialects.sched.card import WARP
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.passes.heuristics.problem import Packing, Problem, bytes_of
from fuser.passes.heuristics.tiling import Side, Tiling, power_of_two_below, powers_of_two

_THREADS = 256
_SPAN_BYTES = 512  # of one row, for a block: long enough for memory to stream it
_BYTES_IN_FLIGHT = 64
_HELD_BYTES = 128
_SM_BYTES_IN_FLIGHT = 65536
_WAVES_OF_BLOCKS = 32  # for each SM
_MAX_UNROLL = 16
_MIN_TURNS = 4  # of a block's serial loop, below which its partial results cost too much


def columns(problem: Problem) -> Tiling:
    card, facts = problem.card, problem.facts
    writes = len(problem.streams) > len(problem.streamed_loads)
    if problem.may_use_grid:
        packing = problem.column_packing(problem.kept, problem.reduced)
    else:
        packing = problem.packing(problem.kept)
    phases = packing.phases_along(problem.reduced)
    packs, height = problem.packs(problem.kept, packing), problem.extent(problem.reduced)
    threads = min(_THREADS, card.block_threads)
    unroll = min(power_of_two_below(_BYTES_IN_FLIGHT // problem.loaded_bytes(packing)), _MAX_UNROLL)

    pack_bytes = packing.width * min(access.itemsize for access in problem.streams)
    span = min(_SPAN_BYTES // pack_bytes, threads)
    if not problem.may_use_grid:  # only the columns can fill the card, so a block takes fewer
        span = facts.bucket(packs // card.sms, powers_of_two(span)[2:]) or span
    span = facts.bucket(packs, powers_of_two(span)) or span
    # Several narrow packs of one row share its address and its test for the last row.
    across = max(min(span // WARP, unroll // 4), 1) if writes and problem.may_use_grid else 1
    lanes, unroll = span // across, unroll // across
    depth = facts.bucket(height.ceil_div(unroll * phases), powers_of_two(threads // lanes))
    lanes = threads // depth if depth else lanes
    inner = Side(problem.kept, packing, lanes, across)
    outer = Side(
        problem.reduced, Packing(), threads // lanes, unroll, 1, None, Binding.SERIAL, phases
    )
    if problem.walks_rows_again:
        return _persistent(problem, outer, inner, height)

    # Blocks that also write, or that own the peeled ends, drift apart; so they come in short waves.
    in_flight = threads * unroll * across * problem.loaded_bytes(packing)
    per_sm = (
        _WAVES_OF_BLOCKS if writes or packing.phase else max(_SM_BYTES_IN_FLIGHT // in_flight, 1)
    )
    wanted = -(-card.sms * per_sm // phases)
    spans = packs.ceil_div(lanes * across)
    chunks = height // (phases * outer.threads * unroll * _MIN_TURNS)
    if (
        problem.may_use_grid
        and problem.at_least(chunks, 2)
        and not problem.at_least(spans, wanted // 2 + 1)
    ):
        outer = replace(outer, blocks=minimum(chunks, as_expr(wanted) // spans))
    return Tiling("outer_reduction", outer, inner)


def _persistent(problem: Problem, outer: Side, inner: Side, height: Expr) -> Tiling:
    per_pack = max(bytes_of(problem.row_values) * inner.packing.width, 4)
    most = min(power_of_two_below(_HELD_BYTES // per_pack), _MAX_UNROLL)
    clusters = min(problem.card.cluster_blocks, 8)
    turns = problem.facts.bucket(height.ceil_div(outer.threads), powers_of_two(most * clusters))
    if turns is None:
        return Tiling("outer_reread", replace(outer, cluster=clusters), inner)
    unroll = min(turns, most)
    outer = replace(outer, unroll=unroll, cluster=turns // unroll, rest=None)
    return Tiling("outer_persistent", outer, inner, Memory.REGISTERS)


def fills_card(problem: Problem) -> bool:
    """A kernel that walks its columns again needs many of them, or little work, to beat a cut."""
    if not problem.walks_rows_again:
        return True
    card = problem.card
    if not problem.at_least(problem.extent(list(problem.axes)), card.sm_registers):
        return True
    blocks = problem.extent(problem.kept) * min(card.cluster_blocks, 8)
    return problem.at_least(blocks, card.sms * WARP) and columns(problem).keep is not None
