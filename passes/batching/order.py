"""Orders the steps of a window so that equal calls come together."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence

from xdsl.ir import Operation

from fuser.dialects.fusion.program import CallOp
from fuser.passes.buffers.sharing import reads_of


def in_groups(
    steps: Sequence[Operation], kinds: Mapping[Operation, Hashable]
) -> Iterator[list[Operation]]:
    """Groups of independent steps of one kind, in an order in which they can run. A step without a
    kind is a group by itself.

    The steps keep their order, except that a kind waits until all its steps are ready, for as long
    as anything else can run. Steps that nothing in the window needs wait longest.
    """
    positions = {op: position for position, op in enumerate(steps)}
    kinds = {op: kinds.get(op, op) for op in steps}
    waits_for = {op: positions.keys() & _predecessors(op) for op in steps}
    followers: dict[Operation, list[Operation]] = {op: [] for op in steps}
    for op, others in waits_for.items():
        for other in others:
            followers[other].append(op)
    left = Counter(kinds.values())
    ready: dict[Hashable, list[int]] = {}
    complete: list[int] = []  # a heap, with the first step of each kind that is all ready

    def release(op: Operation) -> None:
        group = ready.setdefault(kinds[op], [])
        heapq.heappush(group, positions[op])
        if len(group) == left[kinds[op]]:
            heapq.heappush(complete, group[0])

    for op in steps:
        if not waits_for[op]:
            release(op)
    while ready:
        firsts = ((not followers[steps[group[0]]], group[0]) for group in ready.values())
        first = heapq.heappop(complete) if complete else min(firsts)[1]
        kind = kinds[steps[first]]
        members = [steps[position] for position in sorted(ready.pop(kind))]
        left[kind] -= len(members)
        for op in members:
            for follower in followers[op]:
                waits_for[follower].remove(op)
                if not waits_for[follower]:
                    release(follower)
        yield members


def _predecessors(op: Operation) -> set[object]:
    """What defines its operands, and what reads the memory that it overwrites."""
    found: set[object] = {operand.owner for operand in op.operands}
    for position in op.ties if isinstance(op, CallOp) else ():
        found.update(use.operation for use in reads_of(op.operands[position], op))
    return found - {op}
