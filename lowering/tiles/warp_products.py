"""Lowers the products of one stage to `mma.sync`, with which each warp multiplies its own rows.

A warp loads 16 by 16 elements of a factor with one `ldmatrix`, as four blocks of 8 by 8. It holds
its rows of each left factor, and uses each piece of a right one for all of them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.dialects.builtin import VectorType
from xdsl.ir import SSAValue

from fuser.dialects import cuda, ptx, tile
from fuser.dialects.common.expr import Expr
from fuser.dialects.sched.device import WARP
from fuser.lowering.tiles.editor import Editor
from fuser.lowering.tiles.fragments import swizzled
from fuser.lowering.tiles.rings import Place

_SIDE = 16
_BLOCK = 8
_REGISTERS = 4


def lower_mmas(out: Editor, ops: Sequence[tile.MmaOp], places: Mapping[SSAValue, Place]) -> None:
    warp_row = out.thread() % ptx.WARPGROUP // WARP * _SIDE
    with out.counted(ops[0].depth // _SIDE, "depth") as depth:
        lefts: dict[tuple[SSAValue, SSAValue], SSAValue] = {}
        for op in ops:
            if (op.lhs, op.row) not in lefts:
                first = out.named(op.row) + warp_row, depth * _SIDE
                is_transposed = bool(op.lhs_transposed)
                lefts[op.lhs, op.row] = _piece(out, op.lhs, places, first, is_transposed, True)
        for rhs in dict.fromkeys(op.rhs for op in ops):
            sharing = [op for op in ops if op.rhs is rhs]
            with out.counted(sharing[0].columns // _SIDE, "piece") as piece:
                first, is_transposed = (
                    (piece * _SIDE, depth * _SIDE),
                    bool(sharing[0].rhs_transposed),
                )
                right = _piece(out, rhs, places, first, is_transposed, False)
                for op in sharing:
                    for half in range(2):
                        sums = (
                            op.accumulators,
                            out.named(op.first) + (2 * piece + half) * _REGISTERS,
                        )
                        with out.at(op):
                            out.write(ptx.MmaOp, *sums, lefts[op.lhs, op.row], right, 2 * half)


def lower_warp_chain(out: Editor, op: tile.ChainOp, places: Mapping[SSAValue, Place]) -> None:
    with out.counted(op.depth // _SIDE, "depth") as depth:
        left = out.local_array(cuda.element_type(op.lhs), _REGISTERS, "left")
        with out.counted(_REGISTERS, "register") as register:
            out.store(out.load(op.lhs, depth * _REGISTERS + register), left, register)
        with out.counted(op.columns // _SIDE, "piece") as piece:
            first = piece * _SIDE, depth * _SIDE
            right = _piece(out, op.rhs, places, first, bool(op.rhs_transposed), False)
            for half in range(2):
                sums = op.accumulators, (2 * piece + half) * _REGISTERS
                out.write(ptx.MmaOp, *sums, left, right, 2 * half)


def _piece(
    out: Editor,
    factor: SSAValue,
    places: Mapping[SSAValue, Place],
    first: tuple[Expr, Expr],
    is_transposed: bool,
    is_left: bool,
) -> SSAValue:
    """Registers with the elements from `first` on, which is along the side and along the depth.
    A left factor's blocks go along its side first, and a right one's along the depth."""
    (_, rows, width), (array, start), lane = tile.shape_of(factor), places[factor], out.lane()
    steps = lane // _BLOCK % 2 * _BLOCK, lane // (2 * _BLOCK) * _BLOCK
    side, depth = (a + b for a, b in zip(first, steps if is_left else steps[::-1]))
    row, column = (depth, side) if is_transposed else (side, depth)
    within = swizzled(out, row + lane % _BLOCK, column % width)
    at = out.named(start) + column // width * rows * width + within
    pair = VectorType(cuda.element_type(array), [2])
    registers = out.local_array(pair, _REGISTERS, "left" if is_left else "right")
    out.write(ptx.LoadMatrixOp, registers, 0, array, at, transposed=is_transposed)
    return registers
