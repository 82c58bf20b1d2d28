"""Which attention a chain can take, and for which it is quicker than the library's products."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.dialects.common.integers import ceil_div, round_up
from fuser.dialects.ptx import SWIZZLE_BYTES
from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.sched.tensor_cores import PANEL, SLAB

HEAD_SIZES = 8, 256
"""The least and the greatest."""
OLDEST_ARCH = 80
MAX_RANK = 5
"""Of the scores. A tensor map has no more dimensions."""
MAX_SCORES = 3
"""Those of one kernel: two that are added up before a softmax, and its gradient."""
MODERATE = 1e4
"""A constant up to this size cannot make a score so large that f32 would lose its total."""
# Shorter sides would leave most of a tile empty.
_MIN_LENGTH = 32
# A few blocks that each walk more keys than this take longer than products across the whole device.
_LONG_WALK = 1024


def objection(inner: Sequence[int], columns: int, device: DeviceSpec) -> str | None:
    """Why no tile fits attention or its gradient. `inner` has the head size of each product before
    the softmax, and `columns` is that of the values."""
    (least, most), sizes = HEAD_SIZES, [*inner, columns]
    if device.arch < OLDEST_ARCH:
        return f"it needs compute capability {OLDEST_ARCH / 10}"
    if len(inner) > 1:  # the gradient has three inner products
        most //= 2
    if len(inner) >= MAX_SCORES or not all(least <= size <= most for size in sizes):
        return f"it needs head sizes from {least} to {most}"
    # The gradient has a tile of each that stays, and two stages of each that it walks.
    needed = 3 * SLAB * 2 * sum(round_up(size, PANEL) for size in sizes) + SWIZZLE_BYTES
    return None if needed <= device.block_shared else "its heads need more shared memory"


def is_worth_it(batch: int, rows: int, length: int, device: DeviceSpec) -> bool:
    fills_device = 4 * batch * ceil_div(rows, SLAB) >= device.sms
    return min(rows, length) >= _MIN_LENGTH and (fills_device or length <= _LONG_WALK)


def is_worth_it_without_softmax(
    batch: int, rows: int, length: int, head_size: int, device: DeviceSpec
) -> bool:
    """Library products then lose only the traffic of the weights. The gradient walks each way."""
    if head_size > HEAD_SIZES[1] // 2 or min(rows, length) < 2 * max(head_size, SLAB):
        return False
    return is_worth_it(batch, rows, length, device) and is_worth_it(batch, length, rows, device)
