"""Decides what is written in place.

    %new = fusion.call @segment0 %x, %y          %new = fusion.call @segment0 %x, %y
    %done = fusion.update %x, %new         ->        puts [0] into [0]
    fusion.return %done                          fusion.return %new

Up to here every op gives a new value. Three kinds of result want the memory of an old one: the
value of a `fusion.update`, the result of a scatter, and what an opaque call writes `into`. One gets
that memory if every other reader of the old value can run first, and its own kernel loads no
element that another thread stores. Otherwise there is a copy, whose `because` clause says why: an
update stays as the copy that it is, and the other two get a copy of their destination.

The pass assumes that an updated input overlaps no other input. The runtime checks that.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.base import retype
from fuser.dialects.common.tensor import Passing, tensor
from fuser.dialects.fusion.attention import TensorCoreOp
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.ops import GraphOp
from fuser.dialects.fusion.products import ContractOp
from fuser.dialects.fusion.program import (
    BufferizedOp,
    CallOp,
    FuncOp,
    ReturnOp,
    base_of,
    entry_of,
)
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.index_maps import may_overlap_itself, same_layout
from fuser.passes.buffers.callees import Callees
from fuser.passes.buffers.order import StepOrder
from fuser.passes.buffers.reuse import reuse_dead_operands
from fuser.passes.buffers.sharing import has_own_memory, reads_of


@dataclass(frozen=True)
class BufferizePass(ModulePass):
    """Write updates, scatters and mutating calls in place, and reuse dead operands."""

    name = "bufferize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        entry = entry_of(op)
        if any(isinstance(each, GraphOp) for each in entry.block.ops):
            raise PassFailedException("bufferize needs a segmented module; run segment first")
        if not _is_bufferized(op):
            _Bufferizer(entry, Facts(op)).run()
            if any(isinstance(each, OpaqueOp) and each.into for each in entry.block.ops):
                op.body.block.insert_op_before(BufferizedOp.of(), entry)


def _is_bufferized(module: ModuleOp) -> bool:
    """The pass runs only once. Afterwards, nothing says which inputs may be written."""
    calls = (op for op in entry_of(module).block.ops if isinstance(op, CallOp))
    has_ties = any(call.into or call.batch for call in calls)
    has_kernels = any(op.regions and not isinstance(op, FuncOp) for op in module.ops)
    return has_ties or has_kernels or any(isinstance(op, BufferizedOp) for op in module.ops)


class _Bufferizer:
    def __init__(self, entry: FuncOp, facts: Facts) -> None:
        self._block, self._facts = entry.block, facts
        self._order, self._callees = StepOrder(entry.block), Callees(facts)
        self._updates = [op for op in entry.block.ops if isinstance(op, UpdateOp)]
        counts = Counter(update.target for update in self._updates)
        self._repeated = {target for target, count in counts.items() if count > 1}
        self._bound_for: dict[SSAValue, SSAValue] = {}
        """The values on the way to an update, each with the input that it may be written to."""
        self._inside: dict[SSAValue, SSAValue] = {arg: arg for arg in entry.block.args}
        """The values that lie in the memory of an input, each with that input."""
        self._temporaries: set[SSAValue] = set()
        self._reasons: dict[SSAValue, str] = {}
        """For an updated input, what first kept its new value out of it."""

    def run(self) -> None:
        for update in self._updates:
            if update.target in self._repeated:
                self._reasons[update.target] = "it is updated more than once"
            else:
                self._trace(update)
        for op in list(self._block.ops):
            if isinstance(op, CallOp):
                self._place_results(op)
            elif isinstance(op, OpaqueOp):
                self._place_overwritten(op)
            if has_own_memory(op):
                tied = op.ties.values() if isinstance(op, CallOp | OpaqueOp) else ()
                self._temporaries.update(result for result in op.results if result not in tied)
        for update in self._updates:
            self._finish(update)
        calls = [op for op in self._block.ops if isinstance(op, CallOp)]
        reuse_dead_operands(calls, self._temporaries, self._order, self._callees, self._facts)
        self._callees.specialize(calls)

    def _trace(self, update: UpdateOp) -> None:
        """Walks back from the update's value through the destinations of partial writes."""
        value: SSAValue | None = update.value
        while isinstance(value, OpResult):
            readers = (use.operation for use in reads_of(value))
            if any(isinstance(op, ReturnOp | UpdateOp) and op is not update for op in readers):
                self._reasons[update.target] = "its new value is needed as a tensor of its own too"
                return
            self._bound_for[value] = update.target
            value = self._destination_of(value)

    def _destination_of(self, result: OpResult) -> SSAValue | None:
        op, position = result.op, None
        if isinstance(op, CallOp):
            position = self._callees.destinations(op).get(result.index)
        elif isinstance(op, OpaqueOp):
            position = next((p for p, tied in op.ties.items() if tied is result), None)
        return None if position is None else op.operands[position]

    def _place_results(self, call: CallOp) -> None:
        destinations = self._callees.destinations(call)
        whole = {
            result.index: target
            for result in call.results
            if result.index not in destinations and (target := self._bound_for.get(result))
            if self._accepts(target, self._objection_to_update(call, result, target))
        }
        # A result that is refused gets its own layout back, which makes another kernel.
        while refused := [
            index
            for index, target in whole.items()
            if not self._accepts(target, self._hazard(call, index, target, whole))
        ]:
            del whole[refused[0]]
        for index, position in destinations.items():
            destination = call.args[position]
            reason = self._hazard(call, index, destination, whole)
            reason = reason or self._objection_to_write(call, position, call.results[index])
            if reason:
                destination = self._copy(destination, call.results[index], reason)
            self._tie(call, index, destination)
        for index, target in whole.items():
            self._tie(call, index, target)

    def _place_overwritten(self, op: OpaqueOp) -> None:
        for position, result in op.ties.items():
            if reason := self._objection_to_write(op, position, result):
                op.operands[position] = self._copy(op.args[position], result, reason)
            self._move_in(result, op.args[position])

    def _accepts(self, target: SSAValue, reason: str | None) -> bool:
        if reason:
            self._reasons.setdefault(target, reason)
        return not reason

    def _hazard(
        self, call: CallOp, index: int, old: SSAValue, whole: dict[int, SSAValue]
    ) -> str | None:
        """Why the call's own loads keep result `index` out of the memory of `old`."""
        if old not in call.args:
            return None
        layouts = [tensor(whole.get(result.index, result)) for result in call.results]
        return self._callees.hazards(call, layouts).of(index, call.args.index(old))

    def _objection_to_update(self, call: CallOp, result: OpResult, target: SSAValue) -> str | None:
        """Why a kernel cannot write all of an input."""
        ours, theirs, known = tensor(result), tensor(target), self._facts.known
        if theirs.passing is not Passing.MEMORY:
            return "it is not on the device"
        if may_overlap_itself(theirs, self._facts):
            return "some of its elements may share an address"
        if not same_layout(ours, theirs, known):
            has_same_shape = all(map(known.same, ours.stored_shape, theirs.shape))
            if not (
                has_same_shape and all(self._takes_any_layout(u.operation) for u in result.uses)
            ):
                return "its new value is needed in another layout"
        return self._objection_of_readers(call, target)

    def _takes_any_layout(self, op: Operation) -> bool:
        if not isinstance(op, CallOp):
            return isinstance(op, UpdateOp)
        has_product = any(
            isinstance(each, ContractOp | TensorCoreOp) for each in self._callees.of(op).block.ops
        )
        return not has_product and not self._callees.destinations(op)

    def _objection_to_write(self, op: Operation, position: int, result: OpResult) -> str | None:
        """Why `op` cannot change some elements of an operand, and leave the others."""
        old = op.operands[position]
        base = base_of(old)
        if base in self._inside:
            if self._bound_for.get(result) is not self._inside[base]:
                return "the destination is an input that must keep its value"
            if not same_layout(tensor(old), tensor(self._inside[base]), self._facts.known):
                return "the destination is an input in another layout"
        elif base not in self._temporaries:
            return "the destination's memory may belong to another tensor"
        if not same_layout(tensor(old), tensor(result), self._facts.known):
            return "the result is needed in another layout than its destination has"
        if isinstance(op, CallOp) and position in op.ties:
            return "another result takes the destination's memory"
        return self._objection_of_readers(op, old)

    def _objection_of_readers(self, writer: Operation, old: SSAValue) -> str | None:
        """Moves the other readers of `old` ahead of `writer`, or says why it cannot."""
        reads = list(reads_of(old, writer))
        own = [writer.operands[use.index] for use in reads if use.operation is writer]
        if own not in ([], [old]):
            return "the step also reads the old value through another operand"
        others = (use.operation for use in reads if use.operation is not writer)
        if not self._order.move_ahead(others, writer):
            return "a later step needs the old value"
        return None

    def _copy(self, value: SSAValue, result: OpResult, reason: str) -> SSAValue:
        """A copy of `value` in the layout of `result`, made just before the op of `result`."""
        layout, order = tensor(result), self._order
        if target := self._bound_for.get(result):
            self._reasons.setdefault(target, reason)
        copy = self._callees.copy(value, layout, result.op, reason)
        order.insert_before([copy], result.op)
        self._temporaries.add(copy.results[0])
        return copy.results[0]

    def _tie(self, call: CallOp, index: int, old: SSAValue) -> None:
        if old not in call.args:
            call.operands = [*call.args, old]
        call.tie(index, call.args.index(old))
        self._move_in(call.results[index], old)

    def _move_in(self, result: SSAValue, old: SSAValue) -> None:
        """Notes that `result` lies in the memory of `old`, whose type it takes."""
        if result.type != old.type:
            result = retype(result, tensor(old))
        if input_ := self._inside.get(base_of(old)):
            self._inside[result] = input_
        else:
            self._temporaries.add(result)

    def _finish(self, update: UpdateOp) -> None:
        reason = self._reasons.get(update.target)
        if self._inside.get(update.value) is update.target and update.target not in self._repeated:
            Rewriter.replace_op(update, [], [update.value])
        else:
            update.because = StringAttr(reason or "no kernel computes its new value")
