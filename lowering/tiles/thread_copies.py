"""Loads a tile without TMA: each thread of the block copies its share of the vectors."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, i64
from xdsl.ir import SSAValue

from fuser.dialects import cuda, ptx, tile
from fuser.dialects.common.expr import Expr, less, maximum, minimum, total
from fuser.dialects.common.integers import ceil_div
from fuser.lowering.emit.emitter import INDEX
from fuser.lowering.tiles.editor import Editor
from fuser.lowering.tiles.fragments import swizzled


def copy_tile(
    out: Editor, op: tile.LoadOp, coordinates: Sequence[Expr], target: SSAValue, start: Expr
) -> None:
    """Writes the tile at `coordinates` to `target` from `start` on, as TMA would."""
    described, threads = ptx.map_of(op.map), out.config.threads
    panels, rows, width = tile.shape_of(op.tile)
    vector = described.vector.data if described.vector else 1
    offset, *layout = map(out.named, described.layout)
    (columns, height, *_), (pitch, *strides) = layout[: described.rank], layout[described.rank :]
    left, top, *batch = coordinates
    origin = offset + total(index * stride for index, stride in zip(batch, strides))
    per_row, thread = width // vector, out.named(out.index(out.thread()), threads)
    with (
        out.counted(panels, "panel") as panel,
        out.counted(ceil_div(rows * per_row, threads), "share") as share,
    ):
        row, column = (share * threads + thread) // per_row, thread % per_row
        with out.when(out.test([less(row, rows)])):
            at = start + panel * rows * width + swizzled(out, row, column * vector)
            first = left + panel * width + column * vector
            # A row past the edge reads nothing, and takes an address that cannot overflow.
            source = origin + minimum(top + row, height - 1) * pitch + first
            if vector == 1:  # cp.async moves at least 4 bytes
                zero = FloatAttr(0.0, cuda.element_type(target))  # type: ignore[call-overload]
                is_inside = out.test([less(top + row, height), less(first, columns)])
                load = lambda: out.load(described.memory, source)  # noqa: E731
                out.store(out.either(is_inside, load, lambda: out.constant(zero)), target, at)
                return
            inside = out.index(maximum(minimum(columns - first, vector), 0))
            has_row = out.compare("lt", out.index(top + row), out.index(height))
            count = out.op(arith.SelectOp, (has_row, inside, out.index(0)), INDEX)
            operands = described.memory, out.index(source), target, out.index(at), count
            out.op(cuda.AsyncCopyOp, operands, slots=IntegerAttr(vector, i64))
