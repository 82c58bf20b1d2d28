"""An explanation as one page: the graph on the left, and a card for each step beside it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from importlib.resources import files
from itertools import count
from typing import TYPE_CHECKING

from fuser.runtime.common.facade import state_of
from fuser.runtime.explain import wording
from fuser.runtime.explain.levels import Part
from fuser.runtime.explain.listings import Listing, Listings
from fuser.runtime.explain.markup import Content, LineKeys, Markup, colour, tag
from fuser.runtime.explain.picture import Picture
from fuser.runtime.explain.reports import KernelReport, StepReport

if TYPE_CHECKING:
    from fuser.runtime.explain.explanation import Explanation

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'\">"
)
_TOKENS = re.compile(
    r"(?P<op>\b(?:fusion|sched|cuda|gpu|scf|arith|math|memref|vector)\.\w+"
    r"|\b(?:for|if|else|const|extern|return|__\w+)\b)"
    r"|(?P<number>(?<![\w%])\d[\w.]*)"
    r"|(?P<aside>#pragma.*)"
)


def page(explanation: Explanation) -> str:
    return f"<!doctype html>\n{_Page(explanation).html()}\n"


class _Page:
    def __init__(self, explanation: Explanation) -> None:
        self._explanation, self._analysis = explanation, state_of(explanation)
        self._listings = Listings(self._analysis)
        self._keys = LineKeys()
        self._tab_groups = count()
        numbers = count()
        self._styles: dict[Part | None, str] = {None: colour(None)} | {
            part: colour(next(numbers) if part.body else None)
            for part in self._analysis.levels.parts
        }

    def html(self) -> Markup:
        explanation = self._explanation
        title = tag("title", f"fuser: {wording.census(explanation)}")
        graph = tag("nav", Picture(self._analysis).svg(self._styles, self._keys))
        whole = tag("h2", "The whole fusion"), self._tabs(self._listings.whole(), "Host")
        cards = *map(self._card, explanation.steps), tag("section.card.whole", whole)
        main = tag("main", self._summary(), self._overview(), cards)
        return tag(
            "html",
            tag("head", _HEAD, title, tag("style", _asset("page.css"))),
            tag("body", graph, main, tag("script", _asset("page.js"))),
            lang="en",
        )

    def _style(self, step: StepReport) -> str:
        return self._styles[self._analysis.levels.part_of(state_of(step))]

    def _summary(self) -> Markup:
        explanation = self._explanation
        moved, floor, time = explanation.bytes_moved, explanation.floor_bytes, explanation.time_us
        figures = [
            (wording.census(explanation), f"for {wording.device(explanation)}"),
            (f"{wording.size(moved)} moved", wording.against_floor(moved, floor)),
            ("not timed", self._analysis.why_not_timed or "")
            if time is None
            else (wording.duration(time), "in kernels and library calls"),
        ]
        return tag(
            "header", (tag("div", tag("b", big), tag("span", note)) for big, note in figures)
        )

    def _overview(self) -> Content:
        """The bars compare the steps' times or, without those, their bytes."""
        steps = self._explanation.steps
        is_timed = self._explanation.time_us is not None
        costs = [(step.time_us or 0) if is_timed else step.bytes_moved for step in steps]
        rows, whole = [wording.overview(self._analysis, step) for step in steps], sum(costs) or 1
        columns = wording.filled_columns(rows)
        lines = [
            tag(
                "tr.tinted",
                _cells("td", columns, row),
                tag("td.bar", tag("i", style=f"width: {100 * cost / whole:.1f}%")),
                style=self._style(step),
                data_step=step.name,
            )
            for step, row, cost in zip(steps, rows, costs)
        ]
        share = tag("th", "share of the time" if is_timed else "share of the bytes")
        head = tag("tr", _cells("th", columns), share)
        return tag("div.overview", tag("table", head, lines)) if steps else ""

    def _card(self, step: StepReport) -> Markup:
        facts = [tag("h3", "Why it ends here"), tag("ul", (tag("li", r) for r in step.reasons))]
        panes = [self._tabs(self._listings.levels(step), "Schedule")]
        subtitle = step.kind
        if isinstance(step, KernelReport):
            subtitle = step.scheduler
            loops = (
                tag("span", tag("b", str(loop.extent)), f" {loop.binding}", title=loop.name)
                for loop in step.loops
            )
            facts += [tag("h3", "Loops"), tag("div.loops", loops)] if step.loops else []
            panes.append(self._tabs({"CUDA": self._listings.cuda(step)}, "CUDA"))
        rows = [wording.access_row(access) for access in step.accesses]
        columns = wording.filled_columns(rows)
        lines = (tag("tr", _cells("td", columns, row)) for row in rows)
        lines_used = wording.line_ranges(op.place for op in step.ops)
        return tag(
            "section.card.tinted",
            tag("h2", step.name, tag("span", subtitle), tag("small", lines_used)),
            tag(
                "div.facts",
                tag("div", facts),
                tag("div", tag("table", tag("tr", _cells("th", columns)), lines)),
            ),
            tag("div.panes", panes),
            id=step.name,
            style=self._style(step),
        )

    def _tabs(self, listings: Mapping[str, Listing], chosen: str) -> Markup:
        """The tabs are radio buttons, so that they work where scripts do not run."""
        group = f"tabs{next(self._tab_groups)}"
        chosen = chosen if chosen in listings else next(iter(listings), "")
        tabs: list[Markup] = []
        for name, listing in listings.items():
            checked = " checked" if name == chosen else ""
            button = Markup(f'<input type="radio" name="{group}"{checked}>')
            tabs += tag("label", button, name), tag("pre", tag("code", self._code(listing)))
        return tag("div.tabs", tabs)

    def _code(self, listing: Listing) -> Iterator[Markup]:
        for text, where in listing:
            yield tag(
                "span",
                _highlighted(text),
                Markup("\n"),
                data_line=self._keys(where),
                data_number=where and where.line,
                title=where and wording.short(where),
            )


def _cells(name: str, columns: list[str], row: wording.Row | None = None) -> Iterator[Markup]:
    for column in columns:
        text = row[column] if row else wording.heading(column)
        if column in wording.NUMERIC:
            yield tag(f"{name}.number", text)
        else:
            yield tag(f"{name}.{column}" if column in ("note", "step") else name, text)


def _highlighted(text: str) -> Iterator[str]:
    end = 0
    for token in _TOKENS.finditer(text):
        yield text[end : token.start()]
        yield tag(f"i.{token.lastgroup}", token[0])
        end = token.end()
    yield text[end:]


def _asset(name: str) -> Markup:
    return Markup((files("fuser.runtime.explain") / name).read_text(encoding="utf-8"))
