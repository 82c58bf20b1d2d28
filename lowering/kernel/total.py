"""Lowers a kernel that adds up a function of its products over a batch.

for each tile of this block:
    load what the whole batch shares
    for each batch: the products, and a sweep that adds to the totals
    the epilogue
"""

from __future__ import annotations

from dataclasses import replace

from xdsl.dialects import gpu

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import minimum, product
from fuser.dialects.sched.body import LoadOp
from fuser.dialects.sched.chain_ops import TotalOp
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.lowering.emit.arithmetic import Arithmetic
from fuser.lowering.kernel.chain import NestedLowering
from fuser.lowering.kernel.context import Held
from fuser.lowering.kernel.kernel import LoweredKernel
from fuser.lowering.kernel.sweep import Sweep
from fuser.lowering.kernel.tiles import Tile


class TotalLowering(NestedLowering):
    def run(self) -> LoweredKernel:
        self._begin()
        grid, resident = self._body.bound_to(Binding.GRID), self._persist.blocks.data
        with self._each_tile(grid, resident):
            (op,), held = self._kernel.ops_of(TotalOp), dict(self._arguments)
            self._epilogue(held | {op.result: self._add_up(op, dict(held))})
        self._out.op(gpu.ReturnOp)
        return self._finish(minimum(product(loop.extent for loop in grid), resident))

    def _add_up(self, op: TotalOp, held: Held) -> Tile:
        out, block, outside = self._out, self._tile, (self._body, self._unmasked)
        early = [
            each for each in self._kernel.ops_of(LoadOp) if self._is_in(Memory.REGISTERS, each)
        ]
        shared = [each.result for each in early if op.axis not in each.at.data.names]
        self._fill(self._unmasked, shared, held)
        loops = [*block.slabs, *block.panels, *block.layout[3:]]
        totals = Tile.in_registers(out, DType.f32, loops, "totals")
        self._clear([totals])
        with self._serial_loop(op.length, "batch") as counter:
            place = {op.axis: self._named(counter, op.length)}
            self._body, self._unmasked = (replace(p, index={**p.index, **place}) for p in outside)
            self._fill(self._unmasked, [k.result for k in early if k.result not in shared], held)
            for each in self._flow.contractions:
                self._multiply([each], held)
            terms = Tile.in_registers(out, DType.f32, loops, "terms")
            Sweep(self._context, self._unmasked, self._flow.space, held).run((), {op.term: terms})
            with out.loops(loops), out.at(op):
                sums = Arithmetic(out, DType.f32).apply("add", totals.read(out), terms.read(out))
                totals.write(out, sums)
        self._body, self._unmasked = outside
        return totals
