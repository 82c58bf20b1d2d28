"""Moves fragments between a warp's registers and shared memory, and stores them from there."""

from __future__ import annotations

from dataclasses import dataclass, replace

from xdsl.dialects import arith, vector
from xdsl.dialects.builtin import VectorType
from xdsl.ir import SSAValue

from fuser.dialects import cuda, ptx, tile
from fuser.dialects.common.expr import Expr, ExprLike
from fuser.lowering.tiles.editor import Editor
from fuser.lowering.tiles.rings import Place

_WIDTH = 64
_CHUNK_BYTES = 16
"""The swizzle moves the bytes of a row in chunks of this many."""
_SIDE = 8
"""Of the matrices that `ldmatrix` and `stmatrix` move."""


def swizzled(out: Editor, row: Expr, column: Expr, width: int = _WIDTH, itemsize: int = 2) -> Expr:
    """The place of an element in a panel. If rows have 128 bytes, chunk `c` of row `r` is stored at
    `c xor (r mod 8)`. Shorter rows that lie within the same 128 bytes are shuffled alike."""
    size = _CHUNK_BYTES // itemsize
    pattern = row % 8 // (ptx.ROW_BYTES // (width * itemsize))
    chunk = out.add(arith.XOrIOp(out.index(column // size), out.index(pattern)))
    return row * width + out.named(chunk) * size + column % size


@dataclass(frozen=True)
class Fragment:
    """A fragment in the registers from `first` on, and its place in a panel in shared memory."""

    registers: SSAValue
    first: ExprLike
    columns: int
    shared: SSAValue
    start: Expr
    width: int
    """That of the panel."""
    is_transposed: bool = False
    shift: ExprLike = 0
    """Where the fragment starts within the rows of the panel."""

    def move(self, out: Editor, is_store: bool) -> None:
        """Only 16-bit elements move as matrices, and older cards can only load them so."""
        is_whole = ptx.itemsize_of(self.shared) == 2 and (out.device.has_wgmma or not is_store)
        (self._move_matrices if is_whole else self._move_pairs)(out, is_store)

    def offset(self, out: Editor, row: Expr, column: Expr) -> Expr:
        itemsize = ptx.itemsize_of(self.shared)
        return self.start + swizzled(out, row, column + self.shift, self.width, itemsize)

    def _move_matrices(self, out: Editor, is_store: bool) -> None:
        """Each instruction moves 16 columns."""
        instruction, lane = ptx.StoreMatrixOp if is_store else ptx.LoadMatrixOp, out.lane()
        with out.counted(self.columns // (2 * _SIDE), "part") as part:
            row, column = lane % 16, (2 * part + lane // 16) * _SIDE
            if self.is_transposed:
                row, column = column + lane % _SIDE, lane // _SIDE % 2 * _SIDE
            offset = self.offset(out, row, column)
            operands = self.registers, self.first + 4 * part, self.shared, offset
            out.write(instruction, *operands, transposed=self.is_transposed)

    def _move_pairs(self, out: Editor, is_store: bool) -> None:
        type_, lane = VectorType(cuda.element_type(self.shared), [2]), out.lane()
        with out.counted(self.columns // 4, "pair") as pair:
            row, column = pair % 2 * 8 + lane // 4, pair // 2 * 8 + lane % 4 * 2
            place = self.shared, out.index(self.offset(out, row, column))
            if not is_store:
                return out.store(
                    out.op(vector.LoadOp, place, type_), self.registers, self.first + pair
                )
            if cuda.element_type(self.registers) == type_:
                value = out.load(self.registers, self.first + pair)
            else:
                at = out.index(self.first + 2 * pair)
                value = out.op(vector.LoadOp, (self.registers, at), type_)
            out.op(vector.StoreOp, (value, *place))


def lower_read(out: Editor, op: tile.ReadOp, place: Place) -> None:
    start, first, row = (out.named(each) for each in (place.offset, op.first, op.row))
    (_, rows, width), column = tile.shape_of(op.tile), op.first_column
    fragment = Fragment(op.registers, first, op.columns, place.array, start, width)
    if op.transposed:
        start += (row // width * rows + column) * width
        fragment = replace(fragment, is_transposed=True, shift=row % width)
    else:
        start += column * rows + row * width
    replace(fragment, start=start).move(out, is_store=False)
