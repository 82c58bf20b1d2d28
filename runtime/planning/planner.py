"""The plans of a definition: it finds the one whose guards hold, or reads it, or compiles it."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

import torch
from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.common.tensor import Passing
from fuser.dialects.sched.device import DeviceSpecOp, device_spec_of
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.params import ParamsOp, add_params
from fuser.passes.segmentation.segment import is_scheduled_by_hand
from fuser.runtime.cache import plan_cache
from fuser.runtime.cache.plan_cache import Match, PlanCache, Variant
from fuser.runtime.cache.tunings import Edits, Occasion, by_kernel
from fuser.runtime.common.counters import COUNTERS
from fuser.runtime.common.devices import (
    SIMULATOR,
    DeviceLike,
    choose_device,
    device_spec_for,
    name_of,
)
from fuser.runtime.common.diagnostics import InternalError, dump_root, is_tracing, trace, traced
from fuser.runtime.common.signature import Measures, measure, objection, without_objects
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile import binaries, compiler, driver
from fuser.runtime.compile.compiler import Options
from fuser.runtime.compile.nvrtc import Binary
from fuser.runtime.compile.plan import Kernel, Plan
from fuser.runtime.compile.segments import Recover
from fuser.runtime.launch.executable import Executable
from fuser.runtime.launch.lines import Lines
from fuser.runtime.planning.definition import Definition
from fuser.runtime.planning.history import SizeHistory, must_specialise


class Planner(Definition):
    def __init__(self, module: ModuleOp, options: Options, recover: Recover | None) -> None:
        """With `recover`, a segment that fails to compile does not fail the plan."""
        super().__init__(module, options)
        self.cache = plan_cache.cache_for(self.key)
        self.lines = Lines(module)
        self._recover = recover
        self._with_fallbacks = PlanCache(self.key)  # which equal definitions must not get
        is_declared = any(isinstance(op, DeviceSpecOp) for op in module.ops)
        self._device_spec = options.device_spec or (device_spec_of(module) if is_declared else None)
        self._history = SizeHistory(self.inputs)
        self._can_generalise = _leaves_schedules_open(module)

    def plan(
        self, inputs: Sequence[Input], device: torch.device, for_gpu: bool = False
    ) -> tuple[Plan, dict[str, int]]:
        """The plan that `device` would run, and the symbols' values. Meta tensors will do. With
        `for_gpu`, NVRTC starts on its kernels."""
        measures = measure(self.inputs, inputs)
        variant = self._variant(inputs, measures, device)
        found = self._find(variant, measures)
        if not found and self._wants_general(variant, device):
            found = self._find_general(variant, measures)
        executable, values = found or self._match(inputs, measures, variant, for_gpu)
        return executable.plan, values

    @property
    def plans(self) -> list[Plan]:
        return [each.plan for variant, each in self.cache.items() if not variant.is_abstract]

    def is_compiled(self, inputs: Sequence[Input], device: DeviceLike = None) -> bool:
        measures = measure(self.inputs, inputs)
        variant = self._variant(inputs, measures, self._device_for(inputs, device))
        return any(self.cache.find(each, measures) for each in (variant, *self._general(variant)))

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
        steps = [(hint.name, hint.step) for hint in plan.hints if hint.step]
        module = compiler.specialize(self.module, values, plan.device_spec, by_value, steps)
        return self._edited(module, self.cache.edits_of(plan))

    def winner(self, inputs: Sequence[Input], device: torch.device) -> Edits | None:
        """What autotuning chose for such a call. None if it has not been tuned."""
        occasion = self._occasion(inputs, measure(self.inputs, inputs), device)
        return self.cache.tunings.winners.get(occasion)

    def _device_for(self, inputs: Sequence[Input], wanted: DeviceLike) -> torch.device:
        return choose_device(without_objects(self.inputs, inputs), wanted)

    def _specialize(self, inputs: Sequence[Input], variant: Variant) -> ModuleOp:
        module = self.specialize(inputs, variant.device_spec, variant.by_value, variant.steps)
        return self._edited(module, variant.edits)

    def _edited(self, module: ModuleOp, edits: Edits) -> ModuleOp:
        is_late = any(edit.follows_segmenting for edit in edits)
        return add_params(self.segment(module) if is_late else module, by_kernel(edits))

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

    def _match_new_sizes(
        self, inputs: Sequence[Input], measures: Measures, variant: Variant, device: torch.device
    ) -> tuple[Match, bool]:
        """For sizes that are not known to be steady. Also says whether the plan is a general one,
        which only stands in until they are."""
        history, for_gpu = self._history, device.type == "cuda"
        found = self._find(variant, measures)
        if not found and self._wants_general(variant, device):
            if general := self._find_general(variant, measures):
                return general, True
            if steps := history.steps():
                general = self._match(inputs, measures, variant._replace(steps=steps), for_gpu)
                history.general_steps[steps] = None
                return general, True
        found = found or self._match(inputs, measures, variant, for_gpu)
        history.note_specialised(found[0])
        return found, False

    def _wants_general(self, variant: Variant, device: torch.device) -> bool:
        is_open = self._can_generalise and not variant.edits
        return is_open and not (self._history.has_allowance or must_specialise(device))

    def _general(self, variant: Variant) -> list[Variant]:
        """The variants under which this program's general plans are kept."""
        return [variant._replace(steps=each) for each in list(self._history.general_steps)]

    def _find_general(self, variant: Variant, measures: Measures) -> Match | None:
        return next(filter(None, (self._find(v, measures) for v in self._general(variant))), None)

    def _match(
        self, inputs: Sequence[Input], measures: Measures, variant: Variant, for_gpu: bool = False
    ) -> Match:
        if found := self._find(variant, measures):
            return found
        with self.cache.compiling:
            if found := self._find(variant, measures):  # another thread was first
                return found
            if is_tracing():
                trace(f"definition {self.key[:12]} needs a plan: {self._reason(inputs, variant)}")
            executable = self._read(inputs, variant) or self._compile(inputs, variant, for_gpu)
            if (values := executable.match(measures)) is None:
                reason = _objection(executable.plan, inputs)
                raise InternalError(f"internal error: a new plan does not fit its inputs: {reason}")
            cache = self._with_fallbacks if executable.plan.has_fallbacks else self.cache
            cache.add(variant, executable)
            return executable, values

    def _find(self, variant: Variant, measures: Measures) -> Match | None:
        found = self.cache.find(variant, measures) or self._with_fallbacks.find(variant, measures)
        COUNTERS.plan_hits += found is not None
        return found

    def _read(self, inputs: Sequence[Input], variant: Variant) -> Executable | None:
        if variant.is_abstract or dump_root():  # a dump needs the passes to run
            return None
        with traced("looking in the disk cache"):
            executable = self.cache.read(variant, inputs)
        COUNTERS.disk_hits += executable is not None
        return executable

    def _compile(self, inputs: Sequence[Input], variant: Variant, for_gpu: bool) -> Executable:
        source = partial(self._specialize, inputs, variant)
        if variant.is_abstract:
            with traced("inferring the outputs"):
                return Executable(compiler.infer_outputs(source, self.options))

        def build(kernels: Sequence[Kernel]) -> list[Future[Binary]]:
            return binaries.request([*map(self.lines.kernel, kernels)], variant.device_spec.arch)

        with traced("compiling"), self.lines.locating_refusals():
            plan = driver.compile_plan(
                source, self.options, build if for_gpu else None, self._recover
            )
        if for_gpu:
            build(plan.kernels)  # NVRTC runs beside what follows
            for kernel in plan.kernels:
                kernel.ir.keep_only_text()
        if not plan.has_fallbacks:
            self.cache.write(variant, plan)
        return Executable(plan)

    def _reason(self, inputs: Sequence[Input], variant: Variant) -> str:
        others = self.cache.items()
        if last := next((each for other, each in others if other == variant), None):
            return f"the last one does not fit: {_objection(last.plan, inputs)}"
        if variant.steps:
            return f"{', '.join(name for name, _ in variant.steps)} kept changing"
        if variant.edits:
            return "these inputs were autotuned"
        return "its plans are for another device or kind of input" if others else "it has none yet"


def _leaves_schedules_open(module: ModuleOp) -> bool:
    """Schedules and settings that were written by hand are for the sizes that they meet."""
    is_settled = any(isinstance(op, ParamsOp | KernelOp) for op in module.ops)
    return not (is_settled or is_scheduled_by_hand(module))


def _objection(plan: Plan, inputs: Sequence[Input]) -> str | None:
    return objection(plan.inputs, plan.conditions, inputs)
