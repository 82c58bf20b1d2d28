"""Integer expressions for sizes, strides and indices.

An expression is a polynomial in one canonical form, so `==` decides equality of polynomials.
Its factors are atoms: names, floor quotients, remainders, minima and maxima. The operators here
apply only the rules that hold for all values; `simplify.py` has those that need ranges.

Equal expressions are one object, so hashing and comparing take no time, and the operators remember
their results: a compilation asks the same few questions over and over.

Divisors are taken to be positive. Only an empty tensor makes one zero; then `a / 0` is 0 and
`a mod 0` is `a`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd
from threading import RLock
from typing import Literal, NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary

AtomKind = Literal["name", "div", "mod", "min", "max"]
_Function = TypeVar("_Function", bound=Callable[..., object])


# One kernel asks fewer different questions than this. Each answer keeps its expressions alive.
_MAX_REMEMBERED = 1 << 11
_forgetters: list[Callable[[], None]] = []


def _remembered(function: _Function) -> _Function:
    remembering = lru_cache(maxsize=_MAX_REMEMBERED)(function)
    _forgetters.append(remembering.cache_clear)
    return cast(_Function, remembering)


def forget_results() -> None:
    """Frees the expressions that only the operators' memories refer to."""
    for forget in _forgetters:
        forget()


class Atom(NamedTuple):
    text: str  # first, so that atoms sort the same way in every process
    kind: AtomKind
    args: tuple[Expr, ...] = ()

    @property
    def names(self) -> frozenset[str]:
        return self.expr.names

    @property
    def expr(self) -> Expr:
        return _atom_expr(self)


Monomial = tuple[Atom, ...]


