"""Products whose left factor is computed from other products, and never stored.

    %s = fusion.scores %q, %k : f32[m, n]
    %t = fusion.tanh %s : f32[m, n]
    %o, %top, %total = fusion.attend %t, %v : bf16[m, e], f32[m], f32[m]

Attention is one such *chain*, and each of its gradients is another. The ops between the two ends
are ordinary ones, which each kernel that needs them computes again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Self

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
)

from fuser.dialects.common.attributes import CountsAttr
from fuser.dialects.common.base import require
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import at_most
from fuser.dialects.common.tensor import Shape, Tensor, TensorType, tensor
from fuser.dialects.fusion.ops import GraphOp, Requirement, same_sizes

CHAIN_DTYPES = DType.bf16, DType.f16


class TensorCoreOp(GraphOp):
    """A product that stays one through segmentation."""

    @property
    def factors(self) -> Sequence[SSAValue]:
        """The operands that a kernel must find in memory."""
        raise NotImplementedError

    def _verify_ranks(self) -> None:
        ranks = {tensor(operand).rank for operand in self.operands}
        require(len(ranks) == 1 and min(ranks) >= 2, "expected one rank, which is at least 2")
        dtypes = {tensor(factor).dtype for factor in self.factors}
        require(len(dtypes) == 1 and dtypes <= set(CHAIN_DTYPES), "expected bf16 or f16 factors")


@irdl_op_definition
class ScoresOp(TensorCoreOp):
    """`[..., m, d]` times the transpose of `[..., n, d]`, summed in f32 and not rounded."""

    name = "fusion.scores"
    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)
    result = result_def(TensorType)

    @classmethod
    def get(cls, lhs: SSAValue, rhs: SSAValue) -> Self:
        shape = (*tensor(lhs).shape[:-1], tensor(rhs).shape[-2])
        return cls.of([lhs, rhs], [Tensor(DType.f32, shape)])

    @property
    def factors(self) -> Sequence[SSAValue]:
        return self.operands

    def verify_types(self) -> None:
        self._verify_ranks()
        self._expect(DType.f32, tensor(self.lhs).rank)

    def requirements(self) -> Iterator[Requirement]:
        (*batch, m, d), rhs = tensor(self.lhs).shape, tensor(self.rhs).shape
        yield from same_sizes((*batch, rhs[-2], d), rhs, "the factors")
        yield from same_sizes((*batch, m, rhs[-2]), self.type.shape, "the product and its type")


class WeightedSumOp(TensorCoreOp):
    """`[..., m, n]` weights times `[..., n, e]` values. The weights are rounded to the dtype of the
    values, and so is the sum."""

    weights = operand_def(TensorType)
    values = operand_def(TensorType)
    result = result_def(TensorType)

    @property
    def factors(self) -> Sequence[SSAValue]:
        return [self.values]

    @staticmethod
    def type_for(weights: SSAValue, values: SSAValue) -> Tensor:
        return Tensor(tensor(values).dtype, (*tensor(weights).shape[:-1], tensor(values).shape[-1]))

    def verify_types(self) -> None:
        self._verify_ranks()
        values = tensor(self.values)
        require(tensor(self.weights).dtype is DType.f32, "the weights must be f32")
        is_alike = self.type.dtype is values.dtype and self.type.rank == values.rank
        require(is_alike, "the sum has the dtype and the rank of the values")

    def requirements(self) -> Iterator[Requirement]:
        (*batch, m, n), values = tensor(self.weights).shape, tensor(self.values).shape
        yield from same_sizes((*batch, n), values, "the weights and the values")
        yield from same_sizes((*batch, m, values[-1]), self.type.shape, "the sum and its type")
        yield Requirement(at_most(1, n), "there are no values to sum")


@irdl_op_definition
class ChainOp(WeightedSumOp):
    name = "fusion.chain"

    @classmethod
    def get(cls, weights: SSAValue, values: SSAValue) -> Self:
        return cls.of([weights, values], [cls.type_for(weights, values)])


@irdl_op_definition
class AttendOp(WeightedSumOp):
    """Takes the softmax of each row of the weights first, and multiplies it by `dropout`.

    `top` is a row's maximum and `total` its sum of `exp(weight - top)`. Both are 0 for a row that
    is all minus infinity. Its result is then NaN, or 0 if the op is `safe`.
    """

    name = "fusion.attend"
    weights = operand_def(TensorType)
    values = operand_def(TensorType)
    dropout = opt_operand_def(TensorType)
    safe = opt_prop_def(UnitAttr)
    result = result_def(TensorType)
    top = result_def(TensorType)
    total = result_def(TensorType)

    @classmethod
    def get(
        cls, scores: SSAValue, values: SSAValue, dropout: SSAValue | None, is_safe: bool
    ) -> Self:
        row = Tensor(DType.f32, tensor(scores).shape[:-1])
        operands = [scores, values, *filter(None, [dropout])]
        return cls.of(operands, [cls.type_for(scores, values), row, row], safe=is_safe)

    def verify_types(self) -> None:
        super().verify_types()
        require(not self.dropout or tensor(self.dropout).dtype is DType.f32, "dropout must be f32")
        for row in map(tensor, (self.top, self.total)):
            is_row = row.dtype is DType.f32 and row.rank == self.type.rank - 1
            require(is_row, "the maximum and the total are one f32 for each row")

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        for other in filter(None, (self.dropout, self.top, self.total)):
            yield from same_sizes(tensor(self.weights).shape, tensor(other).shape, "sizes")


@irdl_op_definition
class BlockMaskOp(GraphOp):
    """`mask` within the partial blocks, true within the full ones, and false elsewhere.

    The last two dimensions are cut into blocks of the size `block`. For each row of blocks, `count`
    says how many of its `indices` name a partial one, and the next two do so for the full ones. If
    the op is `transposed`, the lists are for columns of blocks. No block may be listed twice.
    """

    name = "fusion.block_mask"
    mask = operand_def(TensorType)
    count = operand_def(TensorType)
    indices = operand_def(TensorType)
    full_count = operand_def(TensorType)
    full_indices = operand_def(TensorType)
    block = prop_def(CountsAttr)
    transposed = opt_prop_def(UnitAttr)
    result = result_def(TensorType)

    def oriented(self, shape: Shape) -> Shape:
        """With the last two entries in the order of the lists."""
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape

    def verify_types(self) -> None:
        mask = tensor(self.mask)
        require(mask.dtype is DType.i1 and mask.rank >= 2, "expected an i1 mask of rank 2 or more")
        require(len(self.block.data) == 2 and all(self.block.data), "a block has two sizes")
        for operand, rank in zip(map(tensor, self.operands[1:]), (mask.rank - 1, mask.rank) * 2):
            require(operand.dtype is DType.i32 and operand.rank == rank, "the lists do not fit")
        self._expect(DType.i1, mask.rank)

    def requirements(self) -> Iterator[Requirement]:
        shape, lists = self.type.shape, tensor(self.indices).shape
        yield from same_sizes(tensor(self.mask).shape, shape, "the mask and the result")
        yield from same_sizes(shape[:-2], lists, "the mask and the lists")
        for other in self.operands[1:]:
            yield from same_sizes(lists, tensor(other).shape, "the lists")
        covered = lists[-2] * self.block.data[bool(self.transposed)]
        yield Requirement(at_most(self.oriented(shape)[-2], covered), "there are too few lists")
