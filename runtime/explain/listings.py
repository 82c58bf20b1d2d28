"""The text of a step at each level, with the user's line that each of its lines comes from."""

from __future__ import annotations

import linecache
from collections.abc import Iterable
from functools import cached_property
from textwrap import dedent

from xdsl.ir import Operation

from fuser.dialects.common.locations import Place, origin, place
from fuser.dialects.fusion.program import entry_of
from fuser.lowering.cuda.line_marks import CudaStatement, attributed
from fuser.lowering.cuda.printer import statements_of
from fuser.runtime.common.facade import state_of
from fuser.runtime.compile.plan import Kernel, Launch
from fuser.runtime.explain.analysis import Analysis
from fuser.runtime.explain.levels import printed
from fuser.runtime.explain.reports import KernelReport, StepReport

Listing = list[CudaStatement]


class Listings:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._levels = analysis, analysis.levels

    def whole(self) -> dict[str, Listing]:
        """The definition, and the host's side of the plan with its guards."""
        lowered = self._levels.lowered
        host = [*(op for op in lowered.ops if not op.regions), entry_of(lowered)]
        return {
            "Graph": _listing(self._defined),
            "Host": [CudaStatement(text, None) for op in host for text, _ in printed(op)],
        }

    def levels(self, step: StepReport) -> dict[str, Listing]:
        """The step's listing at each level above the CUDA that it has, from the top."""
        part = self._levels.part_of(state_of(step))
        origins = set(map(origin, part.ops))
        graph = ((text.strip(), op) for text, op in self._defined if op and origin(op) in origins)
        found = {
            "Python": _user_lines(op.place for op in step.ops),
            "Graph": _listing(graph),
            "Segment": _listing(printed(part.body)) if part.body else [],
        }
        if isinstance(step, KernelReport):
            scheduled = self._levels.kernels.get(step.name)
            found["Schedule"] = _listing(printed(scheduled)) if scheduled else []
            kernel = _kernel_of(step)
            places = self._analysis.program.lines.places_in(kernel)
            lines = printed(kernel.func)
            found["GPU"] = [CudaStatement(text, places[op] if op else None) for text, op in lines]
        return {name: listing for name, listing in found.items() if listing}

    def cuda(self, step: KernelReport) -> Listing:
        kernel = _kernel_of(step)
        places = self._analysis.program.lines.places_in(kernel)
        head, *body = attributed(statements_of(kernel.func, places.get))
        return [*(CudaStatement(text, None) for text in head.text.split("\n")), *body]

    @cached_property
    def _defined(self) -> list[tuple[str, Operation | None]]:
        return list(printed(self._levels.defined))


def _kernel_of(report: KernelReport) -> Kernel:
    launch = state_of(report)
    assert isinstance(launch, Launch)
    return launch.kernel


def _listing(lines: Iterable[tuple[str, Operation | None]]) -> Listing:
    return [CudaStatement(text, place(op) if op else None) for text, op in lines]


def _user_lines(places: Iterable[Place | None]) -> Listing:
    """The user's source lines, as far as their files can still be read."""
    found = sorted({where for where in places if where and not where.column})
    texts = [linecache.getline(where.file, where.line).rstrip().expandtabs() for where in found]
    lines = zip(dedent("\n".join(texts)).split("\n"), found)
    return [CudaStatement(text, where) for text, where in lines if text]
