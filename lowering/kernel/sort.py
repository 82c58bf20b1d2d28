"""Sorts a row that a block holds in its registers, by a bitonic network.

Each bit of a place in the row is either a bit of the slot in a thread's array, or one of the
thread's number. A step of the network pairs the places that differ in some bits, and leaves the
lesser key in the lower place. It stays within the thread, or takes a shuffle, or goes through
shared memory, according to which bits those are.

If only the first `k` are wanted, the network stops at sorted runs of `k`. Then pairs of runs are
merged, and each merge drops the greater half, until one run is left.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from xdsl.dialects import arith, gpu, memref
from xdsl.ir import SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, symbol
from fuser.dialects.common.tensor import tensor
from fuser.dialects.sched.body import SortOp
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.nest import Piece, count, position
from fuser.dialects.sched.schedule import Binding
from fuser.lowering.emit.arithmetic import Arithmetic
from fuser.lowering.emit.emitter import INDEX
from fuser.lowering.emit.types import storage_type
from fuser.lowering.kernel.context import KernelContext, tile_loops
from fuser.lowering.kernel.sort_keys import Key, Keys
from fuser.lowering.kernel.tiles import Tile


class _Bit(NamedTuple):
    """A bit of a place, as a mask of the slot or else of the thread's number."""

    slot: int = 0
    thread: int = 0


