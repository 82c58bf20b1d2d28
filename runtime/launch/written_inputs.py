"""What a call has to check before its plan writes to an input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fuser.runtime.common.torch_private import view_base
from fuser.runtime.compile.plan import Plan
from fuser.runtime.launch.overlap import OverlapGuard, Run


def written_inputs(plan: Plan) -> list[int]:
    """The positions of the inputs that `plan` writes, in the order in which it first does."""
    return list(dict.fromkeys(n for step in plan.steps for n in plan.overwritten_inputs(step)))


def with_checked_writes(
    run: Run, plan: Plan, values: Mapping[str, int], is_boxed: bool, refuses_overlap: bool = False
) -> Run:
    """A boxed call comes from AOTAutograd, which has applied torch's rules already."""
    written = written_inputs(plan)
    if not written or plan.is_abstract:
        return run
    guarded = OverlapGuard(run, plan.inputs, written, values, refuses_overlap)
    if is_boxed:
        return guarded

    def checked(inputs: Sequence[Any]) -> list[torch.Tensor]:
        for position in written:
            require_writable(inputs[position])
        return guarded(inputs)

    return checked


def require_writable(x: torch.Tensor) -> None:
    """Raises the error that an in-place op of torch's would."""
    if x.requires_grad and torch.is_grad_enabled() and (base := view_base(x)).is_leaf:
        what = "a leaf Variable" if base is x else "a view of a leaf Variable"
        raise RuntimeError(f"{what} that requires grad is being used in an in-place operation.")
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            "Inplace update to inference tensor outside InferenceMode is not allowed."
        )
