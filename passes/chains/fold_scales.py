"""Writes each constant scale as `x * c`, and moves it towards the end of a chain."""

from __future__ import annotations

import math

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.attributes import NumberAttr
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import WhereOp
from fuser.dialects.sched.body import ContractOp, LoadOp
from fuser.dialects.sched.chain_ops import SoftmaxOp
from fuser.dialects.sched.chains import name_of, number_of
from fuser.dialects.sched.dataflow import producer
from fuser.passes.chains.rewriting import Before
from fuser.passes.chains.worth import MODERATE


def folded_scale(op: Operation) -> SSAValue | None:
    if tensor(op.results[0]).dtype is not DType.f32:
        return None
    out, name = Before(op), name_of(op)
    if isinstance(op, WhereOp):
        return _past_mask(out, op.condition, op.if_true, op.if_false)
    if name == "add":
        return _with_added_mask(out, *op.operands) or _with_added_mask(out, *op.operands[::-1])
    if name not in ("mul", "div"):
        return None
    (x, a), (y, b) = map(_unscaled, op.operands)
    if scale := _scale_of(y):
        return _scaled(out, x, a * scale * b if name == "mul" else a / (scale * b))
    if name == "mul" and (scale := _scale_of(x)):
        return _scaled(out, y, scale * a * b)
    return _scaled(out, out.apply("mul", x, y), a * b) if name == "mul" and a * b != 1 else None


def _past_mask(out: Before, condition: SSAValue, *branches: SSAValue) -> SSAValue | None:
    """A scale changes neither 0 nor minus infinity."""
    for taken, other in (branches, branches[::-1]):
        base, scale = _unscaled(taken)
        if number_of(other) in (0, -math.inf) and scale != 1:
            plain = (base if each is taken else each for each in branches)
            return _scaled(out, out.where(condition, *plain), scale)
    return None


def _with_added_mask(out: Before, x: SSAValue, mask: SSAValue) -> SSAValue | None:
    """To add 0 or minus infinity is to choose between `x` and the latter."""
    choice = mask.owner
    if not isinstance(choice, WhereOp) or {*map(number_of, choice.operands[1:])} != {0, -math.inf}:
        return None
    base, scale = _unscaled(x)
    branches = (base if number_of(each) == 0 else each for each in choice.operands[1:])
    return _scaled(out, out.where(choice.condition, *branches), scale)


def scale_in_softmax(op: SoftmaxOp) -> None:
    if _is_moderate(op.scores):
        op.operands[0], scale = _unscaled(op.scores)
        op.scale = NumberAttr.of(scale)


def scale_the_sum(op: ContractOp) -> None:
    """Not for f16, in whose narrow range the unscaled weights may not fit."""
    rounding = producer(op.operands[0])
    base, scale = _unscaled(rounding.operands[0])
    is_own = op.operands[0].has_one_use() and tensor(op.operands[0]).dtype is DType.bf16
    if scale != 1 and is_own and op.next_op:
        rounding.operands[0] = base
        scaled = _scaled(Before(op.next_op), op.result, scale)
        op.result.replace_uses_with_if(scaled, lambda use: use.operation is not scaled.owner)


def _is_moderate(value: SSAValue) -> bool:
    """Not if it may hold a mask of huge numbers, as one that comes from memory may."""
    op = value.owner
    if not tensor(value).dtype.is_float or isinstance(op, ContractOp) or name_of(op) == "tanh":
        return True
    if (number := number_of(value)) is not None:
        return abs(number) <= MODERATE or number == -math.inf
    is_computed = isinstance(op, Operation) and not isinstance(op, LoadOp)
    return is_computed and all(map(_is_moderate, producer(value).operands))


def _scale_of(value: SSAValue) -> float | None:
    number = number_of(value)
    return number if number is not None and 1 / MODERATE <= number <= MODERATE else None


def _unscaled(value: SSAValue) -> tuple[SSAValue, float]:
    op = value.owner
    if isinstance(op, Operation) and name_of(op) == "mul" and (scale := _scale_of(op.operands[1])):
        return op.operands[0], scale
    return value, 1.0


def _scaled(out: Before, value: SSAValue, scale: float) -> SSAValue:
    return value if scale == 1 else out.apply("mul", value, out.constant(scale))
