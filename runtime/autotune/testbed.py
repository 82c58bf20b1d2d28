"""Runs candidates on copies of the user's inputs, and checks what they compute."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import torch

from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.common.torch_types import Input
from fuser.runtime.launch.executable import BoundPlan
from fuser.runtime.program import Program
from fuser.runtime.reference.comparison import check_estimates
from fuser.runtime.reference.error_bounds import Estimate, estimate
from fuser.runtime.reference.input_copies import InputCopies, bytes_of, keeping_random_state
from fuser.runtime.reference.validation import also_return_updates


class Testbed:
    """Each run starts from the user's values and the user's random state."""

    def __init__(self, program: Program, inputs: Sequence[Input], default: BoundPlan) -> None:
        self._originals, self._device = inputs, default.device
        self.copies = InputCopies(inputs)
        with working_on_ir():
            self._module = program.module.clone()
            self._updated = also_return_updates(self._module)
        self._default_bytes = [bytes_of(result) for result in self._run(default)]
        self.overwrites_inputs = bool(self._updated) or self.copies.have_changed()

    def check(self, candidate: BoundPlan) -> None:
        """Raises `AssertionError` unless the results have the default's bits, or else are within
        the error bounds of the reference."""
        if self.overwrites_inputs:
            self.copies.reset()
        # Without this, the allocator could hand out memory that still holds the right results.
        spoilers = [torch.full_like(each, 0xFF) for each in self._default_bytes]
        del spoilers
        results = self._run(candidate)
        if not all(torch.equal(bytes_of(a), b) for a, b in zip(results, self._default_bytes)):
            check_estimates(results, self._estimates)

    @cached_property
    def _estimates(self) -> list[Estimate]:
        with torch.no_grad():
            return estimate(self._module, self._originals, self._device)

    def _run(self, bound: BoundPlan) -> list[torch.Tensor]:
        inputs = self.copies.values
        with keeping_random_state(self._device):
            outputs = bound.run(inputs)
        return [*outputs, *(x for n in self._updated if isinstance(x := inputs[n], torch.Tensor))]
