"""The ways in which two elements of a factor of `mma.sync` come to share a register.

Most factors are loaded as 16 bits, or computed in f32 and rounded. That would take too long for
quantised weights, which are small integers or 8-bit floats with a scale. Those are decoded two at a
time, in 16 bits. Only the last step rounds, so the result is the same.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from xdsl.dialects import arith, math, vector
from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import CastOp, ConstantOp, ElementwiseOp, WhereOp
from fuser.dialects.sched.body import ReduceOp
from fuser.dialects.sched.dataflow import producer
from fuser.dialects.sched.mma import PAIR
from fuser.dialects.sched.nest import Piece
from fuser.lowering.emit.arithmetic import Arithmetic, cast, constant, select
from fuser.lowering.emit.emitter import Emitter
from fuser.lowering.emit.types import storage_type
from fuser.lowering.kernel.context import KernelContext, producers_of
from fuser.lowering.kernel.elements import takes_any_operands, value_of
from fuser.lowering.kernel.tiles import Tile

_BOTH_HALVES = 0x10001
# For each type, the power of two from which its floats are the integers, and that float's bits.
_COUNTING_FROM = {DType.bf16: (128, 0x4300), DType.f16: (1024, 0x6400)}


@dataclass(frozen=True)
class Reader:
    """Reads the tiles of a factor's sources at two neighbouring points."""

    out: Emitter
    tiles: Mapping[SSAValue, Tile]
    points: Sequence[Mapping[str, Expr]]

    def elements(self, value: SSAValue) -> list[SSAValue]:
        return [self.tiles[value].at(point).read(self.out) for point in self.points]

    def pair(self, value: SSAValue) -> SSAValue:
        return _pair(self.out, self.elements(value), tensor(value).dtype)

    def halves(self, value: SSAValue) -> SSAValue:
        """A word with the low bits of both integers."""
        out, dtype = self.out, tensor(value).dtype
        first, second = (self.tiles[value].at(point) for point in self.points)
        if (
            dtype.itemsize == 1
            and first.width >= 4
            and out.known.same(first.element + 1, second.element)
        ):
            operands = out.load(first.array, first.slot), out.index(first.element % first.width)
            word: SSAValue = out.op(cuda.BytePairOp, operands, storage_type(DType.i32))
            return word
        m, mask = Arithmetic(out, DType.i32), 0xFF if dtype.itemsize == 1 else 0xFFFF
        low, high = (
            m.apply("bitwise_and", cast(out, each, dtype, DType.i32), mask)
            for each in self.elements(value)
        )
        return m.apply("bitwise_or", low, m.apply("bitwise_left_shift", high, 16))


@dataclass(frozen=True)
class Rounded:
    """A value of 16 bits, or an f32 that rounds to them."""

    value: SSAValue
    dtype: DType

    @property
    def sources(self) -> list[SSAValue]:
        return [self.value]

    def pack(self, read: Reader) -> SSAValue:
        out, pair = read.out, read.pair(self.value)
        if tensor(self.value).dtype is self.dtype:
            return pair
        rounded: SSAValue = out.op(arith.TruncFOp, (pair,), storage_type(self.dtype, PAIR))
        return rounded


@dataclass(frozen=True)
class Deferred:
    """An f32 that is computed from its loads as each pair is packed, with no branch around it."""

    context: KernelContext
    piece: Piece
    sources: Sequence[SSAValue]
    ops: Sequence[Operation]
    dtype: DType

    def pack(self, read: Reader) -> SSAValue:
        out = read.out
        pair = _pair(out, [self._element(read.tiles, point) for point in read.points], DType.f32)
        rounded: SSAValue = out.op(arith.TruncFOp, (pair,), storage_type(self.dtype, PAIR))
        return rounded

    def _element(self, tiles: Mapping[SSAValue, Tile], point: Mapping[str, Expr]) -> SSAValue:
        context, out, piece = self.context, self.context.out, self.piece.substitute(point)
        values = {source: tiles[source].at(point).read(out) for source in self.sources}
        for op in self.ops:
            with out.at(op):
                element = value_of(context, piece, op, [values[v] for v in op.operands])
            values[op.results[0]] = element
        is_inside = out.test(piece.mask(context.axes_of(self.ops[-1])))
        return Arithmetic(out, DType.f32).where(is_inside, element, 0) if is_inside else element


