"""`fd.ke`: runs a fusion as the one kernel that its scheduling calls describe."""

from __future__ import annotations

import torch

from fuser.frontend.executor import ManualExecutor
from fuser.frontend.fusion import Fusion, checked_state
from fuser.frontend.inputs import Inputs, flatten
from fuser.frontend.sched import Sched
from fuser.frontend.tuning import CompileParams, LaunchParams, SchedulerType
from fuser.runtime.common.facade import Facade


class KernelExecutor(Facade[ManualExecutor | None]):
    """The ids are unused: nvFuser names a kernel by them. Inputs that need a new kernel get one."""

    def __init__(
        self, fusion_id: int = 0, concrete_id: int = 0, runtime_id: int = 0, group_id: int = 0
    ) -> None:
        self._state = None

    def compile(
        self,
        fusion: Fusion,
        args: Inputs = (),
        launch_constraints: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
        scheduler_type: SchedulerType = SchedulerType.none,
    ) -> None:
        """Without `args`, the kernel is made by the first `run`. A `scheduler_type` schedules a
        fusion that has no schedule yet."""
        executor = ManualExecutor(checked_state(fusion))
        values = flatten(args)
        if scheduler_type is not SchedulerType.none and not executor.fusion.is_scheduled:
            executor.params = Sched.compute_heuristics(fusion, scheduler_type, values)
        executor.constrain(launch_constraints, compile_params)
        if values or not fusion.inputs():
            executor.plan(values)
        else:
            executor.program()
        self._state = executor

    def run(
        self,
        args: Inputs,
        launch_constraints: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
    ) -> list[torch.Tensor]:
        if self._state is None:
            raise RuntimeError("KernelExecutor.run: nothing is compiled; call compile first")
        self._state.constrain(launch_constraints, compile_params)
        return self._state.run(args, None)

    def is_compiled(self) -> bool:
        return self._state is not None
