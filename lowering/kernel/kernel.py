"""Lowers one scheduled kernel to a `gpu.func`.

start the carried reductions, and load what is kept for all rows
for each row of this block:
    load what is kept
    for each stage:
        compute what is constant along the row
        sweep along the row
        combine the stage's reductions across threads, sort, and fill bins
combine the carried reductions, and store what follows from them
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from xdsl.dialects import gpu
from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.transforms.dead_code_elimination import is_trivially_dead
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects import cuda
from fuser.dialects.common.expr import ZERO, Expr, delinearize, less, product, symbol
from fuser.dialects.common.tensor import Passing, Tensor, tensor
from fuser.dialects.fusion.ops import ConstantOp
from fuser.dialects.sched.body import LoadOp, ReduceOp, SubscriptOp
from fuser.dialects.sched.dataflow import Axes, producer
from fuser.dialects.sched.dealing import Deal, DealOp
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.mma import MmaLayout, MmaOp
from fuser.dialects.sched.nest import Limit, Loop, Piece, count, position
from fuser.dialects.sched.partners import PartnerOp
from fuser.dialects.sched.placement import PlaceOp
from fuser.dialects.sched.schedule import (
    Binding,
    DependentLaunchOp,
    EarlyFetchOp,
    LockstepOp,
    Memory,
    OccupancyOp,
    PrefetchOp,
    PreloadOp,
    ReadOnceOp,
    SkipOp,
    UnrollRangesOp,
    UnswitchOp,
)
from fuser.lowering.emit.emitter import INDEX, Emitter, X
from fuser.lowering.emit.types import storage_type
from fuser.lowering.kernel.bins import Bins
from fuser.lowering.kernel.buffers import Buffers
from fuser.lowering.kernel.cats import cats_of_weights
from fuser.lowering.kernel.combine import Combine, Mbarriers
from fuser.lowering.kernel.context import Held, KernelContext, producers_of, tile_loops
from fuser.lowering.kernel.dealing import Dealer
from fuser.lowering.kernel.exchange import Exchange
from fuser.lowering.kernel.mma import MmaSweep, loading_piece, piece_after
from fuser.lowering.kernel.precision import approximable_ops
from fuser.lowering.kernel.preloads import Preloads
from fuser.lowering.kernel.ranges import RangeReduction
from fuser.lowering.kernel.sort import Sort
from fuser.lowering.kernel.sweep import Sweep
from fuser.lowering.kernel.tiles import Tile
from fuser.passes.analysis.facts import Facts

HeldByPiece = dict[Piece, Held]


@dataclass(frozen=True)
class LoweredKernel:
    func: gpu.FuncOp
    blocks: Expr
    sizes: list[Expr]


class KernelLowering:
    def __init__(self, kernel: KernelOp, facts: Facts, is_exact: bool) -> None:
        self._kernel = kernel
        self._device_spec = facts.device
        self._name = kernel.sym_name.data
        self._flow = kernel.dataflow()
        nest = kernel.nest()
        for what, ops in (
            ("a carried reduction", self._flow.carried),
            ("a nested reduction", self._flow.nested),
            ("a sort", self._flow.sorts),
            ("bins", self._flow.binnings),
            ("a range", self._flow.range_reductions),
            ("a partner", kernel.ops_of(PartnerOp)),
        ):
            if ops and not kernel.is_scheduled:
                raise PassFailedException(f"@{self._name} has {what}, so it needs a schedule")
        is_spread = any(k.axes & self._flow.reduced for k in nest.bound_to(Binding.GRID))
        if is_spread and not all(op.start for op in self._flow.scans):
            raise PassFailedException(
                f"@{self._name} scans across the grid; run start-grid-scans first"
            )
        if broken := next((each for each in nest.assumptions if not facts.holds(each)), None):
            raise PassFailedException(
                f"in @{self._name}, the hints exceed a sched.bound or leave a split no positive "
                f"factor: {broken} does not hold"
            )
        pieces = nest.pieces()
        extents = {loop.name: loop.extent for piece in pieces for loop in piece.loops}
        extents |= {op.named.data: op.below.data for op in kernel.ops_of(SubscriptOp)}
        known = facts.known.over({name: facts.known.simplify(e) for name, e in extents.items()})

        self._entry = Block(arg_types=[_parameter_type(tensor(arg)) for arg in kernel.block.args])
        self._arguments: Held = dict(zip(kernel.block.args, self._entry.args))
        for old, new in zip(kernel.block.args, self._entry.args):
            new.name_hint = old.name_hint
        self._out = Emitter(self._entry, known, extents)
        approximable = set() if is_exact else approximable_ops(self._flow)
        self._pieces = [self._simplified(piece) for piece in pieces]
        self._body = self._pieces[0]
        memories = dict[SSAValue, SSAValue](zip(kernel.block.args, self._entry.args))
        buffers = Buffers(self._out, kernel, self._body, memories, facts)
        layouts = [MmaLayout.of(op, self._flow, nest) for op in kernel.ops_of(MmaOp)]
        self._context = KernelContext(
            out=self._out,
            flow=self._flow,
            nest=nest,
            approximable=approximable,
            buffers=buffers,
            device=facts.device,
            is_unswitched=bool(kernel.ops_of(UnswitchOp)),
            is_in_lockstep=bool(kernel.ops_of(LockstepOp)),
            copied_to_shared={op.value for op in kernel.places().copies},
            read_once={value for op in kernel.ops_of(ReadOnceOp) for value in op.values},
            mmas={layout.sum: layout for layout in layouts},
            cats=cats_of_weights(self._flow),
        )
        self._keeps = {keep.value: keep.memory for keep in kernel.places().rows}
        for cat, parts in self._context.cats.items():
            if all(self._keeps.get(load.result) is Memory.REGISTERS for load in parts):
                self._keeps = {v: place for v, place in self._keeps.items() if v.owner not in parts}
                self._keeps[cat] = Memory.REGISTERS
        self._after_nested = [piece_after(k, self._body) for k in layouts if k.sum.nested][:1]
        """Where tensor cores leave the results of a nested sum, if they compute it."""
        self._mbarriers: Mbarriers | None = None
        deal = Deal.of(self._flow, nest) if kernel.ops_of(DealOp) else None
        assert not isinstance(deal, str)
        self._deal = deal
        self._is_dependent_launch = (
            bool(kernel.ops_of(DependentLaunchOp)) and self._device_spec.has_dependent_launch
        )

    def run(self) -> LoweredKernel:
        out, flow, body = self._out, self._flow, self._body
        blocks = [*body.bound_to(Binding.GRID), *body.bound_to(Binding.CLUSTER)]
        self._bind(gpu.BlockIdOp, blocks)
        self._bind(gpu.ThreadIdOp, body.bound_to(Binding.THREAD))
        for op in self._kernel.ops_of(EarlyFetchOp):
            self._fetch_early(op, position(blocks))
        self._preload(is_early=True)
        self._overlap_with_neighbours()
        if not self._kernel.ops_of(SkipOp):
            self._preload(is_early=False)
        self._mbarriers = Mbarriers.initialize(self._context, self._pieces)
        carried = [op for op in flow.reductions if op.carried]
        self._start(carried)
        rows = [loop for loop in body.bound_to(Binding.SERIAL) if not loop.axes & flow.swept]
        if rows and self._mbarriers:
            self._mbarriers.wait_for_cluster()
        if exchanges := self._kernel.places().exchanges:
            self._transpose(exchanges)
        else:
            held_in = {k: {**self._arguments, **self._context.preloaded} for k in self._pieces}
            if rows:
                row_axes = frozenset(axis for loop in rows for axis in loop.axes)
                self._load_kept(held_in, unless_along=row_axes)
            # With serial loops along the row too, the sweeps that open those fill the buffers.
            served = flow.ops if rows == body.bound_to(Binding.SERIAL) else ()
            with self._context.serial_loops(rows, served):
                self._row(rows, held_in)
        if carried:
            held_in = {piece: dict(self._arguments) for piece in self._pieces}
            self._combine(carried, held_in, (), is_for_all=False)
            self._sweep([op for op in flow.sinks if op in flow.epilogue], held_in)
        out.op(gpu.ReturnOp)
        return self._finish(product(loop.extent for loop in blocks))

    def _preload(self, is_early: bool) -> None:
        for op in (op for op in self._kernel.ops_of(PreloadOp) if bool(op.early) == is_early):
            preloads = Preloads(self._context, self._body, self._arguments, op.values)
            self._context.preloaded = preloads.current
            self._context.start_iteration = preloads.advance

    def _overlap_with_neighbours(self) -> None:
        """Writes the ops of programmatic dependent launch. A kernel with partial reductions always
        lets the one that finishes them onto the device."""
        if self._is_dependent_launch and self._kernel.ops_of(DependentLaunchOp)[0].releasing:
            self._out.op(cuda.LaunchDependentsOp)
            self._out.op(cuda.GridDependencyWaitOp)
            return
        if self._is_dependent_launch:
            self._out.op(cuda.GridDependencyWaitOp)
        has_finish = any(op.partial for op in self._flow.reductions)
        if self._is_dependent_launch or (has_finish and self._device_spec.has_dependent_launch):
            self._out.op(cuda.LaunchDependentsOp)

    def _simplified(self, piece: Piece) -> Piece:
        """Simplifies a piece, and drops its loops of one iteration."""
        known = self._out.known
        loops = [replace(loop, extent=known.simplify(loop.extent)) for loop in piece.loops]
        piece = piece.substitute({loop.name: ZERO for loop in loops if loop.extent == 1})
        limits: list[Limit] = []
        for axes, condition in piece.limits:
            plain = known.simplify_mask([condition])
            limits += (Limit(axes, each) for each in ((condition,) if plain is None else plain))
        masked = {name for limit in limits for name in limit.condition.expr.names}
        # If a bounds check can cut a vector short, its elements are moved one at a time.
        loops = [
            replace(loop, binding=Binding.UNROLL)
            if loop.binding is Binding.VECTOR and loop.name in masked
            else loop
            for loop in loops
            if loop.extent != 1
        ]
        index = {axis: known.simplify(expr) for axis, expr in piece.index.items()}
        return Piece(tuple(loops), index, tuple(limits), piece.merged)

    def _pieces_along(self, axes: Axes) -> list[Piece]:
        """Work that does not vary along the peeled axis is done once, in the first piece."""
        if self._after_nested and axes & self._flow.reduced and not axes & self._flow.nested:
            return self._after_nested
        return self._pieces if axes & self._context.nest.peeled_axes else self._pieces[:1]

    def _bind(self, source: type[Operation], loops: Sequence[Loop]) -> None:
        if loops:
            out = self._out
            extents = [loop.extent for loop in loops]
            number = out.new_variable(source.name, product(extents))
            out.bind(number, out.op(source, (), INDEX, dimension=X))
            for loop, expr in zip(loops, delinearize(symbol(number), extents)):
                value = out.index(expr)
                value.name_hint = loop.name
                out.bind(loop.name, value)

    def _row(self, rows: Sequence[Loop], held_in: HeldByPiece) -> None:
        flow = self._flow
        self._load_kept(held_in)
        batch = max((op.positions.data for op in self._kernel.ops_of(UnrollRangesOp)), default=1)
        for each in flow.range_reductions:
            with self._out.at(each):
                RangeReduction(self._context, self._body, each, held_in[self._body]).run(batch)
        sinks = [op for op in flow.sinks if op not in flow.epilogue]
        if self._deal:
            dealer = Dealer(self._context, self._body, self._deal, self._arguments)
            dealer.load_operands()
            self._stages([op for op in sinks if op not in self._deal.stores], rows, held_in)
            with self._out.at(self._deal.sums[0]):
                return dealer.finish()
        for skip in self._kernel.ops_of(SkipOp):
            self._reduce_if(skip.value, rows, held_in)
            sinks = [op for op in sinks if op not in flow.reductions]
        self._stages(sinks, rows, held_in)

    def _reduce_if(self, condition: SSAValue, rows: Sequence[Loop], held_in: HeldByPiece) -> None:
        """Elsewhere the reductions give their identities, which nothing uses."""
        context, body, reductions = self._context, self._body, self._flow.reductions
        Sweep(context, body, context.axes_of(producer(condition)), held_in[body]).compute(
            [condition]
        )
        holds = held_in[body][condition]
        self._start(reductions)
        with self._out.when(holds.read(self._out) if isinstance(holds, Tile) else holds):
            self._preload(is_early=False)
            self._stages(reductions, rows, {piece: dict(held) for piece, held in held_in.items()})
        self._hold(reductions, held_in)

    def _stages(
        self, sinks: Sequence[Operation], rows: Sequence[Loop], held_in: HeldByPiece
    ) -> None:
        flow = self._flow
        for stage in sorted({flow.stage[op] for op in sinks}):
            now = [op for op in sinks if flow.stage[op] == stage]
            mmas = [self._context.mmas[op] for op in now if op in self._context.mmas]
            now_plain = [op for op in now if op not in self._context.mmas]
            along = [op for op in now_plain if op in flow.row_sinks]
            reductions = [op for op in flow.reductions if op in now and not op.carried]
            self._hoist(along, held_in)
            self._sweep([op for op in now_plain if op not in along], held_in)
            self._start(
                [op for op in reductions if (op, self._body) not in self._context.accumulators]
            )
            movers: list[Sort | Bins] = [
                *(Sort(self._context, self._body, op) for op in flow.sorts if op in now),
                *(Bins(self._context, self._body, op) for op in flow.binnings if op in now),
            ]
            if mmas:
                MmaSweep(self._context, self._body, held_in[self._body], mmas).run()
            self._sweep(along, held_in)
            for mover in movers:
                with self._out.at(mover.op):
                    held_in[self._body].update(zip(mover.op.results, mover.run()))
            if rows and [stage] == flow.row_stages[:1] and self._kernel.ops_of(PrefetchOp):
                self._prefetch(rows[0])
            if reductions and not (self._deal and reductions == self._deal.sums):
                self._keep_packed(held_in[self._body])
                is_for_all = any(
                    flow.stage[op] > stage for op in (*flow.row_sinks, *flow.reductions)
                )
                for axes in dict.fromkeys(op.axes for op in reductions):
                    alike = [op for op in reductions if op.axes == axes]
                    self._combine(alike, held_in, rows, is_for_all or axes == flow.nested)

    def _prefetch(self, row: Loop) -> None:
        following = row.variable + 1
        piece = self._body.substitute({row.name: following})
        flow = self._flow
        plain = filter(flow.is_plain_load, self._kernel.ops_of(LoadOp))
        loads = [op for op in plain if flow.axes(op) == flow.space and not op.conditions]
        with self._out.when(self._out.test([less(following, row.extent)])):
            Sweep(self._context, piece, flow.space, dict(self._arguments)).prefetch(loads)

    def _fetch_early(self, op: EarlyFetchOp, block: Expr) -> None:
        start = {loop.name: ZERO for loop in self._body.bound_to(Binding.SERIAL)}
        with self._out.when(self._out.test([less(block, op.blocks.data)])):
            for load in op.loads:
                axes = self._context.axes_of(load)
                first = loading_piece(self._context, self._body, load).substitute(start)
                Sweep(self._context, first, axes, dict(self._arguments)).prefetch([load])

    def _sweep(self, sinks: Sequence[Operation], held_in: HeldByPiece) -> None:
        context = self._context
        groups: dict[Axes, list[Operation]] = {}
        for op in sinks:
            groups.setdefault(context.nest.closure(self._flow.domain[op]), []).append(op)
        for axes, group in groups.items():
            for piece in self._pieces_along(axes):
                held = held_in.get(piece, held_in[self._body])
                sweep = Sweep(context, piece, axes, held)
                needed = self._flow.needed_for(group, known=producers_of(held))
                kept = (
                    r for op in needed for r in op.results if r in self._keeps and r not in held
                )
                fills = [value for value in kept if context.axes_of(producer(value)) == axes]
                sweep.run(group, {value: self._kept_tile(sweep, piece, value) for value in fills})

    def _kept_tile(self, sweep: Sweep, piece: Piece, value: SSAValue) -> Tile:
        return sweep.new_tile(
            value, self._keeps[value] if piece is self._body else Memory.REGISTERS
        )

    def _by_axes(self, values: Iterable[SSAValue]) -> dict[Axes, list[SSAValue]]:
        groups: dict[Axes, list[SSAValue]] = {}
        for value in values:
            groups.setdefault(self._context.axes_of(producer(value)), []).append(value)
        return dict(sorted(groups.items(), key=lambda group: len(group[0])))

    def _load_kept(self, held_in: HeldByPiece, unless_along: Axes = frozenset()) -> None:
        missing = (producer(value) for value in self._keeps if value not in held_in[self._body])
        cats = producers_of(self._context.cats)
        plain = (op for op in missing if self._flow.is_plain_load(op) or op in cats)
        loads = [op.results[0] for op in plain if not self._context.axes_of(op) & unless_along]
        for piece, held in held_in.items():
            for axes, values in self._by_axes(loads).items():
                sweep = Sweep(self._context, piece, axes, held)
                sweep.run((), {value: self._kept_tile(sweep, piece, value) for value in values})
        if any(self._keeps[value] is Memory.SHARED for value in loads):
            self._out.op(cuda.AsyncWaitOp)

    def _keep_packed(self, held: Held) -> None:
        for value, tile in held.items():
            if value in self._keeps and isinstance(tile, Tile) and tile.is_packed:
                self._out.op(cuda.KeepPackedOp, (tile.array,))

    def _hoist(self, sinks: Sequence[Operation], held_in: HeldByPiece) -> None:
        """Computes once what `sinks` need that is constant along the row."""
        flow = self._flow
        needed = flow.needed_for(sinks, known=producers_of(held_in[self._body]))
        fixed = {
            op for op in needed if op not in sinks and not self._context.axes_of(op) & flow.swept
        }
        values = dict.fromkeys(
            operand
            for op in needed
            if op not in fixed or isinstance(op, SubscriptOp)
            for operand in op.operands
            if operand.owner in fixed and not isinstance(operand.owner, ConstantOp)
        )
        for axes, group in self._by_axes(values).items():
            for piece in self._pieces_along(axes):
                Sweep(self._context, piece, axes, held_in[piece]).compute(group)
            for held in held_in.values():
                held.update((v, held_in[self._body][v]) for v in group if v not in held)

    def _transpose(self, exchanges: Sequence[PlaceOp]) -> None:
        """Lowers a kernel that exchanges values. It has one stage and one piece."""
        context, body = self._context, self._body
        other = self._simplified(self._kernel.nest(exchanges[0]).pieces()[0])
        values = list(dict.fromkeys(op.value for op in exchanges))
        exchange = Exchange(context, body, other, values, partial(self._bind, gpu.ThreadIdOp))
        exchange.load(self._arguments)
        held: Held = {**self._arguments, **exchange.incoming}
        sinks = [op for op in self._flow.sinks if op not in exchange.stores]
        whole = [op for op in sinks if self._flow.domain[op] == self._flow.space]
        self._sweep([op for op in sinks if op not in whole], {body: held})
        Sweep(context, body, self._flow.space, held).run(whole, exchange.outgoing)
        exchange.store(self._arguments)

    def _start(self, reductions: Sequence[ReduceOp]) -> None:
        out, context = self._out, self._context
        for op in reductions:
            axes = context.axes_of(op)
            identity = context.reducer(op).identity()
            for piece in self._pieces_along(axes):
                loops = tile_loops(piece, axes)
                tiles = [
                    Tile.in_registers(out, each, loops, op.kind.data) for each in op.state_dtypes
                ]
                context.accumulators[op, piece] = tiles
                with out.at(op), out.loops(loops):
                    for tile, value in zip(tiles, identity):
                        tile.write(out, value)
            first = context.accumulators[op, self._pieces_along(axes)[0]]
            for piece in (*self._pieces, *self._after_nested):
                context.accumulators.setdefault((op, piece), first)

    def _combine(
        self,
        reductions: Sequence[ReduceOp],
        held_in: HeldByPiece,
        rows: Sequence[Loop],
        is_for_all: bool,
    ) -> None:
        context = self._context
        for op in reductions:
            if not op.partial and any(k.axes <= op.axes for k in self._body.bound_to(Binding.GRID)):
                raise PassFailedException(
                    f"@{self._name} reduces across the grid; run finish-grid-reductions first"
                )
        for piece in (*held_in, *self._after_nested):
            if own := [op for op in reductions if piece in self._combining_pieces(op)]:
                with self._out.at(own[0]):
                    combine = Combine(context, piece, self._mbarriers, rows)
                    combine.run(own, is_for_all or piece in self._after_nested)
        self._hold(reductions, held_in)

    def _combining_pieces(self, op: ReduceOp) -> list[Piece]:
        is_after_nested = self._after_nested and not op.nested
        return self._pieces_along(
            self._flow.domain[op] if is_after_nested else self._context.axes_of(op)
        )

    def _hold(self, reductions: Sequence[ReduceOp], held_in: HeldByPiece) -> None:
        for piece, held in held_in.items():
            for op in reductions:
                held.update(zip(op.results, self._context.accumulators[op, piece]))

    def _finish(self, blocks: Expr) -> LoweredKernel:
        out, body = self._out, self._body
        if out.shared_bytes > self._device_spec.block_shared:
            raise PassFailedException(
                f"@{self._name} needs {out.shared_bytes} bytes of shared memory; "
                f"the device allows {self._device_spec.block_shared}"
            )
        for op in reversed([inner for outer in self._entry.ops for inner in outer.walk()]):
            if not op.regions and is_trivially_dead(op):
                op.detach()
                op.erase()
        func = gpu.FuncOp(self._name, (self._entry.arg_types, ()), Region(self._entry), kernel=True)
        cuda.KernelConfig(
            threads=count(body.bound_to(Binding.THREAD)),
            cluster=count(body.bound_to(Binding.CLUSTER)),
            shared_bytes=out.shared_bytes,
            index_bits=self._kernel.index_bits.data,
            min_blocks=max((op.blocks.data for op in self._kernel.ops_of(OccupancyOp)), default=0),
            starts_early=int(self._is_dependent_launch),
        ).attach(func)
        return LoweredKernel(func, out.known.compact(blocks), [e for e, _ in out.parameters])


def _parameter_type(type_: Tensor) -> Attribute:
    element = storage_type(type_.dtype)
    return MemRefType(element, [DYNAMIC_INDEX]) if type_.passing is Passing.MEMORY else element
