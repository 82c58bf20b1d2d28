"""Finds the factors whose last tile reaches past the edge of the result."""

from __future__ import annotations

from typing import NamedTuple

from fuser.dialects import tile
from fuser.dialects.common.expr import as_expr
from fuser.dialects.sched.groups import group_of
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.nest import count
from fuser.dialects.sched.schedule import Binding
from fuser.dialects.sched.tensor_cores import BlockTile
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.tensor_maps import StridedView
from fuser.passes.products.boxes import can_move_back


class Edge(NamedTuple):
    axis: str
    side: str
    """That of the factor's tile, as `tile.load` names it."""
    size: int | None
    """The length that the factor is expected to have there, unless that keeps changing."""
    moves_back: bool
    """Whether the last tile starts earlier, and so overlaps the one before it."""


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
    side, is_long = tile.SIDES[view.axes.index(axis)], facts.estimate(size) > span
    is_free = can_move_back(kernel.dataflow(), axis == block.row_axis, block.row_axis)
    return Edge(axis, side, expected, moves_back=is_free and is_long and side == "rows")
