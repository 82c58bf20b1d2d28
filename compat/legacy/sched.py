"""`self.sched` of the second generation, whose calls are made in a `schedule` method.

They act on a copy of the definition, since equal definitions share an id and not a schedule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from fuser.compat.legacy.handles import Tensor, unwrap, wrap
from fuser.frontend import definition as core
from fuser.frontend.graph.handles import Val
from fuser.frontend.graph.unsupported import refused_function
from fuser.frontend.scheduling.calls import Sched
from fuser.frontend.tuning import HeuristicParams, SchedulerType
from fuser.runtime.common.torch_types import Input

if TYPE_CHECKING:
    from fuser.compat.legacy.definition import FusionDefinition

_TAKE_A_REFERENCE = "transform_like", "parallelize_like", "inline_at"


class SchedOperators:
    def __init__(self, fd: FusionDefinition) -> None:
        self._fd = fd
        self._copy: core.FusionDefinition | None = None
        self._handles: dict[Val, Val] = {}
        self._inputs: Sequence[Input] = ()
        self._params: HeuristicParams | None = None

    @contextmanager
    def _scheduling(self, inputs: Sequence[Input]) -> Iterator[core.FusionDefinition]:
        """Gives the copy that the calls in the block schedule."""
        self._copy, self._inputs, self._params = core.FusionDefinition(), inputs, None
        self._copy._options = self._fd._core._options
        self._handles = self._fd._core._graph.recording.replay(self._copy)
        try:
            yield self._copy
        finally:
            self._copy, self._inputs = None, ()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(Sched, name):
            raise AttributeError(f"sched has no operator {name!r}")
        return partial(self._call, name)

    def __dir__(self) -> list[str]:
        return [name for name in {*dir(Sched), *super().__dir__()} if not name.startswith("_")]

    def _set_device_mesh(self, tensor: Tensor, mesh: object) -> None:
        self._call("set_device_mesh", tensor, mesh)

    def user_schedule_ir(self) -> str:
        return self._open.fusion.print_math()

    def can_schedule(self, scheduler_type: SchedulerType) -> tuple[bool, str]:
        return Sched.can_schedule(self._open.fusion, scheduler_type, self._inputs)

    def find_compatible_schedulers(self) -> list[SchedulerType]:
        return Sched.find_compatible_schedulers(self._open.fusion, self._inputs)

    def compute_pointwise_heuristics(self) -> HeuristicParams:
        return self._compute(SchedulerType.pointwise)

    def compute_reduction_heuristics(self) -> HeuristicParams:
        return self._compute(SchedulerType.reduction)

    def compute_matmul_heuristics(self) -> HeuristicParams:
        return self._compute(SchedulerType.matmul)

    def schedule(self, heuristic: SchedulerType | None = None) -> None:
        """Without a scheduler, applies the parameters that were computed last."""
        fusion = self._open.fusion
        if heuristic is not None:
            Sched.schedule(fusion, heuristic, self._inputs)
        elif self._params is None:
            raise RuntimeError("sched.schedule: name a scheduler, or compute its heuristics first")
        else:
            Sched.schedule(fusion, self._params.scheduler_type, self._params)

    schedule_hyperparameters = staticmethod(
        refused_function("sched.schedule_hyperparameters", "edit the computed heuristics instead")
    )

    @property
    def _open(self) -> core.FusionDefinition:
        if self._copy is None:
            raise RuntimeError(
                "Attempting to use a SchedOperators Op prior to definition! "
                "Make sched calls in the schedule() method of a subclass"
            )
        return self._copy

    def _compute(self, scheduler_type: SchedulerType) -> HeuristicParams:
        self._params = Sched.compute_heuristics(self._open.fusion, scheduler_type, self._inputs)
        return self._params

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        function = getattr(self._open.sched, name)
        if name in _TAKE_A_REFERENCE and "tensor" in kwargs:
            kwargs["reference_tv"] = kwargs.pop("tensor")
        named = {key: self._own(unwrap(value)) for key, value in kwargs.items()}
        return wrap(self._fd, function(*self._own(unwrap(args)), **named))

    def _own(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._own(item) for item in value]
        return self._handles.get(value, value) if isinstance(value, Val) else value
