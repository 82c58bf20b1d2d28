"""Reduces a row into bins, which are tables in shared memory.

The threads combine their elements atomically, in any order, which changes no extreme and no sum of
integers. For a sum of floats, a first walk finds the greatest exponent in each bin. A second one
adds each element as a fixed-point number on the scale of its bin, which has more bits than a float.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import inf

from xdsl.dialects import arith, gpu
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.dtypes import DType, Number
from fuser.dialects.common.expr import Expr, less, symbol
from fuser.dialects.common.integers import ceil_div, round_up
from fuser.dialects.fusion.ops import reduction_identity
from fuser.dialects.fusion.writes import is_atomic
from fuser.dialects.sched.body import ReduceBinsOp
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.nest import Piece, count, position
from fuser.dialects.sched.schedule import Binding
from fuser.lowering.emit.arithmetic import Arithmetic, cast
from fuser.lowering.emit.emitter import INDEX, Emitter
from fuser.lowering.emit.types import storage_type
from fuser.lowering.kernel.context import KernelContext, tile_loops
from fuser.lowering.kernel.tiles import Tile

_NO_BIN = -1
_MANTISSA_BITS = {DType.f32: 23, DType.f64: 52}


class Bins:
    """Is made before the sweep that hands in the elements."""

    def __init__(self, context: KernelContext, piece: Piece, op: ReduceBinsOp) -> None:
        self.op, self._out = op, context.out
        (axis,) = op.axes
        digits, out = piece.digits(axis), context.out
        self._local = tile_loops(piece, context.nest.closure(context.flow.domain[op]))
        self._threads = piece.bound_to(Binding.THREAD)
        self._rows = [loop for loop in (*self._local, *self._threads) if loop not in digits]
        self._places = count(digits)
        self._size = min(round_up(op.bins.data.constant or self._places, WARP), self._places)
        self._place = context.in_loops(piece, symbol(axis))
        # Neighbouring lanes then meet neighbouring banks.
        self._rows_interleave = bool(self._threads) and self._threads[-1] not in digits
        self._numbers = Arithmetic(out, DType.i32)
        with out.at(op):
            self._elements = Tile.in_registers(out, op.dtype, self._local, "elements")
            self._bins = Tile.in_registers(out, DType.i32, self._local, "bins")
            with out.loops(self._local):
                self._elements.write(out, Arithmetic(out, op.dtype).value(0))
                self._bins.write(out, self._numbers.value(_NO_BIN))
        context.intakes[op] = self._take

    def _take(self, operands: Sequence[SSAValue]) -> None:
        self._elements.write(self._out, operands[0])
        self._bins.write(self._out, operands[1])

    def run(self) -> list[Tile]:
        is_exact = is_atomic(self.op.kind.data, self.op.dtype)
        read = self._combine_as_is() if is_exact else self._sum_floats()
        out, result = self._out, Tile.in_registers(self._out, self.op.dtype, self._local, "binned")
        out.op(gpu.BarrierOp)
        with out.loops(self._local):
            is_bin = out.test([less(self._place, self._size)])
            result.write(out, out.either(is_bin, read, lambda: self._elements.read(out)))
        return [result]

    def _combine_as_is(self) -> Callable[[], SSAValue]:
        """Each of these two methods gives the function that reads a point's own bin."""
        kind, dtype = self.op.kind.data, self.op.dtype
        (table,) = self._tables(dtype, reduction_identity(kind, dtype))
        with self._each_element() as (element, at):
            self._combine(kind, element, table, at)
        return lambda: self._out.load(table, self._in_table(self._place))

    def _sum_floats(self) -> Callable[[], SSAValue]:
        out = self._out
        words = Arithmetic(out, DType.i64 if self.op.dtype is DType.f64 else DType.i32)
        fixed = _FixedPoint(words, self.op.dtype, self._places)
        exponents, *limbs = self._tables(words.dtype, fixed.least_exponent, 0, 0)
        with self._each_element() as (element, at):
            self._combine("max", fixed.exponent(element), exponents, at)
        out.op(gpu.BarrierOp)
        with self._each_element() as (element, at):
            for table, limb in zip(limbs, fixed.limbs(element, out.load(exponents, at))):
                with out.when(words.apply("ne", limb, 0)):
                    self._combine("sum", limb, table, at)
        own = self._in_table(self._place)
        return lambda: fixed.value(*(out.load(table, own) for table in (exponents, *limbs)))

    def _tables(self, dtype: DType, *fills: Number) -> list[SSAValue]:
        out, threads = self._out, count(self._threads)
        size = self._size * count(self._rows)
        tables = [out.shared_array(dtype, 1, size, "table") for _ in fills]
        out.op(gpu.BarrierOp)  # Another warp may still be reading the bins of its last row.
        with out.counted(ceil_div(size, threads), "trip") as trip:
            at = trip * threads + position(self._threads)
            with out.when(out.test([less(at, size)])):
                for table, fill in zip(tables, fills):
                    out.store(Arithmetic(out, dtype).value(fill), table, at)
        out.op(gpu.BarrierOp)
        return tables

    @contextmanager
    def _each_element(self) -> Iterator[tuple[SSAValue, Expr]]:
        """Gives each of a thread's elements that has a bin, and where that lies in a table."""
        out = self._out
        with out.loops(self._local):
            number = self._bins.read(out)
            with out.when(out.compare("ult", number, self._numbers.value(self._size))):
                name = out.new_variable("bin", self._size)
                out.bind(name, out.op(arith.IndexCastOp, (number,), INDEX))
                yield self._elements.read(out), self._in_table(symbol(name))

    def _in_table(self, number: Expr) -> Expr:
        if self._rows_interleave:
            return number * count(self._rows) + position(self._rows)
        return position(self._rows) * self._size + number

    def _combine(self, kind: str, word: SSAValue, table: SSAValue, at: Expr) -> None:
        self._out.op(cuda.AtomicOp, (word, table, self._out.index(at)), kind=StringAttr(kind))


