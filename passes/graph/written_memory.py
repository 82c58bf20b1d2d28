"""Adds the copies without which a write could not happen in place.

    %y = fusion.neg %x                   %y = fusion.neg %x
    %done = fusion.update %x, %y    ->   %new = fusion.copy %y
    fusion.return %y                     %done = fusion.update %x, %new

Made this early, such a copy fuses: here one kernel stores both `%y` and `%x`.
"""

from __future__ import annotations

from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.rewriter import Rewriter

from fuser.dialects.common.base import retype
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import Passing, Tensor, tensor
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.ops import CopyOp, GraphOp, ViewOp
from fuser.dialects.fusion.program import AliasOp, FuncOp, entry_of
from fuser.dialects.fusion.writes import ScatterOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import is_seen


def previous_version(value: SSAValue) -> SSAValue | None:
    """The value whose memory `value` is meant to take over."""
    if isinstance(owner := value.owner, ScatterOp):
        return owner.destination
    ties = owner.ties.items() if isinstance(owner, OpaqueOp) else ()
    return next((result.op.operands[p] for p, result in ties if result is value), None)


def versions(update: UpdateOp) -> list[SSAValue]:
    """The update's value, and those before it that are meant to lie in the same memory."""
    found = [update.value]
    while previous := previous_version(found[-1]):
        found.append(previous)
    return found


def first_version(update: UpdateOp) -> SSAValue:
    return versions(update)[-1]


def separate_written_memory(func: FuncOp, facts: Facts) -> None:
    if func is not entry_of(facts.module):
        return
    updates = [op for op in func.block.ops if isinstance(op, UpdateOp)]
    _absorb_copies(func, {value for update in updates for value in versions(update)})
    targets = {update.target for update in updates}
    for position, value in enumerate(func.terminator.operands if updates else ()):
        if _viewed(value) in targets:  # the caller gets the old value
            _copy_operand(func.terminator, position, tensor(value).logical())
    taken, overwritten = set[SSAValue](), _possible_views(func, targets)
    for update in updates:
        new = update.value
        if new is not update.target and (new in overwritten or _needs_own_memory(new, taken)):
            _copy_operand(update, 1, _dense(update.value))
        taken.add(update.value)
    bound_for = {value: update.target for update in updates for value in versions(update)}
    for op in [op for op in func.block.ops if isinstance(op, ScatterOp) and not op.view]:
        old, layout = op.destination, tensor(op.destination)
        is_kept_input = isinstance(old, BlockArgument) and bound_for.get(op.result) is not old
        is_whole = not isinstance(old.owner, AliasOp) and not layout.expanded
        if is_kept_input or not is_whole or layout.passing is not Passing.MEMORY:
            _copy_operand(op, 0, _dense(old))


def _absorb_copies(func: FuncOp, in_inputs: set[SSAValue]) -> None:
    """A copy that only gives a scatter's result a layout goes, and the scatter takes the layout."""
    for copy in [op for op in func.block.ops if isinstance(op, CopyOp) and op.type.strides]:
        scatter = copy.input.owner
        if not isinstance(scatter, ScatterOp) or scatter.view or scatter.type.strides:
            continue
        if not (copy.input in in_inputs or is_seen(copy.input) or copy.type.expanded):
            Rewriter.replace_op(copy, [], [retype(copy.input, copy.type)])


def _needs_own_memory(value: SSAValue, taken: set[SSAValue]) -> bool:
    """Whether an update must not simply put `value` in its input."""
    if isinstance(_viewed(value), BlockArgument):  # that input may be overwritten first
        return True
    if not isinstance(value.owner, GraphOp):
        return False
    return bool(tensor(value).expanded) or value in taken or is_seen(value)


def _possible_views(func: FuncOp, bases: set[SSAValue]) -> set[SSAValue]:
    """`bases`, and what may lie in their memory, also by way of calls."""
    found = set(bases)
    for op in func.block.ops:
        if isinstance(op, OpaqueOp):
            if any(op.args[position] in found for position in op.lent):
                found.update(set(op.results) - set(op.ties.values()))
        elif isinstance(op, ViewOp | AliasOp) and op.operands[0] in found:
            found.update(op.results)
    return found


def _viewed(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, ViewOp | AliasOp):
        value = value.owner.operands[0]
    return value


def _dense(value: SSAValue) -> Tensor:
    return Tensor(tensor(value).dtype, tensor(value).shape)


def _copy_operand(op: Operation, position: int, result: Tensor) -> None:
    value = op.operands[position]
    copy = inherit(CopyOp.of([value], [result]), value.owner)
    assert op.parent is not None
    op.parent.insert_op_before(copy, op)
    op.operands[position] = copy.result
