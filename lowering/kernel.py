"""Lowers one scheduled kernel to a `gpu.func`.

start the carried reductions
for each row of this block:
    load what is kept
    for each stage:
        compute what is constant along the row
        sweep along the row
        combine the stage's reductions across threads
combine the carried reductions, and store what follows from them
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from xdsl.dialects import gpu
from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.transforms.dead_code_elimination import is_trivially_dead
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects import cuda
from fuser.dialects.expr import ZERO, Expr, delinearize, product, symbol
from fuser.dialects.fusion.ops import ConstantOp
from fuser.dialects.sched.body import ReduceOp, SubscriptOp
from fuser.dialects.sched.dataflow import Axes, producer
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.nest import Loop, Piece, count
from fuser.dialects.sched.schedule import Binding, ExchangeOp, KeepOp, Memory, OccupancyOp
from fuser.dialects.tensor import Passing, Tensor, tensor
from fuser.lowering.combine import Combine, Mail
from fuser.lowering.context import Context, Held, producers_of, tile_loops
from fuser.lowering.emitter import INDEX, Emitter
from fuser.lowering.precision import approximable_ops
from fuser.lowering.sweep import Sweep
from fuser.lowering.tiles import Tile
from fuser.lowering.types import storage_type
from fuser.passes.facts import Facts

_X = gpu.DimensionAttr(gpu.DimensionEnum.X)


@dataclass(frozen=True)
class LoweredKernel:
    func: gpu.FuncOp
    blocks: Expr
    sizes: list[Expr]


class KernelLowering:
    def __init__(self, kernel: KernelOp, facts: Facts, is_exact: bool) -> None:
        self._kernel, self._card = kernel, facts.card
        self._name = kernel.sym_name.data
        self._flow, nest = kernel.dataflow(), kernel.nest()
        if self._flow.carried and not kernel.is_scheduled:
            raise PassFailedException(
                f"@{self._name} has a carried reduction, so it needs a schedule"
            )
        if not all(facts.holds(limit) for limit in nest.limits):
            raise PassFailedException(f"in @{self._name}, the hints exceed a sched.bound")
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
        self._context = Context(self._out, self._flow, nest, approximable)
        self._pieces = [self._plain(piece) for piece in pieces]
        self._body = self._pieces[0]
        self._keeps = {keep.value: keep.memory for keep in kernel.ops_of(KeepOp)}
        is_finish = any(op.resumes for op in self._flow.reductions)
        self._starts_early = is_finish and self._card.can_overlap_kernels

    def run(self) -> LoweredKernel:
        out, flow, body = self._out, self._flow, self._body
        blocks = [*body.bound_to(Binding.GRID), *body.bound_to(Binding.CLUSTER)]
        self._bind(gpu.BlockIdOp, blocks)
        self._bind(gpu.ThreadIdOp, body.bound_to(Binding.THREAD))
        if self._starts_early:
            out.op(cuda.AwaitPreviousOp)
        if any(op.partial for op in flow.reductions) and self._card.can_overlap_kernels:
            out.op(cuda.ReleaseNextOp)
        mail = Mail.open(self._context, body)
        carried = [op for op in flow.reductions if op.carried]
        self._start(carried)
        rows = [loop for loop in body.bound_to(Binding.SERIAL) if not loop.axes & flow.swept]
        if rows and mail:
            mail.await_cluster()
        with out.loops(rows):
            self._row(Combine(self._context, body, mail, rows))
        if carried:
            held = dict(self._arguments)
            self._combine(Combine(self._context, body, mail, ()), carried, [held], is_for_all=False)
            self._sweep(body, [op for op in flow.sinks if op in flow.epilogue], held)
        out.op(gpu.ReturnOp)
        return self._finish(product(loop.extent for loop in blocks))

    def _plain(self, piece: Piece) -> Piece:
        """Simplifies a piece, and drops its loops of one iteration."""
        known = self._out.known
        loops = [replace(loop, extent=known.simplify(loop.extent)) for loop in piece.loops]
        piece = piece.substitute({loop.name: ZERO for loop in loops if loop.extent == 1})
        mask = known.simplify_mask(piece.mask)
        mask = piece.mask if mask is None else mask
        masked = {name for condition in mask for name in condition.expr.names}
        # A pack that may be cut short is no pack.
        loops = [
            replace(loop, binding=Binding.UNROLL)
            if loop.binding is Binding.VECTOR and loop.name in masked
            else loop
            for loop in loops
            if loop.extent != 1
        ]
        index = {axis: known.simplify(expr) for axis, expr in piece.index.items()}
        return Piece(tuple(loops), index, mask)

    def _bind(self, source: type[Operation], loops: Sequence[Loop]) -> None:
        if loops:
            out, extents = self._out, [loop.extent for loop in loops]
            number = out.new_variable(source.name, product(extents))
            out.bind(number, out.op(source, (), INDEX, dimension=_X))
            for loop, expr in zip(loops, delinearize(symbol(number), extents)):
                value = out.index(expr)
                value.name_hint = loop.name
                out.bind(loop.name, value)

    def _row(self, combine: Combine) -> None:
        flow = self._flow
        helds = [dict(self._arguments) for _ in self._pieces]
        self._exchange(helds[0])
        self._load_kept(helds)
        sinks = [op for op in flow.sinks if op not in flow.epilogue]
        stages = sorted({flow.stage[op] for op in sinks})
        combined = [op for op in flow.reductions if not op.carried]
        for stage in stages:
            now = [op for op in sinks if flow.stage[op] == stage]
            along = [op for op in now if op in flow.row_sinks]
            reductions = [op for op in combined if op in now]
            self._hoist(along, helds)
            self._sweep(self._body, [op for op in now if op not in along], helds[0])
            self._start(reductions)
            for piece, held in zip(self._pieces, helds):
                self._sweep(piece, along, held)
            if reductions:
                is_for_all = any(
                    flow.stage[op] > stage for op in (*flow.row_sinks, *flow.reductions)
                )
                self._pin(helds[0])
                self._combine(combine, reductions, helds, is_for_all)

    def _sweep(self, piece: Piece, sinks: Sequence[Operation], held: Held) -> None:
        context = self._context
        groups: dict[Axes, list[Operation]] = {}
        for op in sinks:
            groups.setdefault(context.nest.closure(self._flow.domain[op]), []).append(op)
        for axes, group in groups.items():
            if piece is self._body or axes & context.nest.peeled_axes:
                sweep = Sweep(context, piece, axes, held)
                needed = self._flow.needed_for(group, known=producers_of(held))
                fills = [
                    r for op in needed for r in op.results if r in self._keeps and r not in held
                ]
                fills = [value for value in fills if context.axes_of(producer(value)) == axes]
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

    def _load_kept(self, helds: list[Held]) -> None:
        loads = [value for value in self._keeps if self._flow.is_plain_load(producer(value))]
        for piece, held in zip(self._pieces, helds):
            for axes, values in self._by_axes(loads).items():
                sweep = Sweep(self._context, piece, axes, held)
                sweep.run((), {value: self._kept_tile(sweep, piece, value) for value in values})
        if any(self._keeps[value] is Memory.SHARED for value in loads):
            self._out.op(cuda.AsyncWaitOp)

    def _pin(self, held: Held) -> None:
        for value, tile in held.items():
            if value in self._keeps and isinstance(tile, Tile) and tile.packs_registers:
                self._out.op(cuda.KeepPackedOp, (tile.array,))

    def _hoist(self, sinks: Sequence[Operation], helds: list[Held]) -> None:
        """Computes once what `sinks` need that is constant along the row."""
        flow = self._flow
        needed = flow.needed_for(sinks, known=producers_of(helds[0]))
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
            Sweep(self._context, self._body, axes, helds[0]).compute(group)
        for held in helds[1:]:
            held.update((value, helds[0][value]) for value in values)

    def _exchange(self, held: Held) -> None:
        out, exchanges = self._out, self._kernel.ops_of(ExchangeOp)
        inside = Binding.THREAD, Binding.UNROLL, Binding.VECTOR
        for loops in dict.fromkeys(op.loops for op in exchanges):
            group = [op for op in exchanges if op.loops == loops]
            piece = self._plain(self._kernel.nest(group[0]).pieces()[0])
            sides = piece.bound_to(*inside), self._body.bound_to(*inside)
            tiles = {
                op.value: Tile.for_exchange(out, tensor(op.value).dtype, *sides) for op in group
            }
            with out.scope():
                self._bind(gpu.ThreadIdOp, piece.bound_to(Binding.THREAD))
                Sweep(self._context, piece, self._flow.space, dict(self._arguments)).run((), tiles)
            held.update(tiles)
        if exchanges:
            out.op(gpu.BarrierOp)

    def _start(self, reductions: Sequence[ReduceOp]) -> None:
        out, context = self._out, self._context
        for op in reductions:
            loops = tile_loops(self._body, context.axes_of(op))
            identity = context.reducer(op).identity()
            tiles = [Tile.in_registers(out, op.dtype, loops, op.kind.data) for _ in identity]
            context.accumulators[op] = tiles
            with out.loops(loops):
                for tile, value in zip(tiles, identity):
                    tile.write(out, value)

    def _combine(
        self, combine: Combine, reductions: Sequence[ReduceOp], helds: list[Held], is_for_all: bool
    ) -> None:
        out, context = self._out, self._context
        for op in reductions:
            if not op.partial and any(k.axes <= op.axes for k in self._body.bound_to(Binding.GRID)):
                raise PassFailedException(
                    f"@{self._name} reduces across the grid; run finish-grid-reductions first"
                )
        combine.run(reductions, is_for_all)
        for op in reductions:
            tiles = context.accumulators[op]
            if not op.partial and op.state_size > 1:
                with out.loops(tile_loops(self._body, context.axes_of(op))):
                    results = context.reducer(op).finish([tile.read(out) for tile in tiles])
                    for tile, value in zip(tiles, results):
                        tile.write(out, value)
            for held in helds:
                held.update(zip(op.results, tiles))

    def _finish(self, blocks: Expr) -> LoweredKernel:
        out, body = self._out, self._body
        if out.shared_bytes > self._card.block_shared:
            raise PassFailedException(
                f"@{self._name} needs {out.shared_bytes} bytes of shared memory; "
                f"the card allows {self._card.block_shared}"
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
            starts_early=int(self._starts_early),
        ).attach(func)
        return LoweredKernel(func, out.known.compact(blocks), [e for e, _ in out.parameters])


def _parameter_type(kind: Tensor) -> Attribute:
    element = storage_type(kind.dtype)
    return MemRefType(element, [DYNAMIC_INDEX]) if kind.passing is Passing.MEMORY else element
