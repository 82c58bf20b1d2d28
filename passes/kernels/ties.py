"""Lets a kernel write an output over one of its inputs.

    kernel(%x, %out)                    kernel(%x)
      %0 = sched.load %x at i      ->     %0 = sched.load %x at i
      sched.store %1, %out at i           sched.store %1, %x at i

Threads run in any order, so an element may be loaded only by the thread that stores it, or else
be one that no thread stores.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from xdsl.ir import Operation

from fuser.dialects.common.expr import Expr, less, symbol
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.common.tensor import tensor
from fuser.dialects.sched.body import LoadOp, StoreOp, SubscriptOp
from fuser.dialects.sched.dataflow import Dataflow
from fuser.dialects.sched.kernel import KernelOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.kernels.segment import Segment, Unfusable

Ties = Mapping[int, int]
"""For the position of an output, the position of the input whose memory it takes."""


class Hazards:
    """Says which ties are safe in the untied kernel that `build_kernel` made of a segment."""

    def __init__(self, kernel: KernelOp, segment: Segment, facts: Facts) -> None:
        self._kernel, self._facts = kernel, facts
        self.axes = kernel.axes
        self._inputs = kernel.block.args[: len(segment.inputs)]
        stores = {op.buffer: op for op in kernel.ops_of(StoreOp)}
        self.stores = [stores[buffer] for buffer in kernel.block.args[len(segment.inputs) :]]

    @cached_property
    def flow(self) -> Dataflow:
        return self._kernel.dataflow()

    def loads_of(self, input_: int) -> list[LoadOp]:
        users = (use.operation for use in self._inputs[input_].uses)
        return [op for op in users if isinstance(op, LoadOp)]

    def of(self, output: int, input_: int) -> str | None:
        """Why the output cannot be written over the input, which has the same layout."""
        store = self.stores[output]
        for load in self.loads_of(input_):
            if self.flow.contractions:
                return "the kernel has a product, whose tiles read beyond what they write"
            if not self._facts.known.same(load.at.data, store.at.data):
                if not self._are_apart(load, store):
                    return "the kernel reads elements of it at other places than it writes"
            elif self.flow.may_collide(store):
                return "the kernel reads it at indices that may repeat"
            elif not self._has_one_reader(load, store):
                return "threads other than the one that writes an element read it too"
        return None

    def is_free(self, output: int, input_: int) -> bool:
        """Whether the tie is safe, and keeps no store waiting for a later stage."""
        store, loads = self.stores[output], self.loads_of(input_)
        return not self.of(output, input_) and not any(self._is_read_later(k, store) for k in loads)

    def _has_one_reader(self, load: LoadOp, store: StoreOp) -> bool:
        """Whether only the thread that stores an element needs its old value. If the store spans
        the space, each element has its own thread. A smaller store, such as that of a running mean,
        is done by one of many threads, so the load may feed only stores like it."""
        flow = self.flow
        if flow.domain[store] == flow.space:
            # The store waits for the load's last stage. With carried sums, that costs registers.
            return not flow.carried or not self._is_read_later(load, store)
        is_per_row = bool(flow.reduced) and flow.domain[store] == flow.space - flow.reduced
        return (is_per_row or store in flow.epilogue) and all(
            isinstance(sink, StoreOp) and self._time_and_owner(sink) == self._time_and_owner(store)
            for sink in self._sinks_of(load)
        )

    def _is_read_later(self, load: LoadOp, store: StoreOp) -> bool:
        return any(self.flow.stage[sink] > self.flow.stage[store] for sink in self._sinks_of(load))

    def _time_and_owner(self, op: Operation) -> tuple[object, ...]:
        return self.flow.domain[op], self.flow.stage[op], op in self.flow.epilogue

    def _sinks_of(self, load: LoadOp) -> list[Operation]:
        """The sinks that need `load`, other than through another sink."""
        reached: set[Operation] = {load}
        sinks: list[Operation] = []
        for op in self.flow.ops:
            if not reached.isdisjoint(self.flow.producers[op]):
                if op in self.flow.sinks:
                    sinks.append(op)
                else:
                    reached.add(op)
        return sinks

    def _are_apart(self, load: LoadOp, store: StoreOp) -> bool:
        """Whether one address stays below the other, as a whole or modulo some stride."""
        kernel, layout = self._kernel, tensor(store.buffer)
        extents = kernel.axes | {op.named.data: op.below.data for op in kernel.ops_of(SubscriptOp)}
        others = {name: symbol(f"{name}.other") for name in extents}
        known = self._facts.known.over(extents | {f"{n}.other": e for n, e in extents.items()})
        read = load.at.data.substitute(others) - layout.offset
        written = store.at.data - layout.offset
        slopes = (written.slope(name) for name in extents)
        strides = (s for s in (*layout.layout, *slopes) if s is not None and s not in (0, 1))
        return _are_ordered(read, written, known) or any(
            _are_ordered(read % stride, written % stride, known)
            for stride in dict.fromkeys(strides)
            if stride.names.isdisjoint(extents)
        )


def _are_ordered(a: Expr, b: Expr, known: Simplifier) -> bool:
    a, b = known.simplify(a), known.simplify(b)
    return known.proves(less(a, b)) or known.proves(less(b, a))


def tie(kernel: KernelOp, segment: Segment, ties: Ties, facts: Facts) -> KernelOp:
    """Gives each tied pair one parameter. Raises `Unfusable` if that would change the results."""
    inputs = list(segment.inputs)
    for output, (value, _) in enumerate(segment.outputs):
        if segment.scatter_of(value) and output not in ties:
            raise Unfusable("a scatter writes only its update; run bufferize first")
    if not ties:
        return kernel
    block, hazards = kernel.block, Hazards(kernel, segment, facts)
    for output, input_ in ties.items():
        if reason := hazards.of(output, input_):
            name = inputs[input_].name_hint or input_
            raise Unfusable(f"%{name} cannot be overwritten: {reason}")
    for output, input_ in sorted(ties.items()):
        store = hazards.stores[output]
        parameter = store.buffer
        parameter.replace_all_uses_with(block.args[input_])
        block.erase_arg(block.args[block.args.index(parameter)])
        block.add_op(block.detach_op(store))  # after every load of the old value
    return kernel
