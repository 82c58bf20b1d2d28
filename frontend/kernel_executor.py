"""`fd.ke`: runs a fusion as the one kernel that its scheduling calls describe."""

from __future__ import annotations

import torch

from fuser.frontend import tuning
from fuser.frontend.executor import FusionExecutorCache, Inputs, flatten
from fuser.frontend.fusion import Fusion
from fuser.frontend.tuning import CompileParams, LaunchParams, SchedulerType


class KernelExecutor:
    """The ids only name a kernel in nvFuser. Inputs that need another kernel get one."""

    def __init__(
        self, fusion_id: int = 0, concrete_id: int = 0, runtime_id: int = 0, group_id: int = 0
    ) -> None:
        self._fusion_id = fusion_id
        self._executor: FusionExecutorCache | None = None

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
        executor = FusionExecutorCache(fusion, self._fusion_id, auto_schedule=False)
        values = flatten(args)
        if scheduler_type is not SchedulerType.none and not fusion._is_scheduled:
            executor._params = tuning.compute_heuristics(fusion, scheduler_type, values)
        executor._constrain(launch_constraints, compile_params)
        if values or not fusion.inputs():
            executor._plan(values)
        else:
            executor._program()
        self._executor = executor

    def run(
        self,
        args: Inputs,
        launch_constraints: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
    ) -> list[torch.Tensor]:
        if self._executor is None:
            raise RuntimeError("KernelExecutor.run: nothing is compiled; call compile first")
        self._executor._constrain(launch_constraints, compile_params)
        return self._executor._run(args, None)

    def is_compiled(self) -> bool:
        return self._executor is not None
