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

from fuser.dialects import cuda
from fuser.dialects.common.tensor import tensor
from fuser.dialects.sched.body import LoadOp, StoreOp
from fuser.dialects.sched.dataflow import producer
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.schedule import KeepOp


class KernelTraffic:
    """The counters are keyed by the position of the argument."""

    def __init__(self, kernel: KernelOp, sizes: Mapping[str, int]) -> None:
        self._flow, self._sizes = kernel.dataflow(), sizes
        self._extents = {axis: extent.evaluate(sizes) for axis, extent in kernel.axes.items()}
        self._arguments = kernel.block.args
        self.needed = self._touched(self._flow.ops)
        self.moved: Counter[int] = Counter()
        flow, held = self._flow, set[Operation]()
        kept = {producer(op.value) for op in kernel.ops_of(KeepOp)}
        for stage in sorted({flow.stage[op] for op in flow.sinks}):
            walk = flow.needed_for((op for op in flow.sinks if flow.stage[op] == stage), held)
            self.moved += self._touched(walk)
            held.update(op for op in walk if op in kept or not flow.axes(op) & flow.swept)

    def _touched(self, ops: Iterable[Operation]) -> Counter[int]:
        counts: Counter[SSAValue] = Counter()
        for op in ops:
            if isinstance(op, StoreOp):  # a store covers its buffer, even a workspace
                counts[op.buffer] += tensor(op.buffer).stored_bytes.evaluate(self._sizes)
            elif isinstance(op, LoadOp):
                points = prod(self._extents[axis] for axis in self._flow.domain[op])
                counts[op.buffer] += points * tensor(op.buffer).dtype.itemsize
        return Counter(
            {
                position: min(counts[buffer], tensor(buffer).stored_bytes.evaluate(self._sizes))
                for position, buffer in enumerate(self._arguments)
                if buffer in counts
            }
        )


def access_widths(parameter: SSAValue, itemsize: int) -> tuple[int, ...]:
    """The bytes of each load and store through a parameter of a `gpu.func`, the widest first."""
    widths = set()
    for op in (use.operation for use in parameter.uses):
        match op:
            case memref.LoadOp() | vector.LoadOp() | cuda.ShiftedLoadOp():
                widths.add(_elements(op.results[0].type))
            case memref.StoreOp() | vector.StoreOp():
                widths.add(_elements(op.operands[0].type))
            case cuda.AsyncCopyOp():
                widths.add(op.width)
    return tuple(width * itemsize for width in sorted(widths, reverse=True))


def _elements(type_: Attribute) -> int:
    return type_.element_count() if isinstance(type_, VectorType) else 1
