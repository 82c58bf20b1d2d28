"""Moves a block's run of an argument between global and shared memory, in whole vectors.

Rows of 7 elements cannot be read a vector at a time, but the 128 rows of a block can.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from xdsl.dialects import arith, gpu, memref, vector
from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects import cuda
from fuser.dialects.common.expr import ZERO, Expr, as_expr, at_most, less, maximum, minimum, symbol
from fuser.dialects.common.integers import ceil_div
from fuser.dialects.common.tensor import ALIGNMENT, tensor
from fuser.dialects.sched.body import StoreOp
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.nest import Loop, Piece, count
from fuser.dialects.sched.runs import Rows, Run
from fuser.dialects.sched.schedule import Binding
from fuser.lowering.emit.emitter import INDEX, Emitter, X
from fuser.lowering.emit.types import storage_type
from fuser.passes.analysis.facts import Facts


class _RowTile:
    """The rows that a block works on at a time: `filled` of at most `height`, from `first` on."""

    def __init__(self, out: Emitter, piece: Piece, rows: Rows) -> None:
        self._out = out
        known = out.known
        inside = [loop for loop in _inside(piece) if loop.axes <= rows.number.names]
        row = known.simplify(piece.merged.get(rows.axes, rows.number.substitute(piece.index)))
        self.first = known.simplify(row.substitute({loop.name: ZERO for loop in inside}))
        self.height = count(inside)
        self.threads = count(piece.bound_to(Binding.THREAD))
        self.place = known.simplify(row - self.first)
        is_run = known.proves(at_most(0, self.place)) and known.proves(
            less(self.place, self.height)
        )
        if not is_run or known.quotient(self.first, as_expr(self.height)) is None:
            raise PassFailedException("to buffer, a block must take rows that are neighbours")
        self._left = rows.count - self.first
        self._filled = out.new_variable("rows", self.height + 1)
        self._thread = out.new_variable("thread", self.threads)
        self.filled, self.thread = symbol(self._filled), symbol(self._thread)

    def enter(self) -> None:
        out = self._out
        out.bind(self._filled, out.index(minimum(maximum(self._left, 0), self.height)))
        out.bind(self._thread, out.op(gpu.ThreadIdOp, (), INDEX, dimension=X))


class Buffer:
    """The shared array for one argument's tile, with room for rows of `longest` elements."""

    def __init__(
        self, out: Emitter, memory: SSAValue, run: Run, tile: _RowTile, longest: int
    ) -> None:
        type_ = tensor(run.argument)
        size = tile.height * longest
        self._out = out
        self._memory = memory
        self._dtype = type_.dtype
        self._tile = tile
        self.is_output = isinstance(run.accesses[0], StoreOp)
        self._first = out.known.simplify(type_.offset + tile.first * run.row_length)
        self._length = tile.filled * run.row_length
        start_and_step = self._first, tile.height * run.row_length
        widest = ALIGNMENT // type_.dtype.itemsize
        self._width = min(out.known.alignment(each, widest) for each in start_and_step)
        self._iterations = ceil_div(size, self._width * tile.threads)
        self.array = out.shared_array(type_.dtype, 1, size, "buffer")

    def move_vectors(self) -> None:
        out, tile, width = self._out, self._tile, self._width
        # These are computed before the bounds checks, or each check would get its own copy.
        start = out.index(self._first + tile.thread * width)
        left = out.index(self._length // width - tile.thread)
        with out.counted(self._iterations, "copy") as iteration:
            ahead = iteration * tile.threads
            with out.when(out.compare("lt", out.index(ahead), left)):
                at = out.add(arith.AddiOp(start, out.index(ahead * width)))
                self._move(at, out.index((ahead + tile.thread) * width), width)

    def move_leftovers(self) -> None:
        """Moves the elements after the last whole vector. A full tile has none."""
        out, tile, width = self._out, self._tile, self._width
        for start in range(0, width - 1, tile.threads):
            with out.when(out.test([less(tile.thread + start, self._length % width)])):
                slot = self._length // width * width + tile.thread + start
                self._move(out.index(self._first + slot), out.index(slot), 1)

    def _move(self, at: SSAValue, slot: SSAValue, width: int) -> None:
        out = self._out
        places = [(self._memory, at), (self.array, slot)]
        source, target = reversed(places) if self.is_output else places
        type_ = storage_type(self._dtype, width)
        if not self.is_output and width * self._dtype.itemsize >= 4:
            out.op(cuda.AsyncCopyOp, (*source, *target), slots=IntegerAttr(width, i64))
        elif width == 1:
            out.op(memref.StoreOp, (out.op(memref.LoadOp, source, type_), *target))
        else:
            out.op(vector.StoreOp, (out.op(vector.LoadOp, source, type_), *target))


class Buffers:
    """The buffers of a kernel: one for each argument that is placed in shared memory."""

    def __init__(
        self,
        out: Emitter,
        kernel: KernelOp,
        piece: Piece,
        memories: Mapping[SSAValue, SSAValue],
        facts: Facts,
    ) -> None:
        self._out = out
        self._by_access: dict[Operation, Buffer] = {}
        self.places: dict[Operation, tuple[SSAValue, Expr]] = {}
        """The array and the address, over the loops, of each access that a buffer serves."""
        arguments = dict.fromkeys(op.value for op in kernel.places().buffers)
        if not arguments:
            return
        rows = Rows(kernel, kernel.row_axes(), facts.known)
        self._tile = _RowTile(out, piece, rows)
        for argument in arguments:
            if not (run := rows.run_of(argument)):
                raise PassFailedException(
                    f"@{kernel.sym_name.data} can only buffer an argument that it reads row by "
                    "row, or writes once and in the order of its space"
                )
            longest = count(_inside(piece)) // self._tile.height
            if not facts.known.same(run.row_length, rows.length):
                longest = facts.bound(run.row_length)
            buffer = Buffer(out, memories[argument], run, self._tile, longest)
            for op in run.accesses:
                within = facts.known.simplify(rows.place_in_row(op, run.row_length))
                at = self._tile.place * run.row_length + within.substitute(piece.index)
                self._by_access[op] = buffer
                self.places[op] = buffer.array, out.known.simplify(at)

    @contextmanager
    def around(self, serial: Sequence[Loop], ops: Iterable[Operation]) -> Iterator[None]:
        """Opens the `serial` loops. Each iteration of the first one fills the buffers that `ops`
        read, runs the caller's code, and drains the buffers that `ops` wrote."""
        out = self._out
        buffers = dict.fromkeys(self._by_access[op] for op in ops if op in self._by_access)
        outputs = [buffer for buffer in buffers if buffer.is_output]
        with out.loops(serial[:1]):
            if buffers:
                self._tile.enter()
                self._move([buffer for buffer in buffers if buffer not in outputs])
                out.op(cuda.AsyncWaitOp)
                out.op(gpu.BarrierOp)
            with out.loops(serial[1:]):
                yield
            if outputs or (buffers and serial):
                out.op(gpu.BarrierOp)
            if outputs:
                self._move(outputs)

    def _move(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            buffer.move_vectors()
        with self._out.when(self._out.test([less(self._tile.filled, self._tile.height)])):
            for buffer in buffers:
                buffer.move_leftovers()


def _inside(piece: Piece) -> list[Loop]:
    """The loops that run between filling the buffers and draining them."""
    serial = piece.bound_to(Binding.SERIAL)[1:]
    return [*serial, *piece.bound_to(Binding.THREAD, Binding.UNROLL, Binding.VECTOR)]
