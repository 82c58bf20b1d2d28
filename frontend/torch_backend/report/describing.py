"""Sets a graph's plan beside the graph's nodes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import torch
from torch import fx

from fuser.dialects.common.locations import defining_ops, fused_origins, origin
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.graphs.nodes import bytes_of, is_item, is_mutation, op_name
from fuser.frontend.torch_backend.report.reports import AtenReport, GraphReport, RegionReport
from fuser.frontend.torch_backend.translation import Translated
from fuser.runtime.common.facade import state_of
from fuser.runtime.common.torch_private import HigherOrderOperator, OpOverload
from fuser.runtime.explain import Explanation
from fuser.runtime.explain.reports import KernelReport

Objection = Callable[[fx.Node], str | None]

_Segment = tuple[list[KernelReport], set[fx.Node | None]]

_GATHERING_OP = re.compile(r"(embedding|gather|index|index_select|take)$")
# Tracing writes an update of part of a tensor as one of these, which return all of it.
_UPDATING_OP = re.compile(r"\.(\w+_scatter|index_(put|copy|add|fill)|scatter\w*|copy)$")
_LIBRARY_OP = re.compile(r"^aten\.\w*(mm$|mv$|convolution|attention)")


class GraphDescription:
    def __init__(self, graph: fx.Graph, translated: Translated, objection: Objection) -> None:
        self._objection = objection
        _, *ops = defining_ops(translated.module)
        self._by_origin = [None, *translated.nodes]
        calls = {node for op, node in zip(ops, translated.nodes) if isinstance(op, OpaqueOp)}
        pairs = zip(ops, translated.nodes)
        self._in_place = {node for op, node in pairs if isinstance(op, OpaqueOp) and op.into}
        self._kept: dict[fx.Node | None, str] = {}
        """For each product that stays with the library, why."""
        self._working = working = [node for node in graph.nodes if _does_work(node)]
        self._calls = [node for node in working if node in calls]
        self._fused = [node for node in working if node not in calls and not is_mutation(node)]

    def of_plan(self, kind: str, explanation: Explanation) -> GraphReport:
        reports = {id(state_of(step)): step for step in explanation.kernels}
        segments: list[_Segment] = []
        for part in state_of(explanation).levels.parts:
            if kernels := [reports[id(step)] for step in part.steps if id(step) in reports]:
                segments.append((kernels, {self._by_origin[n] for n in fused_origins(part.op)}))
        self._note_products(explanation, {node for _, nodes in segments for node in nodes})
        regions: dict[Hashable, RegionReport] = {}
        for kernels, nodes in self._share_out(segments):
            key = tuple(each.name for each in kernels), tuple(map(op_name, nodes))
            known = regions.get(key)
            regions[key] = (
                replace(known, count=known.count + 1) if known else _region(nodes, kernels)
            )
        updates = [step.bytes_moved for step in explanation.steps if step.kind == "update"]
        copies = [AtenReport(len(updates), "aten.copy_", "it updates an input")] if updates else []
        clones = (_bytes_copied(call) for call in self._calls if call not in self._in_place)
        return GraphReport(
            kind,
            tuple(regions.values()),
            (*self._left_to_aten(self._calls), *copies),
            copied_bytes=sum(updates) + sum(clones),
            explanation=explanation,
        )

    def _note_products(self, explanation: Explanation, in_kernels: set[fx.Node | None]) -> None:
        """A product is translated as a call, and only the plan says whether it stays one."""
        fused = {*self._fused, *in_kernels.intersection(self._calls)}
        self._fused = [node for node in self._working if node in fused]
        self._calls = [node for node in self._calls if node not in in_kernels]
        for part in state_of(explanation).levels.parts:
            if part.choice and isinstance(part.op, OpaqueOp):
                self._kept[self._by_origin[origin(part.op)]] = part.choice

    def without_sizes(self, kind: str) -> GraphReport:
        """The fused ops as one region that reads its inputs and writes its results once."""
        nodes, inside = self._fused, set(self._fused)
        read = {each for node in nodes for each in node.all_input_nodes} - inside
        written = (node for node in nodes if not inside.issuperset(node.users))
        region = replace(_region(nodes, []), fused_bytes=sum(map(bytes_of, (*read, *written))))
        return GraphReport(kind, (region,) if nodes else (), self._left_to_aten(self._calls))

    def of_failure(self, kind: str) -> GraphReport:
        reason = "the compiler failed on this graph or on a part of it; see the warning"
        failed = Counter(map(op_name, self._fused)).most_common()
        left = (*self._left_to_aten(self._calls), *(AtenReport(n, op, reason) for op, n in failed))
        return GraphReport(kind, (), left)

    def _share_out(
        self, segments: Sequence[_Segment]
    ) -> list[tuple[list[KernelReport], list[fx.Node]]]:
        """Gives each fused node to the first segment that computes it. One that the passes removed
        goes where its users or its operands went. A segment that only finishes the nodes of
        another joins that one."""
        homes = {node: n for n, (_, nodes) in reversed(list(enumerate(segments))) for node in nodes}
        for node in reversed(self._fused):
            _follow(node, list(node.users), homes)
        shares: list[list[fx.Node]] = [[] for _ in segments]
        for node in self._fused:
            _follow(node, node.all_input_nodes, homes)
            if node in homes:
                shares[homes[node]].append(node)
        joined: dict[int, list[KernelReport]] = {}
        for n, (kernels, nodes) in enumerate(segments):
            others = (homes[node] for node in nodes if shares[homes[node]])
            joined.setdefault(n if shares[n] else max(others, default=n), []).extend(kernels)
        return [(kernels, shares[n]) for n, kernels in joined.items()]

    def _left_to_aten(self, nodes: Sequence[fx.Node]) -> tuple[AtenReport, ...]:
        left = Counter((op_name(node), self._reason(node)) for node in nodes)
        return tuple(AtenReport(count, *pair) for pair, count in left.most_common())

    def _reason(self, node: fx.Node) -> str:
        if is_mutation(node):
            return "it updates an input in place"
        if node in self._in_place:
            return f"{self._objection(node)}; it writes in place"
        if node.target is torch.ops.fuser.keys.default:
            return "it draws the seeds from torch's generator"
        if node in self._kept:
            return f"torch's library kernel is kept: {self._kept[node]}"
        if _LIBRARY_OP.search(op_name(node)):
            return "torch's library kernel is kept"
        return self._objection(node) or "the host does it"


def _follow(node: fx.Node, others: Sequence[fx.Node], homes: dict[fx.Node | None, int]) -> None:
    if found := [homes[other] for other in others if other in homes]:
        homes.setdefault(node, min(found))


def _does_work(node: fx.Node) -> bool:
    is_op = isinstance(node.target, OpOverload | HigherOrderOperator)
    is_size = node.target is torch.ops.aten.sym_size.int
    return is_op and not (is_size or is_item(node) or aten.is_view(node))


def _region(nodes: Sequence[fx.Node], kernels: Sequence[KernelReport]) -> RegionReport:
    return RegionReport(
        count=1,
        ops=tuple(map(op_name, nodes)),
        kernels=tuple(kernel.scheduler for kernel in kernels),
        unfused_bytes=sum(map(_bytes_in_eager, nodes)),
        fused_bytes=sum(kernel.bytes_moved for kernel in kernels),
        steps=tuple(kernels),
    )


def _bytes_in_eager(node: fx.Node) -> int:
    """An op is taken to move each operand and result once, to gather only what it returns, and to
    update only as much as it is given."""
    written, read = bytes_of(node), [bytes_of(operand) for operand in node.all_input_nodes]
    if _GATHERING_OP.search(op_name(node)):
        read[0] = min(read[0], written)
    elif _UPDATING_OP.search(op_name(node)):
        return sum(read[1:]) + max(read[1:], default=0)
    return written + sum(read)


def _bytes_copied(call: fx.Node) -> int:
    """torch copies the whole destination before it updates a part of it."""
    return 2 * bytes_of(call) if _UPDATING_OP.search(op_name(call)) or is_mutation(call) else 0
