"""Chooses the roots, so that each alone is a legal kernel.

An op is a root if the host needs its result, if it reduces, scans or sorts, if it is a copy, a
boundary, a scatter or a scatter's destination, a chain or a chain's factor, if a fence or a write
parts it from a user, or if several roots need it and it is cheaper to read than to compute again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.accumulation import ReduceRangesOp
from fuser.dialects.fusion.ops import (
    BroadcastOp,
    CastOp,
    CatOp,
    ElementwiseOp,
    GraphOp,
    IdentityOp,
    ReductionOp,
    ViewOp,
)
from fuser.dialects.fusion.rows import RowOp
from fuser.dialects.fusion.writes import ScatterOp
from fuser.passes.graph.legalize import MAX_CAT_PARTS
from fuser.passes.segmentation.chains import root_chains
from fuser.passes.segmentation.graph import MAX_OPS, RootedGraph, is_fence

_MAX_RECOMPUTED_OPS = 16
# A few small operands, such as a bias or a row's mean, may be read besides the large ones.
_RIDING_ALONG = 9 / 8
# These take an instruction or two.
_PLAIN_OPS = frozenset(
    """abs add bitwise_and bitwise_not bitwise_or bitwise_xor eq ge gt le lt maximum minimum mul ne
    neg relu sub""".split()  # noqa: SIM905
)


def choose_roots(graph: RootedGraph) -> None:
    for op in graph.ops:
        if isinstance(op, ReductionOp | RowOp | ReduceRangesOp | IdentityOp):
            graph.roots.add(op)
        elif isinstance(op, ScatterOp):
            graph.roots.add(op)
            if isinstance(op.destination.owner, GraphOp):
                graph.roots.add(op.destination.owner)
        elif not isinstance(op, GraphOp):
            graph.roots.update(v.owner for v in op.operands if isinstance(v.owner, GraphOp))
    in_chains = root_chains(graph)
    _root_before_fences(graph)
    graph.roots.update(graph.old_values.last_readers(graph.roots))
    _root_shared_ops(graph, _cheap_ops(graph) | in_chains | _shared_out_by_ranges(graph))


def make_legal(graph: RootedGraph, roots: Sequence[Operation]) -> list[Operation]:
    """Cuts what each root computes until it fits a kernel, and gives the new roots. A single op
    always fits."""
    pending, added = list(reversed(roots)), []
    while pending:
        root = pending.pop()
        inner = graph.body([root])[:-1]
        if inner and graph.objection([root]):
            shaped = [op for op in inner if isinstance(op, GraphOp) and op.type.rank] or inner
            shaped = [*filter(_is_part_of_a_long_cat, shaped)] or shaped
            middle = shaped[len(shaped) // 2]
            graph.roots.add(middle)
            added.append(middle)
            pending += root, middle
    return added


def _is_part_of_a_long_cat(op: Operation) -> bool:
    """A cut there takes many inputs from a kernel at once, as from a stack of all the norms."""
    users = (use.operation for use in op.results[0].uses)
    is_full = isinstance(op, CatOp) and len(op.parts) == MAX_CAT_PARTS
    return is_full and any(isinstance(user, CatOp) for user in users)


def _root_before_fences(graph: RootedGraph) -> None:
    """What is computed before a fence is not computed again after it. A view computes nothing."""
    fences = 0
    last_read: dict[SSAValue, int] = {}  # by the count of the fences that follow the reader
    for op in reversed(graph.ops):
        fences += is_fence(op)
        needed = min((last_read.get(result, fences) for result in op.results), default=fences)
        if needed < fences and isinstance(op, GraphOp) and not isinstance(op, ViewOp):
            if op.operands:
                graph.roots.add(op)
            needed = fences
        for operand in op.operands:
            read = needed if isinstance(op, ViewOp) else fences
            last_read[operand] = min(last_read.get(operand, read), read)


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


def _cheap_ops(graph: RootedGraph) -> set[Operation]:
    """The ops of each small cone that reads no more bytes than its last op would write."""
    cheap: dict[Operation, _Cone] = {}
    whole: dict[Operation, _Cone] = {}
    inside: set[Operation] = set()
    stretched = _dear_and_stretched(graph)

    def is_small(cone: _Cone) -> bool:
        return sum(map(_cost, cone.ops)) <= _MAX_RECOMPUTED_OPS

    def is_light(cone: _Cone, op: Operation) -> bool:
        # Inputs stay in memory anyway, and a stored value would cost a write besides its reads.
        # This is how a backward graph recomputes.
        allowed = 2 if all(isinstance(leaf, BlockArgument) for leaf in cone.leaves) else 1
        read, written = sum(map(graph.bytes_of, cone.leaves)), graph.bytes_of(op.results[0])
        return read <= _RIDING_ALONG * allowed * written

    for op in graph.ops:
        if not isinstance(op, GraphOp) or op in graph.roots or op in stretched:
            continue
        cone = _Cone.of(op, whole)
        starts_in_memory = all(not graph.is_inlined(v) or v.owner in stretched for v in cone.leaves)
        if starts_in_memory and is_small(cone):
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


def _shared_out_by_ranges(graph: RootedGraph) -> set[Operation]:
    """The ops that only compute an update, of which each `reduce_ranges` takes another part. The
    tables that they gather from have fewer elements, and do not count."""
    sizes: dict[Operation, int] = {}
    for op in reversed(graph.ops):
        if not isinstance(op, GraphOp) or op in graph.roots:
            continue
        size, wanted = graph.facts.estimate(op.type.numel), []
        for use in op.results[0].uses:
            user = use.operation
            is_update = isinstance(user, ReduceRangesOp) and user.update is op.results[0]
            wanted.append(size if is_update else sizes.get(user))
        if wanted and all(each is not None and each <= size for each in wanted):
            sizes[op] = size
    return set(sizes)


def _dear_and_stretched(graph: RootedGraph) -> set[Operation]:
    """The dear ops that a reader would compute again for each element of a broadcast, as with the
    sines of a rotary embedding. The ops that scale or round them count too, so that the table is
    stored in its last and smallest form."""
    stretched: set[SSAValue] = set()
    found: set[Operation] = set()
    for op in reversed(graph.ops):
        if not isinstance(op, GraphOp) or isinstance(op, ReductionOp | RowOp):
            continue
        is_stretched = op.results[0] in stretched and op not in graph.roots
        if is_stretched or (isinstance(op, BroadcastOp) and op.type.expanded):
            stretched.update(operand for operand in op.operands if tensor(operand).rank)
        if is_stretched and isinstance(op, ElementwiseOp) and op.ROW.name not in _PLAIN_OPS:
            found.add(op)
    for op in graph.ops:
        if isinstance(op, ElementwiseOp | CastOp) and op.result in stretched:
            tables = (value for value in op.operands if value.owner in found)
            if any(graph.bytes_of(op.result) <= graph.bytes_of(table) for table in tables):
                found.add(op)
    return found


def _cost(op: Operation) -> int:
    """Drawing a random number takes some 60 instructions, which is more than reading it."""
    return 60 if isinstance(op, ElementwiseOp) and op.ROW.name == "philox" else 1


def _root_shared_ops(graph: RootedGraph, cheap: set[Operation]) -> None:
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
