"""Keeps the next row's loads under way, into shared memory, while this row is in registers."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from fuser.dialects import cuda
from fuser.dialects.expr import ZERO, Expr, less
from fuser.dialects.sched.dataflow import Axes
from fuser.dialects.sched.nest import Loop, Piece
from fuser.dialects.sched.schedule import Memory
from fuser.lowering.context import Context, Held
from fuser.lowering.sweep import Sweep


class Prefetch:
    """Made before the loop `row`, where it starts the loads of the first row."""

    def __init__(
        self,
        context: Context,
        piece: Piece,
        axes: Axes,
        values: Sequence[SSAValue],
        row: Loop,
        arguments: Held,
    ) -> None:
        self._context, self._piece, self._axes = context, piece, axes
        self._row, self._arguments = row, arguments
        sweep = self._sweep(piece)
        self._landing = {value: sweep.new_tile(value, Memory.SHARED) for value in values}
        self._start(ZERO)

    def advance(self) -> Held:
        """Takes this row's values into registers, and starts the loads of the next."""
        self._context.out.op(cuda.AsyncWaitOp)
        sweep = self._sweep(self._piece)
        tiles = {value: sweep.new_tile(value) for value in self._landing}
        for value, tile in tiles.items():
            sweep.copy(self._landing[value], tile)
        self._start(self._row.variable + 1)
        return {**tiles}

    def _start(self, turn: Expr) -> None:
        out = self._context.out
        with out.when(out.test([less(turn, self._row.extent)])):
            self._sweep(self._piece.substitute({self._row.name: turn})).run((), self._landing)

    def _sweep(self, piece: Piece) -> Sweep:
        return Sweep(self._context, piece, self._axes, dict(self._arguments))