@dataclass(frozen=True)
class Widened:
    """An 8-bit float, which may have a scale."""

    dtype: DType
    value: SSAValue
    scale: SSAValue | None

    @property
    def sources(self) -> list[SSAValue]:
        return [self.value, *filter(None, [self.scale])]

    def pack(self, read: Reader) -> SSAValue:
        out = read.out
        wide: SSAValue = out.op(
            arith.ExtFOp, (read.pair(self.value),), storage_type(self.dtype, PAIR)
        )
        return _scaled(read, wide, self.scale, None)


class Halves(NamedTuple):
    """How to compute a word whose halves have the low bits of two integers."""

    sources: list[SSAValue]
    compute: Callable[[Reader], SSAValue]


@dataclass(frozen=True)
class Dequantized:
    """`(level + shift - zero) * scale + offset`. A level has `bits` bits, with its sign if any."""

    dtype: DType
    levels: Halves
    bits: int
    is_signed: bool
    shift: int
    zero: SSAValue | None
    """An integer."""
    scale: SSAValue | None
    offset: SSAValue | None

    @property
    def sources(self) -> list[SSAValue]:
        return [*self.levels.sources, *filter(None, (self.zero, self.scale, self.offset))]

    def pack(self, read: Reader) -> SSAValue:
        out, (base, pattern) = read.out, _COUNTING_FROM[self.dtype]
        levels, count = self.levels.compute(read), 1 << self.bits
        sign = count // 2 if self.is_signed else 0  # Flipping this bit adds as much to a level.

        def floats(mask: int, flips: int) -> SSAValue:
            words = (
                constant(out, each * _BOTH_HALVES, DType.i32)
                for each in (mask, flips ^ sign & mask)
            )
            pair: SSAValue = out.op(
                cuda.MaskedPairOp, (levels, *words), storage_type(self.dtype, PAIR)
            )
            return pair

        both = partial(_both, out, self.dtype)

        def fma(a: SSAValue, b: SSAValue, c: SSAValue) -> SSAValue:
            return out.add(math.FmaOp(a, b, c))

        result, excess = floats(min(count, base) - 1, pattern), base
        if count > base:  # The highest bit chooses between `base` and twice that.
            result, excess = fma(floats(base, pattern + base), both(-1), result), -base
        if rest := self.shift - sign - excess:
            result = fma(result, both(1), both(rest))
        if self.zero:
            stored = tensor(self.zero).dtype
            zeros = [cast(out, each, stored, self.dtype) for each in read.elements(self.zero)]
            result = fma(_pair(out, zeros, self.dtype), both(-1), result)
        return _scaled(read, result, self.scale, self.offset)


def _scaled(
    read: Reader, pair: SSAValue, scale: SSAValue | None, offset: SSAValue | None
) -> SSAValue:
    if not scale:
        return pair
    addend = read.pair(offset) if offset else _both(read.out, tensor(scale).dtype, -0.0)
    return read.out.add(math.FmaOp(pair, read.pair(scale), addend))


Factor = Rounded | Deferred | Widened | Dequantized


def factor_of(value: SSAValue, dtype: DType, differs: Callable[[SSAValue], bool]) -> Factor:
    """`value` is an f32 that `dtype` holds exactly. `differs` tells the values that may not be the
    same for both elements of a pair."""
    source = narrow = producer(value).operands[0]
    if tensor(narrow).dtype is not dtype:
        source = value
    elif isinstance(narrow.owner, CastOp) and tensor(narrow.owner.input).dtype is DType.f32:
        source = narrow.owner.input
    if not _is_computed(source):
        source = value
    return _widened(source, dtype) or _dequantized(source, dtype, differs) or Rounded(source, dtype)


