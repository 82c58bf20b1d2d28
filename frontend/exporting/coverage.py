"""Compiles plans for a graph until every size in the declared ranges has one."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from fuser.dialects.common.expr import Condition, Expr, as_expr, equal, symbol
from fuser.dialects.common.tensor import ALIGNMENT, Passing, Tensor
from fuser.dialects.fusion.program import CheckOp
from fuser.frontend.exporting.size_grid import MAX_COMBINATIONS, SizeGrid, combinations
from fuser.frontend.exporting.symbols import Symbols
from fuser.frontend.torch_backend.aten.sizes import Sizes
from fuser.frontend.torch_backend.graphs.nodes import hint
from fuser.runtime.common.devices import device_spec_for
from fuser.runtime.common.signature import InputError, expectations, objection
from fuser.runtime.common.torch_types import TORCH_DTYPES
from fuser.runtime.compile import binaries, driver
from fuser.runtime.compile.plan import Plan
from fuser.runtime.planning.definition import Definition

MAX_PLANS = 256
"""For one graph."""


def require_declared_ranges(symbols: Symbols) -> None:
    """torch's ops may look at a size as they are traced, and so hold for only part of its range."""
    for late in symbols.assumptions():
        if late in symbols.by_the_model:
            continue
        grid = _grid(symbols, [each for each in symbols.ranges if each.name in late.margin.names])
        grid.discard([Condition(late.margin)])
        if point := grid.largest():
            sizes = ", ".join(f"{symbols.name_of(name)} = {n}" for name, n in point.items())
            raise ValueError(
                f"torch traced one of the model's ops for {late.text}, which rules out {sizes}. "
                "Export a file for each side of that condition"
            )


def plans_for(
    definition: Definition,
    examples: Sequence[Any],
    constants: Sequence[Any],
    device: torch.device,
    symbols: Symbols,
) -> list[Plan]:
    """The function takes values like the traced `examples`, and then the `constants`. The plan for
    the traced sizes is specialised and comes first. The others are general."""
    if known := symbols.with_those_from_data(examples):
        coverage = _Coverage(definition, examples, constants, device, known[0])
        ranges = [each for each in known[1] if each.name in coverage.names]
        if set(ranges) <= set(symbols.ranges) or combinations(ranges) <= MAX_COMBINATIONS:
            traced = {str(each.name): hint(x) for each, x in zip(symbols.ranges, symbols.examples)}
            return coverage.plans(_grid(symbols, ranges), traced)
    warnings.warn(
        "a part of the model has a size that depends on data and has no small bound, so the loaded "
        "model will compile that part when it first runs. `torch._check(n <= limit)` gives a bound",
        stacklevel=4,
    )
    return []


def _grid(symbols: Symbols, ranges: Sequence[Any]) -> SizeGrid:
    """The sizes that the model's own code takes."""
    if (count := combinations(ranges)) > MAX_COMBINATIONS:
        raise ValueError(
            f"the dynamic sizes have {count} combinations, and an export covers at most "
            f"{MAX_COMBINATIONS}; narrow their ranges"
        )
    grid, names = SizeGrid(ranges), {each.name for each in ranges}
    for assumption in symbols.by_the_model:
        if assumption.margin.names <= names:
            grid.require(Condition(assumption.margin))
    return grid


