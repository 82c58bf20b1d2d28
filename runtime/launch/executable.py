"""A plan with what it takes to run it: its guards as code, its binaries and its launchers."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import torch

from fuser.runtime.common.counters import COUNTERS
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile import binaries
from fuser.runtime.compile.nvrtc import Binary
from fuser.runtime.compile.plan import Plan
from fuser.runtime.launch.dispatch import Matcher, match_function
from fuser.runtime.launch.gpu import GpuWriter
from fuser.runtime.launch.host import (
    Binder,
    LauncherWriter,
    Run,
    SimulatorTarget,
    SimulatorWriter,
    Target,
)
from fuser.runtime.launch.written_inputs import with_checked_writes
from fuser.runtime.simulator import Simulator


class Executable:
    def __init__(self, plan: Plan, compiled: Mapping[str, Binary] | None = None) -> None:
        self.plan = plan
        self.last_used = 0
        self._binaries = compiled
        self._binders: dict[tuple[torch.device, bool], Binder] = {}

    @cached_property
    def match(self) -> Matcher:
        return match_function(self.plan.inputs, self.plan.conditions)

    @property
    def binaries_at_hand(self) -> Mapping[str, Binary] | None:
        return self._binaries

    def binaries(self) -> Mapping[str, Binary]:
        """By the kernels' names. Waits for NVRTC if need be."""
        if self._binaries is None:
            plan, start = self.plan, time.perf_counter()
            self._binaries = binaries.wait_for(plan.kernels, plan.device_spec.arch)
            COUNTERS.compile_seconds += time.perf_counter() - start
        return self._binaries

    def binder(self, device: torch.device, is_timed: bool = False) -> Binder:
        if (binder := self._binders.get((device, is_timed))) is None:
            binder = self._binders[device, is_timed] = self._writer(device, is_timed).compile()
        return binder

    def _writer(self, device: torch.device, is_timed: bool) -> LauncherWriter:
        if self.plan.is_abstract:
            return LauncherWriter(self.plan, device)
        if device.type == "cuda":
            return GpuWriter(self.plan, device, is_timed, self.binaries())
        return SimulatorWriter(self.plan, device, is_timed)


class BoundPlan:
    """A plan for one set of sizes on one device."""

    __slots__ = ("device", "executable", "run", "simulator", "values")

    def __init__(
        self,
        executable: Executable,
        values: Mapping[str, int],
        device: torch.device,
        is_boxed: bool = False,
        refuses_overlap: bool = False,
    ) -> None:
        self.executable, self.values, self.device = executable, values, device
        is_simulated = device.type == "cpu" and not executable.plan.is_abstract
        self.simulator = Simulator(self.plan.slots, values) if is_simulated else None
        run = executable.binder(device)(values, self._target(is_boxed))
        self.run: Run = with_checked_writes(run, self.plan, values, is_boxed, refuses_overlap)

    @property
    def plan(self) -> Plan:
        return self.executable.plan

    def __call__(self, inputs: Sequence[Input]) -> list[torch.Tensor]:
        return self.run(inputs)

    def timed(self, mark: Callable[[], None]) -> Run:
        """Like `run`, but calls `mark` before and after each kernel and library call."""
        target = self._target()
        target.mark = mark
        run = self.executable.binder(self.device, is_timed=True)(self.values, target)
        return with_checked_writes(run, self.plan, self.values, is_boxed=False)

    def _target(self, is_boxed: bool = False) -> Target:
        target = SimulatorTarget(self.simulator) if self.simulator else Target(self.device)
        target.is_boxed = is_boxed
        return target
