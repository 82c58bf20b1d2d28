"""The ops of a chain in an ATen graph. Each stands for its namesake in the `fusion` dialect."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fuser.dialects.common import tensor as ir
from fuser.dialects.common.dtypes import DType
from fuser.dialects.fusion.attention import AttendOp, BlockMaskOp, ChainOp, ScoresOp
from fuser.dialects.fusion.values import Value
from fuser.frontend.torch_backend.aten.random import define_op
from fuser.frontend.torch_backend.aten.rules import Result, rule
from fuser.frontend.torch_backend.graphs.nodes import hint
from fuser.passes.chains import worth
from fuser.runtime.common.devices import device_spec_for
from fuser.runtime.library import chains

LOG2_E = math.log2(math.e)
NARROW = torch.bfloat16, torch.float16


def objection(factors: Sequence[Tensor], head_sizes: Sequence[int], matmul: str) -> str | None:
    """Why no chain can take these factors. The last head size is that of the values."""
    if matmul == "library":
        return 'the option matmul is "library"'
    if len({x.dtype for x in factors}) > 1 or factors[0].dtype not in NARROW:
        return "it needs bfloat16 or float16"
    if not all(hint(size) for x in factors for size in x.shape):
        return "a size is 0, or depends on data"
    *inner, columns = map(hint, head_sizes)
    return worth.objection(inner, columns, device_spec_for(factors[0].device))


def row_sums(weights: Tensor, width: int) -> Tensor:
    """As a chain with ones, so that the weights are not stored. With the `width` of another chain,
    it shares that one's kernel. Only bfloat16 has the range for any weights."""
    ones = torch.ones(weights.shape[-1], width, dtype=torch.bfloat16, device=weights.device)
    sums: Tensor = torch.ops.fuser.chain(weights, ones.expand(*weights.shape[:-2], -1, -1))
    return sums[..., :1].float()


def _sum_like(weights: Tensor, values: Tensor) -> Tensor:
    return values.new_empty((*weights.shape[:-1], values.shape[-1]))


def _attended_like(scores: Tensor, values: Tensor, *_: object) -> tuple[Tensor, ...]:
    return _sum_like(scores, values), *(scores.new_empty(scores.shape[:-1]) for _ in range(2))


define_op(
    "scores(Tensor lhs, Tensor rhs) -> Tensor",
    chains.scores,
    lambda lhs, rhs: lhs.new_empty((*lhs.shape[:-1], rhs.shape[-2]), dtype=torch.float32),
)
define_op("chain(Tensor weights, Tensor values) -> Tensor", chains.chain, _sum_like)
define_op(
    "attend(Tensor scores, Tensor values, Tensor? dropout, bool safe) -> (Tensor, Tensor, Tensor)",
    chains.attend,
    _attended_like,
)
define_op(
    "block_mask(Tensor mask, Tensor[] lists, int[] block, bool transposed) -> Tensor",
    chains.block_mask,
    lambda mask, *_: mask.new_empty(mask.shape),
)


@rule("fuser::scores")
def _scores(out: Result, lhs: Value, rhs: Value) -> Value:
    return out.body.add(ScoresOp.get(lhs.rounded().ssa, rhs.rounded().ssa))


@rule("fuser::chain")
def _chain(out: Result, weights: Value, values: Value) -> Value:
    return out.body.add(ChainOp.get(weights.held_as(DType.f32), values.rounded().ssa))


@rule("fuser::attend")
def _attend(
    out: Result, scores: Value, values: Value, dropout: Value | None, is_safe: bool
) -> list[Value | None]:
    factor = dropout.held_as(DType.f32) if dropout else None
    op = AttendOp.get(scores.held_as(DType.f32), values.rounded().ssa, factor, is_safe)
    out.body.add(op)
    return [Value(out.body, result, ir.tensor(result).dtype) for result in op.results]


@rule("fuser::block_mask")
def _block_mask(
    out: Result, mask: Value, lists: Sequence[Value], block: Sequence[int], is_transposed: bool
) -> Value:
    operands, result = [each.ssa for each in (mask, *lists)], ir.Tensor(DType.i1, mask.shape)
    return out.body.add(BlockMaskOp.of(operands, [result], block=block, transposed=is_transposed))
