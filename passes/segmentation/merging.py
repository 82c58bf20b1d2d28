"""Merges groups of roots, those that save the most bytes first.

Two groups are candidates if one reads the other's result, or if both read the same value. A merge
must be worth what it does to the order, and needs a kernel that a heuristic accepts.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import count, pairwise

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.batch import MIN_ENTRIES
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import GraphOp
from fuser.passes.segmentation.graph import RootedGraph, Verdict
from fuser.passes.segmentation.groups import SMALL, Group, Groups

Attempt = frozenset[tuple[Group, int]]


def _attempt(*groups: Group) -> Attempt:
    """Tells a pair from the same pair after either has grown."""
    return frozenset((group, len(group.roots)) for group in groups)


class Merger:
    def __init__(
        self,
        graph: RootedGraph,
        steps: Sequence[list[Operation]],
        judge: Callable[[list[Operation]], Verdict],
    ) -> None:
        self._graph, self._judge = graph, judge
        self._groups = Groups(graph, steps)
        self._group = self._groups.of_root
        self._queue: list[tuple[int, int, int, Operation, Operation]] = []
        self._ticket = count()
        self._refused: set[Attempt] = set()
        self._put_off: set[Attempt] = set()
        self._pairs: dict[Operation, list[Operation]] = {}

    def run(self) -> list[list[Operation]]:
        """The steps after merging, in the order in which they should run."""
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
        return self._groups.steps()

    def _candidates(self) -> Iterator[tuple[Operation, Operation]]:
        readers: dict[SSAValue, list[Operation]] = {}
        for group in dict.fromkeys(self._group.values()):
            for value in () if group.is_host else group.inputs:
                if isinstance(value.owner, GraphOp):
                    yield value.owner, group.roots[0]
                if tensor(value).rank:  # a shared scalar would tie an optimizer's tensors together
                    readers.setdefault(value, []).append(group.roots[0])
        for siblings in readers.values():
            yield from pairwise(siblings)
            yield from zip(siblings, siblings[2:])

    def _enqueue(self, a: Operation, b: Operation) -> None:
        one, other = self._group[a], self._group[b]
        gaps_meet = max(one.first_gap, other.first_gap) <= min(one.last_gap, other.last_gap)
        if one is not other and gaps_meet:
            heapq.heappush(self._queue, (*self._priority(one, other), next(self._ticket), a, b))

    def _priority(self, a: Group, b: Group) -> tuple[int, int]:
        """Small groups win ties, so that a long chain is merged in halves, not op by op."""
        bytes_of = self._graph.bytes_of
        passed = (*self._passed(a, b), *self._passed(b, a))
        saved = sum(map(bytes_of, _shared(a, b))) + 2 * sum(map(bytes_of, passed))
        if self._put_off and _attempt(a, b) in self._put_off:
            saved = 0
        return -saved.bit_length(), len(a.roots) + len(b.roots)

    def _passed(self, writer: Group, reader: Group) -> list[SSAValue]:
        if reader not in writer.after:
            return []
        return [value for value in reader.inputs if self._groups.writer(value) is writer]

    def _try_merge(self, first: Group, second: Group) -> None:
        attempt = _attempt(first, second)
        if attempt in self._refused or not self._is_worthwhile(first, second):
            return
        order = self._groups.reorder_for(first, second)
        if order is None or (verdict := self._judge(first.roots + second.roots)).objection:
            self._refused.add(attempt)
        elif verdict.reads_rows_again and attempt not in self._put_off:
            self._put_off.add(attempt)  # it saves only a launch, and may block a better merge
            self._enqueue(first.roots[0], second.roots[0])
        else:
            self._groups.merge(first, second, order)
            # A merge that was refused may be possible now.
            neighbours = (op for root in first.roots for op in self._pairs.get(root, ()))
            for neighbour in dict.fromkeys(self._group[op] for op in neighbours):
                self._enqueue(first.roots[0], neighbour.roots[0])

    def _is_worthwhile(self, first: Group, second: Group) -> bool:
        """Sharing a large value always is. Sharing only small ones saves no more than a launch."""
        passed = self._passed(first, second)
        link = max(map(self._graph.bytes_of, (*passed, *_shared(first, second))), default=0)
        large = [group for group in (first, second) if group.weight > SMALL * link]
        if not large:
            return True
        if not passed and len(large) == 2:
            return False
        if passed and first not in large and self._has_other_kernels(first, second):
            return False  # one of the readers would differ from the rest, and they wait for it
        if passed and second not in large and self._gathers_many(second):
            return False  # one of the writers would differ from the rest, and leave their batch
        first_gap = max(first.first_gap, second.first_gap)
        last_gap = min(first.last_gap, second.last_gap)
        # Large work that moved past a call would keep its operands or its results alive longer.
        return all(
            group.first_gap == first_gap if group.runs_early else group.last_gap == last_gap
            for group in large
        )

    @staticmethod
    def _has_other_kernels(writer: Group, reader: Group) -> bool:
        return any(other is not reader and not other.is_host for other in writer.after)

    @staticmethod
    def _gathers_many(reader: Group) -> bool:
        return sum(not writer.is_host for writer in reader.before) >= MIN_ENTRIES


def _shared(a: Group, b: Group) -> list[SSAValue]:
    return [value for value in a.inputs if value in b.inputs]
