"""One walk along a row for the sums that `sched.mma` leaves to tensor cores.

for serial loops:
    compute each factor into registers, with the loops dealt out as the instruction wants them
    for each tile of the result:
        for each 16 of the depth: pack the factors in pairs, and multiply
        add the tile to the sum's accumulators

A sum may take its terms in any order. So a lane gives the instruction whichever part of the depth
it can load as whole vectors, and no factor passes through shared memory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects import ptx
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, delinearize
from fuser.dialects.common.integers import ceil_div
from fuser.dialects.sched.body import LoadOp, ReduceOp
from fuser.dialects.sched.dataflow import Axes, producer
from fuser.dialects.sched.mma import LANE_DEPTH, PAIR, MmaLayout
from fuser.dialects.sched.nest import Limit, Loop, Piece, count
from fuser.dialects.sched.schedule import Binding
from fuser.lowering.emit.arithmetic import Arithmetic
from fuser.lowering.emit.types import storage_type
from fuser.lowering.kernel.accesses import MemoryAccess, zero
from fuser.lowering.kernel.context import Held, KernelContext, loops_along, producers_of, tile_loops
from fuser.lowering.kernel.factors import Factor, Reader, factor_of, unbranched
from fuser.lowering.kernel.interleave import Interleaving
from fuser.lowering.kernel.sweep import Sweep
from fuser.lowering.kernel.tiles import Tile

Point = Mapping[str, Expr]
"""Values of some loops' variables."""

_SUMS = 4  # A lane's part of one result is two rows by two columns.


