"""Keeps TMA inside a factor, where the last tile reaches past the edge of the result.

TMA is slow to fill rows with zeros, and in a product of one wave the slowest tile decides. Nothing
needs those zeros, since their results are dropped. So such a factor moves in small boxes, and those
that lie past the edge are taken from inside.
"""

from __future__ import annotations

from typing import NamedTuple

from fuser.dialects import ptx, tile
from fuser.dialects.common.expr import as_expr
from fuser.dialects.sched.groups import group_of
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.nest import count
from fuser.dialects.sched.schedule import Binding
from fuser.dialects.sched.tensor_cores import BlockTile
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.tensor_maps import StridedView

_SWIZZLE_ROWS = ptx.SWIZZLE_BYTES // ptx.ROW_BYTES
# Each box takes an instruction, so the last one inside may have this many empty rows.
_EMPTY_ROWS = 16


class Edge(NamedTuple):
    side: str
    """That of the factor's tile, as `tile.load` names it."""
    size: int | None
    """The length that the factor is expected to have there, unless that keeps changing."""


def edge_of(
    view: StridedView, axis: str, block: BlockTile, kernel: KernelOp, facts: Facts
) -> Edge | None:
    """None if no tile reaches past the end of `axis`, or if groups cut that."""
    blocks = count(k for k in kernel.nest().bound_to(Binding.CLUSTER) if axis in k.axes)
    span = blocks * (block.rows if axis == block.row_axis else block.columns)
    group, size = group_of(kernel.block), kernel.extents[axis]
    if (group and group.axis == axis) or facts.known.quotient(size, as_expr(span)) is not None:
        return None
    expected = None if facts.varies(size) else facts.estimate(size)
    return Edge(tile.SIDES[view.axes.index(axis)], expected)


def box_rows(rows: int, edge: Edge | None) -> int:
    """How many of a tile's `rows` TMA should move at a time."""
    boxes = [box for box in range(_SWIZZLE_ROWS, ptx.MAX_BOX + 1, _SWIZZLE_ROWS) if rows % box == 0]
    if not edge or edge.side != "rows":
        return max(boxes)
    return max(
        box for box in boxes if (box // 2 if edge.size is None else -edge.size % box) <= _EMPTY_ROWS
    )
