"""Lowers a kernel in which products feed products. The tiles and the epilogue are a product's.

for each tile of this block:
    load the factors that stay, and compute what is the same for all steps
    for each step that the mask leaves:
        load the other factors, and start the inner products
        sweep from those to the weights: without the mask, where the whole step passes it
        add the outer products
    the epilogue
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from xdsl.dialects import arith, gpu, scf
from xdsl.dialects import math as math_dialect
from xdsl.dialects.builtin import IntegerAttr, StringAttr, f32, i64
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects import cuda, tile
from fuser.dialects.common.attributes import NamesAttr
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import (
    ZERO,
    Expr,
    as_expr,
    at_most,
    less,
    maximum,
    minimum,
    product,
)
from fuser.dialects.common.integers import round_up
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import ConstantOp
from fuser.dialects.sched.body import ContractOp, LoadOp, StoreOp
from fuser.dialects.sched.chain_ops import ListedOp, WalkOp
from fuser.dialects.sched.chains import Chain
from fuser.dialects.sched.dataflow import Axes, producer
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.nest import Loop, Piece
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.dialects.sched.tensor_cores import PANEL, SLAB
from fuser.lowering.emit.arithmetic import constant, select
from fuser.lowering.emit.emitter import INDEX, X
from fuser.lowering.kernel.context import Held, producers_of
from fuser.lowering.kernel.kernel import LoweredKernel
from fuser.lowering.kernel.product import ProductLowering
from fuser.lowering.kernel.running_softmax import RunningSoftmax
from fuser.lowering.kernel.sweep import Sweep
from fuser.lowering.kernel.tiles import Tile
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.tensor_maps import NotStrided, StridedView, strided_view
from fuser.passes.chains.masks import Flag, Span, TileMask
from fuser.passes.chains.problem import block_width, padded

_PAIR, _GROUP = 2, 8
_MMA_DEPTH = 16


@dataclass(frozen=True)
class _Step:
    start: Expr
    is_full: SSAValue | None = None
    """For a walk through lists, whether the step's block is a full one."""


class NestedLowering(ProductLowering):
    """For a kernel whose products lie inside another loop of each tile."""

    def __init__(self, kernel: KernelOp, facts: Facts, is_exact: bool) -> None:
        super().__init__(kernel, facts, is_exact)
        self._is_exact = is_exact

    @contextmanager
    def _serial_loop(self, extent: Expr, name: str) -> Iterator[SSAValue]:
        """Its exponentials flush subnormal numbers, which add nothing that 16 bits could show."""
        # The count is named, since a loop that is known to run once would not be written.
        with self._out.loop(self._named(self._out.index(extent)), name, unroll=False) as counter:
            yield counter
        for op in [] if self._is_exact else list(_loop_of(counter).walk()):
            if isinstance(op, math_dialect.Exp2Op) and op.result.type == f32:
                callee = {"callee": StringAttr("flushing_exp2")}
                call = cuda.CallOp.create(
                    operands=op.operands, result_types=[f32], properties=callee
                )
                Rewriter.replace_op(op, inherit(call, op))


