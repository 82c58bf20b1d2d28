"""The `tile` dialect: the loads, products and stores of a tensor-core kernel, on whole tiles.

`lower-to-gpu` writes the first group of ops, each of which is complete when the next one starts.
`pipeline-loads` replaces its loads by the second group, and `lower-tiles` replaces all by `ptx`.

A tile in shared memory is a `memref<PANELS x ROWS x WIDTH>` whose panels lie side by side in the
tensor. Its rows have 128 bytes. Those of a transposed right factor may have 64, and those of what
is no factor fewer still. A *fragment* is 16 rows by up to 64 columns
in a warp's registers, laid out as accumulators are.
"""

from __future__ import annotations

from collections.abc import Container
from math import prod
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import I1, IndexType, MemRefType, UnitAttr, VectorType, f32
from xdsl.ir import Attribute, Dialect, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    var_operand_def,
    var_result_def,
)

from fuser.dialects import cuda
from fuser.dialects.common.attributes import CountAttr, NameAttr
from fuser.dialects.common.base import GpuLevelOp, require
from fuser.dialects.ptx import (
    BOX_ROW_BYTES,
    DESCRIBED_ROW_BYTES,
    ROW_BYTES,
    StoresByMap,
    TensorMapType,
    itemsize_of,
    map_of,
    verify_transfer,
)
from fuser.dialects.sched.device import WARP

SIDES = "panels", "rows"
"""Those of a tile, by the dimension of the tensor that each runs along."""
TEAMS = "tile.teams"
"""On the `scf.for` over a block's tiles: this many copies of the block's threads take turns."""
WALK = "tile.walk"
"""On the `scf.for` of a chain, whose products feed each other. It lists some words below."""
OVERLAP = "overlap"
"""A step's last products still run while the next step's first are issued."""
TURNS = "turns"
"""The warpgroups issue their products in turn, so that one's run under another's arithmetic."""
FRAGMENT_ROWS = 16


def tile_type(element: Attribute, panels: int, rows: int, width: int) -> MemRefType:
    return MemRefType(element, [panels, rows, width], memory_space=cuda.SHARED_SPACE)


def shape_of(tile: SSAValue) -> tuple[int, int, int]:
    """The panels of a tile, the rows of each, and the elements of a row."""
    assert isinstance(tile.type, MemRefType)
    panels, rows, width = tile.type.get_shape()
    return panels, rows, width


def bytes_of(tile: SSAValue) -> int:
    return prod(shape_of(tile)) * itemsize_of(tile)


def _verify_tile(value: SSAValue, row_bytes: Container[int] = BOX_ROW_BYTES) -> None:
    type_ = value.type
    is_tile = cuda.is_shared(value) and isinstance(type_, MemRefType) and len(type_.shape) == 3
    require(is_tile, "a tile is a memref of rank 3 in address space 3")
    _, rows, width = shape_of(value)
    require(width * itemsize_of(value) in row_bytes, f"the rows of a tile have {ROW_BYTES} bytes")
    require(rows > 0 and rows % 8 == 0, "a panel has a multiple of 8 rows")


@irdl_attr_definition
class RingType(ParametrizedAttribute, TypeAttribute):
    name = "tile.ring"


@irdl_op_definition
class RingOp(GpuLevelOp):
    """Shared memory for `depth` stages. A stage holds the tiles of loads that follow each other,
    and so many warps of the block are its `readers`. They fill it too, if it is `by_threads`."""

    name = "tile.ring"
    depth = prop_def(CountAttr)
    readers = prop_def(CountAttr)
    by_threads = opt_prop_def(UnitAttr)
    result = result_def(RingType)

    @property
    def is_multicast(self) -> bool:
        """Whether other blocks of the cluster fill it too."""
        users = (use.operation for use in self.result.uses)
        return any(isinstance(op, LoadOp | CopyOp) and op.multicast for op in users)

    def verify_(self) -> None:
        require(self.depth.data > 0, "expected at least one stage")


