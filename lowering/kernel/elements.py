"""Lowers the ops that need neither memory nor other threads, for one element."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import CastOp, ConstantOp, ElementwiseOp, WhereOp
from fuser.dialects.sched.body import HoldsOp, IndexOp, MaskedOp
from fuser.dialects.sched.nest import Piece
from fuser.dialects.sched.schedule import ScheduleOp
from fuser.lowering.emit import arithmetic
from fuser.lowering.emit.arithmetic import Arithmetic
from fuser.lowering.kernel.context import KernelContext


def value_of(
    context: KernelContext, piece: Piece, op: Operation, args: Sequence[SSAValue]
) -> SSAValue:
    out = context.out
    match op:
        case ConstantOp():
            return arithmetic.constant(out, op.number, op.type.dtype)
        case IndexOp():
            return out.wide_integer(context.in_loops(piece, op.value.data))
        case HoldsOp():
            return mask_of(context, piece, op) or arithmetic.constant(out, True, DType.i1)
        case CastOp():
            return arithmetic.cast(out, args[0], tensor(op.input).dtype, op.type.dtype)
        case WhereOp():
            return arithmetic.select(out, *args)
    assert isinstance(op, ElementwiseOp)
    # A product with two uses is rounded for both, or `x*s - max(x*s)` could be far from 0.
    uses = sum(not isinstance(use.operation, ScheduleOp) for use in op.result.uses)
    dtype = tensor(op.operands[-1]).dtype
    m = Arithmetic(out, dtype, op in context.approximable, may_contract=uses == 1)
    if op.ROW.name == "erf" and all(_adds_one(use.operation) for use in op.result.uses):
        return m.erf_beside_one(*args)
    return m.apply(op.ROW.name, *args)


def takes_any_operands(op: Operation) -> bool:
    """Whether it may run beyond the end of an axis. A division of integers may not."""
    if isinstance(op, ElementwiseOp):
        return op.ROW.name not in ("div", "fmod", "remainder") or op.type.dtype.is_float
    return isinstance(op, ConstantOp | IndexOp | HoldsOp | CastOp | WhereOp)


def _adds_one(op: Operation) -> bool:
    is_sum = isinstance(op, ElementwiseOp) and op.ROW.name == "add"
    return is_sum and any(
        isinstance(v.owner, ConstantOp) and v.owner.number == 1 for v in op.operands
    )


def mask_of(context: KernelContext, piece: Piece, op: MaskedOp) -> SSAValue | None:
    in_loops = partial(context.in_loops, piece)
    return context.out.test(condition.map(in_loops) for condition in op.conditions)