class Expr:
    """A sum of `coefficient * monomial` terms. Immutable."""

    terms: dict[Monomial, int]
    atoms: tuple[Atom, ...]
    constant: int | None
    """The value, if this is a plain number."""

    def __new__(cls, terms: Mapping[Monomial, int]) -> Expr:
        key = tuple(sorted([term for term in terms.items() if term[1]]))
        if (known := _INSTANCES.get(key)) is not None:
            return known
        self = super().__new__(cls)
        self.terms = {monomial: int(coefficient) for monomial, coefficient in key}
        self.atoms = tuple({atom: None for monomial in self.terms for atom in monomial})
        self.constant = None if self.atoms else self.terms.get((), 0)
        with _INSTANCES_LOCK:
            return _INSTANCES.setdefault(key, self)

    def __reduce__(self) -> tuple[type[Expr], tuple[dict[Monomial, int]]]:
        return Expr, (self.terms,)

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, int) and self.constant == other)

    def __ne__(self, other: object) -> bool:
        return self is not other and not (isinstance(other, int) and self.constant == other)

    @cached_property
    def atom(self) -> Atom | None:
        """The atom, if this is nothing more."""
        return self.atoms[0] if self.atoms and self.terms == {self.atoms[:1]: 1} else None

    @cached_property
    def name(self) -> str | None:
        """The name, if this is nothing more."""
        return self.atom.text if self.atom and self.atom.kind == "name" else None

    @cached_property
    def names(self) -> frozenset[str]:
        inner = (arg.names for atom in self.atoms for arg in atom.args)
        return frozenset(atom.text for atom in self.atoms if not atom.args).union(*inner)

    @cached_property
    def size(self) -> int:
        """The number of nodes when written as a tree."""
        return sum(
            1 + sum(1 + sum(arg.size for arg in atom.args) for atom in monomial)
            for monomial in self.terms
        )

    @property
    def content(self) -> int:
        """The greatest common divisor of the coefficients; 0 for the expression 0."""
        return gcd(*self.terms.values())

    def nested_atoms(self) -> Iterator[Atom]:
        """Every atom at any depth, inner ones first."""
        for atom in self.atoms:
            for arg in atom.args:
                yield from arg.nested_atoms()
            yield atom

    @_remembered
    def __add__(self, other: ExprLike) -> Expr:
        return total((self, other))

    @_remembered
    def __neg__(self) -> Expr:
        return self * -1

    @_remembered
    def __sub__(self, other: ExprLike) -> Expr:
        terms = dict(self.terms)
        for monomial, coefficient in as_expr(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) - coefficient
        return Expr(terms)

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    @_remembered
    def __mul__(self, other: ExprLike) -> Expr:
        if other == 1:
            return self
        terms: dict[Monomial, int] = {}
        for right, b in as_expr(other).terms.items():
            for left, a in self.terms.items():
                monomial = tuple(sorted(left + right)) if left and right else left or right
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Expr(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    @_remembered
    def __floordiv__(self, other: ExprLike) -> Expr:
        divisor = as_expr(other)
        if divisor == 0:
            return ZERO
        quotient, rest = self.split(divisor)
        if rest == 0 or (rest.constant is not None and divisor.constant is not None):
            return quotient
        factor, rest, divisor = _cancel(rest, divisor)
        if factor != 1:
            return quotient + rest // divisor
        inner = rest.atom or (rest - rest.terms.get((), 0)).atom
        if inner and inner.kind == "div":  # (a/b + c) / d = (a + b*c) / (b*d)
            a, b = inner.args
            return quotient + (a + b * rest.terms.get((), 0)) // (b * divisor)
        return quotient + _binary("div", rest, divisor)

    @_remembered
    def __mod__(self, other: ExprLike) -> Expr:
        divisor = as_expr(other)
        if divisor == 0:
            return self
        _, rest = self.split(divisor)
        if rest == 0 or (rest.constant is not None and divisor.constant is not None):
            return rest
        for atom in rest.atoms:  # (a mod k*d) mod d = a mod d
            if atom.kind == "mod" and atom.args[1].split(divisor)[1] == 0:
                return rest.replace(atom, atom.args[0]) % divisor
        factor, rest, divisor = _cancel(rest, divisor)
        return _binary("mod", rest, divisor) if factor == 1 else factor * (rest % divisor)

    def ceil_div(self, other: ExprLike) -> Expr:
        return (self + other - 1) // other

    @_remembered
    def split(self, divisor: Expr) -> tuple[Expr, Expr]:
        """`(q, r)` with `self == q * divisor + r`, where `q` takes the evident multiples."""
        lead = max(divisor.terms, key=len)
        step = divisor.terms[lead]
        multiples: dict[Monomial, int] = {}
        for monomial, coefficient in self.terms.items():
            cofactor = without(monomial, lead)
            if cofactor is not None and (coefficient % step == 0 or not monomial):
                multiples[cofactor] = coefficient // step
        if not multiples:
            return ZERO, self
        if len(divisor.terms) == 1:
            quotient = Expr(multiples)
            return quotient, self - quotient * divisor
        quotient, rest = ZERO, self
        for cofactor, coefficient in multiples.items():
            term = Expr({cofactor: coefficient})
            if (smaller := rest - term * divisor).size < rest.size:
                quotient, rest = quotient + term, smaller
        return quotient, rest

    @_remembered
    def linear_in(self, atom: Atom) -> tuple[Expr, Expr] | None:
        """`(a, b)` with `self == a * atom + b`, unless the atom is squared."""
        a, b = self.split(atom.expr)
        return None if atom in a.atoms else (a, b)

    @_remembered
    def slope(self, name: str) -> Expr | None:
        """How much this grows when `name` grows by one; None if that depends on `name`."""
        a, b = self.split(symbol(name))
        return None if name in a.names or name in b.names else a

    def map_atoms(self, function: Callable[[Atom], Expr | None]) -> Expr:
        """Replaces each top-level atom for which `function` gives an expression."""
        images = [(atom, image) for atom in self.atoms if (image := function(atom)) is not None]
        changed = tuple((atom, image) for atom, image in images if image.atom != atom)
        return self._with_atoms(changed) if changed else self

    @_remembered
    def _with_atoms(self, pairs: tuple[tuple[Atom, Expr], ...]) -> Expr:
        images = dict(pairs)
        # The terms that have the same replaced atoms are multiplied out together.
        cofactors: dict[Monomial, dict[Monomial, int]] = {}
        for monomial, coefficient in self.terms.items():
            replaced = tuple(atom for atom in monomial if atom in images)
            kept = tuple(atom for atom in monomial if atom not in images) if replaced else monomial
            cofactors.setdefault(replaced, {})[kept] = coefficient
        return total(
            Expr(terms) * product(images[atom] for atom in replaced)
            for replaced, terms in cofactors.items()
        )

    @_remembered
    def replace(self, old: Atom, new: Expr) -> Expr:
        return self.map_atoms(lambda atom: new if atom == old else None)

    def substitute(self, values: Mapping[str, Expr]) -> Expr:
        def image(atom: Atom) -> Expr | None:
            if atom.kind == "name":
                return values.get(atom.text)
            if values.keys().isdisjoint(atom.names):
                return None
            return apply(atom.kind, *(arg.substitute(values) for arg in atom.args))

        return self if values.keys().isdisjoint(self.names) else self.map_atoms(image)

    def evaluate(self, values: Mapping[str, int]) -> int:
        result = 0
        for monomial, term in self.terms.items():
            for text, kind, args in monomial:
                if args:
                    term *= _ON_NUMBERS[kind](args[0].evaluate(values), args[1].evaluate(values))
                else:
                    term *= values[text]
            result += term
        return result

    @cached_property
    def _text(self) -> str:
        if self.atom:
            return self.atom.text
        ordered = sorted(self.terms.items(), key=lambda term: (term[1] < 0, -len(term[0])))
        text = ""
        for monomial, coefficient in ordered:
            factors = [f"({a.text})" if a.kind in ("div", "mod") else a.text for a in monomial]
            if abs(coefficient) != 1 or not monomial:
                factors.insert(0, str(abs(coefficient)))
            text += (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
            text += "*".join(factors)
        return text or "0"

    def __repr__(self) -> str:
        return self._text


_INSTANCES: WeakValueDictionary[tuple[tuple[Monomial, int], ...], Expr] = WeakValueDictionary()
_INSTANCES_LOCK = RLock()

ExprLike = Expr | int
ZERO = Expr({})
ONE = Expr({(): 1})

_ON_NUMBERS: dict[str, Callable[[int, int], int]] = {
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else a,
    "min": min,
    "max": max,
}


@_remembered
def as_expr(value: ExprLike) -> Expr:
    return value if isinstance(value, Expr) else Expr({(): value})


@_remembered
def symbol(name: str) -> Expr:
    return Atom(name, "name").expr


@_remembered
def _atom_expr(atom: Atom) -> Expr:
    return Expr({(atom,): 1})


def total(parts: Iterable[ExprLike]) -> Expr:
    terms: dict[Monomial, int] = {}
    for part in parts:
        for monomial, c in part.terms.items() if isinstance(part, Expr) else (((), part),):
            terms[monomial] = terms.get(monomial, 0) + c
    return Expr(terms)


def product(factors: Iterable[ExprLike]) -> Expr:
    result = ONE
    for factor in factors:
        result *= factor
    return result


def minimum(a: ExprLike, b: ExprLike) -> Expr:
    return _extreme("min", as_expr(a), as_expr(b))


def maximum(a: ExprLike, b: ExprLike) -> Expr:
    return _extreme("max", as_expr(a), as_expr(b))


def apply(kind: AtomKind, a: Expr, b: Expr) -> Expr:
    if kind == "div":
        return a // b
    return a % b if kind == "mod" else _extreme(kind, a, b)


def linearize(index: Iterable[Expr], extents: Iterable[ExprLike]) -> Expr:
    """The row-major position of `index`."""
    position = ZERO
    for coordinate, extent in zip(index, extents):
        position = position * extent + coordinate
    return position


def delinearize(position: Expr, extents: Iterable[ExprLike]) -> list[Expr]:
    """The index at a row-major position. The first coordinate does not wrap."""
    index, step = [], ONE
    for rank, extent in reversed(list(enumerate(extents))):
        index.append(position // step % extent if rank else position // step)
        step *= extent
    return index[::-1]


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """`monomial / factors`, if it divides."""
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@_remembered
def common_factor(*exprs: Expr) -> Expr:
    """The largest single term that divides every term of `exprs`."""
    monomials = [monomial for expr in exprs for monomial in expr.terms]
    shared = Counter(monomials[0]) if all(monomials) else Counter()
    for monomial in monomials[1:] if shared else ():
        shared &= Counter(monomial)
    return Expr({tuple(sorted(shared.elements())): gcd(*(expr.content for expr in exprs))})


def _cancel(a: Expr, b: Expr) -> tuple[Expr, Expr, Expr]:
    factor = common_factor(a, b)
    return (ONE, a, b) if factor == 1 else (factor, a.split(factor)[0], b.split(factor)[0])


@_remembered
def _extreme(kind: AtomKind, a: Expr, b: Expr) -> Expr:
    if (difference := (a - b).constant) is not None:
        return a if (difference <= 0) == (kind == "min") else b
    a, b = sorted((a, b), key=str, reverse=True)
    return Atom(f"{kind}({a}, {b})", kind, (a, b)).expr


def _binary(kind: AtomKind, a: Expr, b: Expr) -> Expr:
    left, right = (str(e) if e.name or (e.constant or 0) > 0 else f"({e})" for e in (a, b))
    return Atom(f"{left}{'/' if kind == 'div' else ' mod '}{right}", kind, (a, b)).expr


@dataclass(frozen=True)
class Condition:
    """`expr == 0` or `expr >= 0`."""

    expr: Expr
    is_equality: bool = False

    def evaluate(self, values: Mapping[str, int]) -> bool:
        value = self.expr.evaluate(values)
        return value == 0 if self.is_equality else value >= 0

    @property
    def truth(self) -> bool | None:
        """The answer, if it depends on no name."""
        return None if self.expr.constant is None else self.evaluate({})

    def map(self, function: Callable[[Expr], Expr]) -> Condition:
        expr = function(self.expr)
        return equal(expr, 0) if self.is_equality else Condition(expr)

    def __repr__(self) -> str:
        left = Expr({m: c for m, c in self.expr.terms.items() if c > 0})
        right = left - self.expr
        if self.is_equality:
            return f"{left} == {right}"
        if right.constant is not None:
            return f"{left} >= {right}"
        return f"{right - 1} < {left}" if right.terms.get(()) == 1 else f"{right} <= {left}"


def equal(a: ExprLike, b: ExprLike) -> Condition:
    difference = as_expr(a) - b
    leading = next((c for monomial, c in difference.terms.items() if monomial), 1)
    return Condition(difference if leading > 0 else -difference, is_equality=True)


def at_most(a: ExprLike, b: ExprLike) -> Condition:
    return Condition(as_expr(b) - a)


def less(a: ExprLike, b: ExprLike) -> Condition:
    return Condition(as_expr(b) - a - 1)
