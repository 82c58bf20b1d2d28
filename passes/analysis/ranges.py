"""The ranges into which the values of a varying size are divided. One kernel serves each."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from math import isqrt
from typing import NamedTuple

from fuser.dialects.common.expr import Expr, as_expr, at_most, symbol
from fuser.dialects.common.integers import next_power_of_two
from fuser.dialects.common.simplify import Simplifier

# A thread takes several vectors of a short row, and loses little if it finds only a quarter of
# them. Longer rows fill whole blocks, which would idle, so from here on the ranges only double.
_WIDE_RANGE_ENDS = (1, 8, 32, 128, 512, 2048)


class Range(NamedTuple):
    low: int
    middle: int
    high: int


def range_around(value: int) -> Range:
    """Sizes of 0 and 1 change the graph itself, so each is a range of its own."""
    if value < 2:
        return Range(value, value, value)
    power = next_power_of_two(value)
    wide = (ends for ends in pairwise(_WIDE_RANGE_ENDS) if value <= ends[1])
    before, high = next(wide, (power // 2, power))
    return Range(before + 1, isqrt(before * high), high)


def range_of(expr: Expr, ranges: Mapping[str, Range], values: Mapping[str, int]) -> Range:
    """What `expr` can be while the symbols in `ranges` move, and the others keep their `values`."""
    moving = {name: ranges[name] for name in expr.names if name in ranges}
    expr = expr.substitute({name: as_expr(values[name]) for name in expr.names - moving.keys()})
    limits = Simplifier(signed=frozenset(moving))
    for name, (low, _, high) in moving.items():
        limits.assume(at_most(low, symbol(name)))
        limits.assume(at_most(symbol(name), high))
    least, most = limits.interval(expr)
    middle = expr.evaluate({name: each.middle for name, each in moving.items()})
    return Range(int(least), middle, int(most))