def _bit_cast(out: Emitter, value: SSAValue, dtype: DType) -> SSAValue:
    result: SSAValue = out.op(arith.BitcastOp, (value,), storage_type(dtype))
    return result


class _FixedPoint:
    """A float as two integer *limbs*, each with room to add up `terms` of its kind. An *exponent*
    is that field of a float's bits, in its place.

    In a bin with an infinity or a NaN, the limbs count instead: the high one the elements that are
    +inf or NaN, and the low one those that are -inf or NaN.
    """

    def __init__(self, words: Arithmetic, dtype: DType, terms: int) -> None:
        self._out, self._words, self._floats = words.out, words, Arithmetic(words.out, dtype)
        self._limb_bits = 8 * dtype.itemsize - 2 - (terms - 1).bit_length()
        self.least_exponent = 1 << _MANTISSA_BITS[dtype]
        self._not_finite = 2 ** (8 * dtype.itemsize - 1) - self.least_exponent

    def exponent(self, element: SSAValue) -> SSAValue:
        bits = _bit_cast(self._out, element, self._words.dtype)
        return self._words.apply("bitwise_and", bits, self._not_finite)

    def limbs(self, element: SSAValue, exponent: SSAValue) -> list[SSAValue]:
        out, words, floats = self._out, self._words, self._floats
        # This power of two brings the bin's greatest element into [2, 4). It is 0 if that is not
        # finite.
        scale = _bit_cast(out, words.apply("sub", self._not_finite, exponent), floats.dtype)
        is_finite = floats.apply("isfinite", element)
        scaled = floats.apply("mul", floats.where(is_finite, element, 0), scale)
        scaled = floats.apply("mul", scaled, 2.0 ** (self._limb_bits - 2))
        high = floats.apply("trunc", scaled)
        low = floats.apply("mul", floats.apply("sub", scaled, high), 2.0**self._limb_bits)
        low = floats.apply("round", low)
        limbs = (cast(out, limb, floats.dtype, words.dtype) for limb in (high, low))
        counts = (words.where(floats.apply("ne", element, other), 1, 0) for other in (-inf, inf))
        return [words.where(is_finite, *pair) for pair in zip(limbs, counts)]

    def value(self, exponent: SSAValue, high: SSAValue, low: SSAValue) -> SSAValue:
        out, words, floats, bits = self._out, self._words, self._floats, self._limb_bits
        # After the carry, a sum that is a float needs no rounding on the way.
        whole = words.apply("add", high, words.apply("bitwise_right_shift", low, bits))
        rest = words.apply("bitwise_and", low, (1 << bits) - 1)
        whole, rest = (cast(out, limb, words.dtype, floats.dtype) for limb in (whole, rest))
        total = floats.apply("add", whole, floats.apply("mul", rest, 2.0**-bits))
        total = floats.apply("mul", total, 2.0 ** (1 - bits))
        total = floats.apply("mul", total, _bit_cast(out, exponent, floats.dtype))
        above, below = (floats.where(words.apply("ne", n, 0), inf, 0) for n in (high, low))
        is_finite = words.apply("ne", exponent, self._not_finite)
        return floats.where(is_finite, total, floats.apply("sub", above, below))
