"""Recognises a column of a product that lies in the same small group as the point's own."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.dialects.common.expr import Condition, Expr, symbol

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
