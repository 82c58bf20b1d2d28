"""The decision to deal the results of a streamed product out to the threads that summed them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Operation
from xdsl.irdl import irdl_op_definition

from fuser.dialects.sched.body import ReduceOp, StoreOp
from fuser.dialects.sched.dataflow import Dataflow
from fuser.dialects.sched.nest import Loop, LoopNest, count
from fuser.dialects.sched.partners import PartnerOp
from fuser.dialects.sched.schedule import Binding, ScheduleOp


@irdl_op_definition
class DealOp(ScheduleOp):
    """The threads of a row each finish one of the rows that they unroll, where the first thread
    would else finish them all. They load what that needs before they start on the sums."""

    name = "sched.deal"


@dataclass(frozen=True)
class Deal:
    sums: Sequence[ReduceOp]
    stores: Sequence[Operation]
    """Those that follow the sums."""
    rows: Sequence[Loop]
    """The unrolled loops that are dealt out. A sum and its partner stay together."""
    threads: Loop

    @staticmethod
    def of(flow: Dataflow, nest: LoopNest) -> Deal | str:
        """Gives the reason if the kernel's results cannot be dealt out."""
        if not flow.reductions or flow.carried or flow.nested or flow.is_ordered:
            return "sched.deal is for plain reductions"
        last = max(flow.stage[op] for op in flow.reductions)
        sums = [op for op in flow.reductions if flow.stage[op] == last]
        stores = [op for op in flow.sinks if isinstance(op, StoreOp) and flow.stage[op] > last]
        if not all(op.kind.data == "sum" and flow.domain[op] == flow.space for op in sums):
            return "sched.deal needs sums that span the whole space"
        if len({op.dtype for op in sums}) > 1:
            return "sched.deal needs sums of one type"
        if not all(flow.domain[op] == flow.space - flow.reduced for op in stores):
            return "with sched.deal, each row has one element of what is stored after the sums"
        along = [k for k in nest.loops if k.axes & flow.reduced and k.binding.is_parallel]
        across = [loop for loop in nest.loops if not loop.axes & flow.reduced]
        is_plain = not any(loop.binding in (Binding.SERIAL, Binding.VECTOR) for loop in across)
        if nest.peeled_axes or not (
            is_plain and along and along == nest.bound_to(Binding.THREAD)[-1:]
        ):
            return "sched.deal needs the last thread loop to take a row, and no loop over rows"
        paired = {op.axis for op in flow.ops if isinstance(op, PartnerOp)}
        rows = [k for k in across if k.binding is Binding.UNROLL and not k.axes <= paired]
        dealt = frozenset[str]().union(*(loop.axes for loop in rows))
        if any(flow.axes(op) & nest.closure(dealt) for op in flow.reductions if op not in sums):
            return "with sched.deal, an earlier reduction is the same for all unrolled rows"
        if count(rows) > along[0].count:
            return "sched.deal needs a thread for each unrolled row"
        return Deal(sums, stores, rows, along[0])