class _Coverage:
    def __init__(
        self,
        definition: Definition,
        examples: Sequence[Any],
        constants: Sequence[Any],
        device: torch.device,
        sizes: Sizes,
    ) -> None:
        self._definition, self._device = definition, device
        pairs = zip(definition.inputs, (*examples, *constants), strict=True)
        self._numbers = [
            _numbers(kind, value, sizes, is_constant=position >= len(examples))
            for position, (kind, value) in enumerate(pairs)
        ]
        """For each input, its measures in terms of the model's symbols."""
        self._meanings = self._bindings(definition.inputs)
        self.names = {name for numbers in self._numbers for each in numbers for name in each.names}

    def plans(self, grid: SizeGrid, traced: Mapping[str, int]) -> list[Plan]:
        for op in self._definition.module.ops:  # the graph refuses these sizes itself
            if isinstance(op, CheckOp) and op.condition.data.expr.names <= self._meanings.keys():
                grid.require(op.condition.data.map(lambda e: e.substitute(self._meanings)))
        steps = [(name, grid.divisor(e)) for name, e in self._meanings.items() if e.names]
        plans: list[Plan] = []
        if self.names <= traced.keys():
            plans.append(self._compile(self._inputs(traced), ()))
            grid.discard(list(self._conditions(plans[0])))
        while (point := grid.largest()) is not None:
            grid.discard([equal(symbol(name), value) for name, value in point.items()])
            inputs = self._inputs(point)
            if any(objection(plan.inputs, plan.conditions, inputs) is None for plan in plans):
                continue
            if len(plans) == MAX_PLANS:
                raise ValueError(f"the dynamic sizes need over {MAX_PLANS} plans; narrow them")
            try:
                plans.append(self._compile(inputs, steps))
            except InputError:  # a call will get the same error
                continue
            grid.discard(list(self._conditions(plans[-1])))
        return plans

    def _compile(self, inputs: Sequence[Any], steps: Sequence[tuple[str, int]]) -> Plan:
        definition, device_spec = self._definition, device_spec_for(self._device)
        definition.bind(inputs)
        source = partial(definition.specialize, inputs, device_spec, (), steps)
        build = partial(binaries.request, arch=device_spec.arch)
        is_gpu = self._device.type == "cuda"
        return driver.compile_plan(source, definition.options, build if is_gpu else None)

    def _inputs(self, values: Mapping[str, int]) -> list[Any]:
        pairs = zip(self._definition.inputs, self._numbers)
        return [_stand_in(kind, [e.evaluate(values) for e in numbers]) for kind, numbers in pairs]

    def _expected(self, inputs: Sequence[Tensor]) -> Iterator[tuple[Expr, Expr]]:
        for kind, numbers in zip(inputs, self._numbers):
            pairs = zip(expectations(kind), numbers)
            yield from ((expr, number) for (expr, _), number in pairs if expr is not None)

    def _bindings(self, inputs: Sequence[Tensor]) -> dict[str, Expr]:
        return {e.name: number for e, number in reversed([*self._expected(inputs)]) if e.name}

    def _conditions(self, plan: Plan) -> Iterator[Condition]:
        """Where they all hold, the plan fits."""
        meanings = self._bindings(plan.inputs)
        for expr, number in self._expected(plan.inputs):
            if (expected := expr.substitute(meanings)) != number:
                yield equal(expected, number)
        yield from (each.map(lambda e: e.substitute(meanings)) for each in plan.conditions)


def _numbers(kind: Tensor, value: Any, sizes: Sizes, is_constant: bool) -> list[Expr]:
    """In the order of `expectations`. A loaded graph aligns its arguments, but not its weights."""
    if kind.passing is Passing.SCALAR:
        return [as_expr(0) if kind.binds is None else sizes(value)]
    if kind.passing is not Passing.MEMORY:
        return []
    offset = value.storage_offset() % (ALIGNMENT // value.itemsize) if is_constant else 0
    return [*map(sizes, (*value.shape, *value.stride(), offset))]


def _stand_in(kind: Tensor, numbers: Sequence[int]) -> Any:
    """An input that has these measures and no memory."""
    if kind.passing is Passing.OBJECT:
        return None
    if kind.passing is Passing.SCALAR:
        return False if kind.binds is None else numbers[0]
    dtype = TORCH_DTYPES[kind.dtype]
    if kind.passing is Passing.HOST:
        return torch.zeros((), dtype=dtype, device="cpu")
    shape, strides, offset = numbers[: kind.rank], numbers[kind.rank : -1], numbers[-1]
    reach = sum(size * stride for size, stride in zip(shape, strides))
    memory = torch.empty(offset + reach + 1, dtype=dtype, device="meta")
    return memory.as_strided(shape, strides, offset)
