"""Shows the CUDA compiler that four neighbouring random words share their Philox rounds.

    %i = sched.index i                    %block = sched.index i/4
    %r = fusion.philox %a, %b, %i    ->   %word = sched.index i mod 4
                                          %r = fusion.philox %a, %b, (%block << 2 | %word)

Our simplifier knows that a vector starts at a multiple of four, and NVRTC does not. Without this, a
dropout runs the ten rounds once for each element.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.ops import ELEMENTWISE_OPS, ConstantOp
from fuser.dialects.sched.body import IndexOp
from fuser.dialects.sched.kernel import kernels_of


@dataclass(frozen=True)
class PhiloxBlocksPass(ModulePass):
    """Split the position of each random word into its block and its place there."""

    name = "split-philox-blocks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_of(op):
            for draw in kernel.ops_of(ELEMENTWISE_OPS["philox"]):
                if isinstance(position := draw.operands[2].owner, IndexOp):
                    draw.operands[2] = _in_parts(position.value.data, draw)


def _in_parts(position: Expr, draw: Operation) -> SSAValue:
    def add(op: Operation) -> SSAValue:
        return Builder(InsertPoint.before(draw)).insert(inherit(op, draw)).results[0]

    parts = position // 4, position % 4
    block, word = (add(IndexOp.of((), [Tensor(DType.i64)], value=part)) for part in parts)
    shift = add(ConstantOp.get(2, DType.i64))
    start = add(ELEMENTWISE_OPS["bitwise_left_shift"].get(block, shift))
    return add(ELEMENTWISE_OPS["bitwise_or"].get(start, word))
