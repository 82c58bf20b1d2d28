"""Stores a value that windows would otherwise compute again for each of their taps.

    %y = fusion.erf %x : f32[n]                 %y = fusion.erf %x : f32[n]
                                                %s = fusion.boundary %y : f32[n]
    %a = fusion.window %y dim 0 start -1  ->    %a = fusion.window %s dim 0 start -1
    %b = fusion.window %y dim 0 start 0         %b = fusion.window %s dim 0 start 0
    ...                                         ...

A kernel computes a value once for each index at which it is wanted. That beats a trip through
memory for a ReLU under a pooling, and not for a GELU under a bicubic enlargement. The same choice
makes a separable filter one kernel if it has few taps, and one for each dimension if it has many.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion import ops
from fuser.dialects.fusion.program import FuncOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.instructions import instructions_of
from fuser.passes.graph.graph_pass import GraphPass

# A data-centre GPU issues about this many instructions in the time that it moves a byte.
_INSTRUCTIONS_PER_BYTE = 10
# This bounds the length of a kernel, even if no element is computed twice.
_MAX_UNROLLED_INSTRUCTIONS = 512


@dataclass(frozen=True)
class StoreTappedPass(GraphPass):
    """Put a boundary after each value that is cheaper to store than to compute for each tap."""

    name = "store-tapped"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        windows = [op for op in func.block.ops if isinstance(op, ops.WindowOp)]
        if not windows:
            return
        demands, costs = _demands(func, facts), dict[SSAValue, int]()
        for value in dict.fromkeys(window.input for window in windows):
            costs[value] = cost = _cost(value, costs)
            repeats, copies = demands[value]
            trip = 2 * tensor(value).dtype.itemsize * _INSTRUCTIONS_PER_BYTE
            is_dear = (repeats - 1) * cost > trip or copies * cost > _MAX_UNROLLED_INSTRUCTIONS
            if is_dear and not _is_only_read(value):
                costs[_store(value)] = 0


class _Demand(NamedTuple):
    repeats: float
    """How often each element is computed."""
    copies: int
    """How often the code for it appears in a kernel."""


_ONCE = _Demand(1, 1)


def _is_inlined(op: object) -> bool:
    """Whether a reader computes `op` again for each of its own elements."""
    if isinstance(op, ops.BroadcastOp):
        return not op.type.expanded  # what is stretched is the same for most taps
    kinds = ops.PointwiseOp | ops.ViewOp | ops.WindowOp | ops.PadOp | ops.CatOp | ops.GatherOp
    return isinstance(op, kinds) and not isinstance(op, ops.BoundaryOp) and op.type.rank > 0


def _demands(func: FuncOp, facts: Facts) -> dict[SSAValue, _Demand]:
    """If nothing were stored. Users other than windows share what they compute."""
    demands: dict[SSAValue, _Demand] = {}
    for value in (*(r for op in reversed(func.block.ops) for r in op.results), *func.block.args):
        shared, tapped = [_Demand(0, 0)], []
        for user in (use.operation for use in value.uses):
            demand = demands[user.results[0]] if _is_inlined(user) else _ONCE
            if isinstance(user, ops.WindowOp):
                share = facts.estimate(user.type.numel) / max(facts.estimate(user.source.numel), 1)
                tapped.append(_Demand(demand.repeats * share, demand.copies))
            else:
                shared.append(demand)
        repeats, copies = zip(*tapped, max(shared))
        demands[value] = _Demand(sum(repeats), sum(copies))
    return demands


def _cone(value: SSAValue) -> Iterator[Operation]:
    """The ops that are computed along with `value`, back to the windows."""
    pending, seen = [value], set[Operation]()
    while pending:
        op = pending.pop().owner
        if isinstance(op, Operation) and _is_inlined(op) and op not in seen:
            seen.add(op)
            pending += () if isinstance(op, ops.WindowOp) else op.operands
            yield op


def _cost(value: SSAValue, tapped: dict[SSAValue, int]) -> int:
    """Roughly, the instructions for one element. `tapped` has those of the earlier windows."""
    return sum(
        1 + tapped.get(op.input, 0) if isinstance(op, ops.WindowOp) else _instructions(op)
        for op in _cone(value)
    )


def _instructions(op: Operation) -> int:
    if isinstance(op, ops.ElementwiseOp):
        return ceil(instructions_of(op))
    return not isinstance(op, ops.ViewOp | ops.CopyOp)


def _is_only_read(value: SSAValue) -> bool:
    """Whether `value` is only another way to index something in memory, or an iota."""
    while isinstance(value.owner, ops.ViewOp | ops.WindowOp):
        value = value.owner.input
    return not _is_inlined(value.owner)


def _store(value: SSAValue) -> SSAValue:
    """All users read the stored value. A copy that gives it a layout says where it is stored."""
    owner, uses = value.owner, list(value.uses)
    assert isinstance(owner, Operation)
    users = (use.operation for use in uses)
    copy = next((op for op in users if isinstance(op, ops.CopyOp) and op.type.strides), None)
    boundary = ops.BoundaryOp.of([value], [copy.type if copy else tensor(value)])
    Rewriter.insert_op(inherit(boundary, owner), InsertPoint.after(owner))
    for use in uses:
        use.operation.operands[use.index] = boundary.result
    if copy:
        Rewriter.replace_op(copy, (), boundary.results)
    return boundary.result
