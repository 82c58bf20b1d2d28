"""Merges a maximum and the sum of `exp(x - maximum)` into one reduction of the kind `softmax`."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.ops import ElementwiseOp
from fuser.dialects.sched.body import ReduceOp
from fuser.dialects.sched.kernel import KernelOp


def merge_softmax(kernel: KernelOp, pays: Callable[[ReduceOp], bool] = lambda total: True) -> None:
    for total in kernel.ops_of(ReduceOp):
        top = _maximum_under(total)
        if top and pays(total):
            _merge(top, total)


def _operands(value: SSAValue, name: str) -> tuple[SSAValue, ...]:
    op = value.owner
    return tuple(op.operands) if isinstance(op, ElementwiseOp) and op.ROW.name == name else ()


def _maximum_under(total: ReduceOp) -> ReduceOp | None:
    exponent = _operands(total.operands[0], "exp") if total.kind.data == "sum" else ()
    difference = _operands(exponent[0], "sub") if exponent else ()
    top = difference[1].owner if difference else None
    if not isinstance(top, ReduceOp) or top.kind.data != "max":
        return None
    return top if top.operands[0] is difference[0] and top.axes == total.axes else None


def _merge(top: ReduceOp, total: ReduceOp) -> None:
    exp = total.operands[0].owner
    both = ReduceOp.of(top.operands, [Tensor(top.dtype)] * 2, kind="softmax", over=top.over)
    Rewriter.replace_op(top, inherit(both, total), both.results[:1])
    Rewriter.replace_op(total, (), both.results[1:])
    assert isinstance(exp, ElementwiseOp)
    for op in (exp, exp.operands[0].owner):
        if isinstance(op, ElementwiseOp) and not op.result.uses:
            Rewriter.erase_op(op)
