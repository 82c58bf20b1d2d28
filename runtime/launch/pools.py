"""Gives several temporaries one allocation, where each would cost the host a microsecond.

A pool lives as long as any of its members. So they must die together, as the workspaces of a kernel
do, or be too small for that to matter, as the statistics of a batch are.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import accumulate, groupby
from typing import NamedTuple

from fuser.dialects.common.integers import round_up
from fuser.runtime.compile.plan import Allocate, Launch, Plan, Release, slots_of

_SMALL_BYTES = 16 * 1024
_CACHE_LINE = 128


class Share(NamedTuple):
    first: int
    """The slot that allocates the pool."""
    pool_bytes: int
    offset: int


def pooled_slots(plan: Plan) -> dict[int, Share]:
    """Of the slots that are allocated one after another, those that only kernels get to see."""
    others = (step for step in plan.steps if not isinstance(step, Launch | Release))
    seen = {*plan.outputs, *(slot for step in others for slot in slots_of(step)[0])}
    ends = {
        slot: step.slots for step in plan.steps if isinstance(step, Release) for slot in step.slots
    }
    shares: dict[int, Share] = {}
    for _, run in groupby(plan.steps, type):
        pools: dict[object, dict[int, int]] = defaultdict(dict)
        for slot in (step.slot for step in run if isinstance(step, Allocate)):
            size = (plan.slots[slot].end * plan.slots[slot].dtype.itemsize).constant
            if slot not in seen and plan.slots[slot].offset == 0 and size is not None and size > 0:
                kind = "small" if size <= _SMALL_BYTES else ends.get(slot)
                pools[kind][slot] = round_up(size, _CACHE_LINE)
        for sizes in (each for each in pools.values() if len(each) > 1):
            *offsets, total = accumulate(sizes.values(), initial=0)
            first = next(iter(sizes))
            shares |= {slot: Share(first, total, offset) for slot, offset in zip(sizes, offsets)}
    return shares
