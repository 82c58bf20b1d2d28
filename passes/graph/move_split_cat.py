"""Cancels a cat against the slices that split its operand.

    %a = fusion.slice %x start [0] step [1] : f32[4]
    %b = fusion.slice %x start [4] step [1] : f32[6]
    %p = fusion.exp %a    %q = fusion.exp %b
    %c = fusion.cat %p, %q dim 0 : f32[10]             ->   %c = fusion.exp %x : f32[10]

Between the slices and the cat, the parts must go through the same ops, each of which treats the
positions along the joined dimension alike. A slice that lies within one part of a cat reads that
part.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.common.expr import Expr, at_most, less, product, total
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion.ops import (
    BoundaryOp,
    BroadcastOp,
    CatOp,
    GraphOp,
    PermuteOp,
    PointwiseOp,
    ReshapeOp,
    SliceOp,
)
from fuser.dialects.fusion.program import FuncOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns, forward, is_seen


@dataclass(frozen=True)
class MoveSplitCatPass(GraphPass):
    """Remove a cat that undoes a split, and a split that undoes a cat."""

    name = "move-split-cat"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        apply_patterns(func, [CatOfSlices(facts.known), SliceOfCat(facts.known)])


@dataclass
class CatOfSlices(RewritePattern):
    known: Simplifier

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CatOp, rewriter: PatternRewriter, /) -> None:
        parts: Sequence[SSAValue] = op.parts
        dim: int | None = op.dim.data
        levels: list[tuple[GraphOp, Tensor]] = []
        while dim is not None and (ops := _alike(parts)):
            levels.append((ops[0], _joined(parts, dim)))
            if isinstance(ops[0], SliceOp):
                if self._are_adjacent(cast(list[SliceOp], ops), dim):
                    forward(op, _replay(levels, rewriter), rewriter)
                return
            dims = {self._dim_before(each, dim) for each in ops}
            dim = dims.pop() if len(dims) == 1 else None
            parts = [_shaped(each)[0] for each in ops]

    def _are_adjacent(self, slices: list[SliceOp], dim: int) -> bool:
        for a, b in pairwise(slices):
            start = list(a.start.data)
            start[dim] += a.type.shape[dim] * a.step.data[dim]
            if a.input is not b.input or a.step != b.step:
                return False
            sizes = zip(_without(a.type.shape, dim), _without(b.type.shape, dim))
            if not all(self.known.same(x, y) for x, y in (*zip(start, b.start.data), *sizes)):
                return False
        return True

    def _dim_before(self, op: GraphOp, dim: int) -> int | None:
        """The dimension along which to join the operands instead."""
        match op:
            case PermuteOp():
                return op.dims.data[dim]
            case BroadcastOp() if dim in op.dims.data:
                before = op.dims.data.index(dim)
                return before if op.source.shape[before] == op.type.shape[dim] else None
            case ReshapeOp():
                shape, outer = op.source.shape, product(op.type.shape[:dim])
                starts = (d for d in range(len(shape)) if shape[d] != 1)
                return next((d for d in starts if self.known.same(product(shape[:d]), outer)), None)
            case PointwiseOp() if not isinstance(op, BoundaryOp):
                return dim
        return None


def _without(shape: Sequence[Expr], dim: int) -> list[Expr]:
    return [*shape[:dim], *shape[dim + 1 :]]


def _shaped(op: GraphOp) -> list[SSAValue]:
    return [operand for operand in op.operands if tensor(operand).rank]


def _alike(parts: Sequence[SSAValue]) -> list[GraphOp] | None:
    """The ops that give the parts, if all are slices or they differ only in one tensor operand."""
    ops = [part.owner for part in parts if isinstance(part.owner, GraphOp)]
    if len(ops) < len(parts) or any(len(set(_shaped(op))) != 1 for op in ops):
        return None
    if all(isinstance(op, SliceOp) for op in ops):
        return ops
    keys = {
        (
            op.name,
            op.type.dtype,
            frozenset(op.properties.items()),
            tuple(tensor(v).dtype if tensor(v).rank else v for v in op.operands),
            tensor(_shaped(op)[0]).rank,
        )
        for op in ops
    }
    return ops if len(keys) == 1 else None


def _joined(parts: Sequence[SSAValue], dim: int) -> Tensor:
    first, length = tensor(parts[0]), total(tensor(part).shape[dim] for part in parts)
    return Tensor(first.dtype, (*first.shape[:dim], length, *first.shape[dim + 1 :]))


def _replay(levels: list[tuple[GraphOp, Tensor]], rewriter: PatternRewriter) -> SSAValue:
    """Applies the first part's ops, from its slice on, to all parts at once."""
    value = levels[-1][0].operands[0]
    for op, type_ in reversed(levels):
        operands = [value if tensor(operand).rank else operand for operand in op.operands]
        if not (isinstance(op, SliceOp) and type_.shape == op.source.shape):
            value = rewriter.insert(op.of(operands, [type_], **op.properties)).results[0]
    return value


@dataclass
class SliceOfCat(RewritePattern):
    known: Simplifier

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: SliceOp, rewriter: PatternRewriter, /) -> None:
        cat = op.input.owner
        if not isinstance(cat, CatOp) or is_seen(op.result):  # it would become a view of a part
            return
        dim, start = cat.dim.data, list(op.start.data)
        reach = (op.type.shape[dim] - 1) * op.step.data[dim]
        for part in cat.parts:
            size = tensor(part).shape[dim]
            if not self.known.proves(at_most(0, start[dim])):
                return
            if self.known.proves(less(start[dim] + reach, size)):
                rewriter.replace(op, SliceOp.of([part], [op.type], start=start, step=op.step))
                return
            start[dim] -= size
