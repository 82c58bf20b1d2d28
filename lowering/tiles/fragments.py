"""Moves fragments between a warp's registers and shared memory, and stores them from there."""

from __future__ import annotations

from xdsl.dialects import arith, vector
from xdsl.dialects.builtin import VectorType
from xdsl.ir import SSAValue

from fuser.dialects import cuda, ptx, tile
from fuser.dialects.common.expr import Expr, ExprLike, equal
from fuser.lowering.emit.emitter import INDEX
from fuser.lowering.tiles.editor import Editor
from fuser.lowering.tiles.rings import Place, SharedBytes, element_of

_WIDTH = 64
_CHUNK = 8
"""The swizzle moves the elements of a row in chunks of this many."""


def swizzled(out: Editor, row: Expr, column: Expr, width: int = _WIDTH) -> Expr:
    """The place of an element in a panel. Chunk `c` of row `r` is stored at `c xor (r mod 8)`."""
    size = width * _CHUNK // _WIDTH
    chunk = out.add(arith.XOrIOp(out.index(column // size), out.index(row % 8)))
    return row * width + out.named(chunk) * size + column % size


def _move(
    out: Editor,
    instruction: type[ptx.MatrixMoveOp],
    registers: tuple[SSAValue, ExprLike],
    memory: tuple[SSAValue, Expr],
) -> None:
    """Each instruction moves 16 columns."""
    (array, first), (shared, start), lane = registers, memory, out.lane()
    with out.counted(_WIDTH // (2 * _CHUNK), "part") as part:
        offset = start + swizzled(out, lane % 16, (2 * part + lane // 16) * _CHUNK)
        out.write(instruction, array, first + 4 * part, shared, offset)


def _store_pairs(
    out: Editor, registers: tuple[SSAValue, int], memory: tuple[SSAValue, Expr]
) -> None:
    """Half a fragment of 32-bit elements, for which there is no `stmatrix`."""
    (array, first), (shared, start), lane = registers, memory, out.lane()
    type_ = VectorType(cuda.element_type(shared), [2])
    with out.counted(8, "pair") as pair:
        row, column = pair % 2 * 8 + lane // 4, pair // 2 * 8 + lane % 4 * 2
        value = out.op(vector.LoadOp, (array, out.index(first + 2 * pair)), type_)
        at = start + swizzled(out, row, column, _WIDTH // 2)
        out.op(vector.StoreOp, (value, shared, out.index(at)))


def lower_read(out: Editor, op: tile.ReadOp, place: Place) -> None:
    start, first, row = (out.named(each) for each in (place.offset, op.first, op.row))
    rows, column = tile.shape_of(op.tile)[1], op.first_column
    if not op.transposed:
        start += column * rows + row * _WIDTH
        return _move(out, ptx.LoadMatrixOp, (op.registers, first), (place.array, start))
    start, lane = start + (row // _WIDTH * rows + column) * _WIDTH, out.lane()
    with out.counted(_WIDTH // (2 * _CHUNK), "part") as part:
        stored_row = (2 * part + lane // 16) * _CHUNK + lane % _CHUNK
        offset = start + swizzled(out, stored_row, row % _WIDTH + lane // _CHUNK % 2 * _CHUNK)
        operands = op.registers, first + 4 * part, place.array, offset
        out.write(ptx.LoadMatrixOp, *operands, transposed=True)


class Staging:
    """Where stored fragments wait for TMA. Each warp has its own, so none waits for another."""

    def __init__(self, out: Editor, stores: list[tile.StoreOp]) -> None:
        self._out = out
        self._depth = max((op.depth.data for op in stores), default=0)
        if stores:
            fragments = self._depth * max(op.warps.data for op in stores)
            size = fragments * tile.FRAGMENT_ROWS * ptx.ROW_BYTES
            self._memory = SharedBytes(out, size, [element_of(op.map) for op in stores], "staging")
            self._warp = out.index(out.warp())
            self._stored = out.local_array(INDEX, 1, "stored")
            out.store(out.index(0), self._stored, 0)

    def store(self, op: tile.StoreOp) -> None:
        """A row of a box has 128 bytes, so a fragment of 32-bit elements leaves as two boxes."""
        out, array = self._out, self._memory.of_map(op.map)
        width, (column, *others) = ptx.ROW_BYTES // ptx.itemsize_of(array), op.coordinates
        for first in range(0, _WIDTH, width):
            stored = out.named(out.load(self._stored, 0))
            box = out.named(self._warp) * self._depth + stored % self._depth
            start, is_first_lane = (
                box * tile.FRAGMENT_ROWS * width,
                out.test([equal(out.lane(), 0)]),
            )
            with out.when(is_first_lane):
                out.write(ptx.TmaStoreWaitOp, pending=self._depth - 1)
            out.write(ptx.WarpSyncOp)
            if width == _WIDTH:
                _move(out, ptx.StoreMatrixOp, (op.fragment, 0), (array, start))
            else:
                _store_pairs(out, (op.fragment, first // 2), (array, start))
            out.write(ptx.ProxyFenceOp)
            out.write(ptx.WarpSyncOp)
            with out.when(is_first_lane):
                out.write(ptx.TmaStoreOp, op.map, array, start, out.named(column) + first, *others)
            out.store(out.index((stored + 1) % self._depth), self._stored, 0)

    def drain(self) -> None:
        """Shared memory ends with its block, so the stores must have read it by then."""
        if self._depth:
            self._out.write(ptx.TmaStoreWaitOp, pending=0)
