"""Adds ops to the body of a kernel, in front of the one that they replace."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.dtypes import DType, Number
from fuser.dialects.common.locations import inherit
from fuser.dialects.fusion.ops import ELEMENTWISE_OPS, ConstantOp, WhereOp


@dataclass(frozen=True)
class Before:
    op: Operation

    def add(self, new: Operation) -> SSAValue:
        Rewriter.insert_op(inherit(new, self.op), InsertPoint.before(self.op))
        return new.results[0]

    def constant(self, number: Number, dtype: DType = DType.f32) -> SSAValue:
        return self.add(ConstantOp.get(number, dtype))

    def apply(self, name: str, *operands: SSAValue) -> SSAValue:
        return self.add(ELEMENTWISE_OPS[name].get(*operands))

    def where(self, *operands: SSAValue) -> SSAValue:
        return self.add(WhereOp.get(*operands))
