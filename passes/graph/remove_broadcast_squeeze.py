"""Cancels broadcasts against squeezes.

    %b = fusion.broadcast %x dims [0] : f32[m, 1, expanded n]
    %s = fusion.reshape %b : f32[m, expanded n]       ->   %s = fusion.broadcast %x dims [0]

Two consecutive views that only add, stretch or drop dimensions of size 1 become one broadcast, or
cancel.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.common.tensor import Shape
from fuser.dialects.fusion.ops import BroadcastOp, ReshapeOp, SliceOp, ViewOp
from fuser.dialects.fusion.program import FuncOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns


@dataclass(frozen=True)
class RemoveBroadcastSqueezePass(GraphPass):
    """Merge a broadcast with the squeeze before or after it."""

    name = "remove-broadcast-squeeze"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        apply_patterns(func, [MergeIntoBroadcast()])


class MergeIntoBroadcast(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ViewOp, rewriter: PatternRewriter, /) -> None:
        inner = op.input.owner
        if not isinstance(inner, ViewOp) or BroadcastOp not in (type(inner), type(op)):
            return
        first, second = _carried_dims(inner), _carried_dims(op)
        non_unit = _non_unit_dims(inner.source.shape)
        if not all(dim in first and first[dim] in second for dim in non_unit):
            return
        dims = _fill_in({dim: second[first[dim]] for dim in non_unit}, inner.source.rank)
        if dims is None or (dims and dims[-1] >= op.type.rank):
            return
        if inner.source.logical() == op.type:
            rewriter.replace(op, (), (inner.input,))
            return
        merged = BroadcastOp.of([inner.input], [op.type], dims=dims)
        if op.type.expanded <= merged.uniform_dims():
            rewriter.replace(op, merged)
        else:
            merged.erase()


def _non_unit_dims(shape: Shape) -> list[int]:
    return [dim for dim, size in enumerate(shape) if size != 1]


def _carried_dims(op: ViewOp) -> dict[int, int]:
    """Where each dimension of the operand is in the result, if it is there whole."""
    before, after = op.source.shape, op.type.shape
    places: dict[int, int] = {}
    if isinstance(op, BroadcastOp):
        places = dict(enumerate(op.dims.data))
    elif isinstance(op, SliceOp):
        places = {dim: dim for dim in range(len(before))}
    elif isinstance(op, ReshapeOp):
        old, new = _non_unit_dims(before), _non_unit_dims(after)
        if [before[dim] for dim in old] == [after[dim] for dim in new]:
            places = dict(zip(old, new))
    return {dim: place for dim, place in places.items() if before[dim] == after[place]}


def _fill_in(places: dict[int, int], rank: int) -> list[int] | None:
    """Gives the dimensions that `places` lacks a place too. None if they cannot all ascend."""
    dims: list[int] = []
    for dim in range(rank):
        free = dims[-1] + 1 if dims else 0
        if places.get(dim, free) < free:
            return None
        dims.append(places.get(dim, free))
    return dims