def unbranched(factor: Factor, context: KernelContext, piece: Piece) -> Factor:
    """Behind a bounds test, all floats of a tile would be computed before the first is packed, and
    would spill. So where it can be, only the loads are tested."""
    if not isinstance(factor, Rounded) or tensor(factor.value).dtype is not DType.f32:
        return factor
    flow, root = context.flow, producer(factor.value)
    needed = flow.needed_for([root])
    loads = [op.results[0] for op in needed if flow.is_plain_load(op)]
    ops = [op for op in needed if not flow.is_plain_load(op)]
    is_safe = all(takes_any_operands(op) and all(map(_is_computed, op.operands)) for op in ops)
    # The parts of a cat fill one tile, so they are not loaded apart.
    has_cat = not producers_of(context.cats).isdisjoint(ops)
    if ops and is_safe and not has_cat and piece.mask(context.axes_of(root)):
        return Deferred(context, piece, loads, ops, factor.dtype)
    return factor


def _widened(value: SSAValue, dtype: DType) -> Widened | None:
    value, scale = _apart(value, "mul", dtype)
    level = _before_floats(value, dtype)
    is_float8 = tensor(level).dtype.is_float and tensor(level).dtype.itemsize == 1
    return Widened(dtype, level, scale) if is_float8 and _is_computed(level) else None


def _is_computed(value: SSAValue) -> bool:
    return not isinstance(value.owner, ReduceOp | Block)


def _is_computed_integer(value: SSAValue) -> bool:
    return tensor(value).dtype.is_integer and _is_computed(value)


def _dequantized(
    value: SSAValue, dtype: DType, differs: Callable[[SSAValue], bool]
) -> Dequantized | None:
    scaled, offset = _apart(value, "add", dtype)
    value, scale = _apart(scaled, "mul", dtype)
    value, zero = _less_zero_point(value, dtype)
    value, shift = _unshifted(value)
    level = _before_floats(value, dtype)
    if not _is_computed_integer(level) or (offset and not scale):
        return None
    inner, more = _unshifted(level)
    if _range_of(level) == tuple(each + more for each in _range_of(inner)) and _is_computed(inner):
        level, shift = inner, shift + more  # It does not wrap around.
    (least, most), base = _range_of(level), _COUNTING_FROM[dtype][0]
    bits = max(most, -least - 1).bit_length() + (least < 0)
    # Every integer on the way must be exact, which those up to twice `base` are.
    lowest = shift - (1 << bits) // 2 * (least < 0)
    steps = [lowest - base, lowest + base, lowest + (1 << bits) - 1, 1 << bits]
    for point in _range_of(zero) if zero else ():
        steps += [point, least + shift - point, most + shift - point]
    if not (float(shift).is_integer() and max(map(abs, steps)) <= 2 * base):
        return None
    halves = _halves(level, bits, differs)
    return Dequantized(dtype, halves, bits, least < 0, int(shift), zero, scale, offset)


def _less_zero_point(value: SSAValue, dtype: DType) -> tuple[SSAValue, SSAValue | None]:
    """If `value` is something less an integer that varies, those two. Else only `value`."""
    difference = _before_floats(value, dtype)
    match _operands(difference, "sub"):
        case [first, second] if not isinstance(second.owner, ConstantOp):
            zero = _before_floats(second, dtype)
            if _is_computed_integer(zero) and not _may_wrap(difference):
                return first, zero
    return value, None


def _may_wrap(value: SSAValue) -> bool:
    dtype = tensor(value).dtype
    return dtype.is_integer and _range_of(value) == dtype.limits


