"""What `fd.explain` returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from html import escape
from os import PathLike
from pathlib import Path

import torch

from fuser.runtime.common.facade import Facade
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile.plan import Launch
from fuser.runtime.explain.analysis import Analysis
from fuser.runtime.explain.page import page
from fuser.runtime.explain.reports import KernelReport, StepReport
from fuser.runtime.explain.table import table
from fuser.runtime.program import Program


class Explanation(Facade[Analysis]):
    """What a call runs, and why. Print it, or write it as a page with `html`.

    Facts are worked out when they are first read. Only the times need a GPU.
    """

    def __init__(self, program: Program, inputs: Sequence[Input], device: torch.device) -> None:
        self._state = analysis = Analysis(program, inputs, device)
        self.steps: list[StepReport] = [
            KernelReport(analysis, step) if isinstance(step, Launch) else StepReport(analysis, step)
            for step in analysis.steps
        ]
        """The kernels, library calls, aliases and updates, in the order in which they run."""
        self.kernels = [step for step in self.steps if isinstance(step, KernelReport)]

    @property
    def bytes_moved(self) -> int:
        return sum(step.bytes_moved for step in self.steps)

    @cached_property
    def floor_bytes(self) -> int:
        """What one ideal kernel would move: the inputs that are needed and the outputs, once."""
        analysis, plan = self._state, self._state.plan
        outputs = {plan.roots.get(slot, slot) for slot in plan.outputs}
        needed: Counter[tuple[int, bool]] = Counter()
        for access in (access for step in self.steps for access in step.accesses):
            slot = plan.roots.get(access.slot, access.slot)
            if slot < plan.input_count or (access.is_write and slot in outputs):
                needed[slot, access.is_write] += access.floor_bytes
        return sum(min(n, analysis.bytes_of(plan.slots[slot])) for (slot, _), n in needed.items())

    @property
    def time_us(self) -> float | None:
        """The time of all kernels and library calls. None unless the inputs are on a GPU."""
        if self._state.why_not_timed:
            return None
        return sum(step.time_us or 0.0 for step in self.steps)

    def __eq__(self, other: object) -> bool:
        return self.kernels == other.kernels if isinstance(other, Explanation) else NotImplemented

    def __repr__(self) -> str:
        return table(self)

    def html(self, path: str | PathLike[str] | None = None) -> str:
        """A page that needs no network. It is written to `path`, if there is one."""
        text = page(self)
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text

    def _repr_html_(self) -> str:
        """Notebooks show the page in a frame, which keeps its styles apart from theirs."""
        style = "width: 100%; height: 720px; border: 1px solid #8884; resize: vertical"
        return (
            f'<iframe title="fuser: explanation" sandbox="allow-scripts" style="{style}" '
            f'srcdoc="{escape(self.html())}"></iframe>'
        )
