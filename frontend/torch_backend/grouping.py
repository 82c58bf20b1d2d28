"""Groups the fused nodes, and places each group between two of the calls to ATen.

The calls keep their order. *Gap* `k` lies just before call `k`, and each group has a range of gaps
in which it could run: after the calls that it depends on, and before those that depend on it. Two
groups can merge if their ranges meet, since then no call lies on a path between them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import networkx as nx
from torch import fx

from fuser.frontend.torch_backend.dataflow import Dataflow, Role
from fuser.frontend.torch_backend.nodes import is_item, is_mutation

# A value counts as small beside one of more than this many times its bytes.
_SMALL = 8


@dataclass(eq=False)
class Group:
    nodes: list[fx.Node]
    first_gap: int
    last_gap: int
    weight: int
    """The bytes of the largest value that it reads or computes."""
    held: int
    """The bytes of the largest result of a call that it reads, and so keeps alive."""
    before: dict[Group, None] = field(default_factory=dict)
    after: dict[Group, None] = field(default_factory=dict)

    @property
    def runs_early(self) -> bool:
        """It frees what a call made. Other groups run late, so that their results live briefly."""
        return _SMALL * self.held >= self.weight


class Grouping:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self.calls = [node for node in flow.having(Role.CALL) if not self._is_part(node)]
        self._groups: dict[fx.Node, Group] = {}
        self._readers: dict[fx.Node, list[fx.Node]] = {}
        self._start()

    def run(self) -> list[Group]:
        """The groups in the order in which they run. Each belongs in its `last_gap`."""
        for _, a, b in sorted(self._large_links(), key=lambda link: -link[0]):
            self._merge(self._groups[a], self._groups[b])
        for node in reversed(self._groups):
            self._join_only_reader(node)
        # Groups on a path between two that were merged now have the same range as those.
        for first, *others in list(nx.strongly_connected_components(self._graph())):
            for other in others:
                first = self._merge(first, other)
        graph = self._graph()
        for group in graph:
            if group.runs_early:
                self._narrow(group, group.first_gap, group.first_gap)
        places = {group: place for place, group in enumerate(graph)}
        ordered = nx.lexicographical_topological_sort(graph, key=places.get)
        return sorted(ordered, key=lambda group: group.last_gap)

    def _is_part(self, node: fx.Node) -> bool:
        return is_item(node) and self._flow.roles[node.all_input_nodes[0]] is not Role.GIVEN

    def _start(self) -> None:
        """Makes a group for each fused node that has to be computed in one place."""
        flow, end = self._flow, len(self.calls)
        places = {call: place for place, call in enumerate(self.calls)}
        barrier, fenced = -1, list[Group]()
        for node in flow.nodes:
            if flow.roles[node] is Role.CALL and self._is_part(node):
                places[node] = places[node.all_input_nodes[0]]
            elif flow.roles[node] is Role.CALL:
                read = (self._groups.get(base) for base in flow.bases(node.all_input_nodes))
                for group in fenced if is_mutation(node) else filter(None, read):
                    self._narrow(group, 0, places[node])
                if is_mutation(node):  # nothing moves across a write to memory
                    barrier, fenced = places[node], []
            elif flow.roles[node] is Role.FUSED:
                if node in flow.repeated and node not in flow.stored:
                    continue
                reads = flow.reads[node]
                results = [value for value in reads if value in places]
                first_gap = 1 + max([barrier, *(places[value] for value in results)])
                weight = max(map(flow.bytes_of, (node, *reads)))
                held = max(map(flow.bytes_of, results), default=0)
                fenced.append(self._add(Group([node], first_gap, end, weight, held)))
        for node in self._groups:
            if is_item(node):
                self._merge(self._groups[node.all_input_nodes[0]], self._groups[node])

    def _add(self, group: Group) -> Group:
        (node,) = group.nodes
        for value in self._flow.reads[node]:
            self._readers.setdefault(value, []).append(node)
            if source := self._groups.get(value):
                source.after[group] = group.before[source] = None
                group.first_gap = max(group.first_gap, source.first_gap)
        self._groups[node] = group
        return group

    def _large_links(self) -> Iterator[tuple[int, fx.Node, fx.Node]]:
        """Pairs of nodes that share a value which is not small for either, and its bytes."""
        flow = self._flow
        weights = {n: max(map(flow.bytes_of, (n, *flow.reads[n]))) for n in self._groups}
        for value, readers in self._readers.items():
            size = flow.bytes_of(value)
            readers = [node for node in readers if 0 < weights[node] <= _SMALL * size]
            if value in weights and weights[value] <= _SMALL * size:
                yield from ((2 * size, value, reader) for reader in readers)  # a write and a read
            if size > _SMALL:  # a shared scalar would tie an optimizer's parameters together
                siblings = (*pairwise(readers), *zip(readers, readers[2:]))
                yield from ((size, a, b) for a, b in siblings)

    def _join_only_reader(self, node: fx.Node) -> None:
        """A small value is worth a merge if it then stays inside, and no large work has to move."""
        source = self._groups[node]
        readers = {self._groups[reader] for reader in self._readers.get(node, ())} - {source}
        if len(readers) != 1:
            return
        pair = source, readers.pop()
        first, last = max(g.first_gap for g in pair), min(g.last_gap for g in pair)
        large = (g for g in pair if g.weight > _SMALL * self._flow.bytes_of(node))
        if all(g.first_gap == first if g.runs_early else g.last_gap == last for g in large):
            self._merge(*pair)

    def _merge(self, a: Group, b: Group) -> Group:
        """Gives the group that then holds the nodes of `a`."""
        first, last = max(a.first_gap, b.first_gap), min(a.last_gap, b.last_gap)
        if a is b or first > last:
            return a
        if len(a.nodes) < len(b.nodes):
            a, b = b, a
        self._narrow(a, first, last)
        self._narrow(b, first, last)
        a.nodes += b.nodes
        a.weight, a.held = max(a.weight, b.weight), max(a.held, b.held)
        self._groups.update(dict.fromkeys(b.nodes, a))
        for source in b.before:
            del source.after[b]
            if source is not a:
                source.after[a] = a.before[source] = None
        for reader in b.after:
            del reader.before[b]
            if reader is not a:
                reader.before[a] = a.after[reader] = None
        return a

    def _narrow(self, group: Group, first: int, last: int) -> None:
        """Keeps `group` between two gaps, and with it those that run before or after it."""
        pending = [group]
        while pending:
            if (later := pending.pop()).first_gap < first:
                later.first_gap = first
                pending += later.after
        pending = [group]
        while pending:
            if (earlier := pending.pop()).last_gap > last:
                earlier.last_gap = last
                pending += earlier.before

    def _graph(self) -> nx.DiGraph[Group]:
        graph: nx.DiGraph[Group] = nx.DiGraph()
        graph.add_nodes_from(self._groups.values())
        graph.add_edges_from([(group, reader) for group in graph for reader in group.after])
        return graph
