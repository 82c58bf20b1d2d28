"""The bytes that a kernel moves through each argument, and the widths in which it moves them.

Bytes count once for each walk over a tensor. What many threads read within one walk, such as a
bias, comes from a cache after the first, and counts once too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from math import prod

from xdsl.dialects import memref, vector
from xdsl.dialects.builtin import VectorType
from xdsl.ir import Attribute, Operation, SSAValue

from fuser.dialects import cuda, ptx
from fuser.dialects.common.tensor import tensor
from fuser.dialects.sched.body import LoadOp, ReduceOp, StoreOp
from fuser.dialects.sched.dataflow import producer
from fuser.dialects.sched.groups import group_of
from fuser.dialects.sched.kernel import KernelOp


class KernelTraffic:
    """The counters are keyed by the position of the argument, and by whether it is written."""

    def __init__(self, kernel: KernelOp, sizes: Mapping[str, int]) -> None:
        self._flow, self._sizes = kernel.dataflow(), sizes
        self._extents = {axis: extent.evaluate(sizes) for axis, extent in kernel.extents.items()}
        self._arguments = kernel.block.args
        self.needed = self._touched(self._flow.ops)
        self.moved: Counter[tuple[int, bool]] = Counter()
        flow, held = self._flow, set[Operation]()
        kept = {producer(op.value) for op in kernel.places().rows}
        for stage in sorted({flow.stage[op] for op in flow.sinks}):
            walk = flow.needed_for((op for op in flow.sinks if flow.stage[op] == stage), held)
            self.moved += self._touched(walk)
            held.update(op for op in walk if op in kept or not flow.axes(op) & flow.swept)

    def _touched(self, ops: Iterable[Operation]) -> Counter[tuple[int, bool]]:
        counts: Counter[tuple[SSAValue, bool]] = Counter()
        for op in ops:
            if isinstance(op, LoadOp | StoreOp):
                counts[op.buffer, isinstance(op, StoreOp)] += self._bytes_of(op)
        total: Counter[tuple[int, bool]] = Counter()
        for (buffer, is_write), count in counts.items():
            whole = tensor(buffer).stored_bytes.evaluate(self._sizes)
            total[self._arguments.index(buffer), is_write] = min(count, whole)
        return total

    def _bytes_of(self, op: LoadOp | StoreOp) -> int:
        if any(isinstance(each, ReduceOp) and each.partial for each in self._flow.producers[op]):
            return tensor(op.buffer).stored_bytes.evaluate(self._sizes)  # a row for each block
        summed = op.at.data.names & {each.axis for each in self._flow.contractions}
        points = prod(self._extents[axis] for axis in self._flow.domain[op] | summed)
        if (group := group_of(op.parent)) and group.named.data in op.at.data.names:
            points *= group.count.data.evaluate(self._sizes)
        return points * tensor(op.buffer).dtype.itemsize


def access_widths(parameter: SSAValue, itemsize: int, is_write: bool) -> tuple[int, ...]:
    """The bytes of each store, or of each load, through a parameter of a `gpu.func`. The widest
    comes first."""
    widths = set()
    for op in (use.operation for use in parameter.uses):
        match op:
            case cuda.EntryValueOp():  # The parameter is a column of a batch's table.
                return access_widths(op.result, itemsize, is_write)
            case memref.LoadOp() | vector.LoadOp() | cuda.ShiftedLoadOp() if not is_write:
                widths.add(_elements(op.results[0].type))
            case memref.StoreOp() | vector.StoreOp() if is_write:
                widths.add(_elements(op.operands[0].type))
            case cuda.AsyncCopyOp() if not is_write:
                widths.add(op.width)
            case ptx.TensorMapOp() if op.is_stored_to == is_write:
                widths.add(op.box.data[0])
    return tuple(width * itemsize for width in sorted(widths, reverse=True))


def _elements(type_: Attribute) -> int:
    return type_.element_count() if isinstance(type_, VectorType) else 1
