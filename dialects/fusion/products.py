"""The matrix product that a kernel computes itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Self

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    result_def,
    traits_def,
)
from xdsl.traits import HasParent

from fuser.dialects.common.base import ClauseOp, require
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import equal
from fuser.dialects.common.tensor import Tensor, TensorType, tensor
from fuser.dialects.fusion.ops import GraphOp, Requirement


def can_multiply(a: DType, b: DType) -> bool:
    """The kinds of 8-bit floats may be mixed."""
    return a.widened is b.widened is DType.f32 and (a is b or a.itemsize == b.itemsize == 1)


@irdl_op_definition
class ContractOp(GraphOp):
    """`[..., m, k]` times `[..., k, n]`, summed in f32 and not rounded. Unless they are `precise`,
    products of 8-bit floats may be summed with fewer bits, as tensor cores do. Those also round
    factors of f32 to tf32.

    With `ends`, it is grouped as torch's `_grouped_mm` is. They cut the rows of `[m, k]` into runs,
    each of which takes one matrix of `[g, k, n]`. Or they cut the sum over `[m, k]` and `[k, n]`,
    and each run gives one matrix of `[g, m, n]`. What lies past the last end counts as zero.
    """

    name = "fusion.contract"
    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)
    ends = opt_operand_def(TensorType)
    precise = opt_prop_def(UnitAttr)
    result = result_def(TensorType)

    @classmethod
    def get(
        cls, lhs: SSAValue, rhs: SSAValue, ends: SSAValue | None = None, precise: bool = False
    ) -> Self:
        stack = tensor(ends).shape if ends and tensor(rhs).rank == 2 else ()
        shape = (*stack, *tensor(lhs).shape[:-1], tensor(rhs).shape[-1])
        return cls.of(
            [lhs, rhs, *filter(None, [ends])], [Tensor(DType.f32, shape)], precise=precise
        )

    def verify_types(self) -> None:
        lhs, rhs = tensor(self.lhs), tensor(self.rhs)
        if self.ends:
            ends = tensor(self.ends)
            require((ends.dtype, ends.rank) == (DType.i32, 1), "expected the ends as i32 of rank 1")
            require(lhs.rank == 2 <= rhs.rank <= 3, "expected a matrix, and a matrix or a stack")
        else:
            require(lhs.rank == rhs.rank >= 2, "expected operands of one rank, which is at least 2")
        is_pair = can_multiply(lhs.dtype, rhs.dtype)
        require(is_pair, "expected floats of one dtype, and at most 32 bits")
        self._expect(DType.f32, lhs.rank + (bool(self.ends) and rhs.rank == 2))

    def requirements(self) -> Iterator[Requirement]:
        (*batch, m, k), (*other, depth, n) = tensor(self.lhs).shape, tensor(self.rhs).shape
        groups = list(tensor(self.ends).shape) if self.ends else batch
        stack = groups if self.ends and not other else batch
        for what, left, right in (
            ("the contracted sizes", [k], [depth]),
            ("the batch sizes", groups, other),
            ("the product's and the declared sizes", [*stack, m, n], self.type.shape),
        ):
            for a, b in zip(left, right):
                if a != b:
                    yield Requirement(equal(a, b), f"{what} {a} and {b} differ")


@irdl_op_definition
class AllowTf32Op(ClauseOp):
    """Says that the library's products of f32 may be generated with factors rounded to tf32."""

    name = "fusion.allow_tf32"
    traits = traits_def(HasParent(ModuleOp))
