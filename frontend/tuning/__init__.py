"""The heuristics' parameters in the user's hands."""

from fuser.frontend.tuning.params import (
    CompileParams,
    HeuristicParams,
    LaunchParams,
    PointwiseParams,
    ReductionParams,
    SchedulerType,
    TransposeParams,
)
from fuser.frontend.tuning.schedulers import (
    can_schedule,
    compute_heuristics,
    find_compatible_schedulers,
    program_for,
    schedule,
)

__all__ = [
    "CompileParams", "HeuristicParams", "LaunchParams", "PointwiseParams",
    "ReductionParams", "SchedulerType", "TransposeParams",
    "can_schedule", "compute_heuristics", "find_compatible_schedulers", "program_for", "schedule",
]  # fmt: skip
