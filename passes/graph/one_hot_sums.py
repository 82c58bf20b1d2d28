"""A sum over a row with at most one value that is not zero is that value.

    %hit = fusion.eq %iota, %target : i1[m, n]      with %target, %g the same along each row
    %x = fusion.where %hit, %g, %zero : f32[m, n]
    %s = fusion.sum %x dims [1] : f32[m]       ->   %s = where(0 <= target < n, g + 0, 0)

The backward pass of a cross entropy has such a sum, and without it needs no reduction.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.common.expr import ONE, ZERO, less
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import (
    ELEMENTWISE_OPS,
    BroadcastOp,
    CastOp,
    ConstantOp,
    GraphOp,
    IotaOp,
    ReshapeOp,
    SizeOp,
    SliceOp,
    SumOp,
    WhereOp,
)
from fuser.dialects.fusion.program import FuncOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.canonicalize import constant_of
from fuser.passes.graph.fold_casts import before_casts
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns


@dataclass(frozen=True)
class OneHotSumsPass(GraphPass):
    """Replace the sum of a one-hot row by its one value."""

    name = "fold-one-hot-sums"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        apply_patterns(func, [TakeTheOneValue(facts)])


@dataclass
class TakeTheOneValue(RewritePattern):
    facts: Facts

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: SumOp, rewriter: PatternRewriter, /) -> None:
        summed, dtypes = before_casts(op.input)
        choice = summed.owner
        if not isinstance(choice, WhereOp) or len(op.dims.data) != 1:
            return
        (dim,), shape = op.dims.data, op.source.shape
        target = _compared_with_position(choice.condition, dim)
        if target is None or constant_of(before_casts(choice.if_false)[0]) != 0:
            return
        if not (_is_uniform(target, dim) and _is_uniform(choice.if_true, dim)):
            return
        if not self.facts.known.proves(less(0, shape[dim])):
            return

        def add(new: GraphOp) -> SSAValue:
            return rewriter.insert(new).results[0]

        def apply(name: str, *operands: SSAValue) -> SSAValue:
            return add(ELEMENTWISE_OPS[name].get(*operands))

        def for_each_row(value: SSAValue) -> SSAValue:
            if not tensor(value).rank:
                return add(BroadcastOp.get(value, op.type.shape, ()))
            first = [*shape[:dim], ONE, *shape[dim + 1 :]]
            column = add(SliceOp.get(value, [ZERO] * len(shape), first, [1] * len(shape)))
            return add(ReshapeOp.get(column, op.type.shape))

        place, zero = for_each_row(target), add(ConstantOp.get(0, op.type.dtype))
        start, end = add(SizeOp.get(ZERO)), add(SizeOp.get(shape[dim]))
        is_inside = apply("bitwise_and", apply("ge", place, start), apply("lt", place, end))
        value = for_each_row(choice.if_true)
        for dtype in dtypes:
            value = add(CastOp.get(value, dtype))
        # Adding zero turns -0.0 into 0.0, as the sum does.
        rewriter.replace(op, WhereOp.get(is_inside, apply("add", value, zero), zero))


def _compared_with_position(condition: SSAValue, dim: int) -> SSAValue | None:
    if isinstance(condition.owner, ELEMENTWISE_OPS["eq"]):
        a, b = condition.owner.operands
        if _is_position(a, dim):
            return b
        if _is_position(b, dim):
            return a
    return None


def _is_position(value: SSAValue, dim: int) -> bool:
    """Whether each element is its own index along `dim`."""
    op, size = value.owner, tensor(value).shape[dim : dim + 1]
    if isinstance(op, BroadcastOp) and dim in op.dims.data:
        inner = op.dims.data.index(dim)
        return (op.source.shape[inner],) == size and _is_position(op.input, inner)
    if isinstance(op, ReshapeOp) and op.source.shape == size == (op.type.numel,):
        return _is_position(op.input, 0)
    return isinstance(op, IotaOp)


def _is_uniform(value: SSAValue, dim: int) -> bool:
    return not tensor(value).rank or dim in tensor(value).expanded
