"""Finds the weights of a product that are a cat of tensors in memory.

    %a = sched.load %wq at ... mask [i <= 2047]
    %b = sched.load %wk at ... mask [i >= 2048]
    %w = fusion.where (holds [i <= 2047]), %a, %b

Such loads can fill the same registers, each where its mask holds. So the `where` takes no
instruction, and no more registers than one load.
"""

from __future__ import annotations

from xdsl.ir import SSAValue

from fuser.dialects.fusion.ops import WhereOp
from fuser.dialects.sched.body import HoldsOp, LoadOp
from fuser.dialects.sched.dataflow import Dataflow
from fuser.dialects.sched.schedule import ScheduleOp

Parts = tuple[LoadOp, ...]
"""Each takes the place of those before it, where its mask holds."""


def cats_of_weights(flow: Dataflow) -> dict[SSAValue, Parts]:
    if not any(op.is_product for op in flow.reductions):
        return {}
    found: dict[SSAValue, Parts] = {
        op.result: (op,) for op in flow.ops if isinstance(op, LoadOp) and flow.is_plain_load(op)
    }
    for op in (op for op in flow.ops if isinstance(op, WhereOp)):
        holds, chosen, rest = op.operands
        if all(value in found and _has_one_reader(value) for value in (chosen, rest)):
            test, load = holds.owner, chosen.owner
            if (
                isinstance(test, HoldsOp)
                and isinstance(load, LoadOp)
                and test.conditions == load.conditions
            ):
                found[op.result] = *found.pop(rest), *found.pop(chosen)
    return {value: parts for value, parts in found.items() if len(parts) > 1}


def _has_one_reader(value: SSAValue) -> bool:
    return sum(not isinstance(use.operation, ScheduleOp) for use in value.uses) == 1
