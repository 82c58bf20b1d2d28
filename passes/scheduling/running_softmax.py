"""Finds a maximum and a sum of exponentials in one walk along the row.

    %top = sched.reduce max %x over [r]
    %sum = sched.reduce sum (exp(%x - %top)) over [r]   ->   %top, %sum = sched.reduce softmax %x

The running sum is rescaled whenever the maximum grows. That costs more arithmetic, so it is used
only where it saves a read of the row.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.ops import ElementwiseOp
from fuser.dialects.sched.body import ContractOp, ReduceOp
from fuser.dialects.sched.kernel import KernelOp, kernels_of
from fuser.passes.analysis.facts import Facts
from fuser.passes.heuristics.problem import Problem
from fuser.passes.heuristics.rows import holds_rows

# Holding this many elements for each thread of a full block costs more than rescaling does.
_LONG_ROW_PER_THREAD = 8


@dataclass(frozen=True)
class RunningSoftmaxPass(ModulePass):
    """Merge a maximum and the sum of exp(x - maximum) into one running reduction."""

    name = "running-softmax"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        facts = Facts(op)
        for kernel in kernels_of(op):
            if not kernel.is_scheduled:
                merge_softmax(kernel, facts)


def merge_softmax(kernel: KernelOp, facts: Facts) -> None:
    for total in kernel.ops_of(ReduceOp):
        top = _maximum_under(total)
        if top and _saves_a_read(kernel, total, facts):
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


def _saves_a_read(kernel: KernelOp, total: ReduceOp, facts: Facts) -> bool:
    if kernel.ops_of(ContractOp):  # the tiles of a product are walked only once
        return True
    problem = Problem(kernel, facts)
    if problem.innermost not in problem.reduced or problem.flow.carried:
        return False
    last_stage = problem.flow.row_stages[-1]
    on_last_walk = [op for op in problem.flow.row_sinks if problem.flow.stage[op] == last_stage]
    long_row = _LONG_ROW_PER_THREAD * problem.device.block_threads
    # If only the sum walks the row again, the merged reduction need not hold the row at all.
    if on_last_walk == [total] and problem.at_least(problem.extent(problem.reduced), long_row):
        return True
    return not holds_rows(problem)


def _merge(top: ReduceOp, total: ReduceOp) -> None:
    exp = total.operands[0].owner
    both = ReduceOp.of(top.operands, [Tensor(top.dtype)] * 2, kind="softmax", over=top.over)
    Rewriter.replace_op(top, inherit(both, total), both.results[:1])
    Rewriter.replace_op(total, (), both.results[1:])
    assert isinstance(exp, ElementwiseOp)
    for op in (exp, exp.operands[0].owner):
        if isinstance(op, ElementwiseOp) and not op.result.uses:
            Rewriter.erase_op(op)
