"""Groups of roots, and the order that they must keep.

Opaque calls keep their order, and *gap* `k` lies just before call `k`. Each group has a range of
gaps in which it could run: after the calls that it depends on, and before those that depend on it.
Two groups can merge if their ranges meet and no third group lies on a path between them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from fuser.dialects.common.tensor import Passing, tensor
from fuser.dialects.fusion.distributed import CollectiveOp
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.ops import GraphOp
from fuser.dialects.fusion.program import AliasOp
from fuser.dialects.fusion.writes import ScatterOp
from fuser.passes.segmentation.graph import RootedGraph, is_call, is_fence

SMALL = 8
"""A value counts as small beside one of more than this many times its bytes."""
# Groups further apart than this are not worth a search for a path between them.
_MAX_SEARCH = 256


@dataclass(eq=False)
class Group:
    """The roots of one kernel, or one op of the host that is no call."""

    roots: list[Operation]
    rank: int
    """Its place in an order in which the groups can run."""
    inputs: dict[SSAValue, None]
    weight: int
    """The bytes of the largest value that it reads or computes."""
    held: int
    """The bytes of the largest result of a call that it reads, and so keeps alive."""
    first_gap: int
    last_gap: int
    before: dict[Group, None] = field(default_factory=dict)
    after: dict[Group, None] = field(default_factory=dict)

    @property
    def is_host(self) -> bool:
        return not isinstance(self.roots[0], GraphOp)

    @property
    def runs_early(self) -> bool:
        """It frees what a call made. Other groups run late, so that their results live briefly."""
        return not self.is_host and self.held > 0 and SMALL * self.held >= self.weight


class Groups:
    def __init__(self, graph: RootedGraph, steps: Sequence[list[Operation]]) -> None:
        """`steps` are the groups and the calls, in an order in which they can run."""
        self._graph = graph
        self._calls = [roots[0] for roots in steps if is_call(roots[0])]
        self._gap_before = {call: gap for gap, call in enumerate(self._calls)}
        self.of_root: dict[Operation, Group] = {}
        first_gap, unfenced = 0, list[Group]()
        last_collective: Group | None = None
        for rank, roots in enumerate(steps):
            if is_call(roots[0]):
                gap = self._gap_before[roots[0]]
                for group in unfenced if is_fence(roots[0]) else self._writers(roots[0].operands):
                    group.last_gap = min(group.last_gap, gap)
                if is_fence(roots[0]):
                    first_gap, unfenced = gap + 1, []
                continue
            group = self._new_group(roots, rank, first_gap)
            unfenced.append(group)
            if isinstance(roots[0], CollectiveOp):  # every rank must make them in the same order
                if last_collective:
                    _link(last_collective, group)
                last_collective = group
        for group in reversed(self._in_order()):
            group.last_gap = min([group.last_gap, *(reader.last_gap for reader in group.after)])

    def writer(self, value: SSAValue) -> Group | None:
        return self.of_root.get(value.op) if isinstance(value, OpResult) else None

    def reorder_for(self, first: Group, second: Group) -> list[Group] | None:
        """The groups that change places if the two merge, in their new order. None if the two
        cannot merge."""
        if max(first.first_gap, second.first_gap) > min(first.last_gap, second.last_gap):
            return None
        later = _between(first, second, forwards=True)
        earlier = None if later is None else _between(second, first, forwards=False)
        return None if later is None or earlier is None else [*earlier, first, second, *later]

    def merge(self, group: Group, other: Group, order: list[Group]) -> None:
        """`group` takes the roots of `other`. `order` is what `reorder_for` gave."""
        for each, rank in zip(order, sorted(each.rank for each in order)):
            each.rank = rank
        first, last = max(group.first_gap, other.first_gap), min(group.last_gap, other.last_gap)
        _narrow(group, first, last)
        _narrow(other, first, last)
        group.roots += other.roots
        group.weight, group.held = max(group.weight, other.weight), max(group.held, other.held)
        self.of_root.update(dict.fromkeys(other.roots, group))
        inputs = (*group.inputs, *other.inputs)
        group.inputs = {value: None for value in inputs if self.writer(value) is not group}
        for source in other.before:
            del source.after[other]
            if source is not group:
                _link(source, group)
        for reader in other.after:
            del reader.before[other]
            _link(group, reader)

    def steps(self) -> list[list[Operation]]:
        """The groups' roots and the calls, in an order that keeps the peak of memory low."""
        groups = self._in_order()
        for group in groups:
            if group.runs_early:
                _narrow(group, group.first_gap, group.first_gap)
        updates: set[Group] = set()  # they wait until nothing reads the old values
        for group in groups:
            if isinstance(group.roots[0], UpdateOp) or not updates.isdisjoint(group.before):
                updates.add(group)
        gaps: list[list[list[Operation]]] = [[] for _ in self._calls]
        for group in groups:
            if group not in updates and self._shrinks(group):
                group.last_gap = max([group.first_gap, *(each.last_gap for each in group.before)])
        for group in sorted(groups, key=updates.__contains__):
            gaps[group.last_gap].append(group.roots)
        return [step for gap, call in zip(gaps, self._calls) for step in (*gap, [call])]

    def _shrinks(self, group: Group) -> bool:
        """Whether it stores little of what it reads, and so should run as soon as that is there."""
        graph, roots = self._graph, set(group.roots)
        stored = (v for op in roots for v in op.results if not graph.readers(v) <= roots)
        read = max(map(graph.bytes_of, group.inputs), default=0)
        return not group.is_host and SMALL * sum(map(graph.bytes_of, stored)) < read

    def _in_order(self) -> list[Group]:
        return sorted(dict.fromkeys(self.of_root.values()), key=lambda group: group.rank)

    def _writers(self, values: Iterable[SSAValue]) -> list[Group]:
        return [group for value in values if (group := self.writer(value))]

    def _new_group(self, roots: list[Operation], rank: int, first_gap: int) -> Group:
        graph = self._graph
        inputs = graph.inputs(graph.body(roots))
        results = [result for op in roots for result in op.results]
        sources = self._writers(inputs)
        calls = (value.owner for value in inputs if isinstance(value.owner, OpaqueOp))
        gaps = [*(self._gap_before[call] + 1 for call in calls), *(s.first_gap for s in sources)]
        group = Group(
            roots=list(roots),
            rank=rank,
            inputs=dict.fromkeys(inputs),
            weight=max(map(graph.bytes_of, _touched(roots, (*inputs, *results))), default=0),
            held=max(map(graph.bytes_of, filter(_is_made_by_a_call, inputs)), default=0),
            first_gap=max([first_gap, *gaps]),
            last_gap=len(self._calls) - 1,
        )
        for source in sources:
            _link(source, group)
        self.of_root.update(dict.fromkeys(roots, group))
        return group


def _touched(roots: Sequence[Operation], values: Sequence[SSAValue]) -> Iterator[SSAValue]:
    """Of an input that is scattered into, such as a cache, a kernel touches only the update."""
    scatters = [op for op in roots if isinstance(op, ScatterOp)]
    in_place = [op for op in scatters if isinstance(op.destination, BlockArgument)]
    whole = {value for op in in_place for value in (op.destination, op.result)}
    yield from (op.update for op in in_place)
    yield from (value for value in values if value not in whole)


def _is_made_by_a_call(value: SSAValue) -> bool:
    while isinstance(value.owner, AliasOp):
        value = value.owner.base
    return isinstance(value.owner, OpaqueOp) and tensor(value).passing is Passing.MEMORY


def _link(source: Group, reader: Group) -> None:
    source.after[reader] = reader.before[source] = None


def _between(start: Group, end: Group, forwards: bool) -> list[Group] | None:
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


def _narrow(group: Group, first: int, last: int) -> None:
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
