"""Brings the tiles of a tensor-core kernel to its blocks: whose turn a tile is, where it ends, and
the loads that move it into shared memory. Subclasses compute on the tiles.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from xdsl.dialects import gpu
from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects import ptx, tile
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
from fuser.dialects.sched.body import LoadOp, StoreOp
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.nest import Limit, Loop, Piece, count
from fuser.dialects.sched.placement import PlaceOp
from fuser.dialects.sched.prologues import tiles_of
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.dialects.sched.tensor_cores import (
    BlockTile,
    PersistOp,
    TensorizeOp,
    moves_as_fragments,
    step_of,
    transposed_panel_of,
)
from fuser.lowering.emit.emitter import INDEX, X
from fuser.lowering.emit.types import storage_type
from fuser.lowering.kernel.edges import Edge, edge_of
from fuser.lowering.kernel.kernel import KernelLowering
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.tensor_maps import NotStrided, StridedView, stored_view, strided_view
from fuser.passes.products.boxes import box_rows

PAIR = 2


class TiledLowering(KernelLowering):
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

    def _begin(self) -> None:
        out = self._out
        self._declare_maps_and_rings()
        threads = self._body.bound_to(Binding.THREAD)
        lanes = [loop for loop in threads if loop in self._tile.layout[1:]]
        warps = [loop for loop in threads if loop not in lanes]
        self._bind_digits(self._named(out.op(ptx.WarpIdOp, (), INDEX), self._warps), warps)
        self._bind_digits(self._named(out.op(gpu.ThreadIdOp, (), INDEX, dimension=X)) % WARP, lanes)
        self._overlap_with_neighbours()

    # The tiles of a block

    def _grid(self) -> tuple[list[Loop], Expr]:
        """The loops over the tiles, and the most tiles that there can be."""
        grid = self._body.bound_to(Binding.GRID)
        return grid, product(loop.extent for loop in grid)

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

    def _tile_origin(self) -> Mapping[str, Expr]:
        """That of the block's present tile."""
        inside = self._body.bound_to(Binding.THREAD, Binding.UNROLL, Binding.VECTOR)
        return self._body.substitute({loop.name: ZERO for loop in inside}).index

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
        if known.quotient(extent, as_expr(PAIR)) is None:
            return minimum(place, extent - 1)
        first = known.simplify(minimum(place // PAIR, extent // PAIR - 1))
        return first * PAIR + self._tile.layout[-1].variable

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

    def _owns(self, within: Mapping[str, Expr]) -> list[Condition]:
        """Whether the fragment at this place within the tile is its own to store."""
        origin, starts = self._tile_origin(), self._own_starts.items()
        return [at_most(start, origin[axis] + within[axis]) for axis, start in starts]

    # TMA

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

    def _is_transposed(self, op: Operation, axis: str) -> bool:
        return self._views[op].axes[0] != axis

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
