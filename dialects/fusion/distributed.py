"""Ops that move values among the ranks of a mesh.

`reshard` belongs to the whole program, whose types have global shapes. The collectives belong to
the program that each rank runs. They deal only in a first dimension with one entry for each rank,
and the views around them fuse with other work.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Self

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, prop_def, var_operand_def, var_result_def

from fuser.dialects.common.attributes import CountsAttr, NameAttr
from fuser.dialects.common.base import ClauseOp, require
from fuser.dialects.common.expr import as_expr
from fuser.dialects.common.sharding import PARTIAL_KINDS, Sharding
from fuser.dialects.common.tensor import Shape, Tensor, TensorType, tensor
from fuser.dialects.fusion.ops import IdentityOp
from fuser.dialects.fusion.program import agrees, mesh_around


@irdl_op_definition
class ReshardOp(IdentityOp):
    """Gives its operand under the sharding of the result type."""

    name = "fusion.reshard"

    @classmethod
    def to(cls, value: SSAValue, sharding: Sharding) -> Self:
        return cls.of([value], [replace(tensor(value).logical(), sharding=sharding)])

    def verify_types(self) -> None:
        super().verify_types()
        mesh = mesh_around(self)
        require(mesh and not mesh.is_partitioned, "expected a fusion.mesh without `at`")


class CollectiveOp(ClauseOp):
    """One call to the ranks that differ only along the axes `over`, for any number of tensors.
    All ranks must make the same calls in the same order, so none is pure."""

    TAKES_STACK: ClassVar = False
    GIVES_STACK: ClassVar = False
    """Whether the operands and the results have a first dimension that counts ranks."""
    args = var_operand_def(TensorType)
    over = prop_def(CountsAttr)
    outputs = var_result_def(TensorType)

    @classmethod
    def result_for(cls, operand: Tensor, ranks: int) -> Tensor:
        stack: Shape = (as_expr(ranks),) if cls.GIVES_STACK else ()
        return Tensor(operand.dtype, (*stack, *operand.shape[cls.TAKES_STACK :]))

    @classmethod
    def get(cls, value: SSAValue, over: Sequence[int], ranks: int, **clauses: str) -> Self:
        return cls.of([value], [cls.result_for(tensor(value), ranks)], over=tuple(over), **clauses)

    @property
    def function(self) -> str:
        return self.name.removeprefix("fusion.")

    @property
    def options(self) -> str:
        """The clauses, in the form that a library call has them."""
        kind = {"kind": self.kind.data} if isinstance(self, ReducingOp) else {}
        return json.dumps({"over": self.over.data, **kind})

    def verify_(self) -> None:
        mesh, axes = mesh_around(self), list(self.over.data)
        require(mesh and mesh.is_partitioned, "expected a fusion.mesh with `at`")
        assert mesh is not None
        require(
            axes and axes == sorted(set(axes) & set(range(mesh.rank))),
            f"expected ascending axes of a mesh of rank {mesh.rank}, got {axes}",
        )
        require(len(axes) == 1 or isinstance(self, AllReduceOp), "expected one axis")
        require(len(self.args) == len(self.outputs) > 0, "expected one result for each operand")
        require(len({tensor(arg).dtype for arg in self.args}) == 1, "the dtypes must be equal")
        ranks = mesh.shape.data[axes[0]]
        for operand, result in zip(map(tensor, self.args), map(tensor, self.outputs)):
            require(
                not self.TAKES_STACK or operand.shape[:1] == (as_expr(ranks),),
                f"expected a first dimension of size {ranks}, got {operand.logical()}",
            )
            wanted = self.result_for(operand, ranks)
            require(agrees(wanted, result), f"expected the result {wanted}, got {result}")


class ReducingOp(CollectiveOp):
    LEADING: ClassVar = "kind"
    kind = prop_def(NameAttr)

    def verify_(self) -> None:
        super().verify_()
        kinds = ", ".join(PARTIAL_KINDS)
        require(self.kind.data in PARTIAL_KINDS, f"expected one of {kinds}, got {self.kind.data}")


@irdl_op_definition
class AllReduceOp(ReducingOp):
    """The sum, or the like, of all ranks' operands."""

    name = "fusion.all_reduce"


@irdl_op_definition
class ReduceScatterOp(ReducingOp):
    """On rank `r`, the sum, or the like, of entry `r` of all ranks' operands."""

    name = "fusion.reduce_scatter"
    TAKES_STACK: ClassVar = True


@irdl_op_definition
class AllGatherOp(CollectiveOp):
    """Entry `i` is the operand of rank `i`."""

    name = "fusion.all_gather"
    GIVES_STACK: ClassVar = True


@irdl_op_definition
class AllToAllOp(CollectiveOp):
    """On rank `r`, entry `i` is entry `r` of the operand of rank `i`."""

    name = "fusion.all_to_all"
    TAKES_STACK: ClassVar = True
    GIVES_STACK: ClassVar = True
