"""Folds the accumulators of the threads that share a row.

Lanes of a warp trade states by shuffles. Warps, and the blocks of a cluster, leave theirs in shared
memory, where each thread that needs the total gathers it after one barrier.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from xdsl.dialects import arith, gpu
from xdsl.ir import SSAValue

from fuser.dialects import cuda
from fuser.dialects.expr import ZERO, Expr, delinearize, equal, less, linearize, symbol
from fuser.dialects.sched.body import ReduceOp
from fuser.dialects.sched.card import WARP
from fuser.dialects.sched.nest import Loop, Piece, count, position
from fuser.dialects.sched.schedule import Binding
from fuser.lowering.context import Context, tile_loops
from fuser.lowering.emitter import INDEX
from fuser.lowering.reducers import State

# Up to this many partial results, each lane reads them all rather than shuffling again.
_FEW_PARTIALS = 4


@dataclass(frozen=True)
class _Digit:
    """A part of the thread's number."""

    value: Expr
    count: int
    stride: int = 0


def _number(digits: Sequence[_Digit]) -> tuple[Expr, int]:
    counts = [digit.count for digit in digits]
    return linearize((digit.value for digit in digits), counts), prod(counts)


class Combine:
    def __init__(self, context: Context, piece: Piece, reductions: Sequence[ReduceOp]) -> None:
        self._context, self._out, self._piece, self._ops = (context, context.out, piece, reductions)
        axes = reductions[0].axes
        self._lanes: list[_Digit] = []
        warps: list[_Digit] = []
        rows: list[_Digit] = []
        stride = 1
        for loop in reversed(piece.bound_to(Binding.THREAD)):
            if loop.axes <= axes:
                fits = WARP // stride if WARP % stride == 0 else 1
                lanes = min(loop.count & -loop.count, fits)
                self._lanes.insert(0, _Digit(loop.variable % lanes, lanes, stride))
                warps.insert(0, _Digit(loop.variable // lanes, loop.count // lanes))
            else:
                rows.insert(0, _Digit(loop.variable, loop.count))
            stride *= loop.count
        self._lane, self._lane_count = _number(self._lanes)
        self._warp, self._warp_count = _number(warps)
        self._row, self._row_count = _number(rows)
        self._cluster = piece.bound_to(Binding.CLUSTER)
        self._blocks = [loop for loop in self._cluster if loop.axes <= axes]

    @property
    def reads_other_blocks(self) -> bool:
        return bool(self._blocks)

    def run(self, is_for_all: bool, is_repeated: bool) -> None:
        """Leaves the total in the first thread of each row or, if `is_for_all`, in every one."""
        out = self._out
        for op in self._ops:
            with out.loops(self._tile_loops(op)):
                self._shuffle(op)
        if self._warp_count == 1 and not self._blocks:
            return
        barrier = cuda.ClusterBarrierOp if self._blocks else gpu.BarrierOp
        arrays = {op: self._publish(op) for op in self._ops}
        out.op(barrier)
        is_shared_out = self._warp_count * count(self._blocks) > _FEW_PARTIALS
        is_alone = (
            not is_for_all and not self._blocks and (self._lane_count < 8 or not is_shared_out)
        )
        with out.when(out.test([equal(self._warp + self._lane, 0)] if is_alone else ())):
            for op in self._ops:
                with out.loops(self._tile_loops(op)):
                    self._gather(op, arrays[op], is_shared_out and not is_alone)
        if is_repeated:  # the next row writes the same slots
            out.op(barrier)

    def _tile_loops(self, op: ReduceOp) -> list[Loop]:
        return tile_loops(self._piece, self._context.axes_of(op))

    def _state(self, op: ReduceOp) -> State:
        return [tile.read(self._out) for tile in self._context.accumulators[op]]

    def _set(self, op: ReduceOp, state: State) -> None:
        for tile, value in zip(self._context.accumulators[op], state):
            tile.write(self._out, value)

    def _shuffle(self, op: ReduceOp) -> None:
        out = self._out
        for digit in self._lanes:
            if digit.count > 1:
                with out.loop(digit.count.bit_length() - 1, "round") as turn:
                    lanes = out.op(arith.ShLIOp, (out.index(digit.stride), turn), INDEX)
                    mine = self._state(op)
                    other = [out.op(cuda.ShuffleOp, (value, lanes), value.type) for value in mine]
                    self._set(op, self._context.reducer(op).merge(mine, other))

    def _slot(self, op: ReduceOp, warp: Expr) -> Expr:
        element = position(self._tile_loops(op))
        return (element * self._warp_count + warp) * self._row_count + self._row

    def _publish(self, op: ReduceOp) -> list[SSAValue]:
        out, loops = self._out, self._tile_loops(op)
        size = count(loops) * self._warp_count * self._row_count
        arrays = [out.shared_array(op.dtype, 1, size, "partial") for _ in range(op.state_size)]
        with out.when(out.test([equal(self._lane, 0)])), out.loops(loops):
            for array, value in zip(arrays, self._state(op)):
                out.store(value, array, self._slot(op, self._warp))
        return arrays

    def _gather(self, op: ReduceOp, arrays: list[SSAValue], is_shared_out: bool) -> None:
        out, reducer = self._out, self._context.reducer(op)
        partials = self._warp_count * count(self._blocks)
        readers, reader = (self._lane_count, self._lane) if is_shared_out else (1, ZERO)
        self._set(op, reducer.identity())
        turns = -(-partials // readers)
        turn = out.new_variable("gather", turns)
        with out.loop(turns, "gather") as value:
            out.bind(turn, value)
            partial = symbol(turn) * readers + reader
            with out.when(out.test([less(partial, partials)])):
                other = [self._read(op, array, partial) for array in arrays]
                self._set(op, reducer.merge(self._state(op), other))
        if is_shared_out:
            self._shuffle(op)

    def _read(self, op: ReduceOp, array: SSAValue, partial: Expr) -> SSAValue:
        out = self._out
        if not self._blocks:
            return out.load(array, self._slot(op, partial))
        places = delinearize(partial // self._warp_count, (loop.extent for loop in self._blocks))
        rank = position(self._cluster).substitute(dict(zip((b.name for b in self._blocks), places)))
        operands = (array, out.index(self._slot(op, partial % self._warp_count)), out.index(rank))
        value: SSAValue = out.op(cuda.ClusterLoadOp, operands, cuda.element_type(array))
        return value
