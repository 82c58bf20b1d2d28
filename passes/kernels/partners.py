"""Recognises a column of a product that lies in the same small group as the point's own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from fuser.dialects.common.expr import ONE, ZERO, Condition, Expr, as_expr, symbol
from fuser.dialects.common.simplify import Simplifier
from fuser.passes.analysis.index_maps import Index

_MAX_GROUP = 256


def group_size(column: Expr, axis: str, extent: Expr, mask: Sequence[Condition]) -> int | None:
    """The size of the groups along `axis` that `column` stays within, wherever `mask` holds. It
    must pair the places of each group alike."""
    exprs = column, *(condition.expr for condition in mask)
    divisors = (atom.args[1] for expr in exprs for atom in expr.nested_atoms() if atom.args)
    sizes = sorted({each.constant or 0 for each in (*divisors, extent)})
    fitting = (size for size in sizes if 1 < size <= _MAX_GROUP and extent % size == 0)
    return next((size for size in fitting if _stays_within(column, axis, size, mask, extent)), None)


def _stays_within(
    column: Expr, axis: str, size: int, mask: Sequence[Condition], extent: Expr
) -> bool:
    start = symbol(axis) * (0 if extent == size else size)
    for place in range(size):
        there = {axis: start + place}
        if any(each.map(lambda e: e.substitute(there)).truth is False for each in mask):  # noqa: B023
            continue
        if (column.substitute(there) - start).constant not in range(size):
            return False
    return column.names <= {axis}


class Pair(NamedTuple):
    """Two results of a streamed product, which one thread computes."""

    side: Expr
    """Which of them belongs to the point: 0 or 1. The space is split until this is an axis."""
    at: Expr
    """Which of them is wanted."""


def pair_of(index: Index, home: Index, mask: Sequence[Condition], known: Simplifier) -> Pair | None:
    """The pair in which `index` lies with `home`, wherever `mask` holds."""
    own, step = home[-1], known.simplify(index[-1] - home[-1])
    axes = own.names.difference(*(coordinate.names for coordinate in home[:-1]))
    starts = [step.substitute(dict.fromkeys(axes, place)).constant for place in (ZERO, ONE)]
    distance = max(abs(start or 0) for start in starts)
    if index[:-1] != home[:-1] or not distance:
        return None
    side = known.simplify(own // distance % 2)
    if not side.name:
        return Pair(side, side)
    wanted = set[int]()
    for place in (0, 1):
        there = partial(Expr.substitute, values={side.name: as_expr(place)})
        if known.simplify_mask(condition.map(there) for condition in mask) is None:
            continue
        moved = known.simplify(there(step))
        if moved not in (0, distance * (1 - 2 * place)):
            return None
        wanted.add(place if moved == 0 else 1 - place)
    if side.name not in axes or own.slope(side.name) != distance:
        return None
    return Pair(side, as_expr(wanted.pop()) if len(wanted) == 1 else 1 - side)
