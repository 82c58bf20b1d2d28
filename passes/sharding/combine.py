"""Makes one call of small collectives that do not depend on each other.

    %s = fusion.all_reduce sum %a over [0] : f32[m]
    %t = fusion.all_reduce sum %b over [0] : f32       ->    %s, %t = fusion.all_reduce sum %a, %b

Of the collectives that are ready, the one with the longest chain of collectives after it runs
first. It takes along all that are ready and have its kind, axis and dtype; the others wait.
"""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter

from xdsl.ir import Operation, OpResult
from xdsl.rewriter import Rewriter

from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.distributed import CollectiveOp
from fuser.dialects.fusion.program import FuncOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass
from fuser.passes.sharding.mesh import LATENCY

# Combining copies a tensor twice, in memory some twenty times as fast as a link.
_MAX_COMBINED_BYTES = 8 * LATENCY


@dataclass(frozen=True)
class CombineCollectivesPass(GraphPass):
    """Merge independent collectives of one kind, axis and dtype."""

    name = "combine-collectives"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        groups = [group for group in _groups(list(func.block.ops), facts) if len(group) > 1]
        for group in groups:
            _merge(group)
        if groups:
            _restore_order(func)


def _sorter(ops: Sequence[Operation]) -> TopologicalSorter[Operation]:
    sources = {op: [v.op for v in op.operands if isinstance(v, OpResult)] for op in ops}
    sorter = TopologicalSorter(sources)
    sorter.prepare()
    return sorter


def _groups(ops: Sequence[Operation], facts: Facts) -> Iterator[list[Operation]]:
    def likeness(op: Operation) -> Hashable:
        types = [tensor(value) for value in (*op.operands, *op.results)]
        if max(facts.estimate(type_.stored_bytes) for type_ in types) > _MAX_COMBINED_BYTES:
            return op
        return op.name, frozenset(op.properties.items()), types[0].dtype

    place = {op: position for position, op in enumerate(ops)}
    following: dict[Operation, int] = {}
    for op in reversed(ops):
        users = (use.operation for result in op.results for use in result.uses)
        longest = max(map(following.__getitem__, users), default=0)
        following[op] = longest + isinstance(op, CollectiveOp)

    sorter, waiting = _sorter(ops), list[Operation]()
    while sorter.is_active():
        if ready := sorter.get_ready():
            waiting += (op for op in ready if isinstance(op, CollectiveOp))
            sorter.done(*(op for op in ready if not isinstance(op, CollectiveOp)))
            continue
        waiting.sort(key=place.__getitem__)
        urgent = likeness(max(waiting, key=following.__getitem__))
        group = [op for op in waiting if likeness(op) == urgent]
        waiting = [op for op in waiting if op not in group]
        sorter.done(*group)
        yield group


def _merge(group: Sequence[Operation]) -> None:
    last, results = group[-1], [result for op in group for result in op.results]
    merged = last.create(
        operands=[operand for op in group for operand in op.operands],
        result_types=[result.type for result in results],
        properties=dict(last.properties),
        location=last.location,
    )
    assert last.parent is not None
    last.parent.insert_op_before(merged, last)
    for old, new in zip(results, merged.results):
        new.name_hint = old.name_hint
        old.replace_all_uses_with(new)
    for op in group:
        Rewriter.erase_op(op)


def _restore_order(func: FuncOp) -> None:
    """Moves an op only if it must, down past the collective that it now waits for."""
    ops = list(func.block.ops)
    place = {op: position for position, op in enumerate(ops)}
    sorter, ready = _sorter(ops), list[int]()
    while sorter.is_active():
        for op in sorter.get_ready():
            heapq.heappush(ready, place[op])
        op = ops[heapq.heappop(ready)]
        func.block.add_op(func.block.detach_op(op))
        sorter.done(op)
