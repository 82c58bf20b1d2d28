"""The heuristics' parameters in the user's hands, and the search for better ones."""

from fuser.frontend.tuning.params import (
    CompileParams,
    HeuristicParams,
    LaunchParams,
    PointwiseParams,
    ReductionParams,
    SchedulerType,
    TransposeParams,
)
from fuser.frontend.tuning.report import TuningReport
from fuser.frontend.tuning.schedulers import (
    can_schedule,
    compute_heuristics,
    find_compatible_schedulers,
    program_for,
    schedule,
)
from fuser.frontend.tuning.search import CANDIDATES, autotune

__all__ = [
    "CANDIDATES", "CompileParams", "HeuristicParams", "LaunchParams", "PointwiseParams",
    "ReductionParams", "SchedulerType", "TransposeParams", "TuningReport", "autotune",
    "can_schedule", "compute_heuristics", "find_compatible_schedulers", "program_for", "schedule",
]  # fmt: skip