class ChainLowering(NestedLowering):
    def __init__(self, kernel: KernelOp, facts: Facts, is_exact: bool) -> None:
        self._chain, self._symbols = Chain(kernel.axes, kernel.block), facts.symbols
        self._depths = {op.axis: padded(op.length, facts) for op in self._chain.inner}
        super().__init__(kernel, facts, is_exact)
        (self._walk,) = kernel.ops_of(WalkOp)
        self._step, axis = self._walk.by.data, frozenset({self._chain.axis})
        self._middle = replace(self._context, flow=self._chain.flow)
        """The context of the sweeps between the products."""
        group, pair = (
            Loop(self._out.new_variable(name, extent), as_expr(extent), axis, binding)
            for name, extent, binding in (
                ("group", self._step // _GROUP, Binding.UNROLL),
                ("pair", _PAIR, Binding.VECTOR),
            )
        )
        self._step_loops = [group, self._tile.layout[4], pair]
        """Those over a thread's elements of a step, in the order of its registers."""

    def _strided_views(self, kernel: KernelOp, facts: Facts) -> dict[Operation, StridedView]:
        chain, rows, columns = self._chain, self._tile.row_axis, self._tile.column_axis
        if not facts.holds(at_most(chain.axes[columns], self._tile.columns)):
            raise PassFailedException("the tile of a chain must span all its columns")
        sides, views = [*self._depths, columns, chain.axis, rows], dict[Operation, StridedView]()
        for op in chain.flow.ops:
            if isinstance(op, LoadOp | StoreOp) and self._is_in(Memory.SHARED, op):
                span = [axis for axis in sides if axis in chain.flow.domain[op]]
                try:
                    if len(span) != 2 or tensor(op.buffer).dtype.itemsize != _PAIR:
                        raise NotStrided("it is no matrix of 16-bit elements")
                    views[op] = strided_view(op, span, chain.extents, facts, self._has_tma)
                    if isinstance(op, StoreOp) and views[op].axes[0] != columns:
                        raise NotStrided("its elements do not lie along the columns")
                except NotStrided as reason:
                    name = op.buffer.name_hint or "an argument"
                    raise PassFailedException(f"TMA cannot move %{name}: {reason}") from None
        return views

    def _shape_of(self, op: LoadOp | StoreOp) -> tuple[int, int, int]:
        if not self._is_factor(op):
            return super()._shape_of(op)
        block, (inner, outer, *_) = self._tile, self._views[op].axes
        spans = {block.row_axis: block.rows, block.column_axis: block.columns}
        spans |= {self._chain.axis: self._step, **self._depths}
        return spans[inner] // PANEL, spans[outer], PANEL

    def run(self) -> LoweredKernel:
        self._begin()
        grid, resident = self._body.bound_to(Binding.GRID), self._persist.blocks.data
        with (self._each_pair if self._walk.folded and grid else self._each_tile)(grid, resident):
            held: Held = dict(self._arguments)
            self._epilogue(held | self._walk_a_tile(dict(held)))
        self._out.op(gpu.ReturnOp)
        tiles = product(loop.extent for loop in grid)
        return self._finish(minimum(tiles.ceil_div(2) if self._walk.folded else tiles, resident))

    @contextmanager
    def _each_pair(self, grid: Sequence[Loop], resident: int) -> Iterator[None]:
        """Numbers the last loop's tiles from both ends inwards. A block takes two at a time."""
        out, (*batch, down) = self._out, grid
        block = self._named(out.op(gpu.BlockIdOp, (), INDEX, dimension=X), resident)
        tiles = product(loop.extent for loop in grid)
        left = self._named(out.index(tiles - 2 * block))
        turns = 2 * (left // (2 * resident)) + minimum(left % (2 * resident), 2)
        with out.loop(self._named(out.index(turns)), "turn", unroll=False) as counter:
            _loop_of(counter).attributes[tile.TEAMS] = IntegerAttr(1, i64)
            turn = self._named(counter)
            number = self._named(out.index(2 * (turn // 2 * resident + block) + turn % 2), tiles)
            self._bind_digits(number // down.extent, batch)
            place = self._named(out.index(number % down.extent), down.extent)
            from_the_end = (1 - place % 2) * (down.extent - 1 - 2 * (place // 2))
            self._bind_digits(place // 2 + from_the_end, [down])
            yield

    # The walk

    def _walk_a_tile(self, held: Held) -> Held:
        """Gives the results of the outer products and of the softmax."""
        out, chain, block = self._out, self._chain, self._tile
        tiles = self._load_tiles((chain.sides_of(op)[0] for op in chain.inner), {})
        self._hoist_from_steps(held)
        loops = [*block.panels, *block.layout[3:]]
        sums = {op: Tile.in_registers(out, DType.f32, loops, "sums") for op in chain.outer}
        self._clear(list(sums.values()))
        softmax = chain.softmax and RunningSoftmax(out, chain.softmax, self._step_loops)
        steps = self._listed_steps(chain.listed) if chain.listed else self._steps_in_reach()
        with steps as locate:
            within = {chain.axis: locate().start}
            tiles |= self._load_tiles((chain.sides_of(op)[1] for op in chain.inner), within)
            scores = {op: self._new_tile(op.result, "scores") for op in chain.inner}
            for op, each in scores.items():
                self._inner_product(op, each, tiles)
            held = held | {op.result: each for op, each in scores.items()}
            step = locate()  # again, so that the products do not wait for the loads from a list
            self._load_for_step(step, held)
            if softmax and chain.softmax and chain.exponential:
                (changed,) = self._compute([chain.softmax.scores], step, held, -math.inf)
                along_row = [loop for loop in loops if block.row_axis not in loop.axes]
                with out.at(chain.softmax):
                    terms = softmax.step(changed, sums[chain.outer[0]], along_row)
                held[chain.exponential.results[0]] = terms
                weights = self._sweep_step(self._step_piece(step), chain.weights, held)
            else:
                weights = self._compute(chain.weights, step, held, 0)
            values = {op: chain.values_of(op) for op in chain.outer}
            tiles |= self._load_tiles((op for op in values.values() if op in self._views), within)
            for op, lhs in zip(chain.outer, weights):
                rhs = (
                    values[op]
                    if values[op] in tiles
                    else chain.twin_of(values[op], block.column_axis)
                )
                assert rhs is not None
                operands = sums[op].array, lhs.array, tiles[rhs]
                is_transposed = self._views[rhs].axes[0] != chain.axis
                with out.at(op):
                    out.append(tile.ChainOp.get(*operands, rhs_transposed=is_transposed))
        results: Held = {op.result: each for op, each in sums.items()}
        if softmax and chain.softmax:
            with out.at(chain.softmax):
                results.update(zip(chain.softmax.results, softmax.finish()))
        return results

    @contextmanager
    def _loop_over_steps(self, steps: Expr) -> Iterator[Expr]:
        walk = self._walk
        with self._serial_loop(steps, "step") as counter:
            words = [tile.OVERLAP] * bool(walk.overlap) + [tile.TURNS] * bool(walk.turns)
            _loop_of(counter).attributes[tile.WALK] = NamesAttr(tuple(words))
            yield self._named(counter)

    def _step_at(self, number: Expr) -> _Step:
        steps = self._out.known.simplify(self._chain.length.ceil_div(self._step))
        return _Step(self._named(self._out.index(number), steps) * self._step)

    @contextmanager
    def _steps_in_reach(self) -> Iterator[Callable[[], _Step]]:
        reach = self._mask(self._tile.rows).reach()
        first = self._named(self._out.index(reach.first // self._step))
        with self._loop_over_steps(maximum(reach.last // self._step + 1 - first, 0)) as number:
            yield partial(self._step_at, first + number)

    @contextmanager
    def _listed_steps(self, op: ListedOp) -> Iterator[Callable[[], _Step]]:
        """The full blocks come first. A count or an index out of range is cut to its range."""
        out, length = self._out, self._chain.length
        width = block_width(self._chain)
        whole = self._out.known.simplify(length.ceil_div(self._step))
        parts = as_expr(width // self._step) if width else whole
        blocks = length.ceil_div(width) if width else as_expr(1)

        def entry(value: SSAValue, below: Expr, slot: Expr = ZERO) -> SSAValue:
            piece = Piece((), {**self._origin(self._tile.rows), op.axis: slot}, ())
            held = dict(self._arguments)
            Sweep(self._middle, piece, frozenset(), held).compute([value])
            found = held[value]
            assert isinstance(found, SSAValue)
            number = out.add(arith.IndexCastOp(found, INDEX))
            return out.add(arith.MinUIOp(number, out.index(below - 1)))

        partly, full = (self._named(entry(n, op.length + 1)) for n in (op.count, op.full_count))

        def locate(number: Expr) -> _Step:
            place = number // parts
            is_full = out.compare("lt", out.index(place), out.index(full))
            slots = minimum(place, op.length - 1), maximum(place - full, 0)
            indices = map(entry, (op.full_index, op.index), (blocks, blocks), slots)
            block = self._named(select(out, is_full, *indices), blocks)
            return _Step((block * parts + number % parts) * self._step, is_full)

        with self._loop_over_steps((partly + full) * parts) as number:
            yield partial(locate, number)

    def _origin(self, rows: int) -> dict[str, Expr]:
        """The first point of the block's tile or, for the rows of a slab, of the warpgroup's."""
        inside = self._body.bound_to(Binding.THREAD, Binding.UNROLL, Binding.VECTOR)
        kept = self._tile.warpgroups if rows == SLAB else []
        piece = self._body.substitute({loop.name: ZERO for loop in inside if loop not in kept})
        return dict(piece.index)

    def _mask(self, rows: int) -> TileMask:
        spans = {axis: Span(first, first) for axis, first in self._origin(rows).items()}
        first = spans[self._tile.row_axis].first
        spans[self._tile.row_axis] = Span(first, first + rows - 1)
        return TileMask(self._chain, spans, self._symbols)

    # One step

    def _inner_product(
        self, op: ContractOp, scores: Tile, tiles: Mapping[LoadOp, SSAValue]
    ) -> None:
        out, (stays, moves) = self._out, self._chain.sides_of(op)
        if not self._has_tma:  # `mma.sync` can only add to its accumulators
            with out.loops(self._step_loops):
                scores.write(out, constant(out, 0, DType.f32))
        length = round_up(op.length.constant or self._depths[op.axis], _MMA_DEPTH)
        mma = tile.MmaOp.get(
            *(scores.array, out.index(0), tiles[stays], out.index(self._tile.first_row)),
            *(tiles[moves], constant(out, False, DType.i1)),
            length=length if length < self._depths[op.axis] else None,
            lhs_transposed=self._views[stays].axes[0] != op.axis,
            rhs_transposed=self._views[moves].axes[0] != op.axis,
        )
        with out.at(op):
            out.append(mma)

    def _place_in_step(self, step: _Step) -> Expr:
        (group, _, pair), lane = self._step_loops, self._tile.layout[2]
        return step.start + group.variable * _GROUP + lane.variable * _PAIR + pair.variable

    def _step_piece(self, step: _Step, is_inside: bool = False) -> Piece:
        """A point past the end of the walk stays on its edge, unless the step `is_inside`."""
        known, length, pair = self._out.known, self._chain.length, self._step_loops[-1].variable
        place = self._place_in_step(step)
        if not is_inside and known.quotient(length, as_expr(_PAIR)) is None:
            place = minimum(place, length - 1)
        elif not is_inside:
            place = known.simplify(minimum(place // _PAIR, length // _PAIR - 1)) * _PAIR + pair
        index = {**self._unmasked.index, self._chain.axis: known.simplify(place)}
        return Piece(tuple(self._step_loops), index, ())

    def _by_axes_of_step(self, values: Sequence[SSAValue]) -> dict[Axes, list[SSAValue]]:
        groups: dict[Axes, list[SSAValue]] = {}
        for value in values:
            groups.setdefault(self._middle.axes_of(producer(value)), []).append(value)
        return dict(sorted(groups.items(), key=lambda group: len(group[0])))

    def _hoist_from_steps(self, held: Held) -> None:
        chain, middle = self._chain, self._chain.middle
        fixed = {op for op in middle if not chain.is_walked(op) and op is not chain.softmax}
        operands = (each for op in middle if op not in fixed for each in op.operands)
        values = [v for v in operands if v.owner in fixed and not isinstance(v.owner, ConstantOp)]
        for axes, group in self._by_axes_of_step(list(dict.fromkeys(values))).items():
            Sweep(self._middle, self._step_piece(_Step(ZERO)), axes, held).compute(group)

    def _load_for_step(self, step: _Step, held: Held) -> None:
        """Does the loads that have a place, while the inner products run."""
        out, chain, block = self._out, self._chain, self._tile
        loads = [op for op in chain.middle if isinstance(op, LoadOp) and chain.is_walked(op)]
        early = [op.result for op in loads if self._is_in(Memory.REGISTERS, op)]
        for axes, values in self._by_axes_of_step(early).items():
            sweep = Sweep(self._middle, self._step_piece(step), axes, held)
            sweep.run((), {value: sweep.new_tile(value) for value in values})
        tiles = self._load_tiles(
            (op for op in loads if op in self._views), {chain.axis: step.start}
        )
        row = block.first_row + block.layout[0].variable * tile.FRAGMENT_ROWS
        for op, shared in tiles.items():
            name, dtype = op.buffer.name_hint or "loaded", tensor(op.result).dtype
            held[op.result] = read = Tile.in_registers(out, dtype, self._step_loops, name, _PAIR)
            is_transposed = self._views[op].axes[0] != chain.axis
            for column in range(0, self._step, PANEL):
                operands = read.array, out.index(column // 4), shared, out.index(row)
                with out.at(op):
                    out.append(
                        tile.ReadOp.get(*operands, column=column or None, transposed=is_transposed)
                    )

    def _compute(
        self, values: Sequence[SSAValue], step: _Step, held: Held, padding: float
    ) -> list[Tile]:
        """Gives `values` for a step, with `padding` past the end of the walk."""
        out, chain = self._out, self._chain
        is_inside = at_most(step.start + self._step, chain.length)
        certain = self._mask(SLAB).certain(Span(step.start, step.start + self._step - 1))
        conditions = [is_inside, *(each for some in certain.values() for each in some)]
        is_plain, flags = out.test(conditions), list(certain)
        if chain.listed and step.is_full:
            held = held | dict(zip(chain.listed.results, (self._truth(True), step.is_full)))
            is_plain = out.add(arith.AndIOp(is_plain, step.is_full)) if is_plain else step.is_full
            full = Flag(chain.listed.is_full, True)
            flags += (f for f in self._mask(SLAB).flags if full in f.parts)
        results = [self._new_tile(value) for value in values]

        def plainly() -> None:
            assumed = held | {flag.value: self._truth(flag.truth) for flag in flags}
            self._sweep_step(self._step_piece(step, is_inside=True), values, assumed, results)

        def at_an_edge() -> None:
            if out.known.proves(is_inside):
                self._sweep_step(self._step_piece(step), values, held, results)
            else:
                self._sweep_with_padding(values, step, held, results, padding)

        out.branch(is_plain, plainly, at_an_edge)
        return results

    def _truth(self, truth: bool) -> SSAValue:
        return constant(self._out, truth, DType.i1)

    def _new_tile(self, value: SSAValue, name: str = "weights") -> Tile:
        dtype = tensor(value).dtype
        width = _PAIR if dtype.itemsize == _PAIR else 1
        return Tile.in_registers(self._out, dtype, self._step_loops, name, width)

    def _sweep_step(
        self, piece: Piece, values: Sequence[SSAValue], held: Held, into: Sequence[Tile] = ()
    ) -> list[Tile]:
        tiles = list(into) or [self._new_tile(value) for value in values]
        axes = self._chain.axes.keys() - {self._tile.column_axis} | {self._chain.axis}
        fills = dict(zip(values, tiles))
        sweep = Sweep(self._middle, piece, frozenset(axes), dict(held))
        if len(fills) == len(tiles) and producers_of(fills).isdisjoint(producers_of(held)):
            sweep.run((), fills)
        else:
            for value, each in zip(values, tiles):
                self._copy_or_sweep(sweep, value, each, held)
        return tiles

    def _copy_or_sweep(self, sweep: Sweep, value: SSAValue, target: Tile, held: Held) -> None:
        source, out = held.get(value), self._out
        if source is None:
            return sweep.run((), {value: target})
        with out.loops(self._step_loops):
            target.write(out, source.read(out) if isinstance(source, Tile) else source)

    def _sweep_with_padding(
        self, values: Sequence[SSAValue], step: _Step, held: Held, into: Sequence[Tile], fill: float
    ) -> None:
        """Weights are padded before they are rounded, since a pair may straddle the end."""
        out = self._out
        wide = [v if tensor(v).dtype is DType.f32 else producer(v).operands[0] for v in values]
        tiles = self._sweep_step(self._step_piece(step), wide, held)
        with out.loops(self._step_loops):
            is_inside = out.test([less(self._place_in_step(step), self._chain.length)])
            for each in tiles if is_inside else ():
                assert is_inside is not None
                each.write(
                    out, select(out, is_inside, each.read(out), constant(out, fill, DType.f32))
                )
        self._sweep_step(self._step_piece(step), values, held | dict(zip(wide, tiles)), into)


def _loop_of(counter: SSAValue) -> scf.ForOp:
    return cast(scf.ForOp, counter.owner.parent_op())
