"""Kernels on many short rows, which go through shared memory.

A block moves its rows as one run of whole packs, whatever their length. Its threads are then free
to divide the rows as suits the arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.dialects.common.expr import minimum
from fuser.dialects.common.tensor import ALIGNMENT, tensor
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.passes.heuristics.problem import Packing, Problem
from fuser.passes.heuristics.tiling import (
    Side,
    Tiling,
    power_of_two_above,
    power_of_two_below,
    powers_of_two,
)

_BLOCK = 128
_LEAST_SHARE, _MOST_SHARE = 32, 80  # bytes of each operand that a thread has in hand
_HELD_REGISTERS = 80
_LEAST_BLOCKS = 4  # on an SM, for some to load while others compute

_ROW_PACKS = 24  # at most, in a row that is reduced
_PEELED_PACKS = 15  # at least, for peeling to be as good

_COLUMNS = 512  # at most, where those are reduced
_COLUMN_BLOCKS = 6  # on an SM
_PART_THREADS, _PART_SM_THREADS = 256, 1280  # where the row is made of parts
_PART_LOADS = 24  # in flight for a thread, counting each part


def short_rows(problem: Problem) -> Tiling | None:
    """A row gets so few threads that little time goes into combining their results."""
    if not problem.kept or problem.has_few_rows():
        return None
    full = Packing(ALIGNMENT // max(problem.itemsize, 2))
    full_packs = problem.packs(problem.reduced, full)
    if problem.at_least(full_packs, _ROW_PACKS + 1) or not _can_buffer(problem, problem.kept):
        return None
    packing = problem.packing(problem.reduced)
    pack_bytes = packing.width * problem.itemsize
    # Whole packs that fall evenly on the threads are as quick without a buffer.
    is_packed = pack_bytes >= ALIGNMENT or problem.at_least(full_packs, _PEELED_PACKS)
    if is_packed and problem.facts.bound(full_packs) in powers_of_two(_ROW_PACKS):
        return None

    packs = problem.facts.bound(problem.packs(problem.reduced, packing))
    registers = len(problem.streamed_loads) * max(pack_bytes // 4, 1)
    most = max(min(_MOST_SHARE // pack_bytes, _HELD_REGISTERS // max(registers, 1)), 1)
    block = min(_BLOCK, problem.device.block_threads)
    threads = min(power_of_two_above(-(-packs // most)), block)
    inner = Side(problem.reduced, packing, threads, -(-packs // threads), rest=None)
    unroll = power_of_two_below(_LEAST_SHARE // (inner.unroll * problem.loaded_bytes(packing)))
    outer = Side(problem.kept, threads=block // threads, unroll=unroll)
    fills_device = problem.at_least(
        problem.extent(problem.kept), problem.device.sms * outer.threads
    )
    if not fills_device or _room(problem, outer, inner) < _LEAST_BLOCKS:
        return None
    if problem.walks_rows_again:
        return Tiling("inner_persistent", outer, inner, Memory.REGISTERS, is_buffered=True)
    return Tiling("inner_reduction", outer, inner, is_buffered=True)


def short_columns(problem: Problem) -> Tiling | None:
    """For kernels that also store: narrow stores would fill each sector bit by bit."""
    if not problem.writes_streams or problem.is_brief():
        return None
    has_parts = bool(problem.edges(problem.innermost))
    widest = min(_PART_SM_THREADS // 2, problem.device.block_threads) if has_parts else _COLUMNS
    if problem.at_least(problem.extent(problem.kept), widest + 1):
        return None
    packing = problem.packing(problem.kept)
    if packing.width * problem.itemsize >= ALIGNMENT or not _can_buffer(problem, problem.reduced):
        return None
    packs = problem.facts.bound(problem.packs(problem.kept, packing))
    return (_by_column if has_parts else _by_stretch)(problem, packing, packs)


def _can_buffer(problem: Problem, rows: Sequence[str]) -> bool:
    """Whether all that varies along the rows and across them would be read from a buffer."""
    buffered = {op for run in problem.runs(rows) for op in run.accesses}
    spread = (a for a in problem.accesses if a.runs_along(problem.innermost) and a.axes & {*rows})
    return all(access.op in buffered for access in (*problem.streams, *spread))


def _by_stretch(problem: Problem, packing: Packing, packs: int) -> Tiling | None:
    """A thread takes much of one row, for which one address will do."""
    block = min(_BLOCK, problem.device.block_threads)
    operands = sum(max(access.itemsize, 2) for access in problem.streams)
    most = min(_MOST_SHARE // problem.column_bytes, _MOST_SHARE * 3 // 2 // operands)
    lanes = power_of_two_above(-(-packs * packing.width // max(most, 1)))
    if most < 2 * packing.width or lanes > block // 2:
        return None
    inner = Side(problem.kept, packing, lanes, -(-packs // lanes), rest=None)
    columns = inner.unroll * packing.width
    depth, unroll = block // lanes, power_of_two_below(most // columns)
    batch = max(
        -(-_LEAST_SHARE // (unroll * columns * problem.itemsize)),
        ALIGNMENT // (packing.width * problem.itemsize * depth * unroll),  # to end on a whole pack
    )
    outer = Side(problem.reduced, threads=depth, unroll=unroll, batch=batch)
    return _one_wave(problem, outer, inner, _COLUMN_BLOCKS)


def _by_column(problem: Problem, packing: Packing, packs: int) -> Tiling | None:
    """Where the row is made of parts, a thread takes one column, and so finds its part once."""
    pack_bytes = packing.width * problem.itemsize
    if packs > problem.device.block_threads:
        return None
    depth = max(min(_PART_THREADS, problem.device.block_threads) // packs, 1)
    unroll = power_of_two_below(_PART_LOADS // max(len(problem.streamed_loads), 1))
    unroll = min(unroll, 8 if pack_bytes < 8 else 2)  # more would spill registers
    share = _LEAST_SHARE if pack_bytes >= 4 else 2 * _LEAST_SHARE  # to spread the cost of copying
    batch = max(share // (unroll * pack_bytes), 1)
    outer = Side(problem.reduced, threads=depth, unroll=unroll, batch=batch)
    inner = Side(problem.kept, packing, packs, rest=None)
    tiling = _one_wave(problem, outer, inner, round(_PART_SM_THREADS / (depth * packs)))
    return tiling and replace(tiling, is_unswitched=True)


def _one_wave(problem: Problem, outer: Side, inner: Side, wanted: int) -> Tiling | None:
    device, threads = problem.device, outer.threads * inner.threads
    resident = min(wanted, device.sm_threads // threads, _room(problem, outer, inner))
    if not resident:
        return None
    turns = problem.extent(outer.axes).ceil_div(outer.threads * outer.unroll * outer.batch)
    outer = replace(outer, blocks=minimum(turns, device.sms * resident), rest=Binding.SERIAL)
    return Tiling("outer_reduction", outer, inner, occupancy=resident, is_buffered=True)


def _room(problem: Problem, outer: Side, inner: Side) -> int:
    """How many blocks an SM's shared memory holds, with their buffers and partial results."""
    rows = outer.threads * outer.unroll * outer.batch
    columns = inner.threads * inner.unroll * inner.packing.width
    facts, row_bytes = problem.facts, 0
    for run in problem.runs(outer.axes):
        is_whole = facts.known.same(run.row_length, problem.extent(inner.axes))
        length = columns if is_whole else problem.facts.bound(run.row_length)
        row_bytes += length * tensor(run.argument).dtype.itemsize
    partials = outer.threads * (columns if outer.axes == problem.reduced else inner.threads)
    size = rows * row_bytes + partials * problem.state_bytes + 1024  # the device takes 1 KiB
    return problem.device.sm_shared // size if size <= problem.device.block_shared else 0
