"""Writes a product as a sum of a multiply, which any card can run.

Only `fuse-products`, which knows what tensor cores can take, puts a product into a segment.
"""

from __future__ import annotations

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import (
    ELEMENTWISE_OPS,
    BroadcastOp,
    CastOp,
    CopyOp,
    GraphOp,
    IdentityOp,
    SumOp,
    ViewOp,
)
from fuser.dialects.fusion.products import ContractOp
from fuser.passes.graph.fold_casts import is_lossless


class ExpandContraction(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ContractOp, rewriter: PatternRewriter, /) -> None:
        if op.ends:
            raise PassFailedException("only a segment can hold a grouped product; use grouped_mm")
        _let_be_stored(op.lhs, rewriter)
        *batch, row, summed, column = range(op.type.rank + 1)
        shape = (*tensor(op.lhs).shape, op.type.shape[-1])
        places = [*batch, row, summed], [*batch, summed, column]
        wide = [
            BroadcastOp.get(_widened(factor, rewriter), shape, dims)
            for factor, dims in zip(op.operands, places)
        ]
        terms = ELEMENTWISE_OPS["mul"].get(*(each.result for each in wide))
        total = SumOp.of([terms.result], [op.type], dims=[summed])
        rewriter.replace(op, [*wide, terms, total])


def _let_be_stored(rows: SSAValue, rewriter: PatternRewriter) -> None:
    """Inside the sum, the rows would be computed again for each column. A copy makes them a
    kernel of their own, which segmentation merges only if that is cheap."""
    while isinstance(rows.owner, ViewOp):
        rows = rows.owner.input
    if isinstance(rows.owner, GraphOp) and not isinstance(rows.owner, IdentityOp):
        copy = rewriter.insert(inherit(CopyOp.get(rows), rows.owner), InsertPoint.after(rows.owner))
        rows.replace_uses_with_if(
            copy.result,
            lambda use: isinstance(use.operation, GraphOp) and use.operation is not copy,
        )


def _widened(value: SSAValue, rewriter: PatternRewriter) -> SSAValue:
    """Casts before the views, where integer weights can skip their cast to 16 bits."""
    op = value.owner
    if isinstance(op, ViewOp):
        source, result = _widened(op.input, rewriter), op.type.logical(DType.f32)
        return rewriter.insert(op.of([source], [result], **op.properties)).result
    if isinstance(op, CastOp) and is_lossless(tensor(op.input).dtype, op.type.dtype):
        value = op.input
    if tensor(value).dtype is DType.f32:
        return value
    return rewriter.insert(CastOp.get(value, DType.f32)).result
