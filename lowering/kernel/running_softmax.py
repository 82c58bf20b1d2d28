"""The softmax of a chain, one step at a time. Each of a thread's two rows has four lanes.

    top = max(top, the step's scores)
    weights = exp(scores - top)
    total, sums = (total, sums) * exp(old top - top)
    total += weights

The lanes agree on the maximum in each step, but add their totals only at the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import as_expr
from fuser.dialects.sched.chain_ops import SoftmaxOp
from fuser.dialects.sched.nest import Loop
from fuser.lowering.emit.arithmetic import Arithmetic
from fuser.lowering.emit.emitter import Emitter
from fuser.lowering.kernel.tiles import Tile

_LANE_DISTANCES = 1, 2


class RunningSoftmax:
    def __init__(self, out: Emitter, op: SoftmaxOp, step: Sequence[Loop]) -> None:
        """`step` are the loops over a thread's scores: groups of columns, rows, and a pair."""
        self._out, self._op, self._m = out, op, Arithmetic(out, DType.f32)
        self._group, self._half, self._pair = step
        self._top = self._new("top", self._half)
        # Two sums for each row halve the chains of instructions that wait for each other.
        self._totals = self._new("total", self._half, self._pair)
        with out.loops([self._half]):
            self._top.write(out, self._m.value(-math.inf))
            with out.loops([self._pair]):
                self._totals.write(out, self._m.value(0))

    def step(self, scores: Tile, sums: Tile, sum_loops: Sequence[Loop]) -> Tile:
        """Gives `exp(x - top)`. `sum_loops` are those over one row of `sums`."""
        out, m = self._out, self._m
        weights = self._new("weights", self._group, self._half, self._pair)
        with out.loops([self._half]):
            old, top = self._top.read(out), self._maximum(scores)
            self._top.write(out, top)
            base = m.where(m.apply("eq", top, -math.inf), 0, top)
            ratio = self._exponential(old, base, is_exact=True)
            with out.loops([self._pair]):
                self._totals.write(out, m.apply("mul", self._totals.read(out), ratio))
            with out.loops([self._group, self._pair]):
                weights.write(out, weight := self._exponential(scores.read(out), base))
                self._totals.write(out, m.apply("add", self._totals.read(out), weight))
            with out.loops(sum_loops):
                sums.write(out, m.apply("mul", sums.read(out), ratio))
        return weights

    def finish(self) -> tuple[Tile, Tile]:
        out, m = self._out, self._m
        top, total = self._new("top", self._half), self._new("total", self._half)
        with out.loops([self._half]):
            own = self._top.read(out)
            scaled = m.apply("mul", own, self._op.factor)
            top.write(out, m.where(m.apply("eq", own, -math.inf), 0, scaled))
            total.write(out, self._across_lanes("add", self._totals))
        return top, total

    def _new(self, name: str, *loops: Loop) -> Tile:
        return Tile.in_registers(self._out, DType.f32, loops, name)

    def _maximum(self, scores: Tile) -> SSAValue:
        out, tops = self._out, self._new("tops", self._pair)
        with out.loops([self._pair]):
            tops.write(out, self._top.read(out))
            with out.loops([self._group]):
                tops.write(out, self._m.apply("maximum", tops.read(out), scores.read(out)))
        return self._across_lanes("maximum", tops)

    def _across_lanes(self, name: str, pair: Tile) -> SSAValue:
        out = self._out
        slots = (pair.slot.substitute({self._pair.name: as_expr(n)}) for n in range(2))
        value = self._m.apply(name, *(out.load(pair.array, slot) for slot in slots))
        for distance in _LANE_DISTANCES:
            other = out.op(cuda.ShuffleOp, (value, out.index(distance)), value.type)
            value = self._m.apply(name, value, other)
        return value

    def _exponential(self, x: SSAValue, base: SSAValue, is_exact: bool = False) -> SSAValue:
        """With a scale, the scaled base is rounded. That cancels, since `is_exact` rounds the old
        one in the same way."""
        m, scale = self._m, self._op.factor * math.log2(math.e)
        rounding = Arithmetic(self._out, DType.f32, may_contract=False)
        if self._op.scale:
            scaled = (rounding if is_exact else m).apply("mul", x, scale)
            exponent = m.apply("sub", scaled, rounding.apply("mul", base, scale))
        else:
            exponent = m.apply("mul", m.apply("sub", x, base), scale)
        return m.call("flushing_exp2", exponent)
