"""Ends a kernel with `sched.deal`: each of a row's first threads finishes one of its unrolled rows.

A thread holds a partial sum for each of those. In every round of shuffles it gives half of them
away and adds up the other half, so eight sums take 9 shuffles and not 40. The warps then meet in
shared memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import reduce

from xdsl.dialects import gpu
from xdsl.ir import SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.expr import ZERO, Condition, Expr, delinearize, equal, less
from fuser.dialects.sched.dealing import Deal
from fuser.dialects.sched.nest import Loop, Piece, count, position
from fuser.lowering.emit.arithmetic import Arithmetic, select
from fuser.lowering.kernel.context import Held, KernelContext, tile_loops
from fuser.lowering.kernel.sweep import Sweep
from fuser.lowering.kernel.teams import Team, count_of, number_of
from fuser.lowering.kernel.tiles import Tile


class Dealer:
    def __init__(self, context: KernelContext, body: Piece, deal: Deal, arguments: Held) -> None:
        self._context, self._out, self._body, self._deal = context, context.out, body, deal
        self._axes = context.axes_of(deal.sums[0])
        self._own = tile_loops(body, self._axes)
        self._team = Team.of(body, context.flow.reduced)
        self._add = Arithmetic(self._out, deal.sums[0].dtype)
        names = [loop.name for loop in deal.rows]
        self._places = dict(zip(names, _digits(deal.threads.variable, deal.rows)))
        loops = [k for k in body.loops if k.name not in (*names, deal.threads.name)]
        self._piece = replace(body.substitute(self._places), loops=tuple(loops))
        self._held = dict(arguments)

    def load_operands(self) -> None:
        """They then arrive while the sums are computed."""
        context, flow = self._context, self._context.flow
        for op in filter(flow.is_plain_load, flow.needed_for(self._deal.stores)):
            sweep = Sweep(context, self._piece, context.axes_of(op), self._held)
            tile = sweep.new_tile(op.results[0])
            with self._has_a_row():
                sweep.run((), {op.results[0]: tile})

    def finish(self) -> None:
        out, context, sums = self._out, self._context, self._deal.sums
        for op in (op for op in context.flow.reductions if op not in sums):
            self._held.update(zip(op.results, context.accumulators[op, self._body]))
        warps, states = count_of(self._team.warps), len(sums) * count(self._own)
        first = number_of(self._team.rows) * states
        size = count_of(self._team.rows) * states * warps
        partials = out.shared_array(sums[0].dtype, 1, size, "partial")
        values, start, is_owner = self._across_lanes(list(self._states()))
        with out.when(out.test(is_owner)):
            for number, value in enumerate(values):
                out.store(
                    value, partials, (first + start + number) * warps + number_of(self._team.warps)
                )
        out.op(gpu.BarrierOp)
        with self._has_a_row():
            kept = tile_loops(self._piece, self._axes)
            for number, op in enumerate(sums):
                total = self._held[op.results[0]] = Tile.in_registers(out, op.dtype, kept, "total")
                state = number * count(self._own) + position(self._own).substitute(self._places)
                with out.loops(kept):
                    terms = [out.load(partials, (first + state) * warps + n) for n in range(warps)]
                    total.write(out, reduce(self._sum, terms))
            Sweep(context, self._piece, self._axes, self._held).run(self._deal.stores, {})

    def _has_a_row(self) -> AbstractContextManager[None]:
        deal = self._deal
        return self._out.when(self._out.test([less(deal.threads.variable, count(deal.rows))]))

    def _states(self) -> Iterator[SSAValue]:
        for op in self._deal.sums:
            (tile,) = self._context.accumulators[op, self._body]
            for number in range(count(self._own)):
                yield self._out.load(tile.array, number)

    def _across_lanes(self, values: list[SSAValue]) -> tuple[list[SSAValue], Expr, list[Condition]]:
        """The warp's sums that this lane is left with, the number of the first of them, and whether
        it is the first lane to hold them."""
        out, (lanes,) = self._out, self._team.lanes
        start, is_owner = ZERO, list[Condition]()
        for bit in (1 << exponent for exponent in reversed(range(lanes.count.bit_length() - 1))):
            side, half = lanes.value // bit % 2, len(values) // 2
            if len(values) % 2:
                kept = given = values
                is_owner.append(equal(side, 0))
            else:
                is_upper = out.compare("eq", out.index(side), out.index(1))
                pairs = list(zip(values[:half], values[half:]))
                kept = [select(out, is_upper, upper, lower) for lower, upper in pairs]
                given = [select(out, is_upper, lower, upper) for lower, upper in pairs]
                start += side * half
            taken = [out.op(cuda.ShuffleOp, (value, out.index(bit)), value.type) for value in given]
            values = [*map(self._sum, kept, taken)]
        return values, start, is_owner

    def _sum(self, a: SSAValue, b: SSAValue) -> SSAValue:
        return self._add.apply("add", a, b)


def _digits(number: Expr, loops: Sequence[Loop]) -> list[Expr]:
    return (
        list(delinearize(number % count(loops), [loop.extent for loop in loops])) if loops else []
    )
