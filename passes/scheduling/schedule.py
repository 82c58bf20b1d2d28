"""Runs the heuristics on each kernel that has no schedule yet."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import PassFailedException, VerifyException

from fuser.dialects.common.attributes import NameAttr
from fuser.dialects.sched.body import ContractOp
from fuser.dialects.sched.kernel import KernelOp, kernels_of
from fuser.dialects.sched.params import ParamsOp, Settings
from fuser.dialects.sched.schedule import ScheduleOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.heuristics.edits import decide
from fuser.passes.heuristics.problem import Problem
from fuser.passes.products import choose
from fuser.passes.products.problem import ProductProblem, Unsuited
from fuser.passes.products.split import finishing_settings, split_sums
from fuser.passes.products.tiling import Tiling
from fuser.passes.scheduling.grid import add_launches


@dataclass(frozen=True)
class SchedulePass(ModulePass):
    """Write a schedule for each kernel that has none, with the settings of its `sched.params`."""

    name = "schedule"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        edits, facts = _take_params(op), Facts(op)
        for kernel in kernels_of(op):
            name = kernel.sym_name.data
            if name in edits:
                try:
                    schedule(kernel, facts, edits[name])
                    kernel.verify_()
                except (PassFailedException, VerifyException) as error:
                    raise PassFailedException(f"bad settings for @{name}: {error}") from None
            elif not kernel.is_scheduled:
                schedule(kernel, facts)
                kernel.verify_()  # A heuristic's slip must fail here, and not in a launch.


def schedule(kernel: KernelOp, facts: Facts, edits: Settings | None = None) -> None:
    if steps := kernel.ops_of(ScheduleOp):
        raise PassFailedException(
            f"@{kernel.sym_name.data} has a {steps[0].name} but no sched.loops; "
            "bind its loops, or remove its schedule"
        )
    if kernel.ops_of(ContractOp):
        return _schedule_product(kernel, facts, edits or {})
    problem = Problem(kernel, facts)
    decision = decide(problem, edits or {})
    kernel.block.add_ops(decision.steps(problem))
    kernel.scheduler = NameAttr(decision.choice.scheduler.value)


def _schedule_product(kernel: KernelOp, facts: Facts, edits: Settings) -> None:
    try:
        tiling = choose.choose(ProductProblem(kernel, facts), edits)
    except Unsuited as reason:
        name = kernel.sym_name.data
        raise PassFailedException(f"@{name} cannot run on tensor cores: {reason}") from None
    if whole := tiling.problem.whole:
        whole.guard_sizes()
        count = len(kernel.block.args)
        finish = split_sums(kernel, tiling.problem.parts, whole.workspace_axes, facts)
        Rewriter.insert_op(finish.kernel, InsertPoint.after(kernel))
        schedule(finish.kernel, facts, finishing_settings(finish.kernel, facts))
        unused = [argument for argument in kernel.block.args if not argument.uses]
        add_launches(kernel, count, facts, after=[finish], drops=unused)
        tiling = Tiling(ProductProblem(kernel, facts), tiling.shape, tiling.starts_early)
    kernel.block.add_ops(tiling.steps())
    kernel.scheduler = NameAttr(choose.SCHEDULER)


def _take_params(module: ModuleOp) -> dict[str, Settings]:
    kernels = kernels_of(module)
    waiting = [kernel.sym_name.data for kernel in kernels if not kernel.is_scheduled]
    edits: dict[str, Settings] = {}
    for op in [op for op in module.ops if isinstance(op, ParamsOp)]:
        name = op.kernel.root_reference.data
        if name in edits:
            raise PassFailedException(f"@{name} has more than one sched.params")
        if kernels and name not in waiting:  # empty inputs leave no kernel at all
            choices = ", ".join(f"@{each}" for each in waiting) or "none"
            raise PassFailedException(
                f"sched.params names @{name}, but the kernels without a schedule are: {choices}"
            )
        edits[name] = dict(op.settings.data)
        Rewriter.erase_op(op)
    return edits
