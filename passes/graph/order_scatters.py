"""Makes the last of a scatter's elements with equal indices the one that stays.

    %y = fusion.scatter %x, %u, %index dims [0]
    ->  %last = for each element of %y, the greatest position in %u that goes there, or else -1
        %y = where(%last >= 0, gather(%u, %last), %x)

That result has equal bits on every run, and fuses with what reads it. A scatter that leaves most of
its destination alone stays one, but the elements that collide all take the value of the last.

Finding the last would slow down two kinds of scatter, so they keep any one element: those that
update an input in place, and those of many short slices into a dimension too long for bins.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ZERO, less
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.accumulation import ScatterReduceOp
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.ops import CopyOp, ViewOp
from fuser.dialects.fusion.program import AliasOp, FuncOp
from fuser.dialects.fusion.values import Body, Value, where
from fuser.dialects.fusion.writes import ScatterOp, WriteOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns, replace_by_body
from fuser.passes.graph.scatter_sizes import ScatterSizes, checked_index, reduce_where


@dataclass(frozen=True)
class OrderScattersPass(GraphPass):
    """Give a scatter with repeated indices the same result on every run."""

    name = "order-scatters"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        updated = {op.target for op in func.block.ops if isinstance(op, UpdateOp)}
        scatters = (op for op in func.block.ops if isinstance(op, ScatterOp))
        if open_ := {op for op in scatters if _memory_of(op.destination) not in updated}:
            apply_patterns(func, [KeepTheLast(open_, facts)])


def _memory_of(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, ViewOp | AliasOp | CopyOp | WriteOp):
        value = value.owner.operands[0]
    return value


@dataclass
class KeepTheLast(RewritePattern):
    scatters: set[ScatterOp]
    facts: Facts

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ScatterOp, rewriter: PatternRewriter, /) -> None:
        if op not in self.scatters or op.view or op.by or not op.dims.data:
            return
        update, (dim, *others) = tensor(op.update), op.dims.data
        may_differ = update.shape[dim] != 1 and dim not in update.expanded
        if update.is_empty or not may_differ or any(update.shape[each] != 1 for each in others):
            return
        scatter = _Scatter(op, self.facts)
        if (result := scatter.ordered()) is None:
            scatter.body.block.drop_all_references()
        else:
            replace_by_body(op, scatter.body, [result.ssa], rewriter)


class _Scatter:
    """The indices vary along the first of the scattered dimensions. In the *key*, which has that
    dimension in place of them all, they are one number."""

    def __init__(self, op: ScatterOp, facts: Facts) -> None:
        self.body, self._facts, self._dims = Body(), facts, op.dims.data
        self._dim = dim = self._dims[0]
        self._target, self._update, *self._indices = (
            Value(self.body, value, tensor(value).dtype) for value in op.operands
        )
        shape = self._target.shape
        key, *others = (checked_index(i, dim, shape[d]) for d, i in zip(self._dims, self._indices))
        for other, index in zip(self._dims[1:], others):
            key = key * shape[other] + index
        self._key = key
        self._sizes = ScatterSizes(self._update, key, dim, self._target.count(self._dims), facts)

    def ordered(self) -> Value | None:
        sizes, dim, key = self._sizes, self._dim, self._key
        if not self._facts.holds(less(sizes.count, 2**31)):
            return None
        positions = key.positions(dim).to(DType.i32).expand(key.shape)
        if sizes.has_few_indices():
            return self._scatter_from(reduce_where("max", positions, key, key, dim))
        if sizes.has_short_slices() and not sizes.fits_bins(DType.i32):
            return None
        none = self.body.value(-1, DType.i32).expand(key.with_size(dim, sizes.size))
        last = self.body.add(ScatterReduceOp.get("max", none.ssa, positions.ssa, key.ssa, dim))
        return self._scatter_from(last.gather(dim, key)) if sizes.is_sparse() else self._pull(last)

    def _scatter_from(self, positions: Value) -> Value:
        update = self._update.gather(self._dim, positions.expand(self._update.shape))
        indices = [index.ssa for index in self._indices]
        return self.body.add(ScatterOp.get(self._target.ssa, update.ssa, indices, self._dims))

    def _pull(self, last: Value) -> Value:
        """Each element of the result fetches its value."""
        last = last.expand(self._update.with_size(self._dim, self._sizes.size))
        pulled = self._update.gather(self._dim, last.maximum(0))
        return where(self._as_target(last, -1) >= 0, self._as_target(pulled, 0), self._target)

    def _as_target(self, x: Value, fill: int) -> Value:
        """Splits the key's dimension, and pads those in which the update may be smaller."""
        shape, dims = self._target.shape, self._dims
        kept = [dim for dim in range(x.rank) if dim not in dims[1:]]
        order = [each for dim in kept for each in (dims if dim == self._dim else [dim])]
        x = x.reshape([(shape if dim in dims else x.shape)[dim] for dim in order])
        x = x.permute([order.index(dim) for dim in range(x.rank)])
        return x if x.shape == shape else x.pad([ZERO] * x.rank, shape, fill)
