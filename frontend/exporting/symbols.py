"""The dynamic sizes of a traced model: their ranges, and what tracing assumed about them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import sympy
import torch

from fuser.dialects.common.expr import Expr, as_expr, maximum, minimum
from fuser.frontend.torch_backend.aten.rules import Untranslatable
from fuser.frontend.torch_backend.aten.sizes import Sizes
from fuser.frontend.torch_backend.graphs.nodes import hint, numbers_in
from fuser.runtime.common.torch_private import ShapeEnvironment
from fuser.runtime.exported.manifest import Assumption, Symbol


class Symbols:
    def __init__(self, inputs: Mapping[str, Any], declared: Mapping[Any, Any]) -> None:
        """`inputs` are traced examples by name, and `declared` has the ranges of the symbols."""
        self._declared = declared
        self._labels: dict[sympy.Symbol, sympy.Expr] = {}
        self.examples: list[torch.SymInt] = []
        for label, size in _dynamic_sizes(inputs):
            self._add(label, size)
        self.sizes = Sizes(given=self.examples)
        self.ranges = tuple(map(self._declared_range, self.examples))
        self._roots = list(self._labels)
        self._environment = ShapeEnvironment(self.examples[0]) if self.examples else None
        self.by_the_model = self.assumptions()
        """What the model's own code assumed. `torch.export` has held it against the ranges."""

    def assumptions(self) -> tuple[Assumption, ...]:
        guards = dict.fromkeys(self._environment.guards() if self._environment else ())
        ours = (each for each in guards if each.free_symbols <= self._labels.keys())
        return tuple(self._assumption(each) for each in ours if each.free_symbols)

    def name_of(self, name: str) -> str:
        """Says which size a symbol is."""
        return str(self._labels[self._roots[[each.name for each in self.ranges].index(name)]])

    def with_those_from_data(self, examples: Sequence[Any]) -> tuple[Sizes, list[Symbol]] | None:
        """Our symbols, and those of `examples` that depend on data. None if one has no bounds."""
        extra = {
            root: ShapeEnvironment(number).integer(root, None)
            for number in numbers_in(examples)
            for root in sorted(number.node.expr.free_symbols - self._labels.keys(), key=str)
        }
        sizes, ranges = Sizes(given=[*self.examples, *extra.values()]), list(self.ranges)
        for root, number in extra.items():
            low, high = ShapeEnvironment(number).bounds(root)
            if low is None or high is None:
                return None
            ranges.append(Symbol(str(sizes(number)), low, high))
        return sizes, ranges

    def _add(self, label: str, size: torch.SymInt) -> None:
        expr = size.node.expr
        if len(roots := expr.free_symbols) == 1 and (root := min(roots)) not in self._labels:
            scale, shift = expr.coeff(root), expr.subs(root, 0)
            if scale.is_Integer and scale * root + shift == expr:
                self._labels[root] = (sympy.Symbol(label) - shift) / scale
                value = int((hint(size) - shift) / scale)
                self.examples.append(ShapeEnvironment(size).integer(root, value))

    def _declared_range(self, example: torch.SymInt) -> Symbol:
        root = example.node.expr
        low, high = ShapeEnvironment(example).bounds(root, self._declared)
        if low is None or high is None:
            raise ValueError(
                f"{self._labels[root]} is dynamic but has no {'max' if high is None else 'min'}. "
                "Kernels are compiled for the whole range, so give one, as in Dim('n', max=4096)"
            )
        return Symbol(str(self.sizes(example)), low, high)

    def _assumption(self, guard: sympy.Basic) -> Assumption:
        names = {root: sympy.Symbol(str(label)) for root, label in self._labels.items()}
        try:
            return Assumption(self._margin(guard), str(guard.xreplace(names)))
        except Untranslatable:
            raise ValueError(
                f"cannot export a model that was traced for {guard.xreplace(names)}, which is no "
                "condition on integers; make those sizes static"
            ) from None

    def _margin(self, guard: sympy.Basic) -> Expr:
        """An expression that is not negative just where `guard` is true."""
        if guard in (sympy.true, sympy.false):
            return as_expr(0 if guard else -1)
        if isinstance(guard, sympy.And | sympy.Or):
            combine = minimum if isinstance(guard, sympy.And) else maximum
            return reduce(combine, map(self._margin, guard.args))
        if isinstance(guard, sympy.Not):
            return -self._margin(guard.args[0]) - 1
        if not guard.is_Relational:
            raise Untranslatable(str(guard))
        excess = self.sizes.of_sympy(guard.lhs) - self.sizes.of_sympy(guard.rhs)
        distance = maximum(excess, -excess)
        margins = {"==": -distance, "!=": distance - 1, ">=": excess, ">": excess - 1}
        return (margins | {"<=": -excess, "<": -excess - 1})[guard.rel_op]


def _dynamic_sizes(inputs: Mapping[str, Any]) -> Iterable[tuple[str, torch.SymInt]]:
    for name, example in inputs.items():
        sizes = {name: example}
        if isinstance(example, torch.Tensor):
            sizes = {f"{name}.shape[{dim}]": size for dim, size in enumerate(example.shape)}
        yield from (pair for pair in sizes.items() if isinstance(pair[1], torch.SymInt))
