"""The ways in which an op can run along one axis of a mesh. Any op can run replicated."""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, equal, product
from fuser.dialects.common.sharding import REPLICATED, Partial, Placement, Split
from fuser.dialects.common.tensor import Shape, tensor
from fuser.dialects.fusion import ops
from fuser.passes.analysis.index_maps import reshape_groups
from fuser.passes.graph.canonicalize import constant_of
from fuser.passes.sharding.labels import Labels, Row, labels_of
from fuser.passes.sharding.mesh import Mesh

_ADDITIVE = ("sum", "mean")
# For each op, the reductions that it commutes with if all its operands are partial results.
_COMMUTING = {
    **dict.fromkeys(("add", "sub", "neg", "sum"), _ADDITIVE),
    **dict.fromkeys(("maximum", "max"), ("max",)),
    **dict.fromkeys(("minimum", "min"), ("min",)),
    "prod": ("prod",),
}


class Strategy(NamedTuple):
    operands: tuple[Placement, ...]
    results: tuple[Placement, ...]

    @classmethod
    def uniform(cls, op: Operation, placement: Placement) -> Strategy:
        return cls((placement,) * len(op.operands), (placement,) * len(op.results))


class Rules:
    def __init__(self, mesh: Mesh, axis: int) -> None:
        self._mesh, self._axis = mesh, axis
        self._labels = cache(lambda op: labels_of(op, mesh.facts))
        self.keeping = cache(self._keeping)

    def _keeping(self, op: Operation, position: int, placement: Placement) -> Strategy | None:
        """The way to run `op` that takes one operand as it is, if there is one."""
        if isinstance(placement, Partial):
            return _carrying(op, position, placement)
        if not isinstance(placement, Split):
            return Strategy.uniform(op, REPLICATED)
        source = tensor(op.operands[position])
        if not self._mesh.is_even(source.shape[placement.dim], placement, self._axis):
            return None
        if isinstance(op, ops.ReshapeOp):
            result = self._reshaped(placement, source.shape, op.type.shape)
            return Strategy((placement,), (result,)) if result else None
        if isinstance(op, ops.SliceOp | ops.CatOp):
            return self._in_blocks(op, placement, source.shape)
        labels = self._labels(op)
        return labels and _by_label(labels, labels.operands[position], placement)

    def yielding(self, op: Operation, split: Split) -> Strategy | None:
        """The way to run `op` that gives its first result split so, if there is one."""
        if isinstance(op, ops.ReshapeOp):
            operand = self._reshaped(split, op.type.shape, op.source.shape)
            return Strategy((operand,), (split,)) if operand else None
        if isinstance(op, ops.SliceOp | ops.CatOp):
            return self._in_blocks(op, split, op.type.shape)
        labels = self._labels(op)
        return labels and _by_label(labels, labels.results[0], split)

    def permits(self, op: Operation, strategy: Strategy) -> bool:
        found = [self.keeping(op, *pair) for pair in enumerate(strategy.operands)]
        found += [self.yielding(op, r) for r in strategy.results[:1] if isinstance(r, Split)]
        return strategy in (Strategy.uniform(op, REPLICATED), *found)

    def _reshaped(self, split: Split, before: Shape, after: Shape) -> Split | None:
        """A split survives if its place in the row-major order lies within one dimension."""
        for sources, targets in reshape_groups(before, after, self._mesh.facts.known):
            if split.dim in sources:
                outer = split.blocks * product(before[dim] for dim in sources if dim < split.dim)
                for dim in targets:
                    skipped = product(after[other] for other in targets if other < dim)
                    blocks = self._mesh.quotient(outer, skipped)
                    if blocks is None or self._mesh.facts.estimate(blocks) == 0:
                        break
                    if self._mesh.is_even(after[dim], Split(dim, blocks), self._axis):
                        return Split(dim, blocks)
        return None

    def _in_blocks(self, op: ops.SliceOp | ops.CatOp, split: Split, of: Shape) -> Strategy | None:
        """A slice or a cat along a split dimension keeps the split if it takes whole blocks."""
        dim, mesh = split.dim, self._mesh
        if isinstance(op, ops.CatOp) and dim != op.dim.data:
            return Strategy.uniform(op, split)
        block: Expr = of[dim] // split.blocks
        if isinstance(op, ops.SliceOp) and (
            op.step.data[dim] != 1 or mesh.quotient(op.start.data[dim], block) is None
        ):
            return None
        splits: list[Placement] = []
        for size in (tensor(value).shape[dim] for value in (*op.operands, op.result)):
            is_alike = mesh.facts.holds(equal(size, of[dim]))
            blocks = split.blocks if is_alike else mesh.quotient(size, block)
            if blocks is None or mesh.facts.estimate(blocks) == 0:
                return None
            splits.append(Split(dim, blocks))
        return Strategy(tuple(splits[:-1]), tuple(splits[-1:]))


def _by_label(labels: Labels, row: Row, split: Split) -> Strategy | None:
    label: Hashable = row[split.dim]
    if label is None:
        return None

    def place(row: Row, otherwise: Placement) -> Placement:
        return Split(row.index(label), split.blocks) if label in row else otherwise

    # The ranks of a Welford exchange their moments at once.
    is_partial = label not in labels.results[0] and labels.reduction != "welford"
    combined = Partial(labels.reduction) if is_partial and labels.reduction else REPLICATED
    operands = (
        place(row, combined if position in labels.addends else REPLICATED)
        for position, row in enumerate(labels.operands)
    )
    return Strategy(tuple(operands), tuple(place(row, combined) for row in labels.results))


def _carrying(op: Operation, position: int, partial: Partial) -> Strategy | None:
    """A partial result waits for its collective only through ops that commute with it. A product
    with a tensor does not: `(a + b) * inf` need not be `a*inf + b*inf`."""
    match op:
        case ops.BroadcastOp():
            commutes = op.source.numel == op.type.numel
        case ops.ViewOp() | ops.IdentityOp():
            commutes = True
        case ops.CastOp():
            source, target = tensor(op.input).dtype, op.type.dtype
            commutes = source.is_float and target.is_float and source.itemsize < target.itemsize
        case ops.ElementwiseOp() if op.ROW.name in ("mul", "div"):
            is_scaled = op.type.dtype.is_float and (position == 0 or op.ROW.name == "mul")
            if is_scaled and partial.kind in _ADDITIVE and _is_scale(op.operands[1 - position]):
                factors = (REPLICATED, partial) if position else (partial, REPLICATED)
                return Strategy(factors, (partial,))
            commutes = False
        case ops.ElementwiseOp() | ops.ReductionOp():
            kinds = _COMMUTING.get(op.name.removeprefix("fusion."), ())
            commutes = partial.kind in kinds and op.type.dtype is not DType.i1
        case _:
            commutes = False
    return Strategy.uniform(op, partial) if commutes else None


def _is_scale(value: SSAValue) -> bool:
    """Whether it is a constant that is finite and not zero."""
    while isinstance(value.owner, ops.BroadcastOp):
        value = value.owner.input
    number = constant_of(value)
    return isinstance(number, float) and math.isfinite(number) and number != 0
