"""Gives each kernel with a chain the tile that should be quickest."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.attributes import NameAttr
from fuser.dialects.sched.body import LoadOp
from fuser.dialects.sched.chain_ops import TotalOp
from fuser.dialects.sched.chains import is_chain
from fuser.dialects.sched.dataflow import producer
from fuser.dialects.sched.kernel import KernelOp, kernels_of
from fuser.dialects.sched.tensor_cores import epilogue_objection
from fuser.passes.analysis.facts import Facts
from fuser.passes.chains.problem import ChainProblem
from fuser.passes.chains.tiling import Tiling, best_tiling
from fuser.passes.chains.totals import TotalTiling
from fuser.passes.chains.worth import MAX_SCORES
from fuser.passes.kernels.segment import Unfusable

SCHEDULER = "attention"
_MAX_LOADS = 16


@dataclass(frozen=True)
class ScheduleChainsPass(ModulePass):
    """Write a schedule for each kernel with a chain, or with a total of scores, that has none."""

    name = "schedule-chains"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in [k for k in kernels_of(op) if _is_nested(k) and not k.is_scheduled]:
            try:
                kernel.block.add_ops(_tiling_of(kernel, Facts(op)).steps())
            except Unfusable as reason:
                name = kernel.sym_name.data
                raise PassFailedException(f"@{name} cannot run on tensor cores: {reason}") from None
            kernel.scheduler = NameAttr(SCHEDULER)


def _is_nested(kernel: KernelOp) -> bool:
    return is_chain(kernel.block) or bool(kernel.ops_of(TotalOp))


def _tiling_of(kernel: KernelOp, facts: Facts) -> Tiling | TotalTiling:
    if is_chain(kernel.block):
        return best_tiling(ChainProblem(kernel, facts))
    return TotalTiling(kernel, facts)


def objection(kernel: KernelOp, facts: Facts) -> str | None:
    """Why tensor cores cannot run a kernel with a chain, or one that stores its scores."""
    try:
        if _is_nested(kernel):
            _tiling_of(kernel, facts)
            return None
    except Unfusable as reason:
        return str(reason)
    flow = kernel.dataflow()
    if flow.reduced:
        return "it would sum its scores in a workspace as large as they are"
    if len(flow.contractions) > MAX_SCORES or len(kernel.ops_of(LoadOp)) > _MAX_LOADS:
        return "it needs too many registers"
    factors = (producer(each) for op in flow.contractions for each in op.factors)
    if not all(map(flow.is_plain_load, factors)):
        return "a factor is computed, and not loaded"
    return epilogue_objection(flow)
