"""Finds a maximum and a sum of exponentials in one walk along the row.

    %top = sched.reduce max %x over [r]
    %sum = sched.reduce sum (exp(%x - %top)) over [r]   ->   %top, %sum = sched.reduce softmax %x

The running sum is rescaled whenever the maximum grows. That costs more arithmetic, so it is used
only where it saves a read of the row.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.sched.body import ContractOp, ReduceOp
from fuser.dialects.sched.kernel import KernelOp, kernels_of
from fuser.passes.analysis.facts import Facts
from fuser.passes.heuristics.problem import Problem
from fuser.passes.heuristics.rows import holds_rows
from fuser.passes.kernels.softmax import merge_softmax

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
                merge_softmax(kernel, partial(_saves_a_read, kernel, facts))


def _saves_a_read(kernel: KernelOp, facts: Facts, total: ReduceOp) -> bool:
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
