"""torch's symbolic sizes as our expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import sympy
import torch

from fuser.dialects.common.expr import Expr, as_expr, maximum, minimum, product, symbol, total
from fuser.frontend.torch_backend.aten.rules import Untranslatable, refuse_if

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
    """Numbers symbols by first use, so that the equal regions of a model's layers get equal IR."""

    def __init__(self) -> None:
        self._symbols: dict[sympy.Symbol, Expr] = {}

    def __call__(self, size: int | torch.SymInt) -> Expr:
        if isinstance(size, int):
            return as_expr(size)
        refuse_if(not size.node.has_hint(), "a size depends on the data")
        return self._convert(size.node.expr)

    def _convert(self, expr: sympy.Expr) -> Expr:
        if expr.is_Integer:
            return as_expr(int(expr))
        if expr.is_Symbol and expr.is_integer:
            return self._symbols.setdefault(expr, symbol(f"s{len(self._symbols)}"))
        name = type(expr).__name__
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(self._convert, expr.args))
        if name in _DIVISIONS and not expr.args[1].is_negative:
            return _DIVISIONS[name](*map(self._convert, expr.args))
        if name in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] >= 0:
            return product([self._convert(expr.args[0])] * int(expr.args[1]))
        raise Untranslatable(f"the size {expr} is no integer expression")


def expressions_in(value: Any, with_strides: bool) -> Iterator[sympy.Expr]:
    """The symbolic integers of a node's example value."""
    if isinstance(value, torch.SymInt):
        yield value.node.expr
    elif isinstance(value, torch.Tensor):
        yield from expressions_in([*value.shape, *(value.stride() if with_strides else ())], False)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from expressions_in(item, with_strides)
