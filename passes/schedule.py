"""Runs the heuristics on each kernel that has no schedule yet."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.attributes import NameAttr
from fuser.dialects.sched.kernel import KernelOp, kernels_of
from fuser.dialects.sched.schedule import StartEarlyOp
from fuser.passes.facts import Facts
from fuser.passes.heuristics.choose import choose
from fuser.passes.heuristics.problem import Problem


@dataclass(frozen=True)
class SchedulePass(ModulePass):
    """Write a schedule for each kernel that has none."""

    name = "schedule"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        facts = Facts(op)
        for kernel in kernels_of(op):
            if not kernel.is_scheduled:
                schedule(kernel, facts)


def schedule(kernel: KernelOp, facts: Facts) -> None:
    problem = Problem(kernel, facts)
    choice = choose(problem)
    kernel.block.add_ops(choice.steps(problem))
    if problem.is_brief():
        kernel.block.add_op(StartEarlyOp.of())
    kernel.scheduler = NameAttr(choice.scheduler)
