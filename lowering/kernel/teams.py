"""How the threads of a block share its rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from fuser.dialects.common.expr import Expr, linearize
from fuser.dialects.common.integers import largest_power_of_two_dividing
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.nest import Piece
from fuser.dialects.sched.schedule import Binding


@dataclass(frozen=True)
class Digit:
    """A digit of the thread's number, which takes `count` values, `stride` lanes apart."""

    value: Expr
    count: int
    stride: int = 0


@dataclass(frozen=True)
class Team:
    """The threads of a block, seen from a reduction or a scan over some axes."""

    lanes: Sequence[Digit]
    """The digits that differ between the threads of a row that shuffles can reach."""
    warps: Sequence[Digit]
    """The digits that differ between the other threads of a row."""
    rows: Sequence[Digit]

    @staticmethod
    def of(piece: Piece, axes: frozenset[str]) -> Team:
        lanes: list[Digit] = []
        warps: list[Digit] = []
        rows: list[Digit] = []
        stride = 1
        for loop in reversed(piece.bound_to(Binding.THREAD)):
            if loop.axes <= axes:
                room_in_warp = WARP // stride if WARP % stride == 0 else 1
                reach = min(largest_power_of_two_dividing(loop.count), room_in_warp)
                lanes.insert(0, Digit(loop.variable % reach, reach, stride))
                warps.insert(0, Digit(loop.variable // reach, loop.count // reach))
            else:
                rows.insert(0, Digit(loop.variable, loop.count))
            stride *= loop.count
        return Team(lanes, warps, rows)


def number_of(digits: Sequence[Digit]) -> Expr:
    return linearize((digit.value for digit in digits), (digit.count for digit in digits))


def count_of(digits: Sequence[Digit]) -> int:
    return prod(digit.count for digit in digits)
