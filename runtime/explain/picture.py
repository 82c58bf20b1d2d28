"""Draws the segmented graph as SVG, with a band for each segment, library call and alias."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.batch import batch_of
from fuser.dialects.common.locations import Place, place
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.program import CallOp, FuncOp, entry_of
from fuser.dialects.sched.body import StoreOp
from fuser.runtime.compile.plan import Launch, LibraryCall
from fuser.runtime.explain.analysis import Analysis
from fuser.runtime.explain.layout import Box, arrange, assign_rows
from fuser.runtime.explain.levels import Part
from fuser.runtime.explain.markup import LineKeys, Markup, tag
from fuser.runtime.explain.reports import is_shown, op_name
from fuser.runtime.explain.wording import short

# In pixels.
_HEIGHT = 30  # of a node
_PITCH = 44  # from one row to the next
_HEAD = 24  # of a band, for its caption
_MARGIN = 14
_MIN_WIDTH = 300

_MAX_OPS = 600  # beyond this, a segment is drawn as one box


@dataclass(eq=False)
class _Node(Box):
    label: str = ""
    detail: str = ""
    is_port: bool = False
    """An input or an output."""
    place: Place | None = None


class Picture:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        parts, entry = analysis.levels.parts, entry_of(analysis.levels.segmented)
        self._is_detailed = sum(len(part.ops) for part in parts) <= _MAX_OPS
        self._inputs = entry.block.args
        self._nodes: dict[SSAValue, _Node] = {}
        self._bands: dict[Part | None, list[_Node]] = {}
        outputs = dict(enumerate(entry.terminator.operands))
        for part in (*parts, None):
            self._band = self._bands[part] = []
            if part:
                self._add_part(part)
                self._name_results(part)
            for n, value in list(outputs.items()):
                if value in self._nodes or not part:
                    self._add(f"out{n}", value, self._sources([outputs.pop(n)]), is_port=True)

    def _add_part(self, part: Part) -> None:
        op, body = part.op, part.body
        batch = batch_of(op)
        if batch or not (body and self._is_detailed):
            label = f"{len(part.ops)} ops" if body else op_name(op)
            label += f", {len(batch.data)} times" if batch else ""
            node = self._add(label, _first_result(op), self._sources(op.operands), op)
            written = op.results or [v for v in op.operands if v not in self._nodes]
            self._nodes.update(dict.fromkeys(written, node))
            return
        outer: dict[SSAValue, SSAValue] = dict(zip(body.block.args, op.operands))
        for inner in filter(is_shown, body.block.ops):
            sources = self._sources([outer.get(value, value) for value in inner.operands])
            node = self._add(op_name(inner), _first_result(inner), sources, inner)
            written = [outer[inner.buffer]] if isinstance(inner, StoreOp) else inner.results
            self._nodes.update(dict.fromkeys(written, node))
        if isinstance(body, FuncOp):
            for result, value in zip(op.results, body.terminator.operands):
                if value in self._nodes:
                    self._nodes[result] = self._nodes[value]
                else:  # a constant or a size, which is otherwise not drawn
                    self._nodes[result] = self._add("fill", result, [])

    def _name_results(self, part: Part) -> None:
        """Labels each result that goes through memory to another step with its slot's name."""
        match step := part.steps[0]:
            case Launch() if step.batch:  # It has too many results to name.
                return
            case Launch():
                ties = part.op.ties if isinstance(part.op, CallOp) else {}
                tied = {result: step.args[position] for position, result in ties.items()}
                fresh = iter(step.args[len(part.op.operands) :])
                slots = tuple(tied[r] if r in tied else next(fresh) for r in part.op.results)
            case LibraryCall():
                slots = step.results
            case _:
                slots = (step.slot,)
        for result, slot in zip(part.op.results, slots):
            if slot not in self._analysis.plan.outputs:
                node = self._nodes[result]
                separator = "," if "→" in node.label else " →"
                node.label += f"{separator} {self._analysis.slot_names[slot]}"
                node.width = _width(node.label, node.detail)

    def _sources(self, values: Sequence[SSAValue]) -> list[Box]:
        for value in values:
            if value not in self._nodes and value in self._inputs:
                name = f"in{self._inputs.index(value)}"
                self._nodes[value] = self._add(name, value, [], is_port=True)
        return list(dict.fromkeys(self._nodes[value] for value in values if value in self._nodes))

    def _add(
        self,
        label: str,
        value: SSAValue | None,
        sources: list[Box],
        op: Operation | None = None,
        is_port: bool = False,
    ) -> _Node:
        detail = self._analysis.describe(tensor(value)) if value else ""
        width, where = _width(label, detail), place(op) if op else None
        node = _Node(width, sources, label=label, detail=detail, is_port=is_port, place=where)
        self._band.append(node)
        return node

    def svg(self, styles: Mapping[Part | None, str], keys: LineKeys) -> Markup:
        bands = {part: nodes for part, nodes in self._bands.items() if nodes}
        assign_rows(list(bands.values()))
        boxes = arrange([node for nodes in bands.values() for node in nodes])
        inner = max((box.x + box.width / 2 for box in boxes), default=0.0)
        width = max(inner + 2 * _MARGIN, _MIN_WIDTH)
        for box in boxes:
            box.x += (width - inner) / 2
        tops: list[float] = []
        behind, ahead, y = [], [], 0
        for part, nodes in bands.items():
            rows = max(node.row for node in nodes) + 1 - len(tops)
            tops += (y + _HEAD + row * _PITCH for row in range(rows))
            height = _HEAD + rows * _PITCH - 4
            names = [self._analysis.name(step) for step in part.steps] if part else []
            shared = {"style": styles[part], "data_step": names[0] if names else None}
            if part:
                backdrop = tag("rect", y=y, width=f"{width:.0f}", height=height, rx=8)
                behind.append(tag("g.band.tinted", backdrop, **shared))
            caption = tag("text.caption", " + ".join(names), x=10, y=y + 16)
            drawn = (_node(node, tops[node.row], keys) for node in nodes)
            ahead.append(tag("g.tinted", caption, drawn, **shared))
            y += height + 6
        edges = tag("path.edges", d="".join(_edges(boxes, tops)))
        size = {"viewBox": f"0 0 {width:.0f} {y}", "style": f"--width: {width:.0f}px"}
        return tag("svg", behind, edges, ahead, role="img", aria_label="The graph", **size)


