"""A module that can be called. A call takes the first of three ways that is open:

1. Its signature was seen before: a dictionary holds the launcher.
2. A plan's guards hold: the plan's launcher is bound to the new sizes.
3. A plan is read from the disk, or compiled.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import cached_property
from weakref import WeakSet

import torch
from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.common.locations import mark_origins
from fuser.dialects.common.tensor import Passing
from fuser.dialects.fusion.program import (
    entry_of,
    functions_of,
    is_sharded,
)
from fuser.dialects.sched.device import DeviceSpec, DeviceSpecOp, device_spec_of
from fuser.dialects.sched.params import add_params
from fuser.passes.analysis.facts import Facts, state_requirements
from fuser.runtime.cache import plan_cache
from fuser.runtime.cache.plan_cache import Match, Variant
from fuser.runtime.cache.tunings import Edits, Occasion, Tuning, by_kernel
from fuser.runtime.common.counters import COUNTERS
from fuser.runtime.common.devices import (
    SIMULATOR,
    DeviceLike,
    choose_device,
    device_spec_for,
    name_of,
    parse_device,
)
from fuser.runtime.common.diagnostics import InternalError, dump_root, is_tracing, trace, traced
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.common.limits import check_limits
from fuser.runtime.common.signature import Measures, bind, fake_mode_of, is_abstract, measure
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile import binaries, compiler
from fuser.runtime.compile.compiler import Options
from fuser.runtime.compile.identity import digest
from fuser.runtime.compile.plan import Plan
from fuser.runtime.distributed.dtensors import has_dtensors
from fuser.runtime.distributed.sharded import ShardedProgram
from fuser.runtime.launch.dispatch import signature_function
from fuser.runtime.launch.executable import BoundPlan, Executable
from fuser.runtime.launch.lines import Lines
from fuser.runtime.measure import profiler

__all__ = ["MAX_SIGNATURES", "Options", "Program", "clear_caches"]

MAX_SIGNATURES = 1024
_DEFAULTS = Options()
_recording = profiler.RECORDS.get
_lock = threading.Lock()
_programs: WeakSet[Program] = WeakSet()


class Program:
    """Takes the module over: the caller must not change it afterwards."""

    def __init__(self, module: ModuleOp, options: Options = _DEFAULTS) -> None:
        self.options = options
        with working_on_ir():
            check_limits(module)
            self.inputs = entry_of(module).inputs
            self.text = str(module)
        self.key = digest(self.text, repr(options))
        """Equal for programs that are structurally equal."""
        self.cache = plan_cache.cache_for(self.key)
        self.lines = Lines(module)
        self._module, self._has_checks = module, False
        self._has_mesh = is_sharded(module)
        has_device_spec = any(isinstance(op, DeviceSpecOp) for op in module.ops)
        self._device_spec = options.device_spec or (
            device_spec_of(module) if has_device_spec else None
        )
        self._signature = signature_function(self.inputs)
        self._calls: dict[Hashable, BoundPlan] = {}
        self._last: BoundPlan | None = None
        with _lock:
            _programs.add(self)

    def __call__(self, inputs: Sequence[Input], device: DeviceLike = None) -> list[torch.Tensor]:
        if device is not None:
            device = parse_device(device)
        bound = self._calls.get(self._signature(inputs, device))
        if bound is None or _recording() is not None:
            return self._call_slowly(inputs, device)
        COUNTERS.signature_hits += 1
        self._last = bound
        return bound.run(inputs)

    def _call_slowly(self, inputs: Sequence[Input], device: DeviceLike) -> list[torch.Tensor]:
        if self.is_sharded_for(inputs):
            return self.sharded(inputs, device)

        def prepare() -> BoundPlan:
            bound = self._last = self.prepare(inputs, device)
            return bound

        if (records := _recording()) is not None and not is_abstract(inputs):
            return profiler.measure(self.key, prepare, inputs, records)
        bound = prepare()
        with fake_mode_of(inputs) or nullcontext():
            return bound.run(inputs)

    @cached_property
    def sharded(self) -> ShardedProgram:
        return ShardedProgram(self, lambda part: Program(part, self.options))

    def is_sharded_for(self, inputs: Sequence[Input]) -> bool:
        return self._has_mesh or has_dtensors(inputs)

    def on_this_rank(self, inputs: Sequence[Input]) -> tuple[Program, Sequence[Input]]:
        """The program that this process runs for `inputs`, and its inputs."""
        return self.sharded.on_this_rank(inputs) if self.is_sharded_for(inputs) else (self, inputs)

    def prepare(self, inputs: Sequence[Input], device: DeviceLike = None) -> BoundPlan:
        """All of a call but the running."""
        device = None if device is None else parse_device(device)
        key = self._signature(inputs, device)
        if bound := self._calls.get(key):
            COUNTERS.signature_hits += 1
            return bound
        measures, place = measure(self.inputs, inputs), choose_device(inputs, device)
        variant = self._variant(inputs, measures, place, is_abstract(inputs))
        shared, values = self._match(inputs, measures, variant, place.type == "cuda")
        bound = BoundPlan(self.lines.executable(shared), values, place)
        if key is not None:
            with _lock:
                if len(self._calls) >= MAX_SIGNATURES:
                    del self._calls[next(iter(self._calls))]
                self._calls[key] = bound
        return bound

    def plan(self, inputs: Sequence[Input], device: torch.device) -> tuple[Plan, dict[str, int]]:
        """The plan that `device` would run, and the symbols' values. Meta tensors will do."""
        measures = measure(self.inputs, inputs)
        executable, values = self._match(inputs, measures, self._variant(inputs, measures, device))
        return executable.plan, values

    @property
    def plans(self) -> list[Plan]:
        return [each.plan for variant, each in self.cache.items() if not variant.is_abstract]

    @property
    def last_plan(self) -> Plan | None:
        """That of the latest call, unless it was made with meta or fake tensors."""
        return self._last.plan if self._last and not self._last.plan.is_abstract else None

    def is_compiled(self, inputs: Sequence[Input], device: DeviceLike = None) -> bool:
        measures = measure(self.inputs, inputs)
        variant = self._variant(inputs, measures, choose_device(inputs, device))
        return self.cache.find(variant, measures) is not None

    @property
    def module(self) -> ModuleOp:
        """With its ops' requirements as checks. Plans have them too, so a hit never needs this."""
        if not self._has_checks:
            with working_on_ir():
                mark_origins(self._module)
                facts = Facts(self._module)
                for func in functions_of(self._module):
                    state_requirements(func, facts)
                self._has_checks = True
        return self._module

    def bind(self, inputs: Sequence[Input]) -> dict[str, int]:
        """The symbols' values. Raises `InputError` for inputs that the module does not take."""
        return bind(self.module, inputs)

    def specialize(
        self, inputs: Sequence[Input], device_spec: DeviceSpec, by_value: Sequence[int] = ()
    ) -> ModuleOp:
        """A copy of the module with the hints and the device that a pipeline needs."""
        return compiler.specialize(self.module, self.bind(inputs), device_spec, by_value)

    def specialize_call(
        self, inputs: Sequence[Input], device: torch.device, is_tuned: bool = True
    ) -> ModuleOp:
        """The module that a call on `device` would compile."""
        variant = self._variant(inputs, measure(self.inputs, inputs), device)
        return self._specialize(inputs, variant if is_tuned else variant._replace(edits=()))

    def specialize_for(self, plan: Plan) -> ModuleOp:
        """The module that `plan` was compiled from."""
        pairs = enumerate(zip(self.inputs, plan.inputs))
        by_value = [position for position, (a, b) in pairs if a.passing is not b.passing]
        values = {hint.name: hint.value for hint in plan.hints}
        module = compiler.specialize(self.module, values, plan.device_spec, by_value)
        return add_params(module, by_kernel(self.cache.edits_of(plan)))

    def adopt(self, inputs: Sequence[Input], device: torch.device, edits: Edits) -> None:
        """Calls just like this one get `edits` from now on, in equal programs too."""
        tuning = Tuning(self._occasion(inputs, measure(self.inputs, inputs), device), edits)
        self.remember([tuning])
        self.cache.tunings.write(tuning)

    def keep_line_tables(self) -> None:
        """Kernels are compiled with the definition's lines from now on."""
        if self.lines.keep_tables():
            with _lock:
                self._calls.clear()

    def remember(self, tunings: Sequence[Tuning]) -> None:
        with self.cache.compiling, _lock:
            for tuning in tunings:
                self.cache.tunings.add(tuning)
            for program in _programs:
                if tunings and program.key == self.key:
                    program._calls.clear()

    def lower(self, module: ModuleOp) -> ModuleOp:
        return compiler.run_passes(module, self.options.pipeline.passes(module), self.options)

    def _specialize(self, inputs: Sequence[Input], variant: Variant) -> ModuleOp:
        module = self.specialize(inputs, variant.device_spec, variant.by_value)
        return add_params(module, by_kernel(variant.edits))

    def _variant(
        self,
        inputs: Sequence[Input],
        measures: Measures,
        device: torch.device,
        is_abstract: bool = False,
    ) -> Variant:
        # Output layouts are the same on every device, and fake tensors may name an absent one.
        device_spec = device_spec_for(SIMULATOR if is_abstract else device, self._device_spec)
        winners = None if is_abstract else self.cache.tunings.winners
        edits = winners.get(self._occasion(inputs, measures, device), ()) if winners else ()
        return Variant(device_spec, self._by_value(inputs, device), is_abstract, edits)

    def _by_value(self, inputs: Sequence[Input], device: torch.device) -> tuple[int, ...]:
        if device.type == "cpu":
            return ()
        return tuple(
            position
            for position, (value, kind) in enumerate(zip(inputs, self.inputs))
            if kind.passing is Passing.MEMORY and isinstance(value, torch.Tensor) and value.is_cpu
        )

    def _occasion(
        self, inputs: Sequence[Input], measures: Measures, device: torch.device
    ) -> Occasion:
        return Occasion(name_of(device), tuple(measures.numbers), self._by_value(inputs, device))

    def _match(
        self, inputs: Sequence[Input], measures: Measures, variant: Variant, for_gpu: bool = False
    ) -> Match:
        if found := self.cache.find(variant, measures):
            COUNTERS.plan_hits += 1
            return found
        with self.cache.compiling:
            if found := self.cache.find(variant, measures):  # another thread was first
                COUNTERS.plan_hits += 1
                return found
            if is_tracing():
                trace(f"definition {self.key[:12]} needs a plan: {self._reason(inputs, variant)}")
            executable = self._read(inputs, variant) or self._compile(inputs, variant, for_gpu)
            if (values := executable.match(measures)) is None:
                reason = executable.plan.guards.objection(inputs)
                raise InternalError(f"internal error: a new plan does not fit its inputs: {reason}")
            self.cache.add(variant, executable)
            return executable, values

    def _read(self, inputs: Sequence[Input], variant: Variant) -> Executable | None:
        if variant.is_abstract or dump_root():  # a dump needs the passes to run
            return None
        with traced("looking in the disk cache"):
            executable = self.cache.read(variant, inputs)
        COUNTERS.disk_hits += executable is not None
        return executable

    def _compile(self, inputs: Sequence[Input], variant: Variant, for_gpu: bool) -> Executable:
        def specialized() -> ModuleOp:
            return self._specialize(inputs, variant)

        if variant.is_abstract:
            with traced("inferring the outputs"):
                return Executable(compiler.infer_outputs(specialized, self.options))
        with traced("compiling"), self.lines.locating_refusals():
            plan = compiler.compile_plan(specialized, self.options)
        if for_gpu:
            # NVRTC runs beside what follows.
            binaries.request(self.lines.plan(plan).kernels, plan.device_spec.arch)
            plan.ir.keep_only_text()
        self.cache.write(variant, plan)
        return Executable(plan)

    def _reason(self, inputs: Sequence[Input], variant: Variant) -> str:
        others = self.cache.items()
        if last := next((each for other, each in others if other == variant), None):
            return f"the last one does not fit: {last.plan.guards.objection(inputs)}"
        if variant.edits:
            return "these inputs were autotuned"
        return "its plans are for another device or kind of input" if others else "it has none yet"


def clear_caches() -> None:
    """Forgets what is in memory. The disk cache stays."""
    with _lock:
        for program in _programs:
            program._calls.clear()
    plan_cache.forget()
    binaries.forget()
