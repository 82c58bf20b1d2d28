"""`fd.sched`: the scheduling calls, and the questions to the built-in schedulers."""

from __future__ import annotations

from fuser.frontend.fusion import Fusion, checked_state
from fuser.frontend.inputs import Inputs, flatten
from fuser.frontend.scheduling.calls import SchedulingCalls
from fuser.frontend.tuning.params import HeuristicParams, SchedulerType, proposal_of
from fuser.frontend.tuning.schedulers import Survey, checked_scheduler


class Sched(SchedulingCalls):
    @staticmethod
    def can_schedule(
        fusion: Fusion, scheduler_type: SchedulerType, inputs: Inputs
    ) -> tuple[bool, str]:
        """Whether that scheduler takes the whole fusion and, if not, why."""
        reason = _survey(fusion, inputs).objection(scheduler_type)
        return reason is None, reason or ""

    @staticmethod
    def find_compatible_schedulers(fusion: Fusion, inputs: Inputs) -> list[SchedulerType]:
        return _survey(fusion, inputs).schedulers

    @staticmethod
    def compute_heuristics(
        fusion: Fusion, scheduler_type: SchedulerType, inputs: Inputs
    ) -> HeuristicParams:
        """What that scheduler would choose. Raises `RuntimeError` if it declines."""
        return _survey(fusion, inputs).params(scheduler_type)

    @staticmethod
    def schedule(
        fusion: Fusion, scheduler_type: SchedulerType, inputs_or_params: Inputs | HeuristicParams
    ) -> HeuristicParams:
        """Makes `manual_execute` use a built-in scheduler, with its parameters as they are then.
        Raises `RuntimeError` if they make no kernel."""
        state = checked_state(fusion)
        if isinstance(params := inputs_or_params, HeuristicParams):
            if params.scheduler_type is not checked_scheduler(scheduler_type):
                raise RuntimeError(
                    f"the parameters are for {params.scheduler_type}, not {scheduler_type}"
                )
            # Both calls only refuse now what would otherwise be refused at the first run.
            state.program_with(params)
            proposal_of(params).plan()
        else:
            params = Sched.compute_heuristics(fusion, scheduler_type, params)
        state.heuristics = params
        state.graph.version += 1
        return params


def _survey(fusion: Fusion, inputs: Inputs) -> Survey:
    return Survey(checked_state(fusion).unscheduled_program(), flatten(inputs))
