"""Arrays that hold a value for each iteration of a thread's unrolled loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from xdsl.dialects import vector
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, total
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.nest import Loop, count, position
from fuser.dialects.sched.schedule import Binding
from fuser.lowering.emit.emitter import Emitter
from fuser.lowering.emit.types import storage_type

_BANK_BYTES = 4


@dataclass(frozen=True)
class Tile:
    array: SSAValue
    dtype: DType
    element: Expr
    """The number of the current iteration's element, over the loop variables."""
    width: int = 1
    """The elements in one slot of the array. Narrow types stay packed this way."""

    @staticmethod
    def in_registers(
        out: Emitter, dtype: DType, loops: Sequence[Loop], name: str, width: int = 1
    ) -> Tile:
        array = out.local_array(storage_type(dtype, width), count(loops) // width, name)
        return Tile(array, dtype, position(loops), width)

    @staticmethod
    def in_shared(
        out: Emitter, dtype: DType, loops: Sequence[Loop], threads: Sequence[Loop], width: int
    ) -> Tile:
        """Each thread has its own slots, next to those of its neighbours."""
        array = out.shared_array(dtype, width, count(loops) * count(threads) // width, "row")
        own = position(loops)
        slot = own // width * count(threads) + position(threads)
        return Tile(array, dtype, slot * width + own % width, width)

    @staticmethod
    def for_exchange(
        out: Emitter, dtype: DType, writer: Sequence[Loop], reader: Sequence[Loop]
    ) -> Tile:
        """Pads the strides so that the lanes of a warp meet different banks under both bindings."""
        written, read = _lane_strides(writer), _lane_strides(reader)
        words, strides = 1, {}
        for loop in sorted(writer, key=lambda loop: loop.name not in written):
            if loop.name in read and loop.name not in written:
                words += (read[loop.name] - words) % WARP
            strides[loop] = words
            words *= loop.count
        spread = max(_BANK_BYTES // dtype.itemsize, 1)
        array = out.shared_array(dtype, 1, words * spread, "exchange")
        return Tile(array, dtype, total(k.variable * s * spread for k, s in strides.items()))

    @property
    def slot(self) -> Expr:
        return self.element // self.width

    @property
    def is_packed(self) -> bool:
        """Whether it holds several elements in each register."""
        size = self.dtype.itemsize
        return size < 4 <= size * self.width and not cuda.is_shared(self.array)

    def at(self, point: Mapping[str, Expr]) -> Tile:
        """The same tile, for these values of some loops' variables."""
        return replace(self, element=self.element.substitute(point))

    def read(self, out: Emitter) -> SSAValue:
        value = out.load(self.array, self.slot)
        if self.width == 1:
            return value
        within = out.index(self.element % self.width)
        return out.add(vector.ExtractOp(value, [within], storage_type(self.dtype)))

    def clear(self, out: Emitter, zero: SSAValue) -> None:
        """Fills a tile in registers."""
        assert isinstance(self.array.type, MemRefType)
        with out.counted(self.array.type.element_count(), "slot") as slot:
            out.store(zero, self.array, slot)

    def write(self, out: Emitter, value: SSAValue) -> None:
        out.store(value, self.array, self.slot)


def _lane_strides(loops: Sequence[Loop]) -> dict[str, int]:
    """The thread loops that vary within a warp, with the lanes between their iterations."""
    strides, stride = {}, 1
    for loop in reversed(loops):
        if loop.binding is Binding.THREAD and stride < WARP:
            strides[loop.name] = stride
            stride *= loop.count
    return strides