def _width(label: str, detail: str) -> float:
    return 14 + max(6.8 * len(label), 5.5 * len(detail), 30)  # the fonts have a fixed pitch


def _first_result(op: Operation) -> SSAValue | None:
    return op.results[0] if op.results else None


def _node(node: _Node, top: float, keys: LineKeys) -> Markup:
    corner = _HEIGHT // 2 if node.is_port else 5
    return tag(
        "g.node.port" if node.is_port else "g.node",
        tag("title", short(node.place)) if node.place else "",
        tag(
            "rect", x=f"{-node.width / 2:.1f}", width=f"{node.width:.1f}", height=_HEIGHT, rx=corner
        ),
        tag("text.name", node.label, y=13 if node.detail else 19),
        tag("text.type", node.detail, y=25),
        transform=f"translate({node.x:.1f} {top})",
        data_line=keys(node.place),
    )


def _edges(boxes: list[Box], tops: list[float]) -> Iterator[str]:
    for box in boxes:
        end = tops[box.row]
        for source in box.sources:
            start = tops[source.row] + _HEIGHT
            # Edges arrive apart, each on the side that it comes from.
            reach = box.width / 4
            x = box.x + max(-reach, min(reach, (source.x - box.x) / 3))
            middle = (start + end) / 2
            yield f"M{source.x:.1f} {start}C{source.x:.1f} {middle} {x:.1f} {middle} {x:.1f} {end}"
            if not box.width:  # the edge passes straight through a waypoint
                yield f"v{_HEIGHT}"
