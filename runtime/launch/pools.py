"""Gives the small temporaries of a batch one allocation, where each would cost a microsecond."""

from __future__ import annotations

from itertools import groupby
from typing import NamedTuple

from fuser.dialects.common.integers import round_up
from fuser.dialects.common.tensor import ALIGNMENT
from fuser.runtime.compile.plan import Allocate, Launch, Plan, Release, slots_of

# A pool lives as long as any of its members, so those must be too small for that to matter.
_MAX_MEMBER_BYTES = 16 * 1024
_MIN_MEMBERS = 4


class Share(NamedTuple):
    first: int
    """The slot that allocates the pool."""
    pool_bytes: int
    offset: int


def pooled_slots(plan: Plan) -> dict[int, Share]:
    """Of the slots that are allocated one after another, those that only kernels get to see."""
    others = (step for step in plan.steps if not isinstance(step, Launch | Release))
    seen = {*plan.outputs, *(slot for step in others for slot in slots_of(step)[0])}
    shares: dict[int, Share] = {}
    for _, run in groupby(plan.steps, type):
        offsets: dict[int, int] = {}
        total = 0
        for slot in (step.slot for step in run if isinstance(step, Allocate)):
            size = (plan.slots[slot].end * plan.slots[slot].dtype.itemsize).constant
            is_plain = slot not in seen and plan.slots[slot].offset == 0
            if is_plain and size is not None and 0 < size <= _MAX_MEMBER_BYTES:
                offsets[slot] = total
                total += round_up(size, ALIGNMENT)
        if len(offsets) >= _MIN_MEMBERS:
            first = next(iter(offsets))
            shares |= {slot: Share(first, total, offset) for slot, offset in offsets.items()}
    return shares
