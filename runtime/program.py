"""A module that can be called: it compiles a plan whenever none that it has fits the inputs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.base import retype
from fuser.dialects.expr import ZERO, as_expr
from fuser.dialects.fusion.program import CheckOp, GuardOp, HintOp, entry_of, functions_of
from fuser.dialects.sched.card import Card, CardOp, card_of
from fuser.dialects.tensor import ALIGNMENT, Passing, tensor
from fuser.dialects.text import make_context, verify
from fuser.lowering.pipeline import FusionToGpuPass
from fuser.passes.facts import Facts, state_requirements
from fuser.runtime.devices import DeviceLike, card_for, choose_device
from fuser.runtime.host import BoundPlan
from fuser.runtime.plan import Plan, plan_of
from fuser.runtime.signature import Binding
from fuser.runtime.torch_types import Input

_MAX_SIGNATURES = 1024


@dataclass(frozen=True)
class Options:
    exact: bool = False
    index_bits: int | None = None
    card: Card | None = None
    """Schedules for these limits and not the device's. Tests use a small card."""
    verify_each: bool = False


class Program:
    def __init__(self, module: ModuleOp, options: Options = Options()) -> None:
        self.module, self.options = module, options
        facts = Facts(module)
        for func in functions_of(module):
            state_requirements(func, facts)
        self.inputs = entry_of(module).inputs
        self._plans: dict[tuple[Card, tuple[int, ...]], list[Plan]] = {}
        self._calls: dict[Hashable, BoundPlan] = {}

    def __call__(self, inputs: Sequence[Input], device: DeviceLike = None) -> list[torch.Tensor]:
        return self.prepare(inputs, device)(inputs)

    def prepare(self, inputs: Sequence[Input], device: DeviceLike = None) -> BoundPlan:
        key = self._signature(inputs, device)
        if (bound := self._calls.get(key)) is None:
            self.bind(inputs)
            place = choose_device(inputs, device)
            bound = BoundPlan(*self.plan(inputs, place), place)
            if len(self._calls) >= _MAX_SIGNATURES:
                self._calls.clear()
            self._calls[key] = bound
        return bound

    def _signature(self, inputs: Sequence[Input], device: DeviceLike) -> Hashable:
        """Equal for calls that differ only in their data."""
        key: list[object] = [device, len(inputs)]
        for value, kind in zip(inputs, self.inputs):
            if isinstance(value, torch.Tensor) and value.layout is torch.strided:
                address = value.data_ptr() % ALIGNMENT
                key += (
                    value.shape,
                    value.stride(),
                    value.dtype,
                    value.device,
                    address,
                    value.is_neg(),
                )
            elif type(value) is int and kind.binds is None:
                key.append(kind.dtype.coerce(value) == value)
            else:
                key += (
                    type(value),
                    value if kind.binds is not None and isinstance(value, int) else None,
                )
        return tuple(key)

    def bind(self, inputs: Sequence[Input]) -> dict[str, int]:
        """The symbols' values. Raises `InputError` for inputs that the module does not take."""
        binding = Binding(self.inputs, inputs)
        for op in self.module.ops:
            if isinstance(op, CheckOp):
                binding.check(op.condition.data, op.otherwise.data)
            elif isinstance(op, GuardOp):
                binding.check(op.condition.data, "the module was compiled for other inputs")
        return binding.values

    def plan(self, inputs: Sequence[Input], device: torch.device) -> tuple[Plan, dict[str, int]]:
        by_value = tuple(
            position
            for position, (value, kind) in enumerate(zip(inputs, self.inputs))
            if kind.passing is Passing.MEMORY and isinstance(value, torch.Tensor)
            if device.type == "cuda" and value.is_cpu
        )
        card = self._card(device)
        plans = self._plans.setdefault((card, by_value), [])
        for plan in plans:
            if (values := plan.match(inputs)) is not None:
                return plan, values
        plan = plan_of(self.lower(self.specialize(inputs, card, by_value)))
        values = plan.match(inputs)
        assert values is not None, "a plan must fit the inputs that it was compiled for"
        plans.append(plan)
        return plan, values

    def _card(self, device: torch.device) -> Card:
        has_card = any(isinstance(op, CardOp) for op in self.module.ops)
        card = self.options.card or (card_of(self.module) if has_card else card_for(device))
        return replace(card, arch=card_for(device).arch) if device.type == "cuda" else card

    def specialize(
        self, inputs: Sequence[Input], card: Card, by_value: Sequence[int] = ()
    ) -> ModuleOp:
        """A copy of the module with the hints and the card that a pipeline needs."""
        hints = [(name, as_expr(value)) for name, value in self.bind(inputs).items()]
        module = self.module.clone()
        block = module.body.block
        for op in [op for op in module.ops if isinstance(op, HintOp | CardOp)]:
            block.erase_op(op)
        assert block.first_op is not None
        block.insert_ops_before([CardOp.get(card), HintOp.of(values=hints)], block.first_op)
        for position in by_value:
            argument = entry_of(module).block.args[position]
            retype(argument, replace(tensor(argument), passing=Passing.HOST, offset=ZERO))
        return module

    def lower(self, module: ModuleOp) -> ModuleOp:
        context = make_context()
        for each in FusionToGpuPass(self.options.index_bits, self.options.exact).passes(module):
            each.apply(context, module)
            if self.options.verify_each:
                verify(module)
        return module