@irdl_op_definition
class LoadOp(GpuLevelOp):
    """The tile that starts at these coordinates, with zeros outside the tensor.

    With `multicast`, the blocks of the cluster all ask for the same tile, and share the work.
    If its `ragged` side, "rows" or "panels", reaches past the tensor, that part may hold anything.
    """

    name = "tile.load"
    ring = operand_def(RingType)
    map = operand_def(TensorMapType)
    coordinates = var_operand_def(IndexType)
    multicast = opt_prop_def(UnitAttr)
    ragged = opt_prop_def(NameAttr)
    tile = result_def(MemRefType)

    def verify_(self) -> None:
        require(not self.ragged or self.ragged.data in SIDES, f"expected {' or '.join(SIDES)}")
        _verify_tile(self.tile)
        verify_transfer(self.map, self.coordinates, self.tile)
        require(shape_of(self.tile)[1] % map_of(self.map).box.data[1] == 0, "expected whole boxes")


class ProductOp(GpuLevelOp):
    """A warpgroup multiplies 64 rows by a tile: by all its columns, or by the first `width`."""

    if TYPE_CHECKING:  # each op declares them in its own order
        accumulators: SSAValue
        rhs: SSAValue
        width: CountAttr | None
        rhs_transposed: UnitAttr | None

    @property
    def columns(self) -> int:
        return self.width.data if self.width else _depth_of(self.rhs, not self.rhs_transposed)

    def verify_(self) -> None:
        _verify_tile(self.rhs, DESCRIBED_ROW_BYTES if self.rhs_transposed else [ROW_BYTES])
        require(cuda.element_type(self.accumulators) == f32, "the accumulators must be f32")
        most = _depth_of(self.rhs, not self.rhs_transposed)
        require(self.columns in range(8, most + 1, 8), f"expected 8 to {most} columns, in eights")


@irdl_op_definition
class MmaOp(ProductOp):
    """A warpgroup multiplies the 64 rows of `lhs` from `row` on by `rhs`.

    The product goes to the accumulators from `first` on, or is added to them if `accumulates`.
    The shared dimension runs along the rows of a tile, unless that is transposed. With `length`,
    only so much of it is summed.
    """

    name = "tile.mma"
    accumulators = operand_def(MemRefType)
    first = operand_def(IndexType)
    lhs = operand_def(MemRefType)
    row = operand_def(IndexType)
    rhs = operand_def(MemRefType)
    accumulates = operand_def(I1)
    length = opt_prop_def(CountAttr)
    lhs_transposed = opt_prop_def(UnitAttr)
    rhs_transposed = opt_prop_def(UnitAttr)
    width = opt_prop_def(CountAttr)

    @property
    def depth(self) -> int:
        """The length of the shared dimension."""
        return self.length.data if self.length else _depth_of(self.lhs, bool(self.lhs_transposed))

    def verify_(self) -> None:
        _verify_tile(self.lhs, [ROW_BYTES])
        super().verify_()
        is_alike = cuda.element_type(self.lhs) == cuda.element_type(self.rhs)
        require(
            is_alike or itemsize_of(self.lhs) == itemsize_of(self.rhs) == 1, "the factors differ"
        )
        one = _depth_of(self.lhs, bool(self.lhs_transposed))
        other = _depth_of(self.rhs, bool(self.rhs_transposed))
        require(one == other, f"the factors are {one} and {other} deep")
        require(0 < self.depth <= one, f"the length must be from 1 to {one}")


@irdl_op_definition
class ChainOp(ProductOp):
    """A warpgroup multiplies 64 rows that it holds by `rhs`, and adds that to the
    accumulators. The registers of `lhs` are pairs, laid out as the results of a product are."""

    name = "tile.chain"
    accumulators = operand_def(MemRefType)
    lhs = operand_def(MemRefType)
    rhs = operand_def(MemRefType)
    rhs_transposed = opt_prop_def(UnitAttr)
    width = opt_prop_def(CountAttr)

    @property
    def depth(self) -> int:
        return _depth_of(self.rhs, bool(self.rhs_transposed))

    def verify_(self) -> None:
        super().verify_()
        pair, count = VectorType(cuda.element_type(self.rhs), [2]), self.depth // 4
        require(self.lhs.type == MemRefType(pair, [count]), f"expected {count} registers of {pair}")


def _depth_of(tile: SSAValue, is_transposed: bool) -> int:
    panels, rows, width = shape_of(tile)
    return rows if is_transposed else panels * width


