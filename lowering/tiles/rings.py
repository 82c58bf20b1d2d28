"""A ring of stages in shared memory, each with two mbarriers.

The producer waits on `empty` and TMA completes `full`; the readers wait on `full` and arrive on
`empty`. A cursor counts stages for ever, so its lap gives the parity to wait for.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr, MemRefType, i64
from xdsl.ir import Attribute, SSAValue

from fuser.dialects import cuda, ptx, tile
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, equal, less
from fuser.lowering.emit.emitter import INDEX
from fuser.lowering.tiles.editor import Editor


class Place(NamedTuple):
    """Where a tile starts: an array in shared memory, and the number of an element."""

    array: SSAValue
    offset: SSAValue


class SharedBytes:
    """A span of shared memory, which can be seen as an array of any of some element types."""

    def __init__(self, out: Editor, size: int, elements: list[Attribute], name: str) -> None:
        self._out, self._arrays = out, dict[Attribute, SSAValue]()
        for element in dict.fromkeys(elements):
            count = size // element.size  # type: ignore[attr-defined]
            type_ = MemRefType(element, [count], memory_space=cuda.SHARED_SPACE)
            array = out.op(cuda.SharedOp, (), type_, offset=IntegerAttr(out.shared_bytes, i64))
            array.name_hint = name
            self._arrays[element] = array
        out.shared_bytes += size

    def of_map(self, map_: SSAValue) -> SSAValue:
        return self._arrays[element_of(map_)]

    def lay_out(self, tiles: Iterable[SSAValue], start: Expr) -> dict[SSAValue, Place]:
        """The places of tiles that follow each other from the byte `start` on."""
        places: dict[SSAValue, Place] = {}
        for each in tiles:
            array = self._arrays[cuda.element_type(each)]
            places[each] = Place(array, self._out.index(start // ptx.itemsize_of(array)))
            start += tile.bytes_of(each)
        return places


def element_of(map_: SSAValue) -> Attribute:
    return cuda.element_type(ptx.map_of(map_).memory)


class Ring:
    def __init__(self, out: Editor, op: tile.RingOp) -> None:
        self._out, self._depth, self._readers = out, op.depth.data, op.readers.data
        users = sorted((use.operation for use in op.result.uses), key=list(out.func.walk()).index)
        copies = [each for each in users if isinstance(each, tile.CopyOp)]
        sizes = [each.bytes.data for each in users if isinstance(each, tile.ReserveOp)]
        self._stage_bytes = max(sizes, default=0)
        # A stage that other blocks write to is released in each of them.
        self._blocks = out.config.cluster if op.is_multicast else 1
        elements = [element_of(copy.map) for copy in copies]
        self._memory = SharedBytes(out, self._depth * self._stage_bytes, elements, "ring")

    def initialize(self) -> None:
        """Comes after all matrices have their memory, as those need a wider alignment."""
        out = self._out
        self._full = out.shared_array(DType.i64, 1, self._depth, "full")
        self._empty = out.shared_array(DType.i64, 1, self._depth, "empty")
        self._cursor = out.local_array(INDEX, 1, "cursor")
        out.store(out.index(0), self._cursor, 0)
        thread = out.thread()
        with out.when(out.test([less(thread, self._depth)])):
            out.write(ptx.MbarrierInitOp, self._full, thread, arrivals=1)
            releases = self._readers * self._blocks
            out.write(ptx.MbarrierInitOp, self._empty, thread, arrivals=releases)

    def reserve(self, op: tile.ReserveOp) -> None:
        self._out.write(ptx.MbarrierExpectOp, self._full, self._wait_for_release(), bytes=op.bytes)

    def copy(self, op: tile.CopyOp) -> None:
        """In a multicast, the blocks take turns with the boxes of each panel."""
        out, array = self._out, self._memory.of_map(op.map)
        width, box_rows = ptx.map_of(op.map).box.data[:2]
        blocks = out.config.cluster if op.multicast else 1
        slot, _ = self._position()
        start = (slot * self._stage_bytes + op.offset.data) // ptx.itemsize_of(array)
        column, top, *others = map(out.named, op.coordinates)
        rank = out.block() % blocks
        with (
            out.counted(op.panels.data, "panel") as panel,
            out.counted(op.rows.data // (box_rows * blocks), "box") as box,
        ):
            row = (box * blocks + rank) * box_rows
            target = array, start + (panel * op.rows.data + row) * width
            coordinates = [column + panel * width, top + row, *others]
            if op.ragged:
                dim = tile.SIDES.index(op.ragged.data)
                coordinates[dim] = self._inside(coordinates[dim], ptx.map_of(op.map).sizes[dim])
            out.write(ptx.TmaLoadOp, op.map, *target, self._full, slot, *coordinates, blocks=blocks)

    def _inside(self, start: Expr, size: SSAValue) -> Expr:
        """A box that lies past the edge is taken from the start of the tensor instead. TMA needs
        three times as long to fill a row with zeros as to load it."""
        out, index = self._out, self._out.index(start)
        choices = out.compare("lt", index, size), index, out.index(0)
        return out.named(out.op(arith.SelectOp, choices, INDEX))

    def wait(self, op: tile.AwaitOp) -> dict[SSAValue, Place]:
        out, (slot, lap) = self._out, self._position()
        out.write(ptx.MbarrierWaitOp, self._full, slot, lap % 2)
        return self._memory.lay_out(op.tiles, slot * self._stage_bytes)

    def advance(self) -> None:
        self._out.store(self._out.index(self._count() + 1), self._cursor, 0)

    def release(self, op: tile.ReleaseOp) -> None:
        out, lane = self._out, self._out.lane()
        slot = (self._count() + -op.behind.data % self._depth) % self._depth
        is_local = self._blocks == 1
        with out.when(out.test([equal(lane, 0) if is_local else less(lane, self._blocks)])):
            out.write(ptx.MbarrierArriveOp, self._empty, slot, *([] if is_local else [lane]))

    def drain(self) -> None:
        with self._out.counted(self._depth, "stage"):
            self._wait_for_release()
            self.advance()

    def _wait_for_release(self) -> Expr:
        """A fresh mbarrier lets a wait for the odd parity pass, so the first lap does not wait."""
        slot, lap = self._position()
        self._out.write(ptx.MbarrierWaitOp, self._empty, slot, 1 - lap % 2)
        return slot

    def _count(self) -> Expr:
        return self._out.named(self._out.load(self._cursor, 0))

    def _position(self) -> tuple[Expr, Expr]:
        count = self._count()
        return count % self._depth, count // self._depth
