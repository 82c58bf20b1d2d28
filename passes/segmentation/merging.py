"""Merges groups of roots, those that save the most bytes first.

Two groups are candidates if one reads the other's result, or if both read the same value. A merge
needs a kernel that a heuristic accepts, and must leave the groups an order to run in.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, pairwise

from xdsl.ir import Operation, OpResult, SSAValue

from fuser.dialects.fusion.distributed import CollectiveOp
from fuser.dialects.fusion.ops import GraphOp
from fuser.passes.heuristics.choose import reads_rows_again
from fuser.passes.segmentation.graph import Graph

# Groups further apart than this are not worth a search for a path between them.
_MAX_SEARCH = 256


@dataclass(eq=False)
class Group:
    """The roots of one kernel, or one op of the host."""

    roots: list[Operation]
    rank: int
    """Its place in an order in which the groups can run."""
    inputs: dict[SSAValue, None]
    before: dict[Group, None] = field(default_factory=dict)
    after: dict[Group, None] = field(default_factory=dict)

    @property
    def is_host(self) -> bool:
        return not isinstance(self.roots[0], GraphOp)


Attempt = frozenset[tuple[Group, int]]


def _attempt(*groups: Group) -> Attempt:
    """Tells a pair from the same pair after either has grown."""
    return frozenset((group, len(group.roots)) for group in groups)


class Merger:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._group: dict[Operation, Group] = {}
        self._queue: list[tuple[int, int, int, Operation, Operation]] = []
        self._ticket = count()
        self._refused: set[Attempt] = set()
        self._put_off: set[Attempt] = set()
        self._pairs: dict[Operation, list[Operation]] = {}
        last_effect: Group | None = None
        last_collective: Group | None = None
        for rank, op in enumerate(graph.ops):
            if op in graph.roots or not isinstance(op, GraphOp):
                group = Group([op], rank, dict.fromkeys(graph.inputs(graph.body([op]))))
                self._group[op] = group
                sources = [
                    self._group[v.owner] for v in group.inputs if isinstance(v.owner, Operation)
                ]
                if isinstance(op, CollectiveOp):  # every rank must make them in the same order
                    sources += [last_collective] if last_collective else []
                    last_collective = group
                for source in sources + ([last_effect] if last_effect else []):
                    source.after[group] = group.before[source] = None
                if not op.results:  # it writes memory, so nothing may move ahead of it
                    last_effect = group

    def run(self) -> list[Group]:
        """The groups, in an order in which they can run."""
        for a, b in dict.fromkeys(self._candidates()):
            self._pairs.setdefault(a, []).append(b)
            self._pairs.setdefault(b, []).append(a)
            self._enqueue(a, b)
        while self._queue:
            *priority, _, a, b = heapq.heappop(self._queue)
            first, second = sorted((self._group[a], self._group[b]), key=lambda g: g.rank)
            if first is second:
                continue
            if list(self._priority(first, second)) != priority:
                self._enqueue(a, b)
            else:
                self._try_merge(first, second)
        return sorted(dict.fromkeys(self._group.values()), key=lambda group: group.rank)

    def _candidates(self) -> Iterator[tuple[Operation, Operation]]:
        readers: dict[SSAValue, list[Operation]] = {}
        for op, group in self._group.items():
            for value in () if group.is_host else group.inputs:
                readers.setdefault(value, []).append(op)
                if isinstance(value.owner, GraphOp):
                    yield value.owner, op
        for siblings in readers.values():
            yield from pairwise(siblings)
            yield from zip(siblings, siblings[2:])

    def _enqueue(self, a: Operation, b: Operation) -> None:
        if self._group[a] is not self._group[b]:
            priority = self._priority(self._group[a], self._group[b])
            heapq.heappush(self._queue, (*priority, next(self._ticket), a, b))

    def _priority(self, a: Group, b: Group) -> tuple[int, int]:
        """Small groups win ties, so that a long chain is merged in halves, not op by op."""
        saved = sum(self._graph.bytes_of(value) for value in a.inputs if value in b.inputs)
        for writer, reader in ((a, b), (b, a)):
            passed = (value for value in reader.inputs if self._writer(value) is writer)
            saved += 2 * sum(map(self._graph.bytes_of, passed))
        if _attempt(a, b) in self._put_off:
            saved = 0
        return -saved.bit_length(), len(a.roots) + len(b.roots)

    def _writer(self, value: SSAValue) -> Group | None:
        return self._group.get(value.op) if isinstance(value, OpResult) else None

    def _try_merge(self, first: Group, second: Group) -> None:
        attempt = _attempt(first, second)
        if attempt in self._refused:
            return
        later = self._between(first, second, forwards=True)
        earlier = self._between(second, first, forwards=False)
        if (
            later is None
            or earlier is None
            or isinstance(kernel := self._graph.trial(first.roots + second.roots), str)
        ):
            self._refused.add(attempt)
            return
        if attempt not in self._put_off and reads_rows_again(kernel):
            self._put_off.add(attempt)  # it saves only a launch, and may block a better merge
            self._enqueue(first.roots[0], second.roots[0])
            return
        # Only the groups that depend on `first` or feed `second` change places.
        ranks = sorted(group.rank for group in (first, second, *earlier, *later))
        for group, rank in zip((*earlier, first), ranks):
            group.rank = rank
        for group, rank in zip(reversed(later), reversed(ranks)):
            group.rank = rank
        self._absorb(first, second)

    def _between(self, start: Group, end: Group, forwards: bool) -> list[Group] | None:
        """The groups ranked between the two that `start` reaches; None if they reach `end`."""
        low, high = sorted((start.rank, end.rank))
        found: dict[Group, None] = {}
        pending = [start]
        while pending:
            group = pending.pop()
            for other in group.after if forwards else group.before:
                if (other is end and group is not start) or len(found) > _MAX_SEARCH:
                    return None
                if low < other.rank < high and other not in found:
                    found[other] = None
                    pending.append(other)
        return sorted(found, key=lambda group: group.rank)

    def _absorb(self, group: Group, other: Group) -> None:
        group.roots += other.roots
        self._group.update(dict.fromkeys(other.roots, group))
        group.inputs = {
            v: None for v in (*group.inputs, *other.inputs) if self._writer(v) is not group
        }
        for source in other.before:
            del source.after[other]
            if source is not group:
                source.after[group] = group.before[source] = None
        for reader in other.after:
            del reader.before[other]
            reader.before[group] = group.after[reader] = None
        # A merge that was refused may be possible now.
        neighbours = (op for root in group.roots for op in self._pairs.get(root, ()))
        for neighbour in dict.fromkeys(self._group[op] for op in neighbours):
            self._enqueue(group.roots[0], neighbour.roots[0])
