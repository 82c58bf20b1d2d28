"""Schedules a kernel that adds up a function of some scores over a batch.

That is the gradient of a bias which the batch shares. A block takes one tile of the bias, and walks
the batch, so the gradients of the single scores are never stored.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from xdsl.ir import Operation

from fuser.dialects.common.integers import ceil_div
from fuser.dialects.ptx import ROW_BYTES, SWIZZLE_BYTES
from fuser.dialects.sched.body import LoadOp
from fuser.dialects.sched.chain_ops import TotalOp
from fuser.dialects.sched.dataflow import producer
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.placement import PlaceOp
from fuser.dialects.sched.schedule import DependentLaunchOp, Memory
from fuser.dialects.sched.tensor_cores import (
    PANEL,
    SLAB,
    PersistOp,
    TensorizeOp,
    epilogue_objection,
)
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.tensor_maps import NotStrided, strided_view
from fuser.passes.chains.problem import align_pairs
from fuser.passes.chains.tiling import accumulator_loops
from fuser.passes.chains.worth import MAX_SCORES
from fuser.passes.kernels.segment import Unfusable

_WARPGROUPS = 2
_ROWS = SLAB * _WARPGROUPS
_MAX_DEPTH = 8


class TotalTiling:
    """Raises `Unfusable` if the kernel has no good one."""

    def __init__(self, kernel: KernelOp, facts: Facts) -> None:
        self._kernel, self._facts, self._flow = kernel, facts, kernel.dataflow()
        (self._total, *others), flow = kernel.ops_of(TotalOp), self._flow
        if others or flow.reduced or not facts.device.has_wgmma or epilogue_objection(flow):
            raise Unfusable("it does more than add up scores")
        self._inside = flow.needed_for([self._total])
        after = flow.needed_for(flow.sinks, known=[self._total])
        if not set(flow.contractions).isdisjoint(after):
            raise Unfusable("it needs single scores too")
        if len(flow.contractions) > MAX_SCORES:
            raise Unfusable("it needs too many registers")
        self._factors = [producer(each) for op in flow.contractions for each in op.factors]
        self._rows, self._columns = self._sides()
        if 2 * self._tiles < facts.device.sms:
            raise Unfusable("its result has too few tiles for the device")

    def _sides(self) -> tuple[str, str]:
        """The columns are the innermost axis, and the rows the longest of the other factor's."""
        flow, kernel = self._flow, self._kernel
        pairs = [[flow.domain[producer(each)] for each in op.factors] for op in flow.contractions]
        own = [axis for axis in kernel.axes if all((axis in a) != (axis in b) for a, b in pairs)]
        rows = [axis for axis in own if all((axis in a) != (own[-1] in a) for a, _ in pairs)]
        if not rows or not all(map(flow.is_plain_load, self._factors)):
            raise Unfusable("a factor is a vector, or is computed")
        down = max(reversed(rows), key=lambda axis: self._facts.estimate(kernel.axes[axis]))
        for op in flow.contractions:
            for load in map(producer, op.factors):
                assert isinstance(load, LoadOp)
                side = down if down in flow.domain[load] else own[-1]
                try:
                    strided_view(load, (op.axis, side), kernel.extents, self._facts)
                except NotStrided as error:
                    raise Unfusable(f"TMA cannot load a factor: {error}") from None
        return down, own[-1]

    @property
    def _tiles(self) -> int:
        sides = {self._rows: _ROWS, self._columns: PANEL}
        sizes = ((self._facts.estimate(n), sides.get(a, 1)) for a, n in self._kernel.axes.items())
        return prod(ceil_div(*each) for each in sizes)

    def steps(self) -> list[Operation]:
        kernel, facts = self._kernel, self._facts
        loads = [op for op in kernel.ops_of(LoadOp) if op not in self._factors]
        align_pairs(loads, self._columns, kernel.extents, facts)
        return [
            *accumulator_loops(kernel, (self._rows, self._columns), _WARPGROUPS, PANEL, facts),
            TensorizeOp.of(rows=self._rows, columns=self._columns),
            PersistOp.of(blocks=facts.device.sms),
            *self._places(loads),
            DependentLaunchOp.of(),
        ]

    def _places(self, loads: list[LoadOp]) -> Iterator[PlaceOp]:
        room = self._facts.device.block_shared - SWIZZLE_BYTES
        depth = min(room // ((_ROWS + PANEL) * ROW_BYTES), _MAX_DEPTH)
        yield from (PlaceOp.get(op.results[0], Memory.SHARED, 0, depth) for op in self._factors)
        early = (op for op in loads if op in self._inside and self._flow.is_plain_load(op))
        yield from (PlaceOp.get(op.result, Memory.REGISTERS) for op in early)
