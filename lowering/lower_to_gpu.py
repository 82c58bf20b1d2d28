"""Replaces each `sched.kernel` by a `gpu.func`, and each `sched.launch` by a `cuda.launch`."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import gpu
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Region
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from fuser.dialects import cuda
from fuser.dialects.sched.kernel import LaunchOp, kernels_of
from fuser.lowering.kernel.kernel import KernelLowering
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
        lowered = {k.sym_name: KernelLowering(k, facts, self.exact).run() for k in kernels}
        for kernel in kernels:
            if kernel.scheduler:
                func = lowered[kernel.sym_name].func
                func.attributes[cuda.SCHEDULER] = StringAttr(kernel.scheduler.data)
            Rewriter.erase_op(kernel)
        for launch in [each for each in op.walk() if isinstance(each, LaunchOp)]:
            target = lowered[launch.callee.root_reference]
            new = cuda.LaunchOp.of(
                launch.args, callee=launch.callee, blocks=target.blocks, sizes=target.sizes or None
            )
            Rewriter.replace_op(launch, new)
        body = Region(Block([each.func for each in lowered.values()]))
        name = {"sym_name": StringAttr("kernels")}
        op.body.block.add_op(gpu.ModuleOp.create(properties=name, regions=[body]))
