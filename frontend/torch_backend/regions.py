"""Splits an ATen graph into steps: regions, which become fusions, and calls to ATen."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.dataflow import Dataflow, Role
from fuser.frontend.torch_backend.grouping import Group, Grouping
from fuser.frontend.torch_backend.nodes import (
    is_dense,
    is_item,
    is_mutation,
    kind_of,
    storages_of,
    value_of,
)

COPY = torch.ops.aten.copy_.default


@dataclass(eq=False)
class Region:
    inputs: list[fx.Node]
    nodes: list[fx.Node]
    """Each after its operands. Views and cheap nodes may be in several regions."""
    outputs: list[fx.Node]

    @property
    def device(self) -> torch.device:
        return aten.device_of(self.outputs[0])

    def key(self) -> Hashable:
        """Equal for regions from one trace that compute the same, as a model's layers do."""
        places = {node: place for place, node in enumerate((*self.inputs, *self.nodes))}

        def operands(node: fx.Node) -> str:
            return repr(fx.map_arg((node.args, node.kwargs), lambda each: f"%{places[each]}"))

        return (
            tuple(kind_of(node) for node in (*self.inputs, *self.outputs)),
            tuple((node.target, operands(node)) for node in self.nodes),
            tuple(places[node] for node in self.outputs),
        )

    def module(self) -> fx.GraphModule:
        """The region as a graph of its own."""
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"in{place}") for place, node in enumerate(self.inputs)}
        for node in self.nodes:
            copies[node] = graph.create_node(
                "call_function", node.target, *fx.map_arg((node.args, node.kwargs), copies.get)
            )
        graph.output([copies[node] for node in self.outputs])
        return fx.GraphModule({}, graph)


Step = Region | fx.Node


@dataclass(frozen=True)
class Split:
    flow: Dataflow
    steps: list[Step]

    @property
    def regions(self) -> list[Region]:
        return [step for step in self.steps if isinstance(step, Region)]


def split(graph: fx.Graph, is_fusible: Callable[[fx.Node], bool]) -> Split:
    symbols = _share_symbols(graph)
    flow = Dataflow(graph, is_fusible)
    grouping = Grouping(flow)
    groups = grouping.run()
    owners = {node: group for group in groups for node in group.nodes}
    needed = flow.stored | {
        value
        for node, group in owners.items()
        for value in flow.reads[node]
        if owners.get(value) is not group
    }
    places = {node: place for place, node in enumerate(flow.nodes)}
    gaps: list[list[Step]] = [[] for _ in range(len(grouping.calls) + 1)]
    for group in groups:
        if outputs := sorted(needed.intersection(group.nodes), key=places.__getitem__):
            region = _region(flow, group, outputs)
            unbound = aten.unbound_symbols(region.inputs, region.nodes)
            region.inputs += (symbols[symbol] for symbol in unbound if symbol in symbols)
            gaps[group.last_gap].append(region)
    for gap, call in zip(gaps, grouping.calls):
        gap.append(call)
    return Split(flow, _copy_early(flow, [step for gap in gaps for step in gap]))


def _share_symbols(graph: fx.Graph) -> dict[Any, fx.Node]:
    """Leaves one node for each symbolic size, so that no tensor is stored for its size alone."""
    known: dict[Any, fx.Node] = {}
    inputs = graph.find_nodes(op="placeholder")
    for node in inputs:
        if isinstance(value := value_of(node), torch.SymInt):
            known.setdefault(value.node.expr, node)
    for node in inputs:
        for dim, size in enumerate(value.shape if is_dense(value := value_of(node)) else ()):
            if isinstance(size, torch.SymInt) and size.node.expr not in known:
                with graph.inserting_after(inputs[-1]):
                    asked = graph.call_function(torch.ops.aten.sym_size.int, (node, dim))
                asked.meta["val"], known[size.node.expr] = size, asked
    for node in list(graph.nodes):
        if node.op == "call_function" and isinstance(value := value_of(node), torch.SymInt):
            first = known.setdefault(value.node.expr, node)
            if first is not node and node.target is torch.ops.aten.sym_size.int:
                node.replace_all_uses_with(first)
                graph.erase_node(node)
    return known


def _region(flow: Dataflow, group: Group, outputs: list[fx.Node]) -> Region:
    """Orders the nodes by a walk from the outputs, which equal regions take alike."""
    members, region, seen = set(group.nodes), Region([], [], outputs), set[fx.Node]()
    pending = [(node, False) for node in reversed(outputs)]
    while pending:
        node, has_operands = pending.pop()
        if has_operands:
            region.nodes.append(node)
        elif node not in seen:
            seen.add(node)
            if node in members or node in flow.repeated or flow.roles[node] is Role.VIEW:
                pending.append((node, True))
                pending += ((operand, False) for operand in reversed(node.all_input_nodes))
            else:
                region.inputs.append(node)
    return region


def _copy_early(flow: Dataflow, steps: Sequence[Step]) -> list[Step]:
    """A graph updates its inputs at its end. Doing each update as soon as nothing reads the old
    value keeps an optimizer from holding a second copy of all its state."""
    if not flow.mutated:
        return list(steps)
    last_touch: dict[Hashable, int] = {}
    placed: list[tuple[int, Step]] = []
    barrier = -1
    for place, step in enumerate(steps):
        if isinstance(step, Region):
            values = [*step.inputs, *step.outputs]
        else:
            values = [*flow.bases(step.all_input_nodes), step, *filter(is_item, step.users)]
        touched = [*values, *(storage for value in values for storage in storages_of(value))]
        if isinstance(step, fx.Node) and step.target is COPY:
            place = max(barrier, *(last_touch.get(each, -1) for each in touched))
        elif isinstance(step, fx.Node) and is_mutation(step):
            barrier = place
        last_touch.update(dict.fromkeys(touched, place))
        placed.append((place, step))
    return [step for _, step in sorted(placed, key=lambda pair: pair[0])]
