"""Writes Python functions over integer expressions.

The text holds only names that are made up here, and integers. Anything else reaches the function
as an object in its globals, so neither a definition nor a file can put code into it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import index
from typing import Any

from fuser.dialects.common.expr import Atom, Expr

_OPERATORS = {
    "div": "{0} // {1}",
    "mod": "{0} % {1}",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
}
_BY_ZERO = {"div": " if {1} else 0", "mod": " if {1} else {0}"}  # as in `Expr.evaluate`
_MAX_CHAIN = 64  # Python's compiler recurses on `a + b + ...`


def integer(value: int) -> str:
    return str(int(index(value)))


def listed(items: Iterable[str]) -> str:
    """A tuple, to build or to unpack."""
    return f"({''.join(f'{item}, ' for item in items)})"


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._globals: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._depth = 0

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    def constant(self, stem: str, value: object) -> str:
        """The name under which the code finds `value`."""
        if id(value) not in self._names:
            name = self._names[id(value)] = f"{stem}_{len(self._globals)}"
            self._globals[name] = value
        return self._names[id(value)]

    def compile(self, function: str) -> Callable[..., Any]:
        exec(compile("\n".join(self.lines), f"<fuser {function}>", "exec"), self._globals)
        made: Callable[..., Any] = self._globals.pop(function)
        return made


class Arithmetic:
    """Gives each distinct expression a local variable, on the lines that `emit` takes."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit = emit
        self._symbols: dict[str, str] = {}
        self._values: dict[Expr, str] = {}
        self._locals: dict[str, str] = {}

    def declare(self, symbol: str) -> str:
        return self._symbols.setdefault(symbol, f"s{len(self._symbols)}")

    def local(self, text: str) -> str:
        if text not in self._locals:
            self._locals[text] = f"e{len(self._locals)}"
            self._emit(f"{self._locals[text]} = {text}")
        return self._locals[text]

    def value(self, expr: Expr) -> str:
        """A name or a number."""
        if expr.constant is not None:
            return integer(expr.constant)
        if expr.atom:
            return self._atom(expr.atom)
        if expr not in self._values:
            terms = []
            for monomial, coefficient in expr.terms.items():
                scale = [integer(coefficient)] if coefficient != 1 or not monomial else []
                terms.append(self._chain("*", [*scale, *map(self._atom, monomial)]))
            self._values[expr] = self.local(self._chain(" + ", terms))
        return self._values[expr]

    def values(self, exprs: Iterable[Expr]) -> str:
        return self.local(listed(map(self.value, exprs)))

    def _atom(self, atom: Atom) -> str:
        if not atom.args:
            return self._symbols[atom.text]
        a, b = map(self.value, atom.args)
        by_zero = "" if atom.args[1].constant else _BY_ZERO.get(atom.kind, "")
        return self.local((_OPERATORS[atom.kind] + by_zero).format(a, b))

    def _chain(self, operator: str, items: list[str]) -> str:
        while len(items) > _MAX_CHAIN:
            items = [self.local(operator.join(items[:_MAX_CHAIN])), *items[_MAX_CHAIN:]]
        return operator.join(items)
