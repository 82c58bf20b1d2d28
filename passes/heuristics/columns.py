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
from fuser.passes.heuristics.tiling import (
    Side,
    Tiling,
    fine_ladder,
    power_of_two_below,
    powers_of_two,
)

_THREADS = 256
_SPAN_BYTES = 512  # of one row, for a block: long enough for memory to stream it
_BYTES_IN_FLIGHT = 64
_HELD_BYTES = 128
_MAX_UNROLL = 16
_MAX_LOADS = 24  # in flight for a thread, counting each part of a cat
_MIN_TURNS = 4  # of a block's serial loop, below which its partial results cost too much
# Blocks for each SM. Those that only read whole packs stay in step, and one wave of them is best.
# Others drift apart, so they come in several short waves.
_ONE_WAVE, _FEW_WAVES, _MANY_WAVES = 4, 16, 32


def columns(problem: Problem) -> Tiling:
    if problem.may_use_grid:
        packing = problem.column_packing(problem.kept, problem.reduced)
    else:
        packing = problem.packing(problem.kept)
    outer, inner = _block(problem, packing)
    if problem.walks_rows_again:
        return _persistent(problem, outer, inner, problem.extent(problem.reduced))
    blocks = _blocks_along_rows(problem, outer, inner) if problem.may_use_grid else None
    return Tiling("outer_reduction", replace(outer, blocks=blocks), inner)


def _block(problem: Problem, packing: Packing) -> tuple[Side, Side]:
    """How one block covers rows and columns."""
    card, facts = problem.card, problem.facts
    packs, threads = problem.packs(problem.kept, packing), min(_THREADS, card.block_threads)
    most = min(_MAX_UNROLL, _MAX_LOADS // max(len(problem.streamed_loads), 1))
    unroll = power_of_two_below(min(_BYTES_IN_FLIGHT // problem.loaded_bytes(packing), most))

    pack_bytes = packing.width * min(access.itemsize for access in problem.streams)
    span = min(_SPAN_BYTES // pack_bytes, threads)
    if problem.may_use_grid:
        # With narrow packs, idle threads cost time, so up to four blocks share a row evenly.
        widest = 4 * span if pack_bytes < 4 else span
        if whole := facts.bucket(packs, [1, 2, 3, *fine_ladder(widest)]):
            span = whole if whole <= span else whole // (2 if whole <= 2 * span else 4)
    else:  # only the columns can fill the card, so a block takes fewer of them
        span = facts.bucket(packs // card.sms, powers_of_two(span)[2:]) or span
        span = facts.bucket(packs, powers_of_two(span)) or span
    # Several narrow packs of one row share its address and its test for the last row.
    across = 1
    if problem.writes_streams and problem.may_use_grid:
        across = power_of_two_below(min(span // (WARP // 4), span & -span, unroll // 2, 4))
        across = across if pack_bytes < 8 else 1
    lanes, unroll = span // across, unroll // across

    phases = packing.phases_along(problem.reduced)
    turns = problem.extent(problem.reduced).ceil_div(unroll * phases)
    depth = threads // lanes
    if shallow := facts.bucket(turns, powers_of_two(depth // 2)):
        depth, lanes = shallow, threads // shallow
    outer = Side(problem.reduced, Packing(), depth, unroll, 1, None, Binding.SERIAL, phases)
    return outer, Side(problem.kept, packing, lanes, across)


def _blocks_along_rows(problem: Problem, outer: Side, inner: Side) -> Expr | None:
    if problem.writes_streams:
        per_sm = _MANY_WAVES
    else:
        is_whole = outer.unroll * problem.loaded_bytes(inner.packing) >= _BYTES_IN_FLIGHT
        per_sm = _ONE_WAVE if is_whole and not inner.packing.phase else _FEW_WAVES
    spans = problem.packs(problem.kept, inner.packing).ceil_div(inner.threads * inner.unroll)
    rows = outer.phases * outer.threads * outer.unroll * _MIN_TURNS
    chunks = problem.extent(problem.reduced) // rows
    if per_sm > _ONE_WAVE and not problem.at_least(
        outer.phases * chunks * spans, 2 * _ONE_WAVE * problem.card.sms
    ):
        per_sm = _ONE_WAVE  # a second wave would leave most of the card idle
    wanted = -(-problem.card.sms * per_sm // outer.phases)
    if not problem.at_least(chunks, 2) or problem.at_least(spans, wanted // 2 + 1):
        return None
    return minimum(chunks, as_expr(wanted) // spans)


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
