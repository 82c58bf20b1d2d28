"""Times a plan's kernels and library calls, and leaves no trace of having run them."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from fuser.runtime.common.torch_types import Input
from fuser.runtime.launch.executable import BoundPlan
from fuser.runtime.launch.gpu import peak_bandwidth
from fuser.runtime.launch.written_inputs import written_inputs
from fuser.runtime.measure import profiler
from fuser.runtime.reference.input_copies import copy_of, keeping_random_state

RUNS = 9


class Timing(NamedTuple):
    microseconds: float
    peak_gbs: float
    """The memory's nominal bandwidth."""


def time_steps(bound: BoundPlan, inputs: Sequence[Input]) -> list[Timing]:
    """The median time of each launch and library call, in order, after a run that warms up."""
    device, overwritten = bound.device, written_inputs(bound.plan)
    calls: list[profiler.CallRecord] = []
    with keeping_random_state(device):
        for _ in range(1 + RUNS):
            spare = [
                copy_of(value) if n in overwritten else value for n, value in enumerate(inputs)
            ]
            profiler.measure("explain", lambda: bound, spare, calls)
    peak = peak_bandwidth(device.index) / 1e9 if device.type == "cuda" else 0.0
    steps = zip(*(call.kernels for call in calls[1:]))
    return [Timing(1e3 * median(run.time_ms for run in runs), peak) for runs in steps]
