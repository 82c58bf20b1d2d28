"""Replaces each `sched.kernel` by a `gpu.func`, and each `sched.launch` by a `cuda.launch`."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import gpu
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Region
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects import cuda
from fuser.dialects.common.batch import Batches
from fuser.dialects.fusion.program import GuardOp
from fuser.dialects.sched.body import ContractOp
from fuser.dialects.sched.chain_ops import TotalOp
from fuser.dialects.sched.chains import is_chain
from fuser.dialects.sched.groups import GroupOp
from fuser.dialects.sched.kernel import KernelOp, LaunchOp, kernels_of
from fuser.dialects.sched.tensor_cores import TensorizeOp
from fuser.lowering.kernel.chain import ChainLowering
from fuser.lowering.kernel.grouped import GroupedLowering
from fuser.lowering.kernel.kernel import KernelLowering, LoweredKernel
from fuser.lowering.kernel.product import ProductLowering
from fuser.lowering.kernel.table import table_launches, tabulate
from fuser.lowering.kernel.total import TotalLowering
from fuser.passes.analysis.facts import Facts


@dataclass(frozen=True)
class LowerToGpuPass(ModulePass):
    """Lower kernels to the GPU level. `exact=true` rules out quick exp and division."""

    name = "lower-to-gpu"
    exact: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        facts, kernels = Facts(op), kernels_of(op)
        if not kernels:
            return
        lowered = {k.sym_name.data: _lower(k, facts, self.exact) for k in kernels}
        for kernel in kernels:
            if kernel.scheduler:
                func = lowered[kernel.sym_name.data].func
                func.attributes[cuda.SCHEDULER] = StringAttr(kernel.scheduler.data)
            Rewriter.erase_op(kernel)
        _guard_each_entry(op, facts.batches)
        batches = facts.batches.by_callee
        for name, served in batches.items():
            tabulate(lowered[name].func, max(len(batch.data) for batch in served))
        for launch in [each for each in op.walk() if isinstance(each, LaunchOp)]:
            name = launch.callee.root_reference.data
            if name in batches and not launch.batch:
                raise PassFailedException(f"@{name} is launched both with and without a batch")
            Rewriter.replace_op(launch, _launches(launch, lowered[name]), [])
        body = Region(Block([each.func for each in lowered.values()]))
        properties = {"sym_name": StringAttr("kernels")}
        op.body.block.add_op(gpu.ModuleOp.create(properties=properties, regions=[body]))


def _lower(kernel: KernelOp, facts: Facts, is_exact: bool) -> LoweredKernel:
    if not kernel.ops_of(ContractOp) and not kernel.ops_of(TensorizeOp):
        return KernelLowering(kernel, facts, is_exact).run()
    if kernel.sym_name.data in facts.batches.by_callee:
        raise PassFailedException(f"@{kernel.sym_name.data} has a product, so it takes no batch")
    if kernel.ops_of(TotalOp):
        return TotalLowering(kernel, facts, is_exact).run()
    if kernel.ops_of(GroupOp):
        return GroupedLowering(kernel, facts, is_exact).run()
    lowering = ChainLowering if is_chain(kernel.block) else ProductLowering
    return lowering(kernel, facts, is_exact).run()


def _launches(launch: LaunchOp, kernel: LoweredKernel) -> list[cuda.LaunchOp]:
    if launch.batch:
        return list(table_launches(launch, kernel))
    sizes = kernel.sizes or None
    return [cuda.LaunchOp.of(launch.args, callee=launch.callee, blocks=kernel.blocks, sizes=sizes)]


def _guard_each_entry(module: ModuleOp, batches: Batches) -> None:
    """The callees' own symbols end here, so their guards turn into those of the entries' sizes."""
    for op in [op for op in module.ops if isinstance(op, GuardOp)]:
        if batches.varies(op.condition.data.expr):
            cases = batches.for_each_entry(op.condition.data)
            if any(case.truth is False for case in cases):
                raise PassFailedException(f"an entry breaks the guard {op.condition.data}")
            open_cases = (case for case in cases if case.truth is None)
            Rewriter.replace_op(op, [GuardOp.of(condition=case) for case in open_cases])
