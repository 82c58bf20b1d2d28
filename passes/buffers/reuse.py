"""Lets a kernel write a result over an operand that nothing reads afterwards.

That saves an allocation and lowers the peak. A tie makes another kernel, so all the calls of a
function get the same ties or none.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Hashable, Iterable

from xdsl.ir import Operation, OpResult, SSAValue, Use

from fuser.dialects.common.expr import product
from fuser.dialects.common.tensor import Passing, tensor
from fuser.dialects.fusion.program import CallOp, DonatedOp, entry_of
from fuser.passes.analysis.facts import Facts
from fuser.passes.buffers.callees import Callees, signature_of
from fuser.passes.buffers.order import StepOrder
from fuser.passes.buffers.sharing import is_lent, reads_of
from fuser.passes.kernels.ties import Hazards

# The schedulers buffer shorter rows in shared memory, which they cannot do for a tied parameter.
_LONG_ROW = 256
_MANY_COLUMNS = 513


def reuse_dead_operands(
    calls: Iterable[CallOp],
    temporaries: Collection[SSAValue],
    order: StepOrder,
    callees: Callees,
    facts: Facts,
) -> None:
    """`temporaries` are the values whose memory the program itself allocated."""
    inputs = entry_of(facts.module).block.args
    donations = (op.overwritable for op in facts.module.ops if isinstance(op, DonatedOp))
    temporaries = {*temporaries, *(inputs[n] for each in donations if each for n in each.data)}
    groups: dict[Hashable, list[CallOp]] = {}
    for call in calls:
        groups.setdefault(signature_of(call), []).append(call)
    for group in groups.values():
        first = group[0]
        dead = [
            position
            for position, operand in enumerate(first.args)
            if operand.type in first.result_types and position not in first.ties
            if all(_dies_at(call, position, temporaries, order) for call in group)
        ]
        if dead:
            hazards = callees.hazards(first, [*map(tensor, first.results)])
            for result, position in _choose(first, dead, hazards, facts):
                for call in group:
                    call.tie(result, position)


def _dies_at(
    call: CallOp, position: int, temporaries: Container[SSAValue], order: StepOrder
) -> bool:
    value = call.args[position]
    if value not in temporaries or tensor(value).passing is not Passing.MEMORY:
        return False

    def is_over(step: Operation) -> bool:
        """A step beyond a fence may be on another stream, and still running."""
        return order.precedes(step, call) and order.are_between_same_fences(step, call)

    def is_last(use: Use) -> bool:
        if use.operation is call:
            return use.index == position
        return is_over(use.operation) and not is_lent(use)

    is_ready = not isinstance(value, OpResult) or is_over(value.op)
    return is_ready and all(map(is_last, reads_of(value)))


def _choose(call: CallOp, dead: list[int], hazards: Hazards, facts: Facts) -> list[tuple[int, int]]:
    """Pairs of a result and an operand, where a tie costs the kernel no time."""
    flow, axes = hazards.flow, hazards.axes
    if flow.reductions:
        is_inner = next(reversed(axes)) in flow.reduced
        row = product(size for axis, size in axes.items() if (axis in flow.reduced) == is_inner)
        if flow.carried or facts.estimate(row) < (_LONG_ROW if is_inner else _MANY_COLUMNS):
            return []
    pairs: list[tuple[int, int]] = []
    free = list(dead)
    for result in call.results:
        if result in call.ties.values() or flow.domain[hazards.stores[result.index]] != flow.space:
            continue
        for position in free:
            if call.args[position].type == result.type and hazards.is_free(result.index, position):
                pairs.append((result.index, position))
                free.remove(position)
                break
    return pairs
