"""Turns each segment into an unscheduled kernel, and each call into allocations and a launch.

%y = fusion.call @segment0 %x : f32[n]   ->   %y = fusion.alloc : f32[n]
                                              sched.launch @segment0 %x, %y
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.attributes import CountAttr
from fuser.dialects.common.expr import at_most
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import GraphOp, PadOp
from fuser.dialects.fusion.program import AllocOp, CallOp, FuncOp, entry_of, functions_of
from fuser.dialects.sched.kernel import KernelOp, LaunchOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.kernels.build import build_kernel
from fuser.passes.kernels.segment import Segment, Unfusable

# Short of 2^31 by what a schedule's last tiles can overshoot an extent.
MAX_32_BIT_INDEX = 2**31 - 2**27


@dataclass(frozen=True)
class FormKernelsPass(ModulePass):
    """Give each segment one iteration space. `index-bits=64` forces wide indices."""

    name = "form-kernels"
    index_bits: int | None = None

    def __post_init__(self) -> None:
        if self.index_bits not in (None, 32, 64):
            raise ValueError("index-bits must be 32 or 64")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        facts, entry = Facts(op), entry_of(op)
        if any(isinstance(each, GraphOp) for each in entry.block.ops):
            raise PassFailedException("form-kernels needs a segmented module; run segment first")
        for func in functions_of(op)[1:]:
            name, segment = func.sym_name.data, _segment_of(func)
            kernel = _kernel_of(name, segment, facts)
            kernel.index_bits = CountAttr(index_bits_for(segment, facts, self.index_bits))
            Rewriter.replace_op(func, kernel)
        for call in [each for each in entry.block.ops if isinstance(each, CallOp)]:
            allocs = [AllocOp.of((), [tensor(result)]) for result in call.results]
            buffers = [alloc.result for alloc in allocs]
            launch = LaunchOp.of([*call.args, *buffers], callee=call.callee)
            Rewriter.replace_op(call, [*allocs, launch], buffers)


def index_bits_for(segment: Segment, facts: Facts, forced: int | None) -> int:
    if forced == 64:
        return 64
    buffers = (*segment.inputs.values(), *(kind for _, kind in segment.outputs))
    reach = [kind.end for kind in buffers] + [kind.numel for kind in buffers]
    for op in segment.ops:
        reach.append(op.type.numel)
        if isinstance(op, PadOp):
            reach += [sign * low for low in op.low.data for sign in (1, -1)]
    largest_first = sorted(dict.fromkeys(reach), key=facts.estimate, reverse=True)
    if all(facts.holds(at_most(expr, MAX_32_BIT_INDEX)) for expr in largest_first):
        return 32
    if forced == 32:
        raise PassFailedException("a tensor is too large for 32-bit indices")
    return 64


def _kernel_of(name: str, segment: Segment, facts: Facts) -> KernelOp:
    """Segmentation accepted the segment before the later guards were stated. Those can lead the
    search for homes astray, as when two sizes turn out equal, and fewer facts are just as true."""
    reasons = []
    for known_then in facts.history():
        try:
            return build_kernel(name, segment, known_then)
        except Unfusable as reason:
            reasons.append(reason)
    raise PassFailedException(f"@{name} cannot be one kernel: {reasons[0]}")


def _segment_of(func: FuncOp) -> Segment:
    *ops, end = func.block.ops
    for op in ops:
        if not isinstance(op, GraphOp):
            raise PassFailedException(f"{op.name} cannot be part of a kernel")
    inputs = {arg: tensor(arg) for arg in func.block.args}
    outputs = list(zip(end.operands, func.outputs.data))
    return Segment(cast(list[GraphOp], ops), dict(inputs.items()), outputs)
