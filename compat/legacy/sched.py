"""`self.sched` of the second generation, whose calls are made in a `schedule` method.

They act on a copy of the definition, since equal definitions share an id and not a schedule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from fuser.compat.legacy.handles import Tensor, unwrap, wrap
from fuser.compat.legacy.recorder import Recorder
from fuser.frontend import definition as core
from fuser.frontend.graph.handles import Val
from fuser.frontend.graph.unsupported import refused_function
from fuser.frontend.sched import Sched
from fuser.frontend.tuning import HeuristicParams, SchedulerType
from fuser.runtime.common.facade import Facade, state_of
from fuser.runtime.common.torch_types import Input

_TAKE_A_REFERENCE = "transform_like", "parallelize_like", "inline_at"


@dataclass
class Scheduling:
    """One run of a `schedule` method."""

    copy: core.FusionDefinition
    handles: dict[Val, Val]
    """Maps each handle of the definition to that of the copy."""
    inputs: Sequence[Input]
    params: HeuristicParams | None = None
    """The heuristics that were computed last."""


@dataclass
class SchedState:
    recorder: Recorder
    current: Scheduling | None = None

    @contextmanager
    def scheduling(self, inputs: Sequence[Input]) -> Iterator[core.FusionDefinition]:
        """Gives the copy that the calls in the block schedule."""
        original, copy = state_of(self.recorder.core.fusion), core.FusionDefinition()
        state_of(copy.fusion).set_options(original.options)
        self.current = Scheduling(copy, original.graph.recording.replay(copy), inputs)
        try:
            yield copy
        finally:
            self.current = None


class SchedOperators(Facade[SchedState]):
    def __init__(self, recorder: Recorder) -> None:
        self._state = SchedState(recorder)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(Sched, name):
            raise AttributeError(f"sched has no operator {name!r}")
        return partial(self._call, name)

    def __dir__(self) -> list[str]:
        return [name for name in {*dir(Sched), *super().__dir__()} if not name.startswith("_")]

    def _set_device_mesh(self, tensor: Tensor, mesh: object) -> None:
        self._call("set_device_mesh", tensor, mesh)

    def user_schedule_ir(self) -> str:
        return self._open.copy.fusion.print_math()

    def can_schedule(self, scheduler_type: SchedulerType) -> tuple[bool, str]:
        return Sched.can_schedule(self._open.copy.fusion, scheduler_type, self._open.inputs)

    def find_compatible_schedulers(self) -> list[SchedulerType]:
        return Sched.find_compatible_schedulers(self._open.copy.fusion, self._open.inputs)

    def compute_pointwise_heuristics(self) -> HeuristicParams:
        return self._compute(SchedulerType.pointwise)

    def compute_reduction_heuristics(self) -> HeuristicParams:
        return self._compute(SchedulerType.reduction)

    def compute_matmul_heuristics(self) -> HeuristicParams:
        return self._compute(SchedulerType.matmul)

    def schedule(self, heuristic: SchedulerType | None = None) -> None:
        """Without a scheduler, applies the parameters that were computed last."""
        fusion = self._open.copy.fusion
        if heuristic is not None:
            Sched.schedule(fusion, heuristic, self._open.inputs)
        elif self._open.params is None:
            raise RuntimeError("sched.schedule: name a scheduler, or compute its heuristics first")
        else:
            Sched.schedule(fusion, self._open.params.scheduler_type, self._open.params)

    schedule_hyperparameters = staticmethod(
        refused_function("sched.schedule_hyperparameters", "edit the computed heuristics instead")
    )

    @property
    def _open(self) -> Scheduling:
        if self._state.current is None:
            raise RuntimeError(
                "Attempting to use a SchedOperators Op prior to definition! "
                "Make sched calls in the schedule() method of a subclass"
            )
        return self._state.current

    def _compute(self, scheduler_type: SchedulerType) -> HeuristicParams:
        run = self._open
        run.params = Sched.compute_heuristics(run.copy.fusion, scheduler_type, run.inputs)
        return run.params

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        function = getattr(self._open.copy.sched, name)
        if name in _TAKE_A_REFERENCE and "tensor" in kwargs:
            kwargs["reference_tv"] = kwargs.pop("tensor")
        named = {key: self._own(unwrap(value)) for key, value in kwargs.items()}
        return wrap(self._state.recorder.ops, function(*self._own(unwrap(args)), **named))

    def _own(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._own(item) for item in value]
        return self._open.handles.get(value, value) if isinstance(value, Val) else value