class Sort:
    """Is made before the sweep that hands in the elements."""

    def __init__(self, context: KernelContext, piece: Piece, op: SortOp) -> None:
        self.op, self._out = op, context.out
        (axis,) = op.axes
        digits, out = piece.digits(axis), context.out
        local = tile_loops(piece, context.nest.closure(context.flow.domain[op]))
        self._rows = [loop for loop in local if loop not in digits]
        self._slots = [loop for loop in digits if loop in local]
        self._threads = piece.bound_to(Binding.THREAD)
        self._bits: list[_Bit] = []
        """From the lowest."""
        for loop in reversed(digits):
            among = self._slots if loop in local else self._threads
            stride = count(among[among.index(loop) + 1 :])
            masks = (stride << bit for bit in range(loop.count.bit_length() - 1))
            self._bits += (_Bit(slot=m) if loop in local else _Bit(thread=m) for m in masks)
        self._live = count(self._slots)
        """How many of a row's slots still hold keys that matter."""
        self._place = context.in_loops(piece, symbol(axis))
        self._keys = Keys(out, op, count(digits), context.device)
        with out.at(op):
            self._arrays = self._new_arrays("keys")
            with out.loops([*self._rows, *self._slots]):
                self._write(self._arrays, position(self._slots), self._keys.last())
        context.intakes[op] = self._take

    def _take(self, operands: Sequence[SSAValue]) -> None:
        index = self._out.op(
            arith.IndexCastOp, (self._out.index(self._place),), storage_type(DType.i32)
        )
        self._write(self._arrays, position(self._slots), self._keys.pack(operands[0], index))

    def run(self) -> list[Tile]:
        """Returns the sorted elements and their indices."""
        wanted = (self.op.first.data - 1).bit_length() if self.op.first else len(self._bits)
        run, others = self._bits[:wanted], self._bits[wanted:]
        for size, top in enumerate(run):
            self._merge(top, run[:size], drops_half=False)
        # A merge within a thread halves its work, so those come first.
        for top in sorted(others, key=lambda bit: (-bit.slot, bit.thread)):
            self._merge(top, run, drops_half=True)
        return self._unpack()

    def _merge(self, top: _Bit, run: Sequence[_Bit], drops_half: bool) -> None:
        """Merges the sorted runs that differ in `top`. The first step pairs one with the mirror
        image of the other, which parts the lesser keys from the greater."""
        self._step(top, run, drops_half)
        for bit in reversed(run):
            self._step(bit, (), drops_half=False)

    def _step(self, top: _Bit, mirrored: Sequence[_Bit], drops_half: bool) -> None:
        """Pairs the places that differ in `top` and in all of `mirrored`. Where two threads drop
        a half, both keep the lesser keys."""
        out, keys = self._out, self._keys
        slots, threads = (sum(masks) for masks in zip(top, *mirrored))
        if top.slot and drops_half:
            self._live //= 2
        if not threads:
            with out.loops(self._rows), out.counted(self._live >> (not drops_half), "pair") as pair:
                lower = pair // top.slot * 2 * top.slot + pair % top.slot
                pair_of_keys = (
                    self._read(self._arrays, lower),
                    self._read(self._arrays, lower, slots),
                )
                lesser, greater = keys.ordered(*pair_of_keys)
                self._write(self._arrays, lower, lesser)
                if not drops_half:
                    self._write(self._arrays, lower, greater, slots)
            return
        others = self._fetch(slots, threads)
        with out.loops(self._rows), out.counted(self._live, "slot") as slot:
            mine, other = self._read(self._arrays, slot), self._read(others, slot)
            takes = keys.precedes(other, mine)
            if not drops_half:
                number = slot if top.slot else position(self._threads)
                is_upper = out.compare("eq", out.index(number // sum(top) % 2), out.index(1))
                takes = Arithmetic(out, DType.i1).apply("bitwise_xor", takes, is_upper)
            self._write(self._arrays, slot, keys.choose(takes, other, mine))

    def _fetch(self, slots: int, threads: int) -> list[SSAValue]:
        """For each slot, the key of its partner, whose slot and thread differ by these masks."""
        out, others = self._out, self._new_arrays("others")
        if threads < WARP:
            with out.loops(self._rows), out.counted(self._live, "slot") as slot:
                key, lanes = self._read(self._arrays, slot, slots), out.index(threads)
                self._write(others, slot, [out.op(cuda.ShuffleOp, (k, lanes), k.type) for k in key])
            return others
        shared = self._shared
        out.op(gpu.BarrierOp)  # Another warp may still be reading the keys of the last step.
        with out.loops(self._rows), out.counted(self._live, "slot") as slot:
            for array, word in zip(shared, self._read(self._arrays, slot, slots)):
                out.store(word, array, self._in_shared(slot))
        out.op(gpu.BarrierOp)
        with out.loops(self._rows), out.counted(self._live, "slot") as slot:
            self._write(others, slot, self._load(shared, self._in_shared(slot), threads))
        return others

    def _unpack(self) -> list[Tile]:
        out, row = self._out, position(self._rows) * self._live
        dtypes = [tensor(result).dtype for result in self.op.results]
        size = count(self._rows) * self._live
        arrays = [out.local_array(storage_type(dtype), size, "sorted") for dtype in dtypes]
        with out.loops(self._rows), out.counted(self._live, "slot") as slot:
            for array, value in zip(arrays, self._keys.unpack(self._read(self._arrays, slot))):
                out.store(value, array, row + slot)
        element = out.known.simplify(row + position(self._slots) % self._live)
        return [Tile(array, dtype, element) for array, dtype in zip(arrays, dtypes)]

    @cached_property
    def _shared(self) -> list[SSAValue]:
        """Later steps have no more live slots than the first that needs this."""
        size = self._live * count(self._rows) * count(self._threads)
        return [self._out.shared_array(dtype, 1, size, "traded") for dtype in self._keys.dtypes]

    def _in_shared(self, slot: Expr) -> Expr:
        own = slot * count(self._rows) + position(self._rows)
        return own * count(self._threads) + position(self._threads)

    def _new_arrays(self, name: str) -> list[SSAValue]:
        size = count([*self._rows, *self._slots])
        return [self._out.local_array(storage_type(each), size, name) for each in self._keys.dtypes]

    def _in_thread(self, slot: Expr) -> Expr:
        return position(self._rows) * count(self._slots) + slot

    def _read(self, arrays: Sequence[SSAValue], slot: Expr, flipped: int = 0) -> Key:
        return self._load(arrays, self._in_thread(slot), flipped)

    def _write(self, arrays: Sequence[SSAValue], slot: Expr, key: Key, flipped: int = 0) -> None:
        at = self._index(self._in_thread(slot), flipped)
        for array, word in zip(arrays, key):
            self._out.op(memref.StoreOp, (word, array, at))

    def _load(self, arrays: Sequence[SSAValue], at: Expr, flipped: int) -> Key:
        index = self._index(at, flipped)
        return [self._out.op(memref.LoadOp, (k, index), cuda.element_type(k)) for k in arrays]

    def _index(self, at: Expr, flipped: int) -> SSAValue:
        out, index = self._out, self._out.index(at)
        return out.op(arith.XOrIOp, (index, out.index(flipped)), INDEX) if flipped else index
