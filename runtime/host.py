"""Runs the steps of a plan for one set of sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fuser.dialects.tensor import Tensor
from fuser.runtime.library import call_library
from fuser.runtime.plan import Alias, Allocate, Launch, LibraryCall, Plan, Release, Step, Update
from fuser.runtime.signature import misalignment
from fuser.runtime.simulator import Simulator
from fuser.runtime.torch_types import TORCH_DTYPES, Input

Action = Callable[[list[Any]], None]


class BoundPlan:
    def __init__(self, plan: Plan, values: Mapping[str, int], device: torch.device) -> None:
        self._plan, self._values, self._device = plan, values, device
        self.simulator = None if device.type == "cuda" else Simulator(plan.slots, values)
        self._actions = [self._action(step) for step in plan.steps]

    def __call__(self, inputs: Sequence[Input]) -> list[torch.Tensor]:
        plan = self._plan
        slots: list[Any] = [*inputs, *[None] * (len(plan.slots) - plan.input_count)]
        for action in self._actions:
            action(slots)
        if self.simulator:
            self.simulator.check_written([slots[slot] for slot in plan.outputs])
        return [slots[slot] for slot in plan.outputs]

    def _action(self, step: Step) -> Action:
        match step:
            case Allocate():
                return self._allocate(step)
            case Alias():
                return self._alias(step)
            case Release():
                return _release(step)
            case LibraryCall():
                return self._library_call(step)
            case Update():
                return _update(step)
            case Launch():
                return self._launch(step)

    def _layout(self, kind: Tensor) -> tuple[list[int], list[int]]:
        sizes, strides = (
            [e.evaluate(self._values) for e in es] for es in (kind.shape, kind.layout)
        )
        return sizes, strides

    def _allocate(self, step: Allocate) -> Action:
        kind = self._plan.slots[step.slot]
        (sizes, strides), dtype = self._layout(kind), TORCH_DTYPES[kind.dtype]

        def allocate(slots: list[Any]) -> None:
            slots[step.slot] = torch.empty_strided(sizes, strides, dtype=dtype, device=self._device)
            if self.simulator:
                self.simulator.note_unwritten(slots[step.slot])

        return allocate

    def _alias(self, step: Alias) -> Action:
        kind, base = self._plan.slots[step.slot], self._plan.slots[step.base]
        sizes, strides = self._layout(kind)
        shift = (kind.offset - base.offset).evaluate(self._values)

        def alias(slots: list[Any]) -> None:
            source = slots[step.base].detach()
            slots[step.slot] = source.as_strided(sizes, strides, source.storage_offset() + shift)

        return alias

    def _library_call(self, step: LibraryCall) -> Action:
        sizes = [size.evaluate(self._values) for size in step.sizes]
        layouts = [self._layout(self._plan.slots[slot]) for slot in step.results]

        def call(slots: list[Any]) -> None:
            args = [slots[slot] for slot in step.args]
            results = call_library(step.function, args, sizes, step.options, self._device)
            for slot, result, layout in zip(step.results, results, layouts):
                slots[slot] = _conform(result, *layout)

        return call

    def _launch(self, step: Launch) -> Action:
        if simulator := self.simulator:
            return lambda slots: simulator.launch(step, slots)
        from fuser.runtime.gpu import GpuLaunch  # only a GPU needs the driver

        plan = self._plan
        return GpuLaunch(step, plan.slots, self._values, plan.card.arch, self._device.index)


def _conform(result: torch.Tensor, sizes: list[int], strides: list[int]) -> torch.Tensor:
    """`result`, copied if need be into the layout that later kernels were compiled for."""
    steps = zip(sizes, strides, result.stride())
    if all(size < 2 or a == b for size, a, b in steps) and not misalignment(result):
        return result
    return result.new_empty_strided(sizes, strides).copy_(result)


def _update(step: Update) -> Action:
    def update(slots: list[Any]) -> None:
        slots[step.slot] = slots[step.target]
        slots[step.target].detach().copy_(slots[step.value])

    return update


def _release(step: Release) -> Action:
    def release(slots: list[Any]) -> None:
        for slot in step.slots:
            slots[slot] = None

    return release
