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

__all__ = [
    "CompileParams", "HeuristicParams", "LaunchParams", "PointwiseParams",
    "ReductionParams", "SchedulerType", "TransposeParams",
]  # fmt: skip
