"""Chooses the roots, so that each alone is a legal kernel.

An op is a root if the host needs its result, if it reduces, or if several roots need it and it is
cheaper to read than to compute again.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from xdsl.ir import Operation, OpResult, SSAValue

from fuser.dialects.fusion.ops import BoundaryOp, ElementwiseOp, GraphOp, ReductionOp, ViewOp
from fuser.passes.segmentation.graph import MAX_OPS, Graph

_MAX_RECOMPUTED_OPS = 16


def choose_roots(graph: Graph) -> None:
    for op in graph.ops:
        if isinstance(op, ReductionOp | BoundaryOp):
            graph.roots.add(op)
        elif not isinstance(op, GraphOp):
            graph.roots.update(v.owner for v in op.operands if isinstance(v.owner, GraphOp))
    _root_shared_ops(graph, _cheap_ops(graph))


def make_legal(graph: Graph) -> None:
    """Cuts what one root computes until it fits a kernel. A single op always does."""
    pending = [op for op in graph.ops if op in graph.roots]
    pending.reverse()
    while pending:
        root = pending.pop()
        inner = graph.body([root])[:-1]
        if inner and graph.objection([root]):
            shaped = [op for op in inner if isinstance(op, GraphOp) and op.type.rank] or inner
            middle = shaped[len(shaped) // 2]
            graph.roots.add(middle)
            pending += root, middle


class _Cone(NamedTuple):
    """An op with those before it that would be computed along with it, and what they read."""

    ops: frozenset[Operation]
    leaves: frozenset[SSAValue]

    @classmethod
    def of(cls, op: Operation, earlier: Mapping[Operation, _Cone]) -> _Cone:
        ops, leaves = {op}, set[SSAValue]()
        for operand in op.operands:
            cone = earlier.get(operand.op) if isinstance(operand, OpResult) else None
            ops.update(cone.ops if cone else ())
            leaves.update(cone.leaves if cone else (operand,))
        return cls(frozenset(ops), frozenset(leaves))


def _cheap_ops(graph: Graph) -> set[Operation]:
    """The ops of each small cone that reads no more bytes than its last op would write."""
    cheap: dict[Operation, _Cone] = {}
    whole: dict[Operation, _Cone] = {}
    inside: set[Operation] = set()

    def is_small(cone: _Cone) -> bool:
        return sum(map(_cost, cone.ops)) <= _MAX_RECOMPUTED_OPS

    def is_light(cone: _Cone, op: Operation) -> bool:
        # The margin lets a few small operands, such as a bias or a row's mean, ride along.
        return 8 * sum(map(graph.bytes_of, cone.leaves)) <= 9 * graph.bytes_of(op.results[0])

    for op in graph.ops:
        if not isinstance(op, GraphOp) or op in graph.roots:
            continue
        if is_small(cone := _Cone.of(op, whole)):
            whole[op] = cone
            if is_light(cone, op):  # even if a step on the way, such as a comparison, narrows
                cheap[op] = cone
                inside |= cone.ops
                continue
        cone = _Cone.of(op, cheap)
        is_free = isinstance(op, ViewOp) or (op.type.rank == 0 and len(cone.leaves) <= 4)
        if is_small(cone) and (is_free or is_light(cone, op)):
            cheap[op] = cone
    return inside.union(cheap)


def _cost(op: Operation) -> int:
    """Drawing a random number takes some 60 instructions, which is more than reading it."""
    return 60 if isinstance(op, ElementwiseOp) and op.ROW.name == "philox" else 1


def _root_shared_ops(graph: Graph, cheap: set[Operation]) -> None:
    """Going backwards, an op joins the one root that needs it, while that has room."""
    owners: dict[Operation, Operation | None] = {}  # None: computed by several roots
    sizes: dict[Operation | None, int] = {}
    for op in reversed(graph.ops):
        if not isinstance(op, GraphOp):
            continue
        if op not in graph.roots:
            users = {owners[use.operation] for result in op.results for use in result.uses}
            owner = users.pop() if len(users) == 1 else None
            has_room = owner is not None and sizes.get(owner, 0) < MAX_OPS // 2
            if has_room or op in cheap:
                owners[op] = owner if has_room else None
                sizes[owner] = sizes.get(owner, 0) + 1
                continue
            graph.roots.add(op)
        owners[op] = op
