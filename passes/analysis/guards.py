"""Puts guards in their plainest form, and finds those that the others imply."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fuser.dialects.common.expr import Condition, Expr, at_most
from fuser.dialects.common.simplify import Simplifier, is_intricate

# A proof takes time for each fact at hand, so a guard with more neighbours than this is kept.
_MAX_NEIGHBOURS = 16


def necessary(
    guards: Iterable[Condition], checks: Sequence[Condition], signed: frozenset[str]
) -> list[Condition]:
    """Guards that, with `checks`, admit the same values as `guards`. Only the symbols in `signed`
    can be negative."""
    kept = _tightest(map(plainest, guards))
    by_name: dict[str, dict[Condition, None]] = {}
    for condition in filter(_is_plain, (*checks, *kept)):
        for name in condition.expr.names:
            by_name.setdefault(name, {})[condition] = None

    def about(names: Iterable[str]) -> dict[Condition, None]:
        """None at all if they are too many."""
        found: dict[Condition, None] = {}
        for name in sorted(names):
            found |= by_name[name]
            if len(found) > _MAX_NEIGHBOURS:
                return {}
        return found

    for guard in list(filter(_is_plain, kept)):
        names = guard.expr.names
        near = about({name for each in about(names) for name in each.expr.names})
        if guard in checks or _follows(guard, [each for each in near if each != guard], signed):
            kept.remove(guard)
            for name in () if guard in checks else names:
                del by_name[name][guard]
    return kept


def plainest(condition: Condition) -> Condition:
    """`n/8 >= 385` is `n >= 3080`, and `4*m*n <= 10` is `m*n <= 2`."""
    variable, constant = _apart(condition.expr)
    if condition.is_equality or variable == 0:
        return condition
    constant //= variable.content
    variable //= variable.content
    atom = variable.atom or (-variable).atom
    if not (atom and atom.kind == "div" and (divisor := atom.args[1].constant or 0) > 0):
        return Condition(variable + constant)
    dividend = atom.args[0]
    if variable.atom:
        return plainest(at_most(-constant * divisor, dividend))
    return plainest(at_most(dividend, (constant + 1) * divisor - 1))


def _is_plain(condition: Condition) -> bool:
    """The simplifier takes divisors to be positive, which a guard may be there to ensure."""
    divisions = (atom for atom in condition.expr.nested_atoms() if atom.kind in ("div", "mod"))
    return all((atom.args[1].constant or 0) > 0 for atom in divisions) and not is_intricate(
        condition.expr
    )


def _apart(expr: Expr) -> tuple[Expr, int]:
    constant = expr.terms.get((), 0)
    return expr - constant, constant


def _tightest(conditions: Iterable[Condition]) -> list[Condition]:
    """Of several limits on one expression, only the strictest counts."""
    found: dict[object, Condition] = {}
    for each in conditions:
        variable, constant = _apart(each.expr)
        key = each if each.is_equality else variable
        if not each.truth and (key not in found or constant < _apart(found[key].expr)[1]):
            found[key] = each
    return list(found.values())


def _follows(guard: Condition, others: Sequence[Condition], signed: frozenset[str]) -> bool:
    if not others:
        return False
    known = Simplifier(others, signed=signed)
    limits = [each for each in others if not each.is_equality]
    return known.proves(guard) or (
        not guard.is_equality and any(_is_weaker(guard, limit, known) for limit in limits)
    )


def _is_weaker(guard: Condition, limit: Condition, known: Simplifier) -> bool:
    """`m <= 100` is weaker than `m*n <= 100`, and `n mod 8 >= 1` than `n mod 2 >= 1`."""
    wide, narrow = (guard.expr + 1).atom, (limit.expr + 1).atom
    if wide and narrow and wide.kind == narrow.kind == "mod":
        return wide.args[0] == narrow.args[0] and wide.args[1] % narrow.args[1] == 0
    shares_names = not guard.expr.names.isdisjoint(limit.expr.names)
    return shares_names and known.proves(Condition(guard.expr - limit.expr))
