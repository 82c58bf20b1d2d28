"""What a call of a definition gives and overwrites, for inputs whose sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import Passing
from fuser.runtime.common.devices import choose_device
from fuser.runtime.common.signature import expectations, measure
from fuser.runtime.common.torch_private import without_dispatch_modes
from fuser.runtime.common.torch_types import TORCH_DTYPES
from fuser.runtime.compile.plan import Alias, Update
from fuser.runtime.launch.written_inputs import written_inputs
from fuser.runtime.program import Program

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class TracedPlan:
    """The plan is made for the traced values of the sizes, and its guards become torch's."""

    def __init__(
        self, program: Program, inputs: Sequence[Any], device: torch.device | None
    ) -> None:
        self._device = choose_device(inputs, device)
        with without_dispatch_modes():
            examples = [*map(_example, inputs)]
            bound = program.prepare(examples, device)
        self._plan = plan = bound.plan
        self._values: dict[str, Any] = dict(bound.values)
        self._guard(inputs, measure(plan.inputs, examples).matters)
        self._bases = {step.slot: step.base for step in plan.steps if isinstance(step, Alias)}
        self._bases |= {step.slot: step.target for step in plan.steps if isinstance(step, Update)}
        self.written = written_inputs(plan)
        given = {*range(plan.input_count), *plan.outputs}
        self.new_outputs = tuple(
            position
            for position, slot in enumerate(plan.outputs)
            if slot not in (*range(plan.input_count), *plan.outputs[:position])
            and (self._root(slot) == slot or self._root(slot) not in given)
        )
        """The positions of those that are not an input or another output, nor a view of one."""

    def allocate(self, position: int) -> Tensor:
        declared = self._plan.slots[self._plan.outputs[position]]
        sizes, strides = self._evaluate(declared.shape), self._evaluate(declared.layout)
        dtype = TORCH_DTYPES[declared.dtype]
        return torch.empty_strided(sizes, strides, dtype=dtype, device=self._device)

    def outputs(self, inputs: Sequence[Any], new: Sequence[Tensor]) -> tuple[Tensor, ...]:
        slots = self._plan.outputs
        known = dict(enumerate(inputs)) | {slots[n]: x for n, x in zip(self.new_outputs, new)}
        return tuple(known[n] if n in known else self._view(n, known[self._root(n)]) for n in slots)

    def _guard(self, inputs: Sequence[Any], matters: Sequence[bool]) -> None:
        """Alignments keep their traced values, since no layout depends on them."""
        expected = (expr for kind in self._plan.inputs for expr, _ in expectations(kind))
        numbers = (n for pair in zip(self._plan.inputs, inputs) for n in _numbers(*pair))
        pairs = [
            (expr, number)
            for expr, number, is_used in zip(expected, numbers, matters, strict=True)
            if expr is not None and number is not None and is_used
        ]
        self._values |= {expr.name: number for expr, number in reversed(pairs) if expr.name}
        # Asking for the truth of a symbolic comparison is what adds the guard.
        holds = [bool(expr.evaluate(self._values) == number) for expr, number in pairs]
        holds += (bool(condition.evaluate(self._values)) for condition in self._plan.conditions)
        assert all(holds)

    def _root(self, slot: int) -> int:
        while slot in self._bases:
            slot = self._bases[slot]
        return slot

    def _view(self, slot: int, base: Tensor) -> Tensor:
        """It names no offset, since torch does not guard that of an input."""
        declared, whole = self._plan.slots[slot], self._plan.slots[self._root(slot)]
        shift, end = self._evaluate([declared.offset - whole.offset, declared.end - whole.offset])
        view = base.detach()
        if shift != 0:
            view = view.as_strided([end], [1])[shift:]
        return view.as_strided(self._evaluate(declared.shape), self._evaluate(declared.layout))

    def _evaluate(self, exprs: Sequence[Expr]) -> list[Any]:
        return [expr.evaluate(self._values) for expr in exprs]


def _numbers(declared: Any, value: Any) -> list[Any]:
    """In the order of `expectations`."""
    return [value] if declared.passing is Passing.SCALAR else [*value.shape, *value.stride(), None]


def _example(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return _hint(value)
    sizes, strides = [*map(_hint, value.shape)], [*map(_hint, value.stride())]
    example = torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")
    return example.as_strided(sizes, strides, _hint(value.storage_offset()))


def _hint(number: Any) -> Any:
    if not isinstance(number, _SYMBOLIC):
        return number
    if number.node.hint is None:
        raise NotImplementedError(f"execute cannot be traced with {number}, which depends on data")
    return number.node.hint
