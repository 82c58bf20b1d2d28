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
from dataclasses import replace

from xdsl.dialects import gpu
from xdsl.dialects.builtin import IntegerAttr, i1
from xdsl.ir import Operation, SSAValue

from fuser.dialects import tile
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import (
    ZERO,
    Expr,
    as_expr,
    at_most,
    delinearize,
    less,
    minimum,
)
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import CastOp
from fuser.dialects.sched.body import ContractOp, LoadOp
from fuser.dialects.sched.nest import Loop, Piece, count, position
from fuser.dialects.sched.partners import LANE_COLUMNS, PartnerOp
from fuser.dialects.sched.prologues import tiles_of
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.dialects.sched.tensor_cores import (
    PANEL,
    step_of,
)
from fuser.lowering.emit.arithmetic import Arithmetic, constant
from fuser.lowering.kernel.accesses import zero
from fuser.lowering.kernel.columns import ColumnFold
from fuser.lowering.kernel.context import Held, producers_of
from fuser.lowering.kernel.kernel import LoweredKernel
from fuser.lowering.kernel.sweep import Sweep
from fuser.lowering.kernel.tiled import PAIR, TiledLowering
from fuser.lowering.kernel.tiles import Tile


class ProductLowering(TiledLowering):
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
                first = out.index(position(block.slabs).substitute(slab) * block.columns // PAIR)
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
        place = start + group.variable * LANE_COLUMNS + lane.variable * PAIR
        index = {
            **self._unmasked.index,
            op.axis: self._clamped_pair(place + pair.variable, op.length),
        }
        piece = Piece((*self._unmasked.bound_to(Binding.THREAD), pair), index, ())
        dtype = tensor(factor.results[0]).dtype
        registers = Tile.in_registers(out, dtype, loops, "factor", PAIR)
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
            out.store(zero(out, dtype, PAIR), registers.array, registers.slot)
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
        element = sums.element.substitute({**there, pair.name: column % PAIR})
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
        fragments = Tile.in_registers(out, dtype, [*slabs, *registers], name, PAIR)
        with out.loops(slabs), out.at(op):
            first = out.index(position(slabs) * (count(registers) // PAIR))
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
            op.result for op in needed if isinstance(op, CastOp) and op.type.dtype.itemsize == PAIR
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

    def _whole_fragment(self, piece: Piece, value: SSAValue, held: Held) -> Tile:
        """Computes `value` at each point of the fragment, even if it is the same at several."""
        dtype = tensor(value).dtype
        width = PAIR if dtype.itemsize == PAIR else 1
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
