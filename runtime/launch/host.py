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
from keyword import iskeyword
from typing import Any

import torch

from fuser.dialects.common.expr import maximum
from fuser.dialects.common.tensor import ALIGNMENT, Passing
from fuser.dialects.fusion.arguments import Argument, Operand, Size, View, parse_arguments
from fuser.runtime.common.python_source import Arithmetic, Source, integer, listed
from fuser.runtime.common.torch_private import reinterpret
from fuser.runtime.common.torch_types import TORCH_DTYPES, Input
from fuser.runtime.compile.plan import (
    Alias,
    Allocate,
    Fallback,
    Launch,
    LibraryCall,
    OperatorCall,
    Plan,
    Release,
    Step,
    Update,
    slots_of,
)
from fuser.runtime.library.functions import call_library
from fuser.runtime.library.layouts import conform
from fuser.runtime.library.operators import constant_of, find_operator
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
        self._returned = set(plan.outputs)
        self._addressed = {
            slot
            for step in plan.steps
            if isinstance(step, Launch | Alias | Fallback)
            for slot in slots_of(step)[0]
            if plan.slots[slot].passing is Passing.MEMORY
        }

    def compile(self) -> Binder:
        source, inputs = self.source, self.plan.inputs
        names = dict.fromkeys(expr.name for kind in inputs for expr in kind.exprs() if expr.name)
        with source.block("def bind(values, target)"):
            for name in names:
                source.line(f"{self.sizes.declare(name)} = values[{source.constant('name', name)}]")
            start = len(source.lines)
            with source.block("def run(inputs)"):
                source.line(f"{listed(map(variable, range(len(inputs))))} = inputs")
                source.line("if target.is_boxed: inputs.clear()")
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

    def after_fence(self) -> None:
        """A fence may have changed the current stream."""

    def allocator(self) -> str:
        return "target.allocate"

    def allocate(self, slot: int) -> None:
        type_, layout = self.plan.slots[slot], self._layout(slot)
        dtype = self.source.constant("dtype", TORCH_DTYPES[type_.dtype])
        if type_.offset == 0:
            self.source.line(f"{variable(slot)} = {self.allocator()}({layout}, {dtype})")
            return
        # A copy of an input keeps the input's offset, so that the same kernels serve both.
        length, offset = self.sizes.value(maximum(type_.end, 0)), self.sizes.value(type_.offset)
        memory = f"{self.allocator()}(({length}, ), (1, ), {dtype})"
        self.source.line(f"{variable(slot)} = {memory}.as_strided({layout}, {offset})")

    def launch(self, step: Launch) -> None:
        args = ", ".join(f"{integer(slot)}: {variable(slot)}" for slot in step.args)
        self.source.line(f"target.launch({self.source.constant('step', step)}, {{{args}}})")

    def _mark(self, step: Step) -> None:
        self.source.line("target.mark()")

    def _step(self, step: Step) -> None:
        line, constant, slots = self.source.line, self.source.constant, self.plan.slots
        match step:
            case Allocate(slot):
                self.allocate(slot)
            case Alias(slot, base):
                shift = self.sizes.value(slots[slot].offset - slots[base].offset)
                args = f"{variable(base)}, {self._layout(slot)}, {shift}"
                make = _alias if slot in self._returned else reinterpret
                line(f"{variable(slot)} = {constant('alias', make)}({args})")
            case Launch():
                self.launch(step)
                if overwritten := self.plan.overwritten_inputs(step):
                    bump = constant("bump", torch.autograd.graph.increment_version)
                    # AOTAutograd counts versions itself, and knows which writes do not count.
                    line(f"if not target.is_boxed: {bump}({listed(map(variable, overwritten))})")
            case OperatorCall():
                self._call_operator(step)
            case LibraryCall():
                call = constant("library", _library_function(step, self._device))
                args = f"{listed(map(variable, step.args))}, {self.sizes.values(step.sizes)}"
                line(f"{listed(map(variable, step.results))} = {call}({args})")
                for slot in step.results:
                    self._conform(slot, step.function)
            case Update(slot, target, value):
                # A detached tensor shares the version counter, so autograd sees the change.
                line(f"{variable(target)}.detach().copy_({variable(value)}.detach())")
                line(f"{variable(slot)} = {variable(target)}")
            case Release(released):
                line(f"del {listed(map(variable, released))}")

    def _call_operator(self, step: OperatorCall) -> None:
        operator = find_operator(step.function, may_write=bool(step.into) or step.is_fence)
        arguments = parse_arguments(step.options)
        words = [self._argument(each, step) for each in arguments.positional]
        for name, each in arguments.named:
            value = self._argument(each, step)
            is_plain = name.isascii() and name.isidentifier() and not iskeyword(name)
            quoted = self.source.constant("name", name)
            words.append(f"{name}={value}" if is_plain else f"**{{{quoted}: {value}}}")
        call = f"{self.source.constant('operator', operator)}({', '.join(words)})"
        returned = [slot for slot in step.results if slot not in step.ties]
        if step.unpacks:
            self.source.line(f"{listed(map(variable, returned))} = {call}")
        else:
            self.source.line(f"{variable(returned[0])} = {call}" if returned else call)
        for new, old in step.ties.items():
            self.source.line(f"{variable(new)} = {variable(old)}")
        for slot in returned:
            if slot in self._addressed:
                self._conform(slot, step.function)
        if step.is_fence:
            self.after_fence()

    def _argument(self, argument: Argument, step: OperatorCall) -> str:
        match argument:
            case Operand(position):
                return variable(step.args[position])
            case Size(position):
                return self.sizes.value(step.sizes[position])
            case View():
                return self.source.constant("alias", _alias) + self._argument(argument.parts, step)
            case list():
                return f"[{', '.join(self._argument(item, step) for item in argument)}]"
            case tuple():
                return listed(self._argument(item, step) for item in argument)
            case dict():
                pairs = (self._argument(pair, step) for pair in argument.items())
                return f"dict({listed(pairs)})"
            case None | bool() | int():
                return repr(argument)
        return self.source.constant("constant", constant_of(argument))

    def _conform(self, slot: int, function: str) -> None:
        """Kernels and aliases trust a call's result to be what its type says."""
        declared, name = self.plan.slots[slot], variable(slot)
        sizes, strides = self.sizes.values(declared.shape), self.sizes.values(declared.layout)
        dtype = self.source.constant("dtype", TORCH_DTYPES[declared.dtype])
        # A lazy zero has no address.
        differs = (
            f"{name}.stride() != {strides} or {name}.shape != {sizes}"
            f" or {name}.dtype is not {dtype} or ({name}.data_ptr() or 1) % {ALIGNMENT}"
        )
        fix, blamed = self.source.constant("conform", conform), self.source.constant("of", function)
        self.source.line(
            f"if {differs}: {name} = {fix}({name}, {sizes}, {strides}, {dtype}, {blamed})"
        )

    def _layout(self, slot: int) -> str:
        kind = self.plan.slots[slot]
        return f"{self.sizes.values(kind.shape)}, {self.sizes.values(kind.layout)}"


def variable(slot: int) -> str:
    return f"t{integer(slot)}"


class Target:
    """What a launcher runs on. This one only allocates, which is all that meta tensors need."""

    mark: Callable[[], None]
    is_boxed = False
    """Whether a run empties the list of its inputs."""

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
    """The caller gets this one, so it shares the version counter of its base."""
    return base.detach().as_strided(sizes, strides, base.storage_offset() + shift)


def _library_function(step: LibraryCall, device: torch.device) -> Callable[..., Sequence[Any]]:
    def call(args: Sequence[Any], sizes: Sizes) -> Sequence[Any]:
        if isinstance(step, Fallback):
            return step.run([*args, *sizes])
        try:
            return call_library(step.function, list(args), list(sizes), step.options, device)
        except (IndexError, RuntimeError) as error:
            if step.place:
                error.args = (f"{step.place}: {error}",)
            raise

    return call
