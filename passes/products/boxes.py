"""The boxes in which TMA moves the rows of a factor's tile, if the last tile is ragged.

TMA is slow to fill rows with zeros, and in a product of one wave the slowest tile decides. Where it
can, the last tile moves back until it ends at the edge. Otherwise the boxes that lie past the edge
are taken from inside. Small ones then leave few empty rows, but each takes an instruction.
"""

from __future__ import annotations

from functools import lru_cache

from fuser.dialects import ptx
from fuser.dialects.sched.dataflow import Dataflow
from fuser.dialects.sched.groups import GroupOp
from fuser.dialects.sched.partners import PartnerOp

_SWIZZLE_ROWS = ptx.SWIZZLE_BYTES // ptx.ROW_BYTES
# What an instruction and an empty row add to the time of a load on an H100, in loaded rows.
INSTRUCTION_ROWS, _EMPTY_ROW = 22, 1.8


def can_move_back(flow: Dataflow, is_along_rows: bool, row_axis: str) -> bool:
    """Groups start their own tiles, partners need whole heads, and a reduction has a slot for each
    tile, which along the rows is shared out by column."""
    if any(isinstance(op, GroupOp) for op in flow.ops):
        return False
    if is_along_rows:
        return row_axis not in flow.reduced
    return not (flow.reduced or any(isinstance(op, PartnerOp) for op in flow.ops))


def overhead(rows: int, box: int, empty: int) -> float:
    """What the instructions and the `empty` rows of a tile add to its load, in loaded rows."""
    return INSTRUCTION_ROWS * rows // box + _EMPTY_ROW * empty


@lru_cache(maxsize=1024)
def box_rows(rows: int, size: int | None) -> int:
    """How many of a tile's `rows` TMA should move at a time. None stands for any size."""
    boxes = (box for box in range(_SWIZZLE_ROWS, ptx.MAX_BOX + 1, _SWIZZLE_ROWS) if rows % box == 0)
    return min(
        boxes, key=lambda box: overhead(rows, box, box // 2 if size is None else -size % box)
    )
