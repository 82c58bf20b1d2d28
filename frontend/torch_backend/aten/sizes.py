"""torch's symbolic sizes as our expressions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import count
from typing import Any

import sympy
import torch

from fuser.dialects.common.expr import Expr, as_expr, maximum, minimum, product, symbol, total
from fuser.frontend.torch_backend.aten.rules import Untranslatable, refuse_if
from fuser.frontend.torch_backend.graphs.nodes import expressions_in, hint, numbers_in

_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Add": lambda *terms: total(terms),
    "Mul": lambda *factors: product(factors),
    "Max": lambda *sizes: reduce(maximum, sizes),
    "Min": lambda *sizes: reduce(minimum, sizes),
}
_DIVISIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), Expr.__floordiv__),
    **dict.fromkeys(("Mod", "PythonMod"), Expr.__mod__),
}


class Sizes:
    """Numbers symbols by first use, so that equal graphs get equal IR."""

    def __init__(self, given: Sequence[Any] | None = None) -> None:
        """If example inputs are `given`, only the symbols that they bind can be expressed."""
        self._known: dict[sympy.Expr, Expr] = {}
        self._count, self._is_open = count(), given is None
        numbers = list(dict.fromkeys(expressions_in(given)))
        for expr in (expr for expr in numbers if expr.is_Symbol):
            self._bind(expr)
        for expr in numbers:  # a size such as `u0 + 3` can come without its symbol
            if not expr.free_symbols <= self._known.keys():
                self._bind(expr)

    def depending_on_data(self, given: Sequence[Any]) -> list[str]:
        """The symbols of `given` that had no value while the graph was traced."""
        numbers = (
            each for each in numbers_in(given) if hint(each) is None and self.can_express(each)
        )
        return list(dict.fromkeys(name for number in numbers if (name := self(number).name)))

    def __call__(self, size: int | torch.SymInt) -> Expr:
        return as_expr(size) if isinstance(size, int) else self.of_sympy(size.node.expr)

    def can_express(self, size: int | torch.SymInt) -> bool:
        try:
            self(size)
        except Untranslatable:
            return False
        return not isinstance(size, bool)

    def _bind(self, expr: sympy.Expr) -> Expr:
        return self._known.setdefault(expr, symbol(f"s{next(self._count)}"))

    def of_sympy(self, expr: sympy.Expr) -> Expr:
        if expr not in self._known:
            self._known[expr] = self._convert(expr)
        return self._known[expr]

    def _convert(self, expr: sympy.Expr) -> Expr:
        if expr.is_Integer:
            return as_expr(int(expr))
        if expr.is_Symbol and expr.is_integer:
            refuse_if(not self._is_open, "a size is known only once its op has run")
            return self._bind(expr)
        name = type(expr).__name__
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(self.of_sympy, expr.args))
        if name in _DIVISIONS and not expr.args[1].is_negative:
            return _DIVISIONS[name](*map(self.of_sympy, expr.args))
        if name in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] >= 0:
            return product([self.of_sympy(expr.args[0])] * int(expr.args[1]))
        raise Untranslatable(f"the size {expr} is no integer expression")