def _halves(value: SSAValue, bits: int, differs: Callable[[SSAValue], bool]) -> Halves:
    """Masks and shifts of bytes are done on both at once. Only the low `bits` have to be right."""
    op, dtype = value.owner, tensor(value).dtype
    if (
        isinstance(op, CastOp)
        and tensor(op.input).dtype.is_integer
        and bits <= 8
        and _is_computed(op.input)
    ):
        return _halves(op.input, bits, differs)
    if (
        isinstance(op, WhereOp)
        and not differs(op.operands[0])
        and all(map(_is_computed, op.operands))
    ):
        condition, (a, b) = op.operands[0], (_halves(k, bits, differs) for k in op.operands[1:])
        return Halves(
            [condition, *a.sources, *b.sources],
            lambda read: select(
                read.out, read.elements(condition)[0], a.compute(read), b.compute(read)
            ),
        )
    if (
        isinstance(op, ElementwiseOp)
        and isinstance(last := op.operands[-1].owner, ConstantOp)
        and _is_computed(op.operands[0])
    ):
        number, ones = int(last.number.real), (1 << bits) - 1
        if op.ROW.name == "bitwise_and" and number & ones == ones:
            return _halves(op.operands[0], bits, differs)
        if op.ROW.name == "bitwise_right_shift" and dtype.itemsize == 1 and 0 <= number <= 8 - bits:
            sources, compute = _halves(op.operands[0], bits + number, differs)
            return Halves(
                sources,
                lambda read: Arithmetic(read.out, DType.i32).apply(
                    "logical_right_shift", compute(read), number
                ),
            )
    return Halves([value], lambda read: read.halves(value))


def _before_floats(value: SSAValue, dtype: DType) -> SSAValue:
    while isinstance(value.owner, CastOp) and value.owner.type.dtype in (DType.f32, dtype):
        value = value.owner.input
    return value


def _unshifted(value: SSAValue) -> tuple[SSAValue, float]:
    """`value` as something plus a constant."""
    for name, sign in (("add", 1), ("sub", -1)):
        match _operands(value, name):
            case [first, second] if isinstance(second.owner, ConstantOp):
                return first, sign * second.owner.number.real
    return value, 0


def _operands(value: SSAValue, name: str) -> Sequence[SSAValue]:
    op = value.owner
    return op.operands if isinstance(op, ElementwiseOp) and op.ROW.name == name else ()


def _apart(value: SSAValue, name: str, dtype: DType) -> tuple[SSAValue, SSAValue | None]:
    """If `value` is that op of something and a widened `dtype`, those two. Else only `value`."""
    operands = _operands(value, name)
    for other, wide in zip(operands, reversed(operands)):
        narrow = wide.owner.input if isinstance(wide.owner, CastOp) else wide
        stored = tensor(_before_floats(narrow, dtype)).dtype
        is_level = stored.is_integer or stored.itemsize == 1
        if tensor(narrow).dtype is dtype and _is_computed(narrow) and not is_level:
            return other, narrow
    return value, None


def _range_of(value: SSAValue) -> tuple[int, int]:
    """The least and the most that an integer can be."""
    op, (least, most) = value.owner, (int(each.real) for each in tensor(value).dtype.limits)
    low, high = least, most
    if isinstance(op, ConstantOp):
        low = high = int(op.number.real)
    elif isinstance(op, CastOp) and tensor(op.input).dtype.is_integer:
        low, high = _range_of(op.input)
    elif isinstance(op, WhereOp):
        lows, highs = zip(*map(_range_of, op.operands[1:]))
        low, high = min(lows), max(highs)
    elif isinstance(op, ElementwiseOp) and len(op.operands) == 2:
        (a, b), (c, d) = map(_range_of, op.operands)
        match op.ROW.name:
            case "bitwise_and" if c >= 0:
                low, high = 0, d
            case "bitwise_right_shift" if c == d >= 0:
                low, high = a >> c, b >> c
            case "add":
                low, high = a + c, b + d
            case "sub":
                low, high = a - d, b - c
    return (low, high) if least <= low and high <= most else (least, most)


def _both(out: Emitter, dtype: DType, number: float) -> SSAValue:
    return _pair(out, [constant(out, number, dtype)] * PAIR, dtype)


def _pair(out: Emitter, elements: Sequence[SSAValue], dtype: DType) -> SSAValue:
    array = out.local_array(storage_type(dtype), PAIR, "pair")
    for place, element in enumerate(elements):
        out.store(element, array, place)
    pair: SSAValue = out.op(vector.LoadOp, (array, out.index(0)), storage_type(dtype, PAIR))
    return pair
