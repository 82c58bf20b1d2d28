"""Lowers a kernel whose products run on tensor cores, to the `tile` dialect and plain sweeps.

for each tile of this block:
    load what is placed in registers
    for each step along a shared axis: load the factors' tiles, and multiply them
    for each panel and slab: sweep the rest of the body, and store the fragments
    combine the reductions across threads, and store them

The sweeps test no bounds. A point past the edge repeats the loads of the last one inside, and its
results are dropped: by TMA, or by the mask of a second sweep that only stores and reduces.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from xdsl.dialects import gpu
from xdsl.dialects.builtin import IntegerAttr, i1, i64
from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects import ptx, tile
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import (
    ZERO,
    Condition,
    Expr,
    as_expr,
    at_most,
    delinearize,
    less,
    maximum,
    minimum,
    product,
    symbol,
)
from fuser.dialects.common.integers import ceil_div
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import CastOp
from fuser.dialects.sched.body import ContractOp, LoadOp, StoreOp
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.nest import Limit, Loop, Piece, count, position
from fuser.dialects.sched.partners import LANE_COLUMNS, PartnerOp
from fuser.dialects.sched.placement import PlaceOp
from fuser.dialects.sched.prologues import tiles_of
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.dialects.sched.tensor_cores import (
    PANEL,
    BlockTile,
    PersistOp,
    TensorizeOp,
    moves_as_fragments,
    step_of,
    transposed_panel_of,
)
from fuser.lowering.emit.arithmetic import Arithmetic, constant
from fuser.lowering.emit.emitter import INDEX, X
from fuser.lowering.emit.types import storage_type
from fuser.lowering.kernel.accesses import zero
from fuser.lowering.kernel.columns import ColumnFold
from fuser.lowering.kernel.context import Held, producers_of
from fuser.lowering.kernel.edges import Edge, edge_of
from fuser.lowering.kernel.kernel import KernelLowering, LoweredKernel
from fuser.lowering.kernel.sweep import Sweep
from fuser.lowering.kernel.tiles import Tile
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.tensor_maps import NotStrided, StridedView, stored_view, strided_view
from fuser.passes.products.boxes import box_rows

_PAIR = 2


class ProductLowering(KernelLowering):
    def __init__(self, kernel: KernelOp, facts: Facts, is_exact: bool) -> None:
        name = kernel.sym_name.data
        if not kernel.ops_of(TensorizeOp):
            raise PassFailedException(f"@{name} has a product, so it needs sched.tensorize")
        tensorize = kernel.ops_of(TensorizeOp)[0]
        self._has_tma = not tensorize.mma_sync
        if self._has_tma and not facts.device.has_wgmma:
            raise PassFailedException(f"@{name} needs the tensor cores of compute capability 9.0")
        self._tile = BlockTile(tensorize, kernel.nest())
        self._persist = kernel.ops_of(PersistOp)[0]
        self._places = {op.value: op for op in kernel.ops_of(PlaceOp)}
        self._by_threads: set[Operation] = set()
        """The stores through shared memory that TMA cannot do."""
        self._edges: dict[Operation, Edge] = {}
        self._views = self._strided_views(kernel, facts)  # they may add facts, so they come first
        super().__init__(kernel, facts, is_exact)
        if not is_exact:  # the quick exp errs by less than rounding the product's sum has
            reductions = self._flow.reductions
            self._context.approximable.update(op for op in reductions if op.kind.data == "softmax")
        self._cluster = self._body.bound_to(Binding.CLUSTER)
        self._warps = count(self._body.bound_to(Binding.THREAD)) // WARP
        self._maps: dict[Operation, SSAValue] = {}
        self._rings: dict[Operation, SSAValue] = {}
        self._unmasked = self._clamped(self._body)
        self._own_starts: dict[str, Expr] = {}
        """Where the present tile's own part starts, on each side along which it can move back."""

    def _strided_views(self, kernel: KernelOp, facts: Facts) -> dict[Operation, StridedView]:
        rows, columns, flow = self._tile.row_axis, self._tile.column_axis, kernel.dataflow()
        spans: dict[LoadOp | StoreOp, tuple[str, str]] = {}
        for op in flow.contractions:
            for load in tiles_of(op, flow):
                spans[load] = op.axis, rows if rows in flow.domain[load] else columns
        views: dict[Operation, StridedView] = {}
        for access in flow.ops:
            if isinstance(access, LoadOp | StoreOp) and self._is_in(Memory.SHARED, access):
                span = spans.get(access, (columns, rows))
                try:
                    if access not in spans and not moves_as_fragments(access):
                        raise NotStrided("it has no elements of a fit size along the columns")
                    given = span, kernel.extents, facts, self._has_tma
                    if isinstance(access, LoadOp):
                        views[access] = strided_view(access, *given, may_wrap=access not in spans)
                        continue
                    views[access], is_by_tma = stored_view(access, *given)
                    if not is_by_tma:
                        self._by_threads.add(access)
                except NotStrided as reason:
                    name = access.buffer.name_hint or "an argument"
                    raise PassFailedException(f"TMA cannot move %{name}: {reason}") from None
        for factor, (_, side) in spans.items():
            if self._has_tma and (edge := edge_of(views[factor], side, self._tile, kernel, facts)):
                self._edges[factor] = edge
        return views

    def _place_of(self, op: LoadOp | StoreOp) -> PlaceOp | None:
        return self._places.get(op.result if isinstance(op, LoadOp) else op.buffer)

    def _is_in(self, memory: Memory, op: LoadOp | StoreOp) -> bool:
        place = self._place_of(op)
        return place is not None and place.memory is memory

    def _clamped(self, piece: Piece) -> Piece:
        """The piece without its bounds checks. Where they would fail, it stays on the edge."""
        known, axes, index = self._out.known, self._kernel.axes, dict(piece.index)
        rows, columns, pair = self._tile.row_axis, self._tile.column_axis, self._tile.layout[-1]
        index[rows] = minimum(index[rows], axes[rows] - 1)
        index[columns] = self._clamped_pair(index[columns], axes[columns])
        loops = tuple(pair if loop.name == pair.name else loop for loop in piece.loops)
        return Piece(loops, {axis: known.simplify(each) for axis, each in index.items()}, ())

    def _clamped_pair(self, place: Expr, extent: Expr) -> Expr:
        known = self._out.known
        if known.quotient(extent, as_expr(_PAIR)) is None:
            return minimum(place, extent - 1)
        first = known.simplify(minimum(place // _PAIR, extent // _PAIR - 1))
        return first * _PAIR + self._tile.layout[-1].variable

    def run(self) -> LoweredKernel:
        out, flow = self._out, self._flow
        self._begin()
        grid, tiles = self._grid()
        resident = self._persist.blocks.data // count(self._cluster)
        with self._each_tile(grid, resident) as turn:
            for axis in dict.fromkeys(k.axis for k in self._edges.values() if k.moves_back):
                self._move_last_tile_back(axis)
            held: Held = dict(self._arguments)
            loads = (op for op in flow.ops if isinstance(op, LoadOp))
            early = [op.result for op in loads if self._is_in(Memory.REGISTERS, op)]
            self._fill(self._unmasked, early, held)
            for _, products in itertools.groupby(flow.contractions, lambda op: op.axis):
                self._multiply(list(products), held)
            for op in self._kernel.ops_of(PartnerOp):
                held[op.result] = self._partners(op, held)
            self._start(flow.reductions)
            self._epilogue(held)
            if flow.reductions:
                self._finish_reductions(held, turn)
        out.op(gpu.ReturnOp)
        return self._finish(minimum(tiles, resident) * count(self._cluster))

    def _move_last_tile_back(self, axis: str) -> None:
        """By whole fragments, so that a warp stores all of one or nothing."""
        body, block, length, axes = (
            self._body,
            self._tile,
            self._kernel.axes[axis],
            frozenset([axis]),
        )
        is_down = axis == block.row_axis
        step, span = (tile.FRAGMENT_ROWS, block.rows) if is_down else (block.panel, block.columns)
        span *= count(loop for loop in self._cluster if axis in loop.axes)
        within = body.index[axis].substitute({k.name: ZERO for k in body.bound_to(Binding.GRID)})
        own = self._own_starts[axis] = body.index[axis] - within
        last = maximum(length.ceil_div(step) - span // step, 0)
        place = self._named(self._out.index(minimum(own // step, last)), last + 1) * step + within
        limits = [limit for limit in body.limits if limit.axes != axes]
        limits += Limit(axes, at_most(own, place)), Limit(axes, less(place, length))
        self._body = Piece(body.loops, {**body.index, axis: place}, tuple(limits))
        self._pieces, self._unmasked = [self._body], self._clamped(self._body)

    def _begin(self) -> None:
        out = self._out
        self._declare_maps_and_rings()
        threads = self._body.bound_to(Binding.THREAD)
        lanes = [loop for loop in threads if loop in self._tile.layout[1:]]
        warps = [loop for loop in threads if loop not in lanes]
        self._bind_digits(self._named(out.op(ptx.WarpIdOp, (), INDEX), self._warps), warps)
        self._bind_digits(self._named(out.op(gpu.ThreadIdOp, (), INDEX, dimension=X)) % WARP, lanes)
        self._overlap_with_neighbours()

    def _grid(self) -> tuple[list[Loop], Expr]:
        """The loops over the tiles, and the most tiles that there can be."""
        grid = self._body.bound_to(Binding.GRID)
        return grid, product(loop.extent for loop in grid)

    def _named(self, value: SSAValue, extent: Expr | int = 2**31) -> Expr:
        name = self._out.new_variable("number", extent)
        self._out.bind(name, value)
        return symbol(name)

    def _bind_digits(self, number: Expr, loops: Sequence[Loop]) -> None:
        for loop, digit in zip(
            loops, delinearize(number, [k.extent for k in loops]) if loops else ()
        ):
            value = self._out.index(digit)
            value.name_hint = loop.name
            self._out.bind(loop.name, value)

    @contextmanager
    def _each_tile(self, grid: Sequence[Loop], resident: int) -> Iterator[Loop]:
        """Opens the loop in which each of `resident` clusters takes its share of the grid."""
        out, size = self._out, count(self._cluster)
        block = self._named(out.op(gpu.BlockIdOp, (), INDEX, dimension=X), resident * size)
        self._bind_digits(block % size, self._cluster)
        tiles, first = product(loop.extent for loop in grid), block // size
        # The count is named, since a loop that is known to run once would not be written.
        turns = self._named(out.index((tiles - first).ceil_div(resident)))
        with out.loop(turns, "turn", unroll=False) as counter:
            loop, turn = counter.owner.parent_op(), self._named(counter)
            assert loop is not None
            loop.attributes[tile.TEAMS] = IntegerAttr(self._persist.team_count, i64)
            self._locate(self._named(out.index(turn * resident + first), tiles), grid)
            yield Loop(str(turn.name), tiles, frozenset())

    def _locate(self, number: Expr, grid: Sequence[Loop]) -> None:
        """Binds the grid's loops to those of the tile with this number."""
        out, band = self._out, self._persist.band
        if not band or len(grid) < 2:
            return self._bind_digits(number, grid)
        *batch, down, across = grid
        area, band_area = down.extent * across.extent, band.data * across.extent
        self._bind_digits(number // area, batch)
        number = self._named(out.index(number % area), area)
        top, within = number // band_area * band.data, self._named(out.index(number % band_area))
        height = self._named(out.index(minimum(down.extent - top, band.data)))
        for loop, value in ((down, top + within % height), (across, within // height)):
            self._bind_digits(value, [loop])

    # TMA

    def _declare_maps_and_rings(self) -> None:
        out, rings = self._out, dict[int, SSAValue]()
        for op, view in self._views.items():
            assert isinstance(op, LoadOp | StoreOp)
            _, rows, width = self._shape_of(op)
            edge = self._edges.get(op)
            size = edge.size if edge and edge.side == "rows" and not edge.moves_back else 0
            rows = box_rows(rows // self._senders(op), size)
            box = width, rows, *[1] * (len(view.axes) - 2)
            layout = map(out.index, (view.offset, *view.sizes, *view.strides))
            memory = self._arguments[op.buffer]
            assert isinstance(memory, SSAValue)
            with out.at(op):
                map_ = ptx.TensorMapOp.get(
                    memory,
                    *layout,
                    box=box,
                    vector=None if self._has_tma and op not in self._by_threads else view.vector,
                    gives=[ptx.TensorMapType()],
                )
                self._maps[op] = out.add(map_)
            map_.result.name_hint = f"{op.buffer.name_hint or 'tensor'}_map"
            if (place := self._place_of(op)) and place.ring:
                if place.ring.data not in rings:
                    ring = tile.RingOp.get(
                        depth=place.depth,
                        readers=self._warps,
                        by_threads=not self._has_tma,
                        gives=[tile.RingType()],
                    )
                    rings[place.ring.data] = out.add(ring)
                    ring.result.name_hint = "ring"
                self._rings[op] = rings[place.ring.data]

    def _is_factor(self, op: Operation) -> bool:
        return not set(self._views[op].axes[:2]) <= self._flow.space

    def _shape_of(self, op: LoadOp | StoreOp) -> tuple[int, int, int]:
        """The panels of what is moved at once, their rows and their width."""
        block, width = self._tile, ptx.ROW_BYTES // tensor(op.buffer).dtype.itemsize
        if self._is_factor(op):
            spans = {product.axis: step_of(product) for product in self._flow.contractions}
            spans |= {block.row_axis: block.rows, block.column_axis: block.columns}
        else:
            rows = block.rows if isinstance(op, LoadOp) else tile.FRAGMENT_ROWS
            spans = {block.row_axis: rows, block.column_axis: min(width, block.panel)}
        inner, outer, *_ = self._views[op].axes
        if not (self._is_factor(op) and inner == block.column_axis):
            width = min(width, spans[inner])
        elif self._has_tma:
            width = transposed_panel_of(block.columns)
        return ceil_div(spans[inner], width), spans[outer], width

    def _senders(self, op: Operation) -> int:
        """The blocks that share a load: those of a cluster, if they all want the same tile."""
        is_same = not any(loop.axes & self._flow.domain[op] for loop in self._cluster)
        return count(self._cluster) if is_same else 1

    def _tile_origin(self) -> Mapping[str, Expr]:
        """That of the block's present tile."""
        inside = self._body.bound_to(Binding.THREAD, Binding.UNROLL, Binding.VECTOR)
        return self._body.substitute({loop.name: ZERO for loop in inside}).index

    def _coordinates(self, op: Operation, within: Mapping[str, Expr]) -> list[SSAValue]:
        origin, view = self._tile_origin(), self._views[op]
        place = {
            a: origin.get(a, ZERO) + within.get(a, ZERO) for a in (*origin, *within, *view.axes)
        }
        return [self._out.index(each.substitute(place)) for each in view.coordinates]

    def _load_tiles(
        self, loads: Iterable[LoadOp], within: Mapping[str, Expr]
    ) -> dict[LoadOp, SSAValue]:
        """The loads of one ring follow each other, so they make one stage."""
        out, tiles = self._out, {}
        coordinates = {op: self._coordinates(op, within) for op in loads}
        rings = list(self._rings.values())
        for op in sorted(coordinates, key=lambda op: rings.index(self._rings[op])):
            element = storage_type(tensor(op.result).dtype)
            load = tile.LoadOp.get(
                *(self._rings[op], self._maps[op], *coordinates[op]),
                multicast=self._senders(op) > 1,
                ragged=edge.side if (edge := self._edges.get(op)) and not edge.moves_back else None,
                gives=[tile.tile_type(element, *self._shape_of(op))],
            )
            with out.at(op):
                tiles[op] = out.add(load)
            load.tile.name_hint = f"{op.buffer.name_hint or 'loaded'}_tile"
        return tiles

    # Products

    def _multiply(self, products: list[ContractOp], held: Held) -> None:
        """One loop along the shared axis serves all of `products`."""
        out, block, axis = self._out, self._tile, products[0].axis
        factors = {op: block.factors_of(op, self._flow) for op in products}
        sums = {op: self._accumulators(op, held) for op in products}
        stride = step_of(products[0])
        start, steps = self._steps_of(products[0])
        computed = {op: lhs for op, (lhs, _) in factors.items() if not isinstance(lhs, LoadOp)}
        only_added_to = (op for op in products if op.precise or op in computed or not self._has_tma)
        self._clear([sums[op] for op in only_added_to if not op.onto])
        if not self._has_tma:
            steps = self._named(out.index(steps))  # even one step needs the loop that is pipelined
        with out.loop(steps, "step", unroll=False) as counter:
            step = self._named(counter, steps)
            loads = (load for op in products for load in tiles_of(op, self._flow))
            tiles = self._load_tiles(loads, {axis: start + step * stride})
            registers = {
                lhs: self._prologue(op, lhs, tiles, start + step * stride, held)
                for lhs, op in {lhs: op for op, lhs in computed.items()}.items()
            }
            always = out.constant(IntegerAttr(1, i1))
            is_later = (self._has_tma and out.test([less(0, step)])) or always
            never = out.constant(IntegerAttr(0, i1))
            step_sums = {op: self._new_sums("step_sums") for op in products if op.precise}
            for slab in self._each_slab():
                first = out.index(position(block.slabs).substitute(slab) * block.columns // _PAIR)
                row = out.index(block.first_row.substitute(slab))
                for op, (lhs, rhs) in factors.items():
                    into, is_turned = (sums | step_sums)[op].array, self._is_transposed(rhs, axis)
                    # A transposed factor comes in whole panels, of which the last may be too wide.
                    width = block.columns if is_turned and block.panel < PANEL else None
                    if isinstance(lhs, LoadOp):
                        mma: Operation = tile.MmaOp.get(
                            *(into, first, tiles[lhs], row, tiles[rhs]),
                            never if op.precise else always if op.onto else is_later,
                            lhs_transposed=self._is_transposed(lhs, axis),
                            rhs_transposed=is_turned,
                            width=width,
                        )
                    else:
                        operands = into, registers[lhs].array, tiles[rhs]
                        mma = tile.ChainOp.get(*operands, rhs_transposed=is_turned, width=width)
                    with out.at(op):
                        out.append(mma)
            for op, each in step_sums.items():  # ordinary additions keep all their bits
                with out.at(op), out.loops(self._register_loops):
                    terms = sums[op].read(out), each.read(out)
                    sums[op].write(out, Arithmetic(out, DType.f32).apply("add", *terms))
        held.update((op.result, each) for op, each in sums.items())

    def _steps_of(self, op: ContractOp) -> tuple[Expr, Expr]:
        """Where its sum starts, and how many steps it takes."""
        return ZERO, self._out.known.simplify(op.length.ceil_div(step_of(op)))

    def _is_transposed(self, op: Operation, axis: str) -> bool:
        return self._views[op].axes[0] != axis

    def _prologue(
        self,
        op: ContractOp,
        factor: Operation,
        tiles: Mapping[LoadOp, SSAValue],
        start: Expr,
        held: Held,
    ) -> Tile:
        """Computes a warp's rows of the factor for the step from `start` on. They are laid out as a
        fragment is, with the summed axis in the place of the columns."""
        out, flow, (warp, _, lane, group, half, pair) = self._out, self._flow, self._tile.layout
        if group.count < (groups := step_of(op) // LANE_COLUMNS):
            group = replace(group, name=out.new_variable("group", groups), extent=as_expr(groups))
        loops = [group, half, pair]
        row, held = self._tile.first_row + warp.variable * tile.FRAGMENT_ROWS, dict(held)
        for load in (load for load in flow.needed_for([factor]) if load in tiles):
            assert isinstance(load, LoadOp)
            held[load.result] = self._read(load, tiles[load], row, loops, op.axis)
        place = start + group.variable * LANE_COLUMNS + lane.variable * _PAIR
        index = {
            **self._unmasked.index,
            op.axis: self._clamped_pair(place + pair.variable, op.length),
        }
        piece = Piece((*self._unmasked.bound_to(Binding.THREAD), pair), index, ())
        dtype = tensor(factor.results[0]).dtype
        registers = Tile.in_registers(out, dtype, loops, "factor", _PAIR)
        with out.loops([group, half]):
            Sweep(self._context, piece, flow.space, held).run((), {factor.results[0]: registers})
        if out.known.quotient(op.length, as_expr(step_of(op))) is not None:
            return registers
        # Past the end of the sum the other factor is zero, but this one could be infinite.
        with (
            out.when(out.test([less(op.length, start + step_of(op))])),
            out.loops([group, half]),
            out.when(out.test([at_most(op.length, place)])),
        ):
            out.store(zero(out, dtype, _PAIR), registers.array, registers.slot)
        return registers

    @property
    def _register_loops(self) -> list[Loop]:
        return [*self._tile.slabs, *self._tile.panels, *self._tile.layout[3:]]

    def _new_sums(self, name: str) -> Tile:
        return Tile.in_registers(self._out, DType.f32, self._register_loops, name)

    def _each_slab(self) -> Iterator[dict[str, Expr]]:
        """Opens the loops over the slabs. For `mma.sync` it gives their values one by one instead,
        so that the products stand together and can share the registers of a factor."""
        slabs = self._tile.slabs
        if self._has_tma:
            with self._out.loops(slabs):
                yield {}
        else:
            for values in itertools.product(*(range(loop.count) for loop in slabs)):
                yield {loop.name: as_expr(value) for loop, value in zip(slabs, values)}

    def _clear(self, sums: Sequence[Tile]) -> None:
        """`mma.sync` can only add to its accumulators, and a precise sum is only added to."""
        out = self._out
        for each in sums:
            with out.loops(self._register_loops):
                each.write(out, constant(out, 0, DType.f32))

    def _accumulators(self, op: ContractOp, held: Held) -> Tile:
        """A product that adds onto an earlier one takes its registers, if nothing else needs it."""
        flow = self._flow
        earlier = flow.accumulated_by(op)
        sums = held.pop(earlier.result) if earlier else None
        if not isinstance(sums, Tile):
            sums = self._new_sums("sums")
        if op.onto and (not earlier or op.onto is not earlier.result):
            known = dict(held)
            if earlier:
                known[earlier.result] = sums
            Sweep(self._context, self._unmasked, flow.space, known).run((), {op.onto: sums})
        return sums

    def _partners(self, op: PartnerOp, held: Held) -> Tile:
        """They are the thread's own accumulators in another order, so no instruction moves them."""
        block, sums = self._tile, held[op.value]
        assert isinstance(sums, Tile)
        *_, group, _, pair = block.layout
        column = op.of_place(block.first_column + group.variable * LANE_COLUMNS + pair.variable)
        loops = [*block.panels, group]
        digits = delinearize(column // LANE_COLUMNS, [loop.extent for loop in loops])
        there = {loop.name: digit for loop, digit in zip(loops, digits)}
        element = sums.element.substitute({**there, pair.name: column % _PAIR})
        return replace(sums, element=self._out.known.simplify(element))

    # The rest of the body

    def _epilogue(self, held: Held) -> None:
        out, block, flow = self._out, self._tile, self._flow
        loads = [op for op in self._views if isinstance(op, LoadOp) and not self._is_factor(op)]
        warp_row = block.first_row + block.layout[0].variable * tile.FRAGMENT_ROWS
        registers = block.layout[3:]
        with out.loops(block.panels):
            tiles = self._load_tiles(loads, {block.column_axis: block.first_column})
            held = dict(held)
            for op in loads:
                held[op.result] = self._read(op, tiles[op], warp_row, registers, block.column_axis)
            with out.loops(block.slabs):
                sinks = [op for op in flow.sinks if not flow.stage[op]]
                self._fragment(sinks, held, warp_row)

    def _finish_reductions(self, held: Held, turn: Loop) -> None:
        flow, block = self._flow, self._tile
        sinks = [op for op in flow.sinks if flow.stage[op]]
        is_by_column = block.row_axis in flow.reduced and block.column_axis not in flow.reduced
        if not is_by_column or not all(op.partial for op in flow.reductions):
            self._combine(flow.reductions, {self._body: held}, [turn], is_for_all=False)
            return self._sweep(sinks, {self._body: held})
        held, length = dict(self._arguments), self._kernel.axes[block.column_axis]
        fold = ColumnFold(self._context, self._body, block, length, turn.variable)
        piece = fold.run(flow.reductions, held)
        for op in sinks:
            Sweep(self._context, piece, flow.domain[op], held).run([op], {})

    def _read(
        self, op: LoadOp, shared: SSAValue, row: Expr, registers: Sequence[Loop], axis: str
    ) -> Tile:
        """A fragment's columns run along `axis`. All slabs are read at once, so that their stage is
        soon free."""
        out, slabs, is_transposed = self._out, self._tile.slabs, self._is_transposed(op, axis)
        name, dtype = op.buffer.name_hint or "fragments", tensor(op.result).dtype
        fragments = Tile.in_registers(out, dtype, [*slabs, *registers], name, _PAIR)
        with out.loops(slabs), out.at(op):
            first = out.index(position(slabs) * (count(registers) // _PAIR))
            out.append(
                tile.ReadOp.get(
                    fragments.array, first, shared, out.index(row), transposed=is_transposed
                )
            )
        return fragments

    def _fragment(self, sinks: Sequence[Operation], held: Held, warp_row: Expr) -> None:
        """Does `sinks` for one fragment of each warp."""
        out, block, flow = self._out, self._tile, self._flow
        piece = self._within_fragment(self._unmasked)
        needed = flow.needed_for(sinks, known=producers_of(held))
        self._fill(piece, [op.results[0] for op in needed if flow.is_plain_load(op)], held)
        # Two values are rounded by one instruction, so their readers take them from the pair too.
        rounded = [
            op.result for op in needed if isinstance(op, CastOp) and op.type.dtype.itemsize == _PAIR
        ]
        masked = [op for op in sinks if op not in self._views]
        for value in dict.fromkeys((*rounded, *(op.operands[0] for op in sinks))):
            stores = [op for op in sinks if op.operands[0] is value and op not in masked]
            if value in held and not stores:
                continue
            fragment = self._whole_fragment(piece, value, held)
            for op in stores:
                place = self._places[op.operands[1]]
                within = {block.row_axis: warp_row, block.column_axis: block.first_column}
                operands = fragment.array, self._maps[op], *self._coordinates(op, within)
                warps = self._warps * self._persist.team_count
                turned = self._is_transposed(op, block.column_axis)
                store = tile.StoreOp.get(
                    *operands, depth=place.depth, warps=warps, transposed=turned
                )
                with out.at(op), out.when(out.test(self._owns(within))):
                    out.append(store)
        if masked:
            piece = self._within_fragment(self._body)
            for op in flow.reductions:
                self._context.accumulators[op, piece] = self._context.accumulators[op, self._body]
            Sweep(self._context, piece, flow.space, held).run(masked, {})

    def _owns(self, within: Mapping[str, Expr]) -> list[Condition]:
        """Whether the fragment at this place within the tile is its own to store."""
        origin, starts = self._tile_origin(), self._own_starts.items()
        return [at_most(start, origin[axis] + within[axis]) for axis, start in starts]

    def _whole_fragment(self, piece: Piece, value: SSAValue, held: Held) -> Tile:
        """Computes `value` at each point of the fragment, even if it is the same at several."""
        dtype = tensor(value).dtype
        width = _PAIR if dtype.itemsize == _PAIR else 1
        fragment = Tile.in_registers(self._out, dtype, self._tile.layout[3:], "fragment", width)
        if isinstance(sums := held.get(value), Tile) and width == 1:
            with self._out.loops(self._tile.layout[3:]):
                fragment.write(self._out, sums.read(self._out))
        else:
            Sweep(self._context, piece, self._flow.space, held).run((), {value: fragment})
        return fragment

    def _within_fragment(self, piece: Piece) -> Piece:
        opened = [*self._tile.slabs, *self._tile.panels]
        return replace(piece, loops=tuple(loop for loop in piece.loops if loop not in opened))

    def _fill(self, piece: Piece, loads: Iterable[SSAValue], held: Held) -> None:
        """Issues all of `loads` before anything waits for one."""
        for axes, values in self._by_axes(loads).items():
            sweep = Sweep(self._context, piece, axes, held)
            sweep.run((), {value: sweep.new_tile(value) for value in values})
