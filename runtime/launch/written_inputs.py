"""What a call has to check before its plan writes to an input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fuser.runtime.compile.plan import Launch, Plan, Update
from fuser.runtime.launch.overlap import OverlapGuard, Run


def written_inputs(plan: Plan) -> list[int]:
    """The positions of the inputs that `plan` writes, in the order in which it first does."""
    written: list[int] = []
    for step in plan.steps:
        if isinstance(step, Launch):
            written += plan.overwritten_inputs(step)
        elif isinstance(step, Update) and step.target < plan.input_count:
            written.append(step.target)
    return list(dict.fromkeys(written))


def with_checked_writes(run: Run, plan: Plan, values: Mapping[str, int]) -> Run:
    written = written_inputs(plan)
    if not written or plan.is_abstract:
        return run
    guarded = OverlapGuard(run, plan.inputs, written, values)

    def checked(inputs: Sequence[Any]) -> list[torch.Tensor]:
        for position in written:
            require_writable(inputs[position])
        return guarded(inputs)

    return checked


def require_writable(x: torch.Tensor) -> None:
    """Raises the error that an in-place op of torch's would."""
    if x.requires_grad and x.is_leaf and torch.is_grad_enabled():
        raise RuntimeError(
            "a leaf Variable that requires grad is being used in an in-place operation."
        )
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            "Inplace update to inference tensor outside InferenceMode is not allowed."
        )
