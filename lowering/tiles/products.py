"""Lowers the product of two tiles to one `wgmma` for each 32 bytes of the shared dimension."""

from __future__ import annotations

from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr, bf16, f8E4M3FN, f8E5M2, f16, f32, i1, i64
from xdsl.ir import Attribute, SSAValue
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects import cuda, ptx, tile
from fuser.dialects.common.expr import Expr, as_expr
from fuser.dialects.common.integers import ceil_div, round_up
from fuser.lowering.tiles.editor import Editor
from fuser.lowering.tiles.rings import Place

_DTYPES: dict[Attribute, str] = {
    bf16: "bf16",
    f16: "f16",
    f8E4M3FN: "e4m3",
    f8E5M2: "e5m2",
    f32: "tf32",
}
_DESCRIPTOR_UNIT = 16
"""A descriptor holds its address in units of this many bytes, in its lowest bits."""


class _Factor:
    """The rows of the product from `first` on, or its columns, in a tile."""

    def __init__(
        self, out: Editor, value: SSAValue, place: Place, first: Expr, is_transposed: bool
    ) -> None:
        _, rows, self._width = tile.shape_of(value)
        self._out, self._is_transposed = out, is_transposed
        self._panel, self._itemsize = rows * self._width, ptx.itemsize_of(value)
        # `first` is a multiple of the width, so in a transposed tile it starts a panel.
        start = out.named(place.offset) + first * (rows if is_transposed else self._width)
        panel_bytes = self._panel * self._itemsize if is_transposed else 0
        self._start = out.write(
            ptx.DescriptorOp,
            place.array,
            start,
            panel=panel_bytes,
            half_rows=self._width * self._itemsize < ptx.ROW_BYTES,
            gives=[i64],
        )

    def at(self, depth: int) -> SSAValue:
        """The descriptor of the part that starts at `depth` of the shared dimension."""
        panel, column = divmod(depth, self._width)
        offset = depth * self._width if self._is_transposed else panel * self._panel + column
        step = self._out.constant(IntegerAttr(offset * self._itemsize // _DESCRIPTOR_UNIT, i64))
        return self._out.add(arith.AddiOp(self._start, step)) if offset else self._start


def _dtype_of(factor: SSAValue) -> str:
    if (element := cuda.element_type(factor)) not in _DTYPES:
        raise PassFailedException(f"tensor cores do not take {element}")
    return _DTYPES[element]


def lower_chain(out: Editor, op: tile.ChainOp, place: Place) -> None:
    """A thread has one register of the left factor for each four elements of the depth."""
    rhs = _Factor(out, op.rhs, place, as_expr(0), bool(op.rhs_transposed))
    for depth in range(0, op.depth, ptx.WGMMA_DEPTH_BYTES // ptx.itemsize_of(op.rhs)):
        out.write(
            ptx.RegisterWgmmaOp,
            *(op.accumulators, op.lhs, depth // 4, rhs.at(depth)),
            dtype=_dtype_of(op.rhs),
            columns=op.columns,
            rhs_transposed=op.rhs_transposed,
        )


def lower_mma(out: Editor, op: tile.MmaOp, lhs_place: Place, rhs_place: Place) -> None:
    lhs = _Factor(out, op.lhs, lhs_place, out.named(op.row), bool(op.lhs_transposed))
    _, _, width = tile.shape_of(op.rhs)
    dtype, rhs_dtype = _dtype_of(op.lhs), _dtype_of(op.rhs)
    parts = ceil_div(op.columns, ptx.WGMMA_MAX_COLUMNS)
    part = round_up(ceil_div(op.columns, parts), width) if parts > 1 else op.columns
    for column in range(0, op.columns, part):
        rhs = _Factor(out, op.rhs, rhs_place, as_expr(column), bool(op.rhs_transposed))
        first = out.named(op.first) + column // 2
        for depth in range(0, op.depth, ptx.WGMMA_DEPTH_BYTES // ptx.itemsize_of(op.lhs)):
            accumulates = out.constant(IntegerAttr(1, i1)) if depth else op.accumulates
            out.write(
                ptx.WgmmaOp,
                *(op.accumulators, first, lhs.at(depth), rhs.at(depth), accumulates),
                dtype=dtype,
                rhs_dtype=None if rhs_dtype == dtype else rhs_dtype,
                columns=min(part, op.columns - column),
                lhs_transposed=op.lhs_transposed,
                rhs_transposed=op.rhs_transposed,
            )
