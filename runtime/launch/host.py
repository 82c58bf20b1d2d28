"""Generates a plan's launcher: straight-line Python, with the sizes worked out ahead.

def bind(values, target):            # once for each set of sizes
    s0 = values[name_0]
    e0 = (s0, 1024, )
    ...
    def run(inputs):                 # at each call
        (t0, t1, ) = inputs
        t2 = target.allocate(e0, e1, dtype_1)
        target.launch(step_2, {0: t0, 1: t1, 2: t2})
        return [t2]
    return run
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fuser.runtime.common.python_source import Arithmetic, Source, integer, listed
from fuser.runtime.common.signature import misalignment
from fuser.runtime.common.torch_types import TORCH_DTYPES, Input
from fuser.runtime.compile.plan import (
    Alias,
    Allocate,
    Launch,
    LibraryCall,
    Plan,
    Release,
    Step,
    Update,
)
from fuser.runtime.library.functions import call_library
from fuser.runtime.simulator import Simulator

Run = Callable[[Sequence[Input]], list[torch.Tensor]]
Binder = Callable[[Mapping[str, int], Any], Run]
Sizes = tuple[int, ...]


class LauncherWriter:
    """If `is_timed`, the launcher calls `target.mark()` around each kernel and library call."""

    def __init__(self, plan: Plan, device: torch.device, is_timed: bool = False) -> None:
        self.plan, self._device, self.is_timed = plan, device, is_timed
        self.source = Source()
        self._ahead: list[str] = []
        self.sizes = Arithmetic(self._ahead.append)

    def compile(self) -> Binder:
        source, inputs = self.source, self.plan.inputs
        names = dict.fromkeys(expr.name for kind in inputs for expr in kind.exprs() if expr.name)
        with source.block("def bind(values, target)"):
            for name in names:
                source.line(f"{self.sizes.declare(name)} = values[{source.constant('name', name)}]")
            start = len(source.lines)
            with source.block("def run(inputs)"):
                source.line(f"{listed(map(variable, range(len(inputs))))} = inputs")
                self.body()
            source.line("return run")
        source.lines[start:start] = [f"    {line}" for line in self._ahead]
        return source.compile("bind")

    def body(self) -> None:
        for step in self.plan.steps:
            is_timed = self.is_timed and isinstance(step, Launch | LibraryCall)
            for write in (self._mark, self._step, self._mark) if is_timed else (self._step,):
                write(step)
        self.source.line(f"return {self.outputs()}")

    def outputs(self) -> str:
        return f"[{', '.join(map(variable, self.plan.outputs))}]"

    def allocator(self) -> str:
        return "target.allocate"

    def launch(self, step: Launch) -> None:
        args = ", ".join(f"{integer(slot)}: {variable(slot)}" for slot in step.args)
        self.source.line(f"target.launch({self.source.constant('step', step)}, {{{args}}})")

    def _mark(self, step: Step) -> None:
        self.source.line("target.mark()")

    def _step(self, step: Step) -> None:
        line, constant, slots = self.source.line, self.source.constant, self.plan.slots
        match step:
            case Allocate(slot):
                dtype = constant("dtype", TORCH_DTYPES[slots[slot].dtype])
                line(f"{variable(slot)} = {self.allocator()}({self._layout(slot)}, {dtype})")
            case Alias(slot, base):
                shift = self.sizes.value(slots[slot].offset - slots[base].offset)
                args = f"{variable(base)}, {self._layout(slot)}, {shift}"
                line(f"{variable(slot)} = {constant('alias', _alias)}({args})")
            case Launch():
                self.launch(step)
                for slot in self.plan.overwritten_inputs(step):
                    bump = constant("bump", torch.autograd.graph.increment_version)
                    line(f"{bump}({variable(slot)})")
            case LibraryCall():
                call = constant("library", _library_function(step, self._device))
                layouts = self.sizes.local(listed(f"({self._layout(r)})" for r in step.results))
                args = f"{listed(map(variable, step.args))}, {self.sizes.values(step.sizes)}"
                line(f"{listed(map(variable, step.results))} = {call}({args}, {layouts})")
            case Update(slot, target, value):
                # A detached tensor shares the version counter, so autograd sees the change.
                line(f"{variable(target)}.detach().copy_({variable(value)}.detach())")
                line(f"{variable(slot)} = {variable(target)}")
            case Release(released):
                line(f"del {listed(map(variable, released))}")

    def _layout(self, slot: int) -> str:
        kind = self.plan.slots[slot]
        return f"{self.sizes.values(kind.shape)}, {self.sizes.values(kind.layout)}"


def variable(slot: int) -> str:
    return f"t{integer(slot)}"


class Target:
    """What a launcher runs on. This one only allocates, which is all that meta tensors need."""

    mark: Callable[[], None]

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate(self, sizes: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=self._device)


class SimulatorTarget(Target):
    def __init__(self, simulator: Simulator) -> None:
        super().__init__(torch.device("cpu"))
        self._simulator = simulator
        self.launch = simulator.launch

    def allocate(self, sizes: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor:
        value = super().allocate(sizes, strides, dtype)
        self._simulator.note_unwritten(value)
        return value

    def finish(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        self._simulator.check_written(outputs)
        return outputs


class SimulatorWriter(LauncherWriter):
    def outputs(self) -> str:
        return f"target.finish({super().outputs()})"


def _alias(base: torch.Tensor, sizes: Sizes, strides: Sizes, shift: int) -> torch.Tensor:
    return base.detach().as_strided(sizes, strides, base.storage_offset() + shift)


def _library_function(step: LibraryCall, device: torch.device) -> Callable[..., object]:
    def call(args: Sequence[Any], sizes: Sizes, layouts: Sequence[tuple[Sizes, Sizes]]) -> object:
        try:
            results = call_library(step.function, list(args), list(sizes), step.options, device)
        except (IndexError, RuntimeError) as error:
            if step.place:
                error.args = (f"{step.place}: {error}",)
            raise
        return [_conform(result, *layout) for result, layout in zip(results, layouts)]

    return call


def _conform(result: torch.Tensor, sizes: Sizes, strides: Sizes) -> torch.Tensor:
    """`result`, copied if need be into the layout that later kernels were compiled for."""
    steps = zip(sizes, strides, result.stride())
    if all(size < 2 or a == b for size, a, b in steps) and not misalignment(result):
        return result
    return result.new_empty_strided(sizes, strides).copy_(result)
