"""Brings small equal calls together from between library calls, so that they can be batched.

    %a = cast %w0               %a = cast %w0
    %x = mm %input, %a          %b = cast %w1
    %b = cast %w1         ->    %x = mm %input, %a
    %y = mm %x, %b              %y = mm %x, %b

Under autocast each weight is cast before its product, and each gradient after. A call that reads
only inputs can run early, and one that makes only results can run late. It moves as far as the peak
of memory allows, and never across a fence.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np
from xdsl.ir import Block, Operation, OpResult, SSAValue

from fuser.dialects.common.batch import MIN_ENTRIES
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.program import AliasOp, AllocOp, CallOp, ReturnOp, base_of
from fuser.passes.batching.footprint import Footprint
from fuser.passes.buffers.sharing import has_own_memory, reads_of


def is_at_an_end(call: CallOp) -> bool:
    """Whether no step has to run before it, or none after it."""
    return not call.ties and (_reads_only_inputs(call) or _makes_only_results(call))


def gather(host: Block, kinds: Mapping[Operation, Hashable], footprint: Footprint) -> None:
    """`kinds` has calls that are at an end. Those of one kind can share a launch."""
    steps = list(host.ops)
    spare = np.array([footprint.peak - footprint.live[op] for op in steps])
    groups: dict[tuple[bool, Hashable, int], list[int]] = defaultdict(list)
    fences = 0
    for position, op in enumerate(steps):
        fences += isinstance(op, OpaqueOp) and op.fence is not None
        if op in kinds:
            groups[_reads_only_inputs(op), kinds[op], fences].append(position)

    for (is_early, *_), positions in groups.items():
        if len(positions) < MIN_ENTRIES or _are_together(steps[positions[0] : positions[-1]]):
            continue
        anchor, *others = positions if is_early else reversed(positions)
        neighbour = steps[anchor]
        for position in others:
            op, passed = steps[position], spare[min(position, anchor) : max(position, anchor) + 1]
            # An early call's results live longer, and so do the operands of a late one.
            extra = footprint.allocated(op) if is_early else footprint.freed[op]
            if passed.min() < extra:
                anchor = position
            else:
                passed -= extra
                insert = host.insert_op_after if is_early else host.insert_op_before
                insert(host.detach_op(op), neighbour)
            neighbour = op


def _reads_only_inputs(call: Operation) -> bool:
    return not any(isinstance(operand, OpResult) for operand in call.operands)


def _makes_only_results(call: CallOp) -> bool:
    readers = (use.operation for result in call.results for use in result.uses)
    is_last = all(isinstance(reader, ReturnOp) for reader in readers)
    return is_last and all(_serves_only(base_of(operand), call) for operand in call.operands)


def _serves_only(value: SSAValue, call: CallOp) -> bool:
    """Then no later step overwrites it."""
    is_new = isinstance(value, OpResult) and has_own_memory(value.op)
    return is_new and all(use.operation is call for use in reads_of(value))


def _are_together(steps: list[Operation]) -> bool:
    return all(isinstance(op, CallOp | AliasOp | AllocOp) for op in steps)
