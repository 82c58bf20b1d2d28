"""Simplifies what a chain computes for each of its weights, where every instruction counts.

    %i = sched.index i; %r = sched.index r; fusion.ge %i, %r    ->    sched.holds [r <= i]
    (%s * 0.125) * 1.44                                         ->    %s * 0.18
    sched.softmax (where(%c, %s * 0.125, -inf))                 ->    sched.softmax ... scale 0.125

The first kind is exact, and shows the mask to `masks.py`. The others round differently, by far less
than the weights are rounded afterwards.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from fuser.dialects.sched.body import SubscriptOp
from fuser.dialects.sched.chain_ops import SoftmaxOp
from fuser.dialects.sched.chains import Chain, is_chain
from fuser.dialects.sched.kernel import KernelOp, kernels_of
from fuser.passes.analysis.facts import Facts
from fuser.passes.chains.fold_indices import IndexFolder, folded_choice
from fuser.passes.chains.fold_scales import folded_scale, scale_in_softmax, scale_the_sum
from fuser.passes.graph.cse import op_key


@dataclass(frozen=True)
class SimplifyChainsPass(ModulePass):
    """Fold the arithmetic on indices and the constant scales between the products of each chain."""

    name = "simplify-chains"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_of(op):
            if is_chain(kernel.block) and not kernel.is_scheduled:
                _simplify(kernel, Facts(op))


def _simplify(kernel: KernelOp, facts: Facts) -> None:
    chain = Chain(kernel.axes, kernel.block)
    indices = IndexFolder(chain, facts)
    for op in chain.middle:
        if isinstance(op, SubscriptOp):
            indices.inline(op, kernel.block)
        elif isinstance(op, SoftmaxOp):
            scale_in_softmax(op)
        elif op.operands and op.results[0] not in chain.weights and op is not chain.exponential:
            rules = indices.folded, folded_choice, folded_scale
            if new := next(filter(None, (rule(op) for rule in rules)), None):
                Rewriter.replace_op(op, (), [new])
    _tidy(kernel.block)
    for product in [] if chain.softmax else chain.outer:
        scale_the_sum(product)
    _tidy(kernel.block)


def _tidy(block: Block) -> None:
    seen: dict[object, Operation] = {}
    for op in [op for op in block.ops if op.results]:
        if (first := seen.setdefault(op_key(op), op)) is not op:
            Rewriter.replace_op(op, (), first.results)
    for op in reversed(list(block.ops)):
        if op.results and not any(result.uses for result in op.results):
            block.erase_op(op)
