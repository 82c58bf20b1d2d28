"""A module that can be called. A call takes the first of three ways that is open:

1. Its signature was seen before: a dictionary holds the launcher.
2. A plan's guards hold: the plan's launcher is bound to the new sizes.
3. A plan is read from the disk, or compiled.

If the sizes keep changing, that plan is a general one. Sizes that then prove steady go the second
and third way once more, for a plan of their own.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakSet

import torch
from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.common.expr import forget_results
from fuser.dialects.fusion.program import is_sharded
from fuser.runtime.cache import plan_cache
from fuser.runtime.cache.tunings import Edits, Tuning
from fuser.runtime.common.counters import COUNTERS
from fuser.runtime.common.devices import ClusterTooLarge, DeviceLike, limit_clusters, parse_device
from fuser.runtime.common.forking import free_after_fork
from fuser.runtime.common.signature import (
    Measures,
    fake_mode_of,
    is_abstract,
    measure,
    require_memory,
    without_objects,
)
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile import binaries, segments
from fuser.runtime.compile.compiler import Options
from fuser.runtime.compile.plan import Plan
from fuser.runtime.compile.segments import Recover
from fuser.runtime.distributed.dtensors import has_dtensors
from fuser.runtime.distributed.sharded import ShardedProgram
from fuser.runtime.launch.dispatch import signature_function
from fuser.runtime.launch.executable import BoundPlan
from fuser.runtime.measure import profiler
from fuser.runtime.planning.history import SizeHistory, must_specialise
from fuser.runtime.planning.planner import Planner

__all__ = ["MAX_SIGNATURES", "Options", "Program", "clear_caches"]

MAX_SIGNATURES = 1024
_DEFAULTS = Options()
_recording = profiler.RECORDS.get
_lock = free_after_fork(threading.Lock())
_programs: WeakSet[Program] = WeakSet()


@dataclass(eq=False, slots=True)
class _Call:
    """What serves one signature."""

    bound: BoundPlan
    is_general: bool
    is_steady: bool
    is_final: bool
    """Steady and not general, so that its calls need no more counting."""


class Program(Planner):
    def __init__(
        self,
        module: ModuleOp,
        options: Options = _DEFAULTS,
        *,
        recover: Recover | None = None,
        is_boxed: bool = False,
        refuses_overlap: bool = False,
    ) -> None:
        """If `is_boxed`, calls come as from AOTAutograd: it has checked the inputs' classes, dtypes
        and devices, and a run empties their list so that each is freed after its last use."""
        super().__init__(module, options, recover)
        self._has_mesh = is_sharded(module)
        self._signature = signature_function(self.inputs, trusts_inputs=is_boxed)
        self._is_boxed, self._refuses_overlap = is_boxed, refuses_overlap
        self._calls: dict[Hashable, _Call] = {}
        self._last: BoundPlan | None = None
        with _lock:
            _programs.add(self)

    def __call__(self, inputs: Sequence[Input], device: DeviceLike = None) -> list[torch.Tensor]:
        if device is not None:
            device = parse_device(device)
        call = self._calls.get(self._signature(inputs, device))
        if call is None or _recording() is not None or not (call.is_final or self._repeats(call)):
            return self._call_slowly(inputs, device)
        COUNTERS.signature_hits += 1
        bound = self._last = call.bound
        return bound.run(inputs)

    def _repeats(self, call: _Call) -> bool:
        """Counts a call, and says whether its plan should serve it once more."""
        if not call.is_steady:
            is_forced = call.is_general and must_specialise(call.bound.device)
            call.is_steady = is_forced or self._history.note_repeat(call)
            call.is_final = call.is_steady and not call.is_general
        return not (call.is_steady and call.is_general)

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
    def sharded(self) -> ShardedProgram[Program]:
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
        known = self._calls.get(key)
        if known and (known.is_final or self._repeats(known)):
            COUNTERS.signature_hits += 1
            return known.bound
        measures, place = measure(self.inputs, inputs), self._device_for(inputs, device)
        try:
            call = self._new_call(
                inputs, measures, place, is_final=known is not None or key is None
            )
        except ClusterTooLarge as error:
            if not limit_clusters(place, error.blocks // 2):
                raise
            return self.prepare(inputs, device)
        if key is not None:
            with _lock:
                if len(self._calls) >= MAX_SIGNATURES:
                    del self._calls[next(iter(self._calls))]
                self._calls[key] = call
        return call.bound

    def _new_call(
        self, inputs: Sequence[Input], measures: Measures, device: torch.device, is_final: bool
    ) -> _Call:
        """If `is_final`, the plan is a specialised one, whatever calls came before."""
        has_no_data = is_abstract(without_objects(self.inputs, inputs))
        variant = self._variant(inputs, measures, device, has_no_data)
        is_final, is_general = is_final or has_no_data, False
        if is_final:
            shared, values = self._match(inputs, measures, variant, device.type == "cuda")
        else:
            self._history.note_new_sizes(measures.numbers)
            (shared, values), is_general = self._match_new_sizes(inputs, measures, variant, device)
        if not (has_no_data or shared.plan.has_fences):  # A fence may give an input its memory.
            require_memory(self.inputs, inputs)
        bound = BoundPlan(
            self.lines.executable(shared), values, device, self._is_boxed, self._refuses_overlap
        )
        return _Call(bound, is_general, is_steady=is_final, is_final=is_final)

    @property
    def last_plan(self) -> Plan | None:
        """That of the latest call, unless it was made with meta or fake tensors."""
        return self._last.plan if self._last and not self._last.plan.is_abstract else None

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

    def forget_calls(self) -> None:
        self._calls.clear()

    def forget_sizes(self) -> None:
        self._history = SizeHistory(self.inputs)

    def remember(self, tunings: Sequence[Tuning]) -> None:
        with self.cache.compiling, _lock:
            for tuning in tunings:
                self.cache.tunings.add(tuning)
            for program in _programs:
                if tunings and program.key == self.key:
                    program.forget_calls()


def clear_caches() -> None:
    """Forgets what is in memory. The disk cache stays."""
    with _lock:
        for program in _programs:
            program.forget_calls()
            program.forget_sizes()
    plan_cache.forget()
    segments.forget()
    binaries.forget()
    forget_results()