def piece_for(layout: MmaLayout, factor: SSAValue, piece: Piece) -> Piece:
    """One iteration of the serial loops of `piece`, as the threads share it out for a factor."""
    places, quad = {layout.depth: layout.lane.variable}, layout.quad.variable
    if factor is layout.column_factor:
        places |= zip(layout.columns, (quad // PAIR, quad % PAIR))
    if layout.sum.nested:
        places |= _neighbouring_lanes(piece, layout.lane)
    values = {loop.name: place for loop, place in places.items()}
    shared = {layout.depth, *(layout.columns if factor is layout.column_factor else ())} - {
        layout.lane
    }
    loops = (k for k in piece.loops if k not in shared and k.binding is not Binding.SERIAL)
    return replace(piece.substitute(values), loops=tuple(loops))


def _neighbouring_lanes(piece: Piece, lane: Loop) -> dict[Loop, Expr]:
    """If an unrolled loop takes shorter steps than the lanes, they trade their steps. Each load of
    a warp then covers whole sectors."""
    index = piece.index[min(lane.axes)]
    for loop in piece.bound_to(Binding.UNROLL):
        step = index.slope(loop.name)
        if (
            loop.axes == lane.axes
            and step is not None
            and step * loop.count == index.slope(lane.name)
        ):
            number = loop.variable * lane.count + lane.variable
            return {lane: number // loop.count, loop: number % loop.count}
    return {}


def loading_piece(context: KernelContext, piece: Piece, load: Operation) -> Piece:
    """One iteration of the serial loops of `piece`, as the threads share it out for a load."""
    for layout in context.mmas.values():
        for factor in (layout.row_factor, layout.column_factor):
            if load in context.flow.needed_for([producer(factor)]):
                return piece_for(layout, factor, piece)
    return replace(piece, loops=tuple(k for k in piece.loops if k.binding is not Binding.SERIAL))


def piece_after(layout: MmaLayout, piece: Piece) -> Piece:
    """Where a nested sum leaves its results: the lanes trade places with its first column loop."""
    column, lane = layout.columns[0], layout.lane
    traded = {column: replace(column, axes=lane.axes), lane: replace(lane, axes=column.axes)}
    piece = piece.substitute({column.name: lane.variable, lane.name: column.variable})
    return replace(piece, loops=tuple(traded.get(loop, loop) for loop in piece.loops))


def _uniform_limits(
    context: KernelContext, piece: Piece, layouts: Sequence[MmaLayout]
) -> list[Limit]:
    """Those that a whole warp passes or fails in one trip. It can skip that trip, and then needs no
    zeros in place of its factors."""
    domains = [context.nest.closure(context.flow.domain[k.sum]) for k in layouts]
    within = layouts[0].quad, layouts[0].lane, *piece.bound_to(Binding.UNROLL, Binding.VECTOR)
    return [
        limit
        for limit in piece.limits
        if all(limit.axes <= domain for domain in domains)
        and limit.condition.expr.names.isdisjoint(loop.name for loop in within)
    ]


class MmaSweep:
    def __init__(
        self, context: KernelContext, piece: Piece, held: Held, layouts: Sequence[MmaLayout]
    ) -> None:
        self._context, self._out, self._held, self._layouts = context, context.out, held, layouts
        self._totals = {k.sum: context.accumulators[k.sum, piece] for k in layouts}
        self._uniform = _uniform_limits(context, piece, layouts)
        self._piece = replace(
            piece, limits=tuple(k for k in piece.limits if k not in self._uniform)
        )
        self._factors: dict[tuple[ReduceOp, SSAValue], Callable[[Sequence[Point]], SSAValue]] = {}
        """For a sum and its factor, what gives a register with the elements at two points."""

    def run(self) -> None:
        out, layouts = self._out, self._layouts
        serial = loops_along(self._piece, layouts[0].sum.axes, Binding.SERIAL)
        with (
            self._context.serial_loops(serial, ()),
            out.when(out.test(limit.condition for limit in self._uniform)),
        ):
            self._prepare([(k, v) for k in layouts for v in (k.column_factor, k.row_factor)])
            for layout in layouts:
                with out.at(layout.sum):
                    self._multiply(layout)

    def _prepare(self, uses: Sequence[tuple[MmaLayout, SSAValue]]) -> None:
        """Factors that are shared out alike have one sweep, so their loads overlap."""
        groups: dict[Hashable, list[tuple[MmaLayout, SSAValue]]] = {}
        for layout, value in uses:
            columns = tuple(layout.columns) if value is layout.column_factor else ()
            key = self._context.axes_of(producer(value)), layout.depth, columns
            groups.setdefault(key, []).append((layout, value))
        for (layout, value), *others in groups.values():
            piece, axes = (
                piece_for(layout, value, self._piece),
                self._context.axes_of(producer(value)),
            )
            differs = partial(self._differs, layout)
            factors = {
                (k.sum, v): unbranched(factor_of(v, k.dtype, differs), self._context, piece)
                for k, v in ((layout, value), *others)
            }
            sources = dict.fromkeys(v for factor in factors.values() for v in factor.sources)
            tiles = self._compute(piece, axes, list(sources))
            for use, factor in factors.items():
                self._factors[use] = partial(self._pack, factor, tiles)

    def _differs(self, layout: MmaLayout, value: SSAValue) -> bool:
        """Whether it may vary along the innermost of a thread's loops along the depth."""
        if any(use.operation in producers_of(self._context.cats) for use in value.uses):
            return True  # The parts of a cat fill one tile, so they are not decoded apart.
        _, depths = layout.own_loops(tile_loops(self._piece, layout.sum.axes))
        axes = self._context.axes_of(producer(value))
        return depths[-1].count % PAIR > 0 or bool(axes & depths[-1].axes)

    def _pack(
        self, factor: Factor, tiles: Mapping[SSAValue, Tile], points: Sequence[Point]
    ) -> SSAValue:
        return factor.pack(Reader(self._out, tiles, points))

    def _compute(
        self, piece: Piece, axes: Axes, values: Sequence[SSAValue]
    ) -> dict[SSAValue, Tile]:
        """Tiles that hold `values`, and zeros beyond the end of an axis. Loads come first."""
        out, context = self._out, self._context
        # What the kernel has hoisted belongs to other iterations than those that are shared out.
        held = {
            v: place for v, place in self._held.items() if isinstance(v.owner, ReduceOp | Block)
        }
        held |= context.preloaded
        tiles = {value: context.preloaded[value] for value in values if value in context.preloaded}
        for value in (value for value in values if value not in tiles):
            if loops := self._interleaving(piece, axes, value):
                tiles[value] = loops.as_read(self._compute(loops.piece, axes, [value])[value])
            elif vectorized := self._vectorized(piece, axes, value):
                tiles |= self._compute(vectorized, axes, [value])
        rest = [value for value in values if value not in tiles]
        loads = [value for value in rest if context.flow.is_plain_load(producer(value))]
        for group in filter(None, (loads, [value for value in rest if value not in loads])):
            sweep = Sweep(context, piece, axes, held)
            fills = {value: sweep.new_tile(value) for value in group}
            for tile in fills.values() if piece.mask(axes) else ():
                tile.clear(out, zero(out, tile.dtype, tile.width))
            sweep.run((), fills)
            tiles |= fills
        return tiles

    def _interleaving(self, piece: Piece, axes: Axes, value: SSAValue) -> Interleaving | None:
        load = value.owner
        if not (isinstance(load, LoadOp) and self._context.flow.is_plain_load(load)):
            return None
        vector_loop = next(iter(loops_along(piece, axes, Binding.VECTOR)), None)
        access = MemoryAccess.of(load, load.buffer, piece.index, vector_loop, self._context)
        return Interleaving.of(self._out, piece, access)

    def _vectorized(self, piece: Piece, axes: Axes, value: SSAValue) -> Piece | None:
        """Where the vectors run across the weights, the other factor may have its own: along the
        values that a word of the weights holds."""
        load, context = value.owner, self._context
        if not (isinstance(load, LoadOp) and context.flow.is_plain_load(load)):
            return None
        address = context.in_loops(piece, load.at.data)
        tested = {name for limit in piece.limits for name in limit.condition.expr.names}
        along = (k for k in loops_along(piece, axes, Binding.UNROLL) if address.slope(k.name) == 1)
        loop = next((k for k in along if k.name not in tested), None)
        if not loop or loops_along(piece, axes, Binding.VECTOR):
            return None
        others = (k for k in piece.loops if k is not loop and k.binding is not Binding.VECTOR)
        return replace(piece, loops=(*others, replace(loop, binding=Binding.VECTOR)))

    def _multiply(self, layout: MmaLayout) -> None:
        out = self._out
        axes = self._context.nest.closure(self._context.flow.domain[layout.sum])
        loops = tile_loops(self._piece, axes)
        rows, depths = layout.own_loops(loops)
        others = [k for k in loops if k not in (*rows, *depths, layout.depth, *layout.columns)]
        row_at, column_at = (
            self._factors[layout.sum, k] for k in (layout.row_factor, layout.column_factor)
        )
        halves = min(count(rows), PAIR)
        with out.loops(others), out.counted(ceil_div(count(rows), PAIR), "tile") as tile:
            # With only one row for each quad, the instruction's other eight repeat them.
            places = [_point(rows, tile * PAIR + half % halves) for half in range(PAIR)]
            sums = out.local_array(storage_type(DType.f32), _SUMS, "sums")
            with out.counted(_SUMS, "slot") as slot:
                out.store(zero(out, DType.f32, 1), sums, slot)
            with out.counted(count(depths) // LANE_DEPTH, "step") as step:
                firsts = (step * LANE_DEPTH + n for n in range(0, LANE_DEPTH, PAIR))
                pairs = [[_point(depths, first + n) for n in range(PAIR)] for first in firsts]
                lhs = [row_at([row | k for k in pair]) for pair in pairs for row in places]
                factors = self._array(lhs), self._array([*map(column_at, pairs)])
                out.op(ptx.MmaOp, (sums, out.index(0), *factors, out.index(0)))
            for half, row in enumerate(places[:halves]):
                self._accumulate(layout, row, sums, half * PAIR)

    def _array(self, registers: Sequence[SSAValue]) -> SSAValue:
        array = self._out.local_array(registers[0].type, len(registers), "factor")
        for slot, register in enumerate(registers):
            self._out.store(register, array, slot)
        return array

    def _accumulate(self, layout: MmaLayout, row: Point, sums: SSAValue, first: int) -> None:
        out, m = self._out, Arithmetic(self._out, DType.f32)
        (total,) = self._totals[layout.sum]
        total = total.at(row)
        with out.loops(layout.columns[1:]):
            if layout.columns:
                term = out.load(sums, first + layout.columns[1].variable)
            else:  # Every lane has the same sum, and the kernel adds up the lanes afterwards.
                is_first = out.compare("eq", out.index(layout.lane.variable), out.index(0))
                term = m.where(is_first, out.load(sums, first), 0)
            total.write(out, m.apply("add", total.read(out), term))


def _point(loops: Sequence[Loop], number: Expr) -> dict[str, Expr]:
    return dict(zip((k.name for k in loops), delinearize(number, (k.extent for k in loops))))
