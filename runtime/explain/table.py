"""An explanation as text: a row for each step, and then each step in detail."""

from __future__ import annotations

from collections.abc import Iterator
from textwrap import wrap
from typing import TYPE_CHECKING

from fuser.runtime.common.facade import state_of
from fuser.runtime.explain import wording
from fuser.runtime.explain.reports import KernelReport, StepReport
from fuser.runtime.explain.wording import Row

if TYPE_CHECKING:
    from fuser.runtime.explain.explanation import Explanation

_TEXT_WIDTH = 86


def table(explanation: Explanation) -> str:
    analysis = state_of(explanation)
    moved, time = explanation.bytes_moved, explanation.time_us
    head = f"{wording.census(explanation)} for {wording.device(explanation)}"
    summary = (
        f"{wording.size(moved)} moved, {wording.against_floor(moved, explanation.floor_bytes)}"
    )
    why_not = analysis.why_not_timed
    summary += f"; not timed: {why_not}" if time is None else f"; {wording.duration(time)}"
    blocks = [
        [head, summary],
        _columns([wording.overview(analysis, step) for step in explanation.steps]),
    ]
    blocks += (list(_details(step)) for step in explanation.steps)
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _details(step: StepReport) -> Iterator[str]:
    sections = {
        "ops": wrap(", ".join(op.name for op in step.ops), _TEXT_WIDTH),
        "lines": wrap(wording.line_ranges(op.place for op in step.ops), _TEXT_WIDTH),
        "why it ends": [
            line
            for text in step.reasons
            for line in wrap(text, _TEXT_WIDTH, subsequent_indent="  ")
        ],
    }
    if isinstance(step, KernelReport):
        sections["schedule"] = step.schedule.splitlines()
        sections["loops"] = wrap(
            " x ".join(f"{loop.extent} {loop.binding}" for loop in step.loops), _TEXT_WIDTH
        )
    sections["memory"] = _columns([wording.access_row(access) for access in step.accesses])
    yield step.name
    for label, lines in sections.items():
        yield from (f"  {'' if n else label:<12}{line}" for n, line in enumerate(lines))


def _columns(rows: list[Row]) -> list[str]:
    names = wording.filled_columns(rows)
    if not rows:
        return []
    table = [list(map(wording.heading, names)), *([row[name] for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table)]
    pads = [str.rjust if name in wording.NUMERIC else str.ljust for name in names]
    return [
        "  ".join(pad(text, width) for text, pad, width in zip(line, pads, widths)).rstrip()
        for line in table
    ]
