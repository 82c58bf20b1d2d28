"""The matrix product that a kernel computes itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Self

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, result_def

from fuser.dialects.common.base import require
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import equal
from fuser.dialects.common.tensor import Tensor, TensorType, tensor
from fuser.dialects.fusion.ops import GraphOp, Requirement


@irdl_op_definition
class ContractOp(GraphOp):
    """`[..., m, k]` times `[..., k, n]`, summed in f32 and not rounded. Products of 8-bit floats
    may be summed with fewer bits, as tensor cores do."""

    name = "fusion.contract"
    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)
    result = result_def(TensorType)

    @classmethod
    def get(cls, lhs: SSAValue, rhs: SSAValue) -> Self:
        shape = (*tensor(lhs).shape[:-1], tensor(rhs).shape[-1])
        return cls.of([lhs, rhs], [Tensor(DType.f32, shape)])

    def verify_types(self) -> None:
        lhs, rhs = tensor(self.lhs), tensor(self.rhs)
        require(lhs.rank == rhs.rank >= 2, "expected operands of one rank, which is at least 2")
        is_float = lhs.dtype is rhs.dtype and lhs.dtype.widened is DType.f32
        require(is_float, "expected floats of one dtype, and at most 32 bits")
        self._expect(DType.f32, lhs.rank)

    def requirements(self) -> Iterator[Requirement]:
        (*batch, m, k), (*other, depth, n) = tensor(self.lhs).shape, tensor(self.rhs).shape
        for what, left, right in (
            ("the contracted sizes", [k], [depth]),
            ("the batch sizes", batch, other),
            ("the product's and the declared sizes", [*batch, m, n], self.type.shape),
        ):
            for a, b in zip(left, right):
                if a != b:
                    yield Requirement(equal(a, b), f"{what} {a} and {b} differ")
