"""Chooses the roots, so that each alone is a legal kernel.

An op is a root if the host needs its result, if it reduces, or if several roots need it and it is
cheaper to read than to compute again.
"""

from __future__ import annotations

from xdsl.ir import Operation, SSAValue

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


def _cheap_ops(graph: Graph) -> set[Operation]:
    """The ops that read no more bytes than they would write, through a few such ops."""
    cones: dict[Operation, tuple[frozenset[Operation], frozenset[SSAValue]]] = {}
    for op in graph.ops:
        if not isinstance(op, GraphOp) or op in graph.roots:
            continue
        ops, leaves = frozenset[Operation]({op}), frozenset[SSAValue]()
        for operand in op.operands:
            owner = operand.owner
            cone = cones.get(owner) if isinstance(owner, Operation) else None
            ops, leaves = (ops | cone[0], leaves | cone[1]) if cone else (ops, leaves | {operand})
        # The margin lets a few small operands, such as a bias or a row's mean, ride along.
        is_light = 8 * sum(map(graph.bytes_of, leaves)) <= 9 * graph.bytes_of(op.results[0])
        is_free = isinstance(op, ViewOp) or (op.type.rank == 0 and len(leaves) <= 4)
        if sum(map(_cost, ops)) <= _MAX_RECOMPUTED_OPS and (is_light or is_free):
            cones[op] = ops, leaves
    return set(cones)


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
