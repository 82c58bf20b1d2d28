"""Reduces over a range of positions whose bounds are data.

    total = initial
    for each batch of positions:
        for each load: issue it for all the positions of the batch
        for each position of the batch: total = combine(total, element)

An element is usually behind a chain of loads, each of which gives the address of the next. Going
load by load, a thread waits for memory once for each link of the chain and not for each position.
That needs a loop without branches, so a short batch repeats its last position and drops the result,
and the subscripts are checked after the loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.expr import Expr, as_expr, minimum, symbol
from fuser.dialects.common.tensor import tensor
from fuser.dialects.sched.body import LoadOp
from fuser.dialects.sched.dataflow import Axes, producer
from fuser.dialects.sched.nest import Loop, Piece
from fuser.dialects.sched.ranges import ReduceRangeOp
from fuser.dialects.sched.schedule import Binding
from fuser.lowering.emit.arithmetic import Arithmetic, select
from fuser.lowering.emit.emitter import INDEX
from fuser.lowering.emit.types import storage_type
from fuser.lowering.kernel.context import Held, KernelContext, producers_of, tile_loops
from fuser.lowering.kernel.masks import loops_in_range
from fuser.lowering.kernel.reducers import reducer_of_kind
from fuser.lowering.kernel.subscripts import Subscripts
from fuser.lowering.kernel.sweep import Sweep
from fuser.lowering.kernel.tiles import Tile

_LONGEST = 2**62


class RangeReduction:
    """Adds the result of `op` to `held`. No thread has a loop along which the bounds vary."""

    def __init__(self, context: KernelContext, piece: Piece, op: ReduceRangeOp, held: Held) -> None:
        self._context, self._out = context, context.out
        self._piece, self._op, self._held = piece, op, held
        self._axes = context.axes_of(op)
        loops = tile_loops(piece, self._axes)
        self._total = Tile.in_registers(self._out, op.dtype, loops, op.kind.data)
        self._subscripts = Subscripts(context, piece, context.flow.needed_for([op]))

    def run(self, batch: int) -> None:
        out, op, values = self._out, self._op, dict(self._held)
        mask = self._piece.mask(self._context.axes_of(op.range))
        with out.when(out.test(mask)), out.assuming(mask):
            start, end = (self._bound(value, values) for value in op.range.operands)
            with self._each_element(op.initial, dict(values)) as initial:
                self._total.write(out, initial)
            length = self._named("length", out.add(arith.SubiOp(end, start)))
            trips = Loop(out.new_variable("trip", _LONGEST), length.ceil_div(batch), frozenset())
            with out.loops([trips]):
                self._batch(start, trips.variable * batch, length, batch, values)
        self._subscripts.check()
        self._held[op.result] = self._total

    def _bound(self, value: SSAValue, values: Held) -> SSAValue:
        self._compute(value, self._piece, self._context.axes_of(self._op.range), values)
        return self._out.add(arith.IndexCastOp(self._read(values[value]), INDEX))

    def _named(self, stem: str, value: SSAValue) -> Expr:
        """A name for an index, of which nothing is known but that it is not negative."""
        out = self._out
        name = out.new_variable(stem, _LONGEST)
        out.bind(name, out.add(arith.MaxSIOp(value, out.index(0))))
        return symbol(name)

    def _batch(self, start: SSAValue, done: Expr, length: Expr, batch: int, values: Held) -> None:
        out, op, context, total = self._out, self._op, self._context, self._total
        name = out.new_variable("step", batch)
        step = Loop(name, as_expr(batch), frozenset({name}), Binding.UNROLL)
        piece = replace(self._piece, loops=(step, *self._piece.loops))
        positions = Tile.in_registers(out, tensor(op.position).dtype, [step], "position")
        with out.loops([step]):
            at = out.add(arith.AddiOp(start, out.index(minimum(done + step.variable, length - 1))))
            positions.write(out, out.add(arith.IndexCastOp(at, storage_type(positions.dtype))))
        values = values | {op.position: positions}
        for load in self._loads_by_depth(values):
            steps = step.axes if load in context.flow.ranges else ()
            self._compute(load.result, piece, context.axes_of(load).union(steps), values)
        reducer = reducer_of_kind(op.kind.data, Arithmetic(out, op.dtype))
        with out.loops([step]):
            counts = out.compare("lt", out.index(done + step.variable), out.index(length))
            with self._each_element(op.element, values) as element:
                (new,) = reducer.merge([old := total.read(out)], [element])
                total.write(out, select(out, counts, new, old))

    def _loads_by_depth(self, values: Held) -> list[LoadOp]:
        """The element's loads, each after all those that wait for fewer others."""
        flow, known = self._context.flow, producers_of(values)
        depths: dict[Operation, int] = {}
        for op in flow.needed_for([producer(self._op.element)], known):
            before = (depths.get(each, 0) for each in flow.producers[op])
            depths[op] = max(before, default=0) + isinstance(op, LoadOp)
        loads = (op for op in depths if isinstance(op, LoadOp) and op not in known)
        return sorted(loads, key=depths.__getitem__)

    @contextmanager
    def _each_element(self, value: SSAValue, values: Held) -> Iterator[SSAValue]:
        """Opens the loops over a thread's part of the result, and gives `value` there."""
        self._compute(value, self._piece, self._axes, values)
        loops, mask = tile_loops(self._piece, self._axes), self._piece.mask(self._axes)
        with loops_in_range(self._out, loops, mask):
            yield self._read(values[value])

    def _compute(self, value: SSAValue, piece: Piece, axes: Axes, values: Held) -> None:
        if value not in values:
            Sweep(self._context, piece, axes, values, self._subscripts).compute([value])

    def _read(self, place: SSAValue | Tile) -> SSAValue:
        return place.read(self._out) if isinstance(place, Tile) else place
