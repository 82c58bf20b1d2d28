"""Turns each segment into an unscheduled kernel, and each call into allocations and a launch.

%y = fusion.call @segment0 %x : f32[n]   ->   %y = fusion.alloc : f32[n]
                                              sched.launch @segment0 %x, %y

A result that the call ties to an operand gets neither an allocation nor a parameter of its own.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.attributes import CountAttr
from fuser.dialects.common.batch import by_entry, entries_of
from fuser.dialects.common.expr import at_most
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.attention import BlockMaskOp, ScoresOp, WeightedSumOp
from fuser.dialects.fusion.ops import (
    BroadcastOp,
    GatherOp,
    GraphOp,
    PadOp,
    PermuteOp,
    PointwiseOp,
    ReshapeOp,
    WindowOp,
)
from fuser.dialects.fusion.program import AllocOp, CallOp, entry_of, functions_of
from fuser.dialects.sched.kernel import KernelOp, LaunchOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.kernels.build import build_kernel
from fuser.passes.kernels.segment import Segment, Unfusable
from fuser.passes.kernels.ties import Ties, tie

# This leaves room below 2^31, since a schedule's last tile can overshoot an extent.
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
        calls = [each for each in entry.block.ops if isinstance(each, CallOp)]
        ties = _ties_by_callee(calls)
        for func in functions_of(op)[1:]:
            name, segment = func.sym_name.data, Segment.of(func)
            kernel = _kernel_of(name, segment, ties.get(name, {}), facts)
            kernel.index_bits = CountAttr(index_bits_for(segment, facts, self.index_bits))
            marks = {call.settled for call in calls if call.callee.root_reference.data == name}
            kernel.settled = marks.pop() if len(marks) == 1 else None
            Rewriter.replace_op(func, kernel)
        for call in calls:
            _launch(call)


def _ties_by_callee(calls: list[CallOp]) -> dict[str, Ties]:
    found: dict[str, Ties] = {}
    for call in calls:
        name = call.callee.root_reference.data
        supplied = call.batch.constant_count if call.batch else 0
        puts, into = (clause.data if clause else () for clause in (call.puts, call.into))
        ties = {result: supplied + operand for result, operand in zip(puts, into)}
        if found.setdefault(name, ties) != ties:
            raise PassFailedException(f"the calls of @{name} must all have the same ties")
    return found


def _launch(call: CallOp) -> None:
    tied = {result: call.args[operand] for operand, result in call.ties.items()}
    allocs = {r: AllocOp.of((), [tensor(r)]) for r in call.results if r not in tied}
    fresh = {result: alloc.result for result, alloc in allocs.items()}
    count, operands = len(entries_of(call)), list[SSAValue]()
    for args, results in zip(by_entry(call.args, count), by_entry(call.results, count)):
        operands += *args, *(fresh[result] for result in results if result in fresh)
    launch = LaunchOp.of(operands, callee=call.callee, batch=call.batch)
    buffers = tied | fresh
    for result in tied:  # the operand keeps its name
        result.name_hint = None
    Rewriter.replace_op(call, [*allocs.values(), launch], [buffers[r] for r in call.results])


def index_bits_for(segment: Segment, facts: Facts, forced: int | None) -> int:
    if forced == 64:
        return 64
    buffers = (*segment.inputs.values(), *(layout for _, layout in segment.outputs))
    reach = [layout.end for layout in buffers] + [layout.numel for layout in buffers]
    has_chain = any(isinstance(op, WeightedSumOp) for op in segment.ops)
    for op in segment.ops:
        if not has_chain or _counts_elements(op):
            reach.append(op.type.numel)
        if isinstance(op, PadOp):
            reach += [sign * low for low in op.low.data for sign in (1, -1)]
        elif isinstance(op, WindowOp):
            reach += op.reach
    largest_first = sorted(dict.fromkeys(reach), key=facts.estimate, reverse=True)
    if all(facts.holds(at_most(expr, MAX_32_BIT_INDEX)) for expr in largest_first):
        return 32
    if forced == 32:
        raise PassFailedException("a tensor is too large for 32-bit indices")
    return 64


def _counts_elements(op: GraphOp) -> bool:
    """Whether an index may run through all of them. Those of a chain's weights are very many."""
    if isinstance(op, ReshapeOp):
        return op.source.shape[-1:] != op.type.shape[-1:]
    return not isinstance(
        op, PointwiseOp | BroadcastOp | PermuteOp | GatherOp | ScoresOp | BlockMaskOp
    )


def _kernel_of(name: str, segment: Segment, ties: Ties, facts: Facts) -> KernelOp:
    """Segmentation accepted the segment before the later guards were stated. Those can lead the
    search for homes astray, as when two sizes turn out equal, and fewer facts are just as true."""
    reasons = []
    for known_then in facts.history():
        try:
            return tie(build_kernel(name, segment, known_then), segment, ties, known_then)
        except Unfusable as reason:
            reasons.append(reason)
    raise PassFailedException(f"@{name} cannot be one kernel: {reasons[0]}")
