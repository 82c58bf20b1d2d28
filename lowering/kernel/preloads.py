"""Loads the values of a `sched.preload` before anything else, and then one iteration ahead.

next = load at iteration 0
for each iteration of the serial loop:
    current = next
    if there is one more: next = load at the next iteration
    compute with current
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import MemRefType
from xdsl.ir import SSAValue

from fuser.dialects.common.expr import ZERO, Expr, less
from fuser.dialects.sched.dataflow import producer
from fuser.dialects.sched.nest import Piece
from fuser.dialects.sched.schedule import Binding
from fuser.lowering.kernel.accesses import zero
from fuser.lowering.kernel.context import Held, KernelContext
from fuser.lowering.kernel.mma import loading_piece
from fuser.lowering.kernel.sweep import Sweep


class Preloads:
    def __init__(
        self, context: KernelContext, body: Piece, arguments: Held, loads: Sequence[SSAValue]
    ) -> None:
        self._context, self._out, self._body, self._arguments = (
            context,
            context.out,
            body,
            arguments,
        )
        self._serial = next(iter(body.bound_to(Binding.SERIAL)), None)
        cats = {
            v: parts for v, parts in context.cats.items() if all(k.result in loads for k in parts)
        }
        parts = {load.result for each in cats.values() for load in each}
        values = [*cats, *(value for value in loads if value not in parts)]
        self._next = {value: self._sweep(value, ZERO).new_tile(value) for value in values}
        self.current = self._next
        if self._serial:
            self.current = {value: self._sweep(value, ZERO).new_tile(value) for value in values}
        self._load(ZERO)

    def advance(self) -> None:
        """Stands at the start of an iteration."""
        out, loop = self._out, self._serial
        assert loop is not None
        for value, tile in self._next.items():
            assert isinstance(tile.array.type, MemRefType)
            with out.counted(tile.array.type.element_count(), "slot") as slot:
                out.store(out.load(tile.array, slot), self.current[value].array, slot)
        with out.when(out.test([less(loop.variable + 1, loop.extent)])):
            self._load(loop.variable + 1)

    def _load(self, iteration: Expr) -> None:
        for value, tile in self._next.items():
            tile.clear(self._out, zero(self._out, tile.dtype, tile.width))
            self._sweep(value, iteration).run((), {value: tile})

    def _sweep(self, value: SSAValue, iteration: Expr) -> Sweep:
        context, op = self._context, producer(value)
        piece = loading_piece(context, self._body, op)
        piece = piece.substitute({self._serial.name: iteration} if self._serial else {})
        return Sweep(context, piece, context.axes_of(op), dict(self._arguments))
