"""The facts about one plan at one set of sizes. Each is worked out when it is first read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import torch

from fuser.dialects.common.tensor import Passing, Tensor
from fuser.dialects.fusion.distributed import CollectiveOp
from fuser.dialects.fusion.program import with_named_sizes
from fuser.runtime.common.signature import is_abstract
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile import binaries
from fuser.runtime.compile.nvrtc import Binary
from fuser.runtime.compile.plan import Launch, LibraryCall
from fuser.runtime.explain.endings import Endings
from fuser.runtime.explain.levels import Levels, Work
from fuser.runtime.explain.timing import Timing, time_steps
from fuser.runtime.launch.executable import BoundPlan, Executable
from fuser.runtime.program import Program


class Analysis:
    def __init__(self, program: Program, inputs: Sequence[Input], device: torch.device) -> None:
        self.program, self.device = program, device
        self.plan, self._values = program.plan(inputs, device)
        self._module = program.specialize_for(self.plan)
        self.steps = [step for step in self.plan.steps if isinstance(step, Work)]
        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        is_on_device = all(v.device == device or (v.is_cpu and not v.ndim) for v in tensors)
        self._has_data = device.type == "cuda" and is_on_device and not is_abstract(inputs)
        kept = inputs if self._has_data else ()
        self._inputs = [v.detach() if isinstance(v, torch.Tensor) else v for v in kept]

    @cached_property
    def why_not_timed(self) -> str | None:
        if not self._has_data:
            return "that needs CUDA inputs"
        if any(isinstance(part.op, CollectiveOp) for part in self.levels.parts):
            return "a collective would wait for the other ranks"
        return None

    @cached_property
    def sizes(self) -> dict[str, int]:
        return with_named_sizes(self._module, self._values)

    @cached_property
    def levels(self) -> Levels:
        return Levels(self._module, self.program.options, self.plan)

    @cached_property
    def endings(self) -> Endings:
        return Endings(self.levels, self.name)

    @cached_property
    def binaries(self) -> dict[str, Binary]:
        kernels = self.program.lines.plan(self.plan).kernels
        futures = binaries.request(kernels, self.plan.device_spec.arch)
        return {kernel.name: future.result() for kernel, future in zip(kernels, futures)}

    def timing(self, step: Work) -> Timing | None:
        return self._timings.get(id(step))

    @cached_property
    def _timings(self) -> dict[int, Timing]:
        timed = [id(step) for step in self.steps if isinstance(step, Launch | LibraryCall)]
        if self.why_not_timed or not timed:
            return {}
        # Calling the program could run another plan, if the definition has been tuned since.
        executable = Executable(self.program.lines.plan(self.plan), self.binaries)
        timings = time_steps(BoundPlan(executable, self._values, self.device), self._inputs)
        self._inputs = []
        return dict(zip(timed, timings, strict=True))

    def name(self, step: Work) -> str:
        return self._step_names[id(step)]

    @cached_property
    def _step_names(self) -> dict[int, str]:
        counts, names = Counter[str](), {}
        for step in self.steps:
            if isinstance(step, Launch):
                names[id(step)] = step.kernel.name
            else:
                stem = step.function if isinstance(step, LibraryCall) else type(step).__name__
                names[id(step)] = f"{stem.lower()}{counts[stem]}"
                counts[stem] += 1
        return names

    @cached_property
    def slot_names(self) -> list[str]:
        """A name for each slot: `in0` for an input, `out0` for an output, and `t0` for the rest."""
        plan = self.plan
        names = {slot: f"out{n}" for n, slot in reversed(list(enumerate(plan.outputs)))}
        names |= {slot: f"in{slot}" for slot in range(plan.input_count)}
        between = (slot for slot in range(len(plan.slots)) if slot not in names)
        names |= {slot: f"t{n}" for n, slot in enumerate(between)}
        return [names[slot] for slot in range(len(plan.slots))]

    def bytes_of(self, type_: Tensor) -> int:
        return type_.stored_bytes.evaluate(self.sizes) if type_.passing is Passing.MEMORY else 0

    def sizes_by_entry(self, step: Work) -> list[dict[str, int]]:
        """`sizes`, and for each entry of a batch the values of the kernel's own symbols too."""
        return [
            self.sizes | {name: size.evaluate(self.sizes) for name, size in entry.sizes}
            for entry in self.levels.part_of(step).entries_in(step)
        ]

    def largest_sizes(self, step: Work) -> dict[str, int]:
        """The ops and the loops of a batch are shown for its largest entry."""
        return max(self.sizes_by_entry(step), key=lambda sizes: [*sizes.values()])

    def describe(self, type_: Tensor, step: Work | None = None) -> str:
        """With a `step`, the type may be one inside its kernel."""
        sizes = self.largest_sizes(step) if step else self.sizes
        shape = [size.evaluate(sizes) for size in type_.shape]
        return f"{type_.dtype}{shape or ''}"
