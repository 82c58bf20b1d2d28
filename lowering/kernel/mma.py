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

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from xdsl.dialects import arith, vector
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Block, SSAValue

from fuser.dialects import ptx
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, delinearize
from fuser.dialects.common.integers import ceil_div
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import CastOp
from fuser.dialects.sched.body import LoadOp, ReduceOp
from fuser.dialects.sched.dataflow import Axes, producer
from fuser.dialects.sched.mma import LANE_DEPTH, PAIR, MmaLayout
from fuser.dialects.sched.nest import Loop, Piece, count
from fuser.dialects.sched.schedule import Binding
from fuser.lowering.emit.arithmetic import Arithmetic
from fuser.lowering.emit.types import storage_type
from fuser.lowering.kernel.accesses import MemoryAccess, zero
from fuser.lowering.kernel.context import Held, KernelContext, loops_along, tile_loops
from fuser.lowering.kernel.interleave import Interleaving
from fuser.lowering.kernel.sweep import Sweep
from fuser.lowering.kernel.tiles import Tile

Point = Mapping[str, Expr]
"""Values of some loops' variables."""
Use = tuple[ReduceOp, SSAValue]
"""A sum, and one of its factors."""

_SUMS = 4  # A lane's part of one result is two rows by two columns.


def piece_for(layout: MmaLayout, factor: SSAValue, piece: Piece) -> Piece:
    """One iteration of the serial loops of `piece`, as the threads share it out for a factor."""
    places, quad = {layout.depth: layout.lane.variable}, layout.quad.variable
    if factor is layout.column_factor:
        places |= zip(layout.columns, (quad // PAIR, quad % PAIR))
    values = {loop.name: place for loop, place in places.items()}
    is_shared = {loop.name for loop in places if loop.binding is Binding.UNROLL}
    loops = (k for k in piece.loops if k.name not in is_shared and k.binding is not Binding.SERIAL)
    return replace(piece.substitute(values), loops=tuple(loops))


def piece_after(layout: MmaLayout, piece: Piece) -> Piece:
    """Where a nested sum leaves its results: the lanes trade places with its first column loop."""
    column, lane = layout.columns[0], layout.lane
    traded = {column: replace(column, axes=lane.axes), lane: replace(lane, axes=column.axes)}
    piece = piece.substitute({column.name: lane.variable, lane.name: column.variable})
    return replace(piece, loops=tuple(traded.get(loop, loop) for loop in piece.loops))


class MmaSweep:
    def __init__(self, context: KernelContext, piece: Piece, held: Held) -> None:
        self._context, self._out, self._piece, self._held = context, context.out, piece, held

    def run(self, layouts: Sequence[MmaLayout]) -> None:
        serial = loops_along(self._piece, layouts[0].sum.axes, Binding.SERIAL)
        with self._context.serial_loops(serial, ()):
            tiles = self._factors(layouts)
            for layout in layouts:
                factors = layout.row_factor, layout.column_factor
                with self._out.at(layout.sum):
                    self._multiply(layout, *(tiles[layout.sum, factor] for factor in factors))

    def _factors(self, layouts: Sequence[MmaLayout]) -> dict[Use, Tile]:
        """Those that are shared out alike have one sweep, so their loads are in flight together."""
        groups: dict[Hashable, tuple[Piece, Axes, dict[Use, SSAValue]]] = {}
        for layout in layouts:
            for factor in (layout.column_factor, layout.row_factor):
                axes = self._context.axes_of(producer(factor))
                key = axes, layout.depth, factor is layout.column_factor and tuple(layout.columns)
                piece = piece_for(layout, factor, self._piece)
                sources = groups.setdefault(key, (piece, axes, {}))[2]
                sources[layout.sum, factor] = _source(factor, layout.dtype)
        tiles: dict[Use, Tile] = {}
        for piece, axes, sources in groups.values():
            computed = self._compute(piece, axes, list(dict.fromkeys(sources.values())))
            tiles |= {use: computed[source] for use, source in sources.items()}
        return tiles

    def _compute(
        self, piece: Piece, axes: Axes, values: Sequence[SSAValue]
    ) -> dict[SSAValue, Tile]:
        """Tiles that hold `values`, and zeros beyond the end of an axis."""
        out, context = self._out, self._context
        # What the kernel has hoisted belongs to other iterations than those that are shared out.
        held = {
            v: place for v, place in self._held.items() if isinstance(v.owner, ReduceOp | Block)
        }
        tiles: dict[SSAValue, Tile] = {}
        for value in values:
            if loops := self._interleaving(piece, axes, value):
                tiles[value] = loops.as_read(self._compute(loops.piece, axes, [value])[value])
        sweep = Sweep(context, piece, axes, held)
        fills = {value: sweep.new_tile(value) for value in values if value not in tiles}
        for tile in fills.values() if piece.mask(axes) else ():
            assert isinstance(tile.array.type, MemRefType)
            with out.counted(tile.array.type.element_count(), "slot") as slot:
                out.store(zero(out, tile.dtype, tile.width), tile.array, slot)
        sweep.run((), fills)
        return tiles | fills

    def _interleaving(self, piece: Piece, axes: Axes, value: SSAValue) -> Interleaving | None:
        load = value.owner
        if not (isinstance(load, LoadOp) and self._context.flow.is_plain_load(load)):
            return None
        vector_loop = next(iter(loops_along(piece, axes, Binding.VECTOR)), None)
        access = MemoryAccess.of(load, load.buffer, piece.index, vector_loop, self._context)
        return Interleaving.of(self._out, piece, access)

    def _read(self, tile: Tile, point: Point) -> SSAValue:
        return replace(tile, element=tile.element.substitute(point)).read(self._out)

    def _multiply(self, layout: MmaLayout, row_tile: Tile, column_tile: Tile) -> None:
        out = self._out
        axes = self._context.nest.closure(self._context.flow.domain[layout.sum])
        loops = tile_loops(self._piece, axes)
        rows, depths = layout.own_loops(loops)
        others = [k for k in loops if k not in (*rows, *depths, layout.depth, *layout.columns)]
        halves = min(count(rows), PAIR)
        with out.loops(others), out.counted(ceil_div(count(rows), PAIR), "tile") as tile:
            # With only one row for each quad, the instruction's other eight repeat them.
            places = [_point(rows, tile * PAIR + half % halves) for half in range(PAIR)]
            sums = out.local_array(storage_type(DType.f32), _SUMS, "sums")
            with out.counted(_SUMS, "slot") as slot:
                out.store(zero(out, DType.f32, 1), sums, slot)
            with out.counted(count(depths) // LANE_DEPTH, "step") as step:
                pairs = [
                    [_point(depths, step * LANE_DEPTH + first + n) for n in range(PAIR)]
                    for first in range(0, LANE_DEPTH, PAIR)
                ]
                lhs = [
                    [self._read(row_tile, row | k) for k in pair]
                    for pair in pairs
                    for row in places
                ]
                rhs = [[self._read(column_tile, k) for k in pair] for pair in pairs]
                factors = (self._packed(each, layout.dtype) for each in (lhs, rhs))
                out.op(ptx.MmaOp, (sums, out.index(0), *factors, out.index(0)))
            for half, row in enumerate(places[:halves]):
                self._accumulate(layout, row, sums, half * PAIR)

    def _packed(self, pairs: Sequence[Sequence[SSAValue]], dtype: DType) -> SSAValue:
        out, packed = self._out, storage_type(dtype, PAIR)
        registers = out.local_array(packed, len(pairs), "factor")
        for slot, pair in enumerate(pairs):
            elements = out.local_array(pair[0].type, PAIR, "pair")
            for place, element in enumerate(pair):
                out.store(element, elements, place)
            is_wide = pair[0].type != storage_type(dtype)
            type_ = storage_type(DType.f32 if is_wide else dtype, PAIR)
            both = out.op(vector.LoadOp, (elements, out.index(0)), type_)
            out.store(out.op(arith.TruncFOp, (both,), packed) if is_wide else both, registers, slot)
        return registers

    def _accumulate(self, layout: MmaLayout, row: Point, sums: SSAValue, first: int) -> None:
        out, m = self._out, Arithmetic(self._out, DType.f32)
        (total,) = self._context.accumulators[layout.sum, self._piece]
        total = replace(total, element=total.element.substitute(row))
        with out.loops(layout.columns[1:]):
            if layout.columns:
                term = out.load(sums, first + layout.columns[1].variable)
            else:  # Every lane has the same sum, and the kernel adds up the lanes afterwards.
                is_first = out.compare("eq", out.index(layout.lane.variable), out.index(0))
                term = m.where(is_first, out.load(sums, first), 0)
            total.write(out, m.apply("add", total.read(out), term))


def _source(factor: SSAValue, dtype: DType) -> SSAValue:
    """What to compute for a factor: its 16 bits, or else an f32 that rounds to them. The hardware
    rounds two floats at once, into one register."""
    source = narrow = producer(factor).operands[0]
    if isinstance(narrow.owner, CastOp) and tensor(narrow.owner.input).dtype is DType.f32:
        source = narrow.owner.input
    is_computed = not isinstance(source.owner, ReduceOp | Block)
    return source if is_computed and tensor(narrow).dtype is dtype else factor


def _point(loops: Sequence[Loop], number: Expr) -> dict[str, Expr]:
    return dict(zip((k.name for k in loops), delinearize(number, (k.extent for k in loops))))
