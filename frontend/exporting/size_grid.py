"""A set of combinations of sizes, with a flag for each. Guards test remainders and products as well
as bounds, so evaluating them everywhere is the plain way to know just what a plan covers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from fuser.dialects.common.expr import Atom, Condition, Expr
from fuser.runtime.exported.manifest import Symbol

MAX_COMBINATIONS = 1 << 26
_FUNCTIONS: dict[str, Any] = {
    "div": np.floor_divide,
    "mod": lambda a, b: np.where(b == 0, a, np.mod(a, b)),
    "min": np.minimum,
    "max": np.maximum,
}


def combinations(symbols: Iterable[Symbol]) -> int:
    return prod(each.high - each.low + 1 for each in symbols)


class SizeGrid:
    """At first it holds all combinations."""

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self._axes = {each.name: np.arange(each.low, each.high + 1) for each in symbols}
        self._flags = np.ones([*map(len, self._axes.values())], dtype=bool)

    def largest(self) -> dict[str, int] | None:
        """None if the set is empty."""
        flags = self._flags.reshape(-1)
        if not flags.any():
            return None
        index = np.unravel_index(flags.size - 1 - int(flags[::-1].argmax()), self._flags.shape)
        return {name: int(axis[i]) for (name, axis), i in zip(self._axes.items(), index)}

    def discard(self, conditions: Sequence[Condition]) -> None:
        """Drops the combinations that meet all the conditions."""
        # Most conditions have one symbol, and leave only a small box for the others.
        kept = {}
        for name, axis in self._axes.items():
            own = [each for each in conditions if each.expr.names == {name}]
            kept[name] = np.flatnonzero(np.broadcast_to(_hold(own, {name: axis}), axis.shape))
        box = np.ix_(*kept.values())
        values = {name: axis[index] for (name, axis), index in zip(self._axes.items(), box)}
        others = [each for each in conditions if len(each.expr.names) != 1]
        self._flags[box] &= ~_hold(others, values)

    def require(self, condition: Condition) -> None:
        """Drops the combinations that do not meet it."""
        self.discard([Condition(-condition.expr - 1)])
        if condition.is_equality:
            self.discard([Condition(condition.expr - 1)])

    def divisor(self, expr: Expr) -> int:
        """The greatest number that divides `expr` in all of the grid."""
        axes = {name: axis for name, axis in self._axes.items() if name in expr.names}
        values = _evaluate(expr, dict(zip(axes, np.ix_(*axes.values()))))
        return int(np.gcd.reduce(np.ravel(values))) or 1


def _hold(conditions: Iterable[Condition], values: Mapping[str, Any]) -> Any:
    result: Any = np.True_
    for each in conditions:
        value = _evaluate(each.expr, values)
        result = result & (value == 0 if each.is_equality else value >= 0)
    return result


def _evaluate(expr: Expr, values: Mapping[str, Any]) -> Any:
    def of_atom(atom: Atom) -> Any:
        if not atom.args:
            return values[atom.text]
        with np.errstate(divide="ignore"):  # a quotient by 0 is 0, as in `Expr.evaluate`
            return _FUNCTIONS[atom.kind](*(_evaluate(each, values) for each in atom.args))

    return sum(scale * prod(map(of_atom, atoms)) for atoms, scale in expr.terms.items())
