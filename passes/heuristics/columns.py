"""Kernels that reduce across the innermost axis.

Neighbouring threads own neighbouring columns, each with an accumulator for every element of its
pack. The rest of the block, and if need be of a cluster or of the grid, shares the rows.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.dialects.common.expr import Expr, as_expr, minimum
from fuser.dialects.common.tensor import ALIGNMENT
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.passes.heuristics.buffered import short_columns
from fuser.passes.heuristics.problem import Packing, Problem, bytes_of
from fuser.passes.heuristics.tiling import (
    Side,
    Tiling,
    fine_ladder,
    power_of_two_below,
    powers_of_two,
)

_THREADS = 256
_SM_THREADS = 1024  # at most; aiming at more, the CUDA compiler would issue the loads one by one
_BASE_REGISTERS = 16
_SPAN_BYTES = 512  # of one row, for a block: long enough for memory to stream it
_FEW_SPANS = 4
_BYTES_IN_FLIGHT = 64
_HELD_BYTES = 128
_MAX_UNROLL = 16
_MAX_LOADS = 24  # in flight for a thread, counting each part of a cat
_MIN_TURNS = 4  # of a block's serial loop, below which its partial results cost too much
_FEW_WAVES, _MANY_WAVES = 4, 8


def columns(problem: Problem) -> Tiling:
    if not problem.may_use_grid:
        outer, inner = _block(problem, problem.packing(problem.kept))
        if problem.walks_rows_again:
            return _persistent(problem, outer, inner, problem.extent(problem.reduced))
        return Tiling("outer_reduction", outer, inner)
    if tiling := short_columns(problem):
        return tiling
    outer, inner = _block(problem, problem.column_packing(problem.kept, problem.reduced))
    resident, is_narrow = _resident(problem, outer, inner), _is_narrow(problem, inner.packing)
    waves = _waves(problem, outer, inner, problem.device.sms * resident)
    blocks = _blocks_along_rows(problem, outer, inner, problem.device.sms * resident * waves)
    # Short blocks of whole packs do best with the registers that the CUDA compiler gives them.
    occupancy = resident if waves < _MANY_WAVES or is_narrow else 0
    tiling = Tiling("outer_reduction", replace(outer, blocks=blocks), inner, None, occupancy)
    if problem.is_brief():
        return tiling
    return replace(tiling, is_unswitched=is_narrow, is_in_lockstep=True)


def _is_narrow(problem: Problem, packing: Packing) -> bool:
    """Whether the tests and addresses for a pack take about as long as moving it."""
    return packing.width * problem.itemsize < (8 if problem.writes_streams else ALIGNMENT)


def _resident(problem: Problem, outer: Side, inner: Side) -> int:
    """The blocks that fit on an SM, by the registers for their loads and for each column."""
    device, width = problem.device, inner.packing.width
    loads = sum(max(access.itemsize * width // 4, 1) for access in problem.streamed_loads)
    registers = _BASE_REGISTERS + outer.unroll * loads + problem.column_bytes * width // 4
    threads = min(device.sm_registers // registers, _SM_THREADS, device.sm_threads)
    return max(threads // WARP // -(-outer.threads * inner.threads // WARP), 1)


def _block(problem: Problem, packing: Packing) -> tuple[Side, Side]:
    """How one block covers rows and columns."""
    device, facts = problem.device, problem.facts
    packs, threads = problem.packs(problem.kept, packing), min(_THREADS, device.block_threads)
    most = min(_MAX_UNROLL, _MAX_LOADS // max(len(problem.streamed_loads), 1))
    unroll = power_of_two_below(min(_BYTES_IN_FLIGHT // problem.loaded_bytes(packing), most))

    pack_bytes = packing.width * min(access.itemsize for access in problem.streams)
    span = min(_SPAN_BYTES // pack_bytes, threads)
    if not problem.may_use_grid:  # only the columns can fill the device, so a block takes fewer
        span = facts.bucket(packs // device.sms, powers_of_two(span)[2:]) or span
        span = facts.bucket(packs, powers_of_two(span)) or span
    elif whole := facts.bucket(packs, [1, 2, *fine_ladder(_FEW_SPANS * span)]):
        blocks = -(-whole // span)  # which share the row evenly
        span = -(-whole // blocks)

    phases = packing.phases_along(problem.reduced)
    turns = problem.extent(problem.reduced).ceil_div(unroll * phases)
    depth = threads // span
    if shallow := facts.bucket(turns, powers_of_two(depth // 2)):
        depth, span = shallow, threads // shallow
    outer = Side(problem.reduced, Packing(), depth, unroll, 1, None, Binding.SERIAL, phases)
    return outer, Side(problem.kept, packing, span)


def _spans_and_chunks(problem: Problem, outer: Side, inner: Side) -> tuple[Expr, Expr]:
    """The blocks that a row takes, and the most that could share a column."""
    rows = outer.phases * outer.threads * outer.unroll * _MIN_TURNS
    spans = problem.packs(problem.kept, inner.packing).ceil_div(inner.threads)
    return spans, problem.extent(problem.reduced) // rows


def _waves(problem: Problem, outer: Side, inner: Side, places: int) -> int:
    """Blocks that only read whole packs stay in step, and one wave of them is best. Others drift
    apart, so they come in several short waves."""
    spans, chunks = _spans_and_chunks(problem, outer, inner)
    is_narrow = _is_narrow(problem, inner.packing)
    if not (problem.writes_streams or is_narrow or inner.packing.phase):
        return 1
    # With many blocks to a row, one wave may leave many places empty.
    could_be_one = not problem.at_least(outer.phases * spans, places // 16)
    if problem.writes_streams:
        waves = 2 * _MANY_WAVES if is_narrow else _MANY_WAVES
    elif is_narrow and could_be_one:
        return 1
    else:
        waves = _FEW_WAVES
    # So does the last of only a few.
    least = waves * 3 // 4 if could_be_one else 2
    return waves if problem.at_least(outer.phases * chunks * spans, least * places) else 1


def _blocks_along_rows(problem: Problem, outer: Side, inner: Side, in_all: int) -> Expr | None:
    spans, chunks = _spans_and_chunks(problem, outer, inner)
    wanted = -(-in_all // outer.phases)
    if not problem.at_least(chunks, 2) or problem.at_least(spans, wanted // 2 + 1):
        return None
    return minimum(chunks, as_expr(wanted) // spans)


def _persistent(problem: Problem, outer: Side, inner: Side, height: Expr) -> Tiling:
    per_pack = max(bytes_of(problem.row_values) * inner.packing.width, 4)
    most = min(power_of_two_below(_HELD_BYTES // per_pack), _MAX_UNROLL)
    clusters = min(problem.device.cluster_blocks, 8)
    turns = problem.facts.bucket(height.ceil_div(outer.threads), powers_of_two(most * clusters))
    if turns is None:
        return Tiling("outer_reread", replace(outer, cluster=clusters), inner)
    unroll = min(turns, most)
    outer = replace(outer, unroll=unroll, cluster=turns // unroll, rest=None)
    return Tiling("outer_persistent", outer, inner, Memory.REGISTERS)


def fills_device(problem: Problem) -> bool:
    """A kernel that walks its columns again needs many of them, or little work, to beat a cut."""
    if not problem.walks_rows_again:
        return True
    device = problem.device
    if not problem.at_least(problem.extent(list(problem.axes)), device.sm_registers):
        return True
    blocks = problem.extent(problem.kept) * min(device.cluster_blocks, 8)
    return problem.at_least(blocks, device.sms * WARP) and columns(problem).keep is not None
