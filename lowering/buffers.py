"""Moves a block's run of a dense argument between global and shared memory, in whole packs.

Rows of 7 elements cannot be read a pack at a time, but the 128 rows of a block can.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.dialects import gpu, vector
from xdsl.ir import SSAValue

from fuser.dialects.expr import ZERO, Expr, at_most, less, minimum
from fuser.dialects.sched.nest import Piece, count, position
from fuser.dialects.sched.schedule import Binding
from fuser.dialects.tensor import ALIGNMENT, Tensor
from fuser.lowering.emitter import Emitter
from fuser.lowering.types import storage_type


class Buffer:
    """`address` is that of the argument's accesses, over the axes."""

    def __init__(
        self, out: Emitter, piece: Piece, memory: SSAValue, kind: Tensor, address: Expr, end: Expr
    ) -> None:
        self._out, self._memory, self._dtype = out, memory, kind.dtype
        inside = piece.bound_to(Binding.THREAD, Binding.UNROLL, Binding.VECTOR)
        grid = piece.bound_to(Binding.GRID)
        self.address = address
        self.first = out.known.simplify(
            address.substitute(piece.index).substitute({loop.name: ZERO for loop in inside})
        )
        following = self.first.substitute({loop.name: loop.variable + 1 for loop in grid})
        self._length = (minimum(following, end) if grid else end) - self.first
        self._width = out.known.alignment(self.first, ALIGNMENT // kind.dtype.itemsize)
        self._threads = piece.bound_to(Binding.THREAD)
        self._turns = -(-count(inside) // (self._width * count(self._threads)))
        self.array = out.shared_array(kind.dtype, 1, count(inside), "buffer")

    def fill(self) -> None:
        """All loads are issued before the first is waited for. A barrier must follow."""
        out = self._out
        packs = out.local_array(storage_type(self._dtype, self._width), self._turns, "packs")
        with self._each_pack() as (turn, at):
            out.store(self._read(self._memory, self.first + at), packs, turn)
        for at in self._each_leftover():
            out.store(out.load(self._memory, self.first + at), self.array, at)
        with self._each_pack() as (turn, at):
            self._write(out.load(packs, turn), self.array, at)

    def drain(self) -> None:
        out = self._out
        with self._each_pack() as (_, at):
            self._write(self._read(self.array, at), self._memory, self.first + at)
        for at in self._each_leftover():
            out.store(out.load(self.array, at), self._memory, self.first + at)

    @contextmanager
    def _each_pack(self) -> Iterator[tuple[Expr, Expr]]:
        out = self._out
        with out.counted(self._turns, "copy") as turn:
            at = (turn * count(self._threads) + position(self._threads)) * self._width
            with out.when(out.test([at_most(at + self._width, self._length)])):
                yield turn, at

    def _each_leftover(self) -> Iterator[Expr]:
        out, threads, rest = self._out, count(self._threads), self._length % self._width
        for start in range(0, self._width - 1, threads):
            step = position(self._threads) + start
            with out.when(out.test([less(step, rest)])):
                yield self._length - rest + step

    def _read(self, memory: SSAValue, at: Expr) -> SSAValue:
        if self._width == 1:
            return self._out.load(memory, at)
        kind = storage_type(self._dtype, self._width)
        pack: SSAValue = self._out.op(vector.LoadOp, (memory, self._out.index(at)), kind)
        return pack

    def _write(self, pack: SSAValue, memory: SSAValue, at: Expr) -> None:
        if self._width == 1:
            self._out.store(pack, memory, at)
        else:
            self._out.op(vector.StoreOp, (pack, memory, self._out.index(at)))


def fill_all(out: Emitter, buffers: list[Buffer]) -> None:
    for buffer in buffers:
        buffer.fill()
    if buffers:
        out.op(gpu.BarrierOp)


def drain_all(out: Emitter, buffers: list[Buffer]) -> None:
    if buffers:
        out.op(gpu.BarrierOp)
    for buffer in buffers:
        buffer.drain()
