"""Packs an element and its index into integers, whose order is that of a stable sort.

The *rank* of an element is a signed integer that is ordered as the elements are. The *tag* is its
index and then its sign bit, which the rank of a zero or a NaN does not show. A key is the rank
followed by the tag, in as few registers as they fit, so no two keys of a row are equal.

A key of two registers is also a positive f64, and those are ordered as their bits are. Where the
device compares them quickly, that takes one instruction on an idle unit for two on a busy one.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.dtypes import DType
from fuser.dialects.sched.body import SortOp
from fuser.dialects.sched.device import DeviceSpec
from fuser.lowering.emit.arithmetic import Arithmetic, cast, select
from fuser.lowering.emit.emitter import Emitter
from fuser.lowering.emit.types import storage_type

Key = Sequence[SSAValue]
# As an f32, a narrow float has zeros in all but this many of its leading bits.
_LEADING_BITS = {DType.f8e4m3: 12, DType.f8e5m2: 11, DType.bf16: 16, DType.f16: 19}
_BIAS = 2**60  # This lies above a rank's bits, and makes its key a normal f64.
_NAN_BITS = {DType.i32: 0x7FC00000, DType.i64: 0x7FF8 << 48}


class Keys:
    def __init__(self, out: Emitter, op: SortOp, length: int, device: DeviceSpec) -> None:
        dtype, is_descending = op.dtype, bool(op.descending)
        self._out, self._dtype, self._is_descending = out, dtype, is_descending
        self._ranks = Arithmetic(out, DType.i64 if dtype.itemsize == 8 else DType.i32)
        self._tags = Arithmetic(out, DType.i32)
        self._tag_bits = (length - 1).bit_length() + 1
        width = 8 * self._ranks.dtype.itemsize
        self._spare_bits = width - _LEADING_BITS.get(dtype, min(8 * dtype.itemsize + 1, width))
        """The low bits that are zero in each rank."""
        self.dtypes = [DType.i64, DType.i32] if width == 64 else [DType.i64]
        if self._tag_bits <= self._spare_bits:
            self.dtypes = [DType.i32]
        self._compares_doubles = self.dtypes == [DType.i64] and device.has_fast_doubles

    def last(self) -> Key:
        """A key that follows those of all elements."""
        if self.dtypes == [DType.i64]:
            return [Arithmetic(self._out, DType.i64).value(2 * _BIAS)]
        return [Arithmetic(self._out, dtype).value(dtype.limits[1]) for dtype in self.dtypes]

    def precedes(self, a: Key, b: Key) -> SSAValue:
        out, logic = self._out, self._tags.logic
        if self._compares_doubles:
            doubles = (out.op(arith.BitcastOp, key, storage_type(DType.f64)) for key in (a, b))
            return Arithmetic(out, DType.f64).apply("lt", *doubles)
        is_less = out.compare("lt", a[0], b[0])
        if len(a) == 1:
            return is_less
        by_tag = out.compare("eq", a[0], b[0]), out.compare("lt", a[1], b[1])
        return logic.apply("bitwise_or", is_less, logic.apply("bitwise_and", *by_tag))

    def ordered(self, a: Key, b: Key) -> tuple[Key, Key]:
        if self.dtypes == [DType.i32]:
            return [self._tags.apply("minimum", *a, *b)], [self._tags.apply("maximum", *a, *b)]
        is_in_order = self.precedes(a, b)
        return self.choose(is_in_order, a, b), self.choose(is_in_order, b, a)

    def choose(self, condition: SSAValue, a: Key, b: Key) -> Key:
        return [select(self._out, condition, x, y) for x, y in zip(a, b)]

    def pack(self, element: SSAValue, index: SSAValue) -> Key:
        out, tags = self._out, self._tags
        rank, sign = self._rank(cast(out, element, self._dtype, self._dtype.widened))
        tag = tags.apply("bitwise_or", self._shift(arith.ShLIOp, tags, index, 1), sign)
        if len(self.dtypes) == 2:
            return rank, tag
        words = Arithmetic(out, self.dtypes[0])
        rank, tag = (cast(out, part, DType.i32, words.dtype) for part in (rank, tag))
        if words.dtype is DType.i64:
            rank = words.apply("add", self._shift(arith.ShLIOp, words, rank, self._tag_bits), _BIAS)
        return [words.apply("bitwise_or", rank, tag)]

    def unpack(self, key: Key) -> tuple[SSAValue, SSAValue]:
        """The element and its index."""
        out, tags = self._out, self._tags
        if len(self.dtypes) == 2:
            rank, tag = key
        elif self.dtypes == [DType.i64]:
            high = self._shift(arith.ShRSIOp, Arithmetic(out, DType.i64), key[0], self._tag_bits)
            rank, low = (cast(out, part, DType.i64, DType.i32) for part in (high, key[0]))
            tag = tags.apply("bitwise_and", low, (1 << self._tag_bits) - 1)
        else:
            tag = tags.apply("bitwise_and", key[0], (1 << self._tag_bits) - 1)
            rank = tags.apply("bitwise_xor", key[0], tag)
        element = self._element(rank, tags.apply("bitwise_and", tag, 1))
        index = self._shift(arith.ShRSIOp, tags, tag, 1)
        return cast(out, element, self._dtype.widened, self._dtype), index

    def _rank(self, x: SSAValue) -> tuple[SSAValue, SSAValue]:
        """The rank, and the sign bit that it loses."""
        m, (lowest, highest) = self._ranks, self._ranks.dtype.limits
        if not self._dtype.is_float:
            rank = m.apply("bitwise_xor", x, lowest) if self._dtype is DType.u64 else x
            rank = m.apply("bitwise_not", rank) if self._is_descending else rank
            return self._shift(arith.ShLIOp, m, rank, self._spare_bits), self._tags.value(0)
        bits = self._out.op(arith.BitcastOp, (x,), storage_type(m.dtype))
        is_negative, size = m.apply("lt", bits, 0), m.apply("bitwise_and", bits, highest)
        is_nan = Arithmetic(self._out, self._dtype.widened).apply("isnan", x)
        rank = m.where(is_nan, _NAN_BITS[m.dtype], m.where(is_negative, m.apply("neg", size), size))
        rank = m.apply("neg", rank) if self._is_descending else rank
        return rank, self._tags.where(is_negative, 1, 0)

    def _element(self, rank: SSAValue, sign: SSAValue) -> SSAValue:
        m, lowest = self._ranks, self._ranks.dtype.limits[0]
        if not self._dtype.is_float:
            x = self._shift(arith.ShRSIOp, m, rank, self._spare_bits)
            x = m.apply("bitwise_not", x) if self._is_descending else x
            return m.apply("bitwise_xor", x, lowest) if self._dtype is DType.u64 else x
        sign_bit = m.where(self._tags.apply("ne", sign, 0), lowest, 0)
        bits = m.apply("bitwise_or", m.apply("abs", rank), sign_bit)
        element: SSAValue = self._out.op(
            arith.BitcastOp, (bits,), storage_type(self._dtype.widened)
        )
        return element

    def _shift(self, op_class: type[Operation], m: Arithmetic, x: SSAValue, bits: int) -> SSAValue:
        shifted: SSAValue = self._out.op(op_class, (x, m.value(bits)), x.type) if bits else x
        return shifted
