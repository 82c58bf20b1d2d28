"""Gives each kernel with a chain the tile that should be quickest."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.attributes import NameAttr
from fuser.dialects.sched.chain_ops import TotalOp
from fuser.dialects.sched.chains import is_chain
from fuser.dialects.sched.kernel import KernelOp, kernels_of
from fuser.passes.analysis.facts import Facts
from fuser.passes.chains.problem import ChainProblem
from fuser.passes.chains.tiling import Tiling, best_tiling
from fuser.passes.chains.totals import TotalTiling
from fuser.passes.kernels.segment import Unfusable

SCHEDULER = "attention"


@dataclass(frozen=True)
class ScheduleChainsPass(ModulePass):
    """Write a schedule for each kernel with a chain, or with a total of scores, that has none."""

    name = "schedule-chains"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in [k for k in kernels_of(op) if is_nested(k) and not k.is_scheduled]:
            try:
                kernel.block.add_ops(_tiling_of(kernel, Facts(op)).steps())
            except Unfusable as reason:
                name = kernel.sym_name.data
                raise PassFailedException(f"@{name} cannot run on tensor cores: {reason}") from None
            kernel.scheduler = NameAttr(SCHEDULER)


def is_nested(kernel: KernelOp) -> bool:
    return is_chain(kernel.block) or bool(kernel.ops_of(TotalOp))


def _tiling_of(kernel: KernelOp, facts: Facts) -> Tiling | TotalTiling:
    if is_chain(kernel.block):
        return best_tiling(ChainProblem(kernel, facts))
    return TotalTiling(kernel, facts)


def objection(kernel: KernelOp, facts: Facts) -> str | None:
    """Why tensor cores cannot run a kernel that `is_nested`."""
    try:
        _tiling_of(kernel, facts)
    except Unfusable as reason:
        return str(reason)
    return None
