"""The index simplifier: the rules that need ranges or divisibility.

With `0 <= j < n`, `(i*n + j) / n` is `i`. With `n mod 8 == 0`, `n` is rewritten `8*(n/8)`, after
which divisibility can be read off the coefficients; `compact` undoes that for printing.

Every answer is sound and none is complete: "not proved" may cost speed, never correctness.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from math import gcd, inf

from fuser.dialects.common.expr import (
    ZERO,
    Atom,
    AtomKind,
    Condition,
    Expr,
    Monomial,
    apply,
    as_expr,
    common_factor,
    maximum,
    total,
    without,
)

Interval = tuple[float, float]  # integers, or infinite

# A proof bounds one atom per step and may branch; indices with more atoms are left as they are.
_PROOF_DEPTH = 12
_CASE_COST = 3
_MAX_SIZE_FOR_CASES = 24


class Simplifier:
    """Knows conditions on the symbols, and that each index variable lies in `[0, extent)`.

    Symbols are taken to be non-negative, except those in `signed`.
    """

    def __init__(
        self,
        known: Iterable[Condition] = (),
        extents: Mapping[str, Expr] | None = None,
        signed: frozenset[str] = frozenset(),
    ) -> None:
        self._known: dict[Condition, None] = {}
        self._signed = signed
        self._extents = dict(extents or {})
        self._bounds: dict[Atom, Interval] = {}
        self._multiples: list[tuple[Monomial, int]] = []
        # Each fact is filed under its rarest name, so that many facts make a proof no slower.
        self._non_negative: dict[str, tuple[Expr, ...]] = {}
        self._zeros: dict[str, tuple[Expr, ...]] = {}
        self._simplified: dict[Expr, Expr] = {}
        self._intervals: dict[Expr | str, Interval] = {}
        self._proofs: dict[Expr, bool] = {}
        for condition in known:
            self.assume(condition)

    def over(self, extents: Mapping[str, Expr]) -> Simplifier:
        """A simplifier that also knows these index variables."""
        other = Simplifier((), self._extents | dict(extents), self._signed)
        other._known, other._multiples = dict(self._known), list(self._multiples)
        other._bounds, other._zeros = dict(self._bounds), dict(self._zeros)
        other._non_negative = dict(self._non_negative)
        return other

    def checkpoint(self) -> Callable[[], None]:
        """A function that forgets all that is assumed or declared from now on."""
        saved, self.__dict__ = self.__dict__, self.over({}).__dict__
        return lambda: self.__dict__.update(saved)

    def declare(self, name: str, extent: Expr) -> None:
        """Adds an index variable whose name is new."""
        self._extents[name] = extent

    def assume(self, condition: Condition) -> None:
        if condition in self._known:
            return
        self._known[condition] = None
        if is_intricate(condition.expr):
            return
        simplified = self.simplify(condition.expr)
        if condition.is_equality:
            _file(self._zeros, condition.expr)
        if condition.is_equality and len(simplified.terms) == 1 and len(simplified.atoms) == 1:
            _, kind, args = simplified.atoms[0]
            if kind == "mod" and args[1].constant and len(args[0].terms) == 1:
                self._multiples.append((next(iter(args[0].terms)), args[1].constant))
                self._multiples.sort(key=lambda rule: _factor_count(rule[0]))
        for expr in dict.fromkeys((condition.expr, simplified)):
            self._assume_non_negative(expr)
            if condition.is_equality:
                self._assume_non_negative(-expr)
        for cache in (self._simplified, self._intervals, self._proofs):
            cache.clear()

    def _assume_non_negative(self, expr: Expr) -> None:
        constant = expr.terms.get((), 0)
        variable = expr - constant
        if len(variable.terms) != 1 or len(next(iter(variable.terms))) != 1:
            _file(self._non_negative, expr)
            return
        (((atom,), coefficient),) = variable.terms.items()
        low, high = self._bounds.get(atom, (-inf, inf))
        if coefficient > 0:
            self._bounds[atom] = max(low, -(constant // coefficient)), high
        else:
            self._bounds[atom] = low, min(high, constant // -coefficient)

    def simplify(self, expr: Expr) -> Expr:
        if not expr.atoms:
            return expr
        if (result := self._simplified.get(expr)) is None:
            # The proofs on the way may meet `expr` in a fact, and must not simplify it again.
            self._simplified[expr] = expr
            result = self._recombine(self._expose_multiples(expr.map_atoms(self._simplify_atom)))
            result = _cancel_extremes(join_interleaved(result))
            self._simplified[expr] = result
        return result

    def simplify_mask(self, mask: Iterable[Condition]) -> tuple[Condition, ...] | None:
        """The conditions that are not proved, each in its plainest form; None if one is refuted."""
        rest: dict[Condition, None] = {}
        for condition in mask:
            if self.refutes(condition):
                return None
            if not self.proves(condition):
                rest[condition.map(self.simplify if condition.is_equality else self._scale)] = None
        return tuple(rest)

    def _scale(self, expr: Expr) -> Expr:
        """An expression of the same sign: `8*p + v < 8*q` is `p < q` where `v < 8`."""
        expr = self.simplify(expr)
        for factor in sorted({abs(c) for m, c in expr.terms.items() if m} - {1}, reverse=True):
            high, low = expr.split(as_expr(factor))
            if high.atoms and self._is_below(low, as_expr(factor)):
                return high
            high, low = (-expr - 1).split(as_expr(factor))
            if high.atoms and self._is_below(low, as_expr(factor)):
                return -high - 1
        return expr

    def compact(self, expr: Expr) -> Expr:
        """Writes `8*(n/8)` as `n` again."""
        if not self._multiples or not any(atom.args for atom in expr.atoms):
            return expr
        expr = expr.map_atoms(
            lambda atom: apply(atom.kind, *map(self.compact, atom.args)) if atom.args else None
        )
        for monomial, factor in reversed(self._multiples_in(expr)):
            whole = Expr({monomial: 1})
            count, rest = expr.split(whole // factor * factor)
            expr = count * whole + rest
        return expr

    def proves(self, condition: Condition) -> bool:
        if condition.truth is not None:
            return condition.truth
        if condition in self._known:
            return True
        expr = self.simplify(condition.expr)
        if condition.is_equality:
            return expr == 0 or self._is_multiple_of_a_zero(expr) or self._is_zero(expr)
        return self._is_non_negative(expr)

    def knows(self, condition: Condition) -> bool:
        return condition in self._known

    def refutes(self, condition: Condition) -> bool:
        expr = self.simplify(condition.expr)
        return self._is_non_negative(-expr - 1) or (
            condition.is_equality and self._is_non_negative(expr - 1)
        )

    def same(self, a: Expr, b: Expr) -> bool:
        return a == b or self.proves(Condition(a - b, is_equality=True))

    def quotient(self, a: Expr, b: Expr) -> Expr | None:
        """`a / b`, if it is proved to leave no remainder."""
        return self.simplify(a // b) if self.simplify(a % b) == 0 else None

    def alignment(self, expr: Expr, limit: int) -> int:
        """The largest divisor of `limit` that is proved to divide `expr`."""
        expr = self.simplify(expr)
        # `a + (-a) mod 8` is a multiple of 8, which shows once the remainder is written out.
        written_out = expr.map_atoms(lambda a: self._as_quotient(a) if a.kind == "mod" else None)
        return max(gcd(limit, expr.content), gcd(limit, written_out.content))

    def interval(self, expr: Expr) -> Interval:
        if (result := self._intervals.get(expr)) is None:
            low: float = 0
            high: float = 0
            for monomial, coefficient in expr.terms.items():
                term = self._atom_interval(monomial[0]) if monomial else (1, 1)
                for atom in monomial[1:]:
                    term = _multiply(term, self._atom_interval(atom))
                low += coefficient * term[coefficient < 0]
                high += coefficient * term[coefficient > 0]
            result = self._intervals[expr] = low, high
        return result

    def _atom_interval(self, atom: Atom) -> Interval:
        if (result := self._intervals.get(atom.text)) is None:
            low, high = self._bounds.get(atom, (-inf, inf))
            own = self._own_interval(atom)
            result = self._intervals[atom.text] = max(low, own[0]), min(high, own[1])
        return result

    def _own_interval(self, atom: Atom) -> Interval:
        if atom.kind == "name":
            if atom.text in self._extents:
                return 0, max(0, self.interval(self._extents[atom.text])[1] - 1)
            return -inf if atom.text in self._signed else 0, inf
        (a_low, a_high), (b_low, b_high) = map(self.interval, atom.args)
        if atom.kind in ("min", "max"):
            pick = min if atom.kind == "min" else max
            return pick(a_low, b_low), pick(a_high, b_high)
        b_low, b_high = max(b_low, 1), max(b_high, 1)
        if atom.kind == "mod":
            return 0, min(b_high - 1, a_high if a_low >= 0 else inf)
        corners = [_floor_div(a, b) for a in (a_low, a_high) for b in (b_low, b_high)]
        return min(corners), max(corners)

    def _simplify_atom(self, atom: Atom) -> Expr | None:
        if atom.kind == "name":
            return ZERO if self._extents.get(atom.text) == 1 else None
        a, b = map(self.simplify, atom.args)
        if atom.kind in ("min", "max"):
            return self._extreme(atom.kind, a, b)
        return apply(atom.kind, a, b) if b == 0 else self._divide(a, b)[atom.kind == "mod"]

    def _extreme(self, kind: AtomKind, a: Expr, b: Expr) -> Expr:
        sign = 1 if kind == "max" else -1
        for one, other in ((a, b), (b, a)):
            if self._is_non_negative(sign * (one - other)):
                return one
        for one, other in ((a, b), (b, a)):  # max(max(n - 1, 0) - 1, 0) is max(n - 2, 0)
            for atom in one.atoms:
                if atom.kind == kind and one.terms.get((atom,)) == 1:
                    rest = one - atom.expr
                    for idle, live in (atom.args, atom.args[::-1]):
                        if self._is_non_negative(sign * (other - idle - rest)):
                            return self._extreme(kind, live + rest, other)
        return apply(kind, a, b)

    def _divide(self, a: Expr, b: Expr) -> tuple[Expr, Expr]:
        """The quotient and the remainder."""
        quotient, rest = a.split(b)
        if rest == 0:
            return quotient, rest
        for wraps in (0, -1):
            if self._is_below(rest - wraps * b, b):
                return quotient + wraps, rest - wraps * b
        # (g*high + low) / (g*c) = high / c where 0 <= low < g
        factors = {common_factor(Expr({m: c}), b): None for m, c in rest.terms.items() if m}
        for factor in factors:
            high, low = rest.split(factor)
            if factor != 1 and high != 0 and self._is_below(low, factor):
                high_quotient, high_rest = self._divide(high, b.split(factor)[0])
                return quotient + high_quotient, factor * high_rest + low
        return quotient + rest // b, rest % b

    def _multiples_in(self, expr: Expr) -> list[tuple[Monomial, int]]:
        names = expr.names
        return [rule for rule in self._multiples if rule[0][0].names <= names]

    def _expose_multiples(self, expr: Expr) -> Expr:
        for monomial, factor in self._multiples_in(expr):
            whole = Expr({monomial: 1})
            while any(without(term, monomial) is not None for term in expr.terms):
                count, rest = expr.split(whole)
                expr = count * factor * (whole // factor) + rest
        return expr

    def _as_quotient(self, remainder: Atom) -> Expr:
        a, b = remainder.args
        return a if b == 0 else a - b * self.simplify(self._divide(a, b)[0])

    def _recombine(self, expr: Expr) -> Expr:
        """`b*(a/b) + a mod b` is `a`."""
        if any(atom.kind == "div" for atom in expr.atoms):
            for atom in expr.atoms:
                if atom.kind == "mod":
                    other = self._expose_multiples(expr.replace(atom, self._as_quotient(atom)))
                    if other.size < expr.size:
                        return self._recombine(other)
        return expr

    def _is_below(self, expr: Expr, limit: Expr) -> bool:
        return self._is_non_negative(expr) and self._is_non_negative(limit - expr - 1)

    def _is_zero(self, expr: Expr) -> bool:
        return self._is_non_negative(expr) and self._is_non_negative(-expr)

    def _is_multiple_of_a_zero(self, expr: Expr) -> bool:
        zeros = map(self.simplify, _about(self._zeros, expr))
        return any(zero != 0 and expr.split(zero)[1] == 0 for zero in zeros)

    def _is_non_negative(self, expr: Expr, depth: int = _PROOF_DEPTH) -> bool:
        low, high = self.interval(expr)
        if low >= 0 or high < 0 or depth == 0:
            return low >= 0
        if expr not in self._proofs:
            self._proofs[expr] = False  # This stops a proof from relying on itself.
            self._proofs[expr] = self._search_proof(expr, depth - 1)
        return self._proofs[expr]

    def _search_proof(self, expr: Expr, depth: int) -> bool:
        for atom in sorted(expr.atoms, key=lambda atom: atom.kind == "name"):
            if (ends := self._ends(atom, depth)) is None or not (parts := expr.linear_in(atom)):
                continue
            slope, rest = parts
            for end, direction in zip(ends, (slope, -slope)):
                if self._is_non_negative(direction, depth):
                    return self._is_non_negative(self.simplify(slope * end + rest), depth)
        if self._has_no_negative_term_from_its_corner(expr):
            return True
        facts = map(self._with_multiples, _about(self._non_negative, expr))
        if any(self.interval(expr - fact)[0] >= 0 for fact in facts):
            return True
        return self._holds_by_cases(expr, depth)

    def _with_multiples(self, fact: Expr) -> Expr:
        """A fact was simplified when it was assumed; only later divisibility can matter."""
        return self.simplify(fact) if self._multiples_in(fact) else fact

    def _holds_by_cases(self, expr: Expr, depth: int) -> bool:
        """`n - min(n, 4)` is at least what it is with either argument in place of the minimum."""
        extremes = [atom for atom in expr.atoms if atom.kind in ("min", "max")]
        if not extremes or depth < _CASE_COST or expr.size > _MAX_SIZE_FOR_CASES:
            return False
        atom = max(extremes, key=lambda atom: atom.expr.size)
        slope = (expr.linear_in(atom) or (ZERO,))[0].constant
        is_one_enough = slope and (slope > 0) == (atom.kind == "max")
        cases = (
            self._is_non_negative(expr.replace(atom, arg), depth - _CASE_COST) for arg in atom.args
        )
        return any(cases) if is_one_enough else all(cases)

    def _ends(self, atom: Atom, depth: int) -> tuple[Expr, Expr] | None:
        """Expressions for the least and the greatest value of an atom that varies in a kernel."""
        if atom.kind == "name":
            extent = self._extents.get(atom.text)
            return None if extent is None else (ZERO, self.simplify(extent) - 1)
        a, b = atom.args
        if atom.kind == "mod":
            return ZERO, b - 1
        if atom.kind != "div" or a.names.isdisjoint(self._extents):
            return None
        least = greatest = a
        for inner in a.atoms:
            if inner.names.isdisjoint(self._extents):
                continue
            ends = self._ends(inner, depth)
            low_parts, high_parts = least.linear_in(inner), greatest.linear_in(inner)
            if not (ends and low_parts and high_parts):
                return None
            if not all(self._is_non_negative(p[0], depth) for p in (low_parts, high_parts)):
                return None
            least = low_parts[0] * ends[0] + low_parts[1]
            greatest = high_parts[0] * ends[1] + high_parts[1]
        return least // b, greatest // b

    def _has_no_negative_term_from_its_corner(self, expr: Expr) -> bool:
        """With `m, n >= 2`, `m*n - n` is `(m' + 2)*(n' + 2) - (n' + 2)`: no term is negative."""
        lows = {atom: self._atom_interval(atom)[0] for atom in expr.atoms}
        if -inf in lows.values():
            return False
        shifted = expr.map_atoms(lambda atom: total((atom.expr, as_expr(int(lows[atom])))))
        return all(coefficient >= 0 for coefficient in shifted.terms.values())


def is_intricate(expr: Expr) -> bool:
    """Whether proofs about `expr` should wait until its minima and maxima are resolved."""
    return sum(atom.kind in ("min", "max") for atom in expr.nested_atoms()) > 2


def _factor_count(monomial: Monomial) -> int:
    """The number of factors, with those inside a quotient. Sorted by it, the rule for `m*n/8`
    follows the rule for `m*n` that exposes the quotient."""
    return sum(
        max(map(_factor_count, atom.args[0].terms), default=1) if atom.args else 1
        for atom in monomial
    )


def _file(index: dict[str, tuple[Expr, ...]], fact: Expr) -> None:
    if fact.names:
        name = min(sorted(fact.names), key=lambda name: len(index.get(name, ())))
        index[name] = (*index.get(name, ()), fact)


def _about(index: dict[str, tuple[Expr, ...]], expr: Expr) -> Iterable[Expr]:
    return [fact for name in sorted(index.keys() & expr.names) for fact in index[name]]


def join_interleaved(expr: Expr) -> Expr:
    """`n/2 + (n + 1)/2` is `n`: the even and the odd positions together are all."""
    quotients = [atom for atom in expr.atoms if atom.kind == "div"]
    for atom in quotients:
        (dividend, divisor), count = atom.args, atom.args[1].constant
        if count and count <= len(quotients) and (weight := expr.terms.get((atom,))):
            parts = total((dividend + shift) // divisor for shift in range(count))
            if (other := expr + weight * (dividend - parts)).size < expr.size:
                return other
    return expr


def _cancel_extremes(expr: Expr) -> Expr:
    """`n - min(n, 1)` is `max(n - 1, 0)`, which names `n` once. Otherwise the expression for a
    size would double with each slice."""

    def as_excess(atom: Atom) -> Expr | None:
        if atom.kind not in ("min", "max"):
            return None
        a, b = atom.args
        if next((c for monomial, c in (a - b).terms.items() if monomial), 1) < 0:
            a, b = b, a
        return b + maximum(a - b, 0) if atom.kind == "max" else a - maximum(a - b, 0)

    if len(expr.terms) < 2 or (other := expr.map_atoms(as_excess)) is expr:
        return expr
    return other if other.size < expr.size else expr


def _multiply(a: Interval, b: Interval) -> Interval:
    if a[0] > 0 and b[0] > 0:
        return a[0] * b[0], a[1] * b[1]
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _floor_div(a: float, b: float) -> float:
    if a in (inf, -inf):
        return a
    return (-1 if a < 0 else 0) if b == inf else a // b