@irdl_op_definition
class ReadOp(GpuLevelOp):
    """A warp reads the fragment at `row` and `column` of a tile, into the registers from `first`
    on. The fragment's rows are the columns of a tile that is `transposed`."""

    name = "tile.read"
    registers = operand_def(MemRefType)
    first = operand_def(IndexType)
    tile = operand_def(MemRefType)
    row = operand_def(IndexType)
    column = opt_prop_def(CountAttr)
    transposed = opt_prop_def(UnitAttr)

    @property
    def first_column(self) -> int:
        return self.column.data if self.column else 0

    @property
    def columns(self) -> int:
        return min(_depth_of(self.tile, bool(self.transposed)), shape_of(self.tile)[2])

    def verify_(self) -> None:
        _verify_tile(self.tile)
        itemsize = itemsize_of(self.tile)
        require(itemsize <= 2, "expected elements of 8 or 16 bits")
        require(itemsize == 2 or not self.transposed, "only 16-bit elements can be transposed")
        columns, width = _depth_of(self.tile, bool(self.transposed)), self.columns
        is_inside = self.first_column in range(0, columns - width + 1, width)
        require(is_inside, f"the column must be a multiple of {width} within the tile")


@irdl_op_definition
class StoreOp(StoresByMap):
    """A warp stores a fragment at these coordinates, but for what lies outside the tensor. Each of
    the block's first `warps` has room in shared memory for `depth` fragments on their way. The
    fragment's rows are the columns of a tensor that is `transposed`."""

    name = "tile.store"
    fragment = operand_def(MemRefType)
    map = operand_def(TensorMapType)
    coordinates = var_operand_def(IndexType)
    depth = prop_def(CountAttr)
    warps = prop_def(CountAttr)
    transposed = opt_prop_def(UnitAttr)

    @property
    def columns(self) -> int:
        assert isinstance(self.fragment.type, MemRefType)
        held = self.fragment.type.element_count() * itemsize_of(self.fragment)
        return held // itemsize_of(map_of(self.map).memory) * WARP // FRAGMENT_ROWS

    def verify_(self) -> None:
        verify_transfer(self.map, self.coordinates, self.fragment)
        rows = map_of(self.map).box.data[0 if self.transposed else 1]
        require(rows == FRAGMENT_ROWS, "the box must be one fragment")
        is_legal = not self.transposed or itemsize_of(map_of(self.map).memory) == 2
        require(is_legal, "only 16-bit elements can be transposed")
        require(self.depth.data > 0, "expected a depth of at least 1")


# Each thread has a cursor for each ring, which points to one stage and starts at the first.


class RingAccessOp(GpuLevelOp):
    ring = operand_def(RingType)


@irdl_op_definition
class ReserveOp(RingAccessOp):
    """Waits until the stage at the cursor is released, and announces the bytes that will come."""

    name = "tile.reserve"
    bytes = prop_def(CountAttr)


@irdl_op_definition
class CopyOp(GpuLevelOp):
    """Starts to load a tile into the stage at the cursor, `offset` bytes from its start."""

    name = "tile.copy"
    ring = operand_def(RingType)
    map = operand_def(TensorMapType)
    coordinates = var_operand_def(IndexType)
    panels = prop_def(CountAttr)
    rows = prop_def(CountAttr)
    offset = prop_def(CountAttr)
    multicast = opt_prop_def(UnitAttr)
    ragged = opt_prop_def(NameAttr)

    def verify_(self) -> None:
        verify_transfer(self.map, self.coordinates, map_of(self.map).memory)


@irdl_op_definition
class AwaitOp(RingAccessOp):
    """Waits until the stage at the cursor is full, and gives its tiles."""

    name = "tile.await"
    tiles = var_result_def(MemRefType)

    def verify_(self) -> None:
        for tile in self.tiles:
            _verify_tile(tile)


@irdl_op_definition
class AdvanceOp(RingAccessOp):
    """Moves the cursor to the next stage."""

    name = "tile.advance"


@irdl_op_definition
class ReleaseOp(RingAccessOp):
    """A warp has finished reading the stage that lies so many behind the cursor."""

    name = "tile.release"
    behind = prop_def(CountAttr)


@irdl_op_definition
class DrainOp(RingAccessOp):
    """Waits until all stages are released, after which no other block signals this one."""

    name = "tile.drain"


Tile = Dialect(
    "tile",
    [
        RingOp,
        LoadOp,
        MmaOp,
        ChainOp,
        ReadOp,
        StoreOp,
        ReserveOp,
        CopyOp,
        AwaitOp,
        AdvanceOp,
        ReleaseOp,
        DrainOp,
    ],
    [RingType],
)
