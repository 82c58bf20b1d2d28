"""One walk over some axes, which does a stage's stores and feeds its reductions.

for serial loops:
    for unrolled loops: load the streams into registers    // all in flight at once
    for unrolled loops, where in range:
        compute what the whole pack shares, and load its other operands
        for the elements of the pack: compute, accumulate
        store the pack
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from xdsl.dialects import arith, vector
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Operation, SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.base import exprs_of
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ZERO, Condition, Expr, as_expr, equal, symbol
from fuser.dialects.common.tensor import ALIGNMENT, tensor
from fuser.dialects.fusion.ops import CastOp
from fuser.dialects.sched.body import LoadOp, ReduceOp, StoreOp, SubscriptOp
from fuser.dialects.sched.dataflow import Axes
from fuser.dialects.sched.nest import Loop, Piece
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.lowering.emit.emitter import located
from fuser.lowering.emit.types import storage_type
from fuser.lowering.kernel.accesses import Access, zero
from fuser.lowering.kernel.context import Context, Held, loops_along, producers_of, tile_loops
from fuser.lowering.kernel.elements import bind_subscript, value_of
from fuser.lowering.kernel.masks import loops_in_range, unswitch
from fuser.lowering.kernel.steps import Step
from fuser.lowering.kernel.tiles import Tile


class Sweep:
    """Adds to `held` nothing but what it is asked to keep."""

    def __init__(self, context: Context, piece: Piece, axes: Axes, held: Held) -> None:
        self._context, self._out, self._flow = context, context.out, context.flow
        self._piece, self._axes, self._held = piece, axes, held
        self._values: Held = dict(held)
        self._lane = next(iter(loops_along(piece, axes, Binding.VECTOR)), None)
        self._unrolled = loops_along(piece, axes, Binding.UNROLL)
        self._mask = piece.mask(axes)
        self._owner: list[Condition] = []
        self._accesses: dict[Operation, Access] = {}

    def new_tile(self, value: SSAValue, memory: Memory = Memory.REGISTERS) -> Tile:
        """A tile that this sweep can fill with `value`."""
        op, dtype = value.owner, tensor(value).dtype
        loops, width = tile_loops(self._piece, self._axes), 1
        if isinstance(op, LoadOp):
            access = self._access(op)
            width = access.width
            if self._flow.is_plain_load(op):
                loops = [
                    loop for loop in loops if loop is not self._lane or loop.name in access.names
                ]
        elif self._lane and (dtype.itemsize < 4 or memory is Memory.SHARED):
            width = min(self._lane.count & -self._lane.count, ALIGNMENT // dtype.itemsize)
        if memory is Memory.SHARED:
            threads = self._piece.bound_to(Binding.THREAD)
            return Tile.in_shared(self._out, dtype, loops, threads, width)
        return Tile.in_registers(self._out, dtype, loops, _name_of(value), width)

    def run(self, sinks: Sequence[Operation], fills: Mapping[SSAValue, Tile]) -> None:
        """Does the stores and reductions in `sinks`, and writes `fills` to their tiles."""
        roots = [*sinks, *producers_of(fills)]
        serial = loops_along(self._piece, self._axes & self._flow.swept, Binding.SERIAL)
        self._owner = self._common_owner(sinks) if sinks and not fills else []
        out, context, turn = self._out, self._context, partial(self._turn, roots, fills)
        served = self._flow.needed_for(roots, known=producers_of(self._held)) if serial else ()
        with context.turns(serial, served), out.when(out.test(self._owner)):
            if context.is_unswitched and self._unrolled:
                unswitch(out, self._mask, self._unrolled, turn)
            else:
                turn()
        self._held.update(fills)

    def _turn(self, roots: Sequence[Operation], fills: Mapping[SSAValue, Tile]) -> None:
        self._values = dict(self._held)
        ops = self._stage(roots)
        if self._unrolled:
            ops = self._load_ahead(ops, fills)
        with self._each_pack():
            self._pack(ops, fills)

    def _each_pack(self, loops: Sequence[Loop] | None = None) -> AbstractContextManager[None]:
        return loops_in_range(self._out, self._unrolled if loops is None else loops, self._mask)

    def compute(self, values: Sequence[SSAValue]) -> None:
        """Makes `values` held: in tiles, unless this sweep has neither loops nor a mask."""
        if self._lane or self._unrolled or self._mask or self._context.staged:
            self.run((), {value: self.new_tile(value) for value in values})
            return
        for op in self._flow.needed_for(producers_of(values), known=producers_of(self._held)):
            self._emit(op)
        self._held.update((value, self._values[value]) for value in values)

    def prefetch(self) -> None:
        """Sends for the packs of each plain load that varies along all of this sweep's axes."""
        out, flow, start = self._out, self._flow, {self._lane.name: ZERO} if self._lane else {}
        loads = [op for op in flow.ops if flow.is_plain_load(op) and flow.axes(op) == self._axes]
        with self._each_pack():
            for access in (self._access(op) for op in loads if isinstance(op, LoadOp)):
                if not access.mask and not cuda.is_shared(access.memory):
                    at = out.index(access.address.substitute(start))
                    out.op(cuda.PrefetchOp, (access.memory, at))

    def _stage(self, roots: Sequence[Operation]) -> list[Operation]:
        """Puts the staged values that `roots` need in shared memory. Gives the ops that remain."""

        def needed_for(ops: Sequence[Operation]) -> list[Operation]:
            return self._flow.needed_for(ops, known=producers_of(self._values))

        for op in needed_for(roots):
            for value in self._context.staged.intersection(op.results):
                ahead = Sweep(self._context, self._piece, self._context.axes_of(op), self._values)
                tile = ahead.new_tile(value, Memory.SHARED)
                with ahead._each_pack():
                    ahead._pack(needed_for([op]), {value: tile})
                if isinstance(op, LoadOp):
                    self._out.op(cuda.AsyncWaitOp)
                self._values[value] = tile
        return [op for op in needed_for(roots) if self._context.staged.isdisjoint(op.results)]

    def _load_ahead(self, ops: list[Operation], fills: Mapping[SSAValue, Tile]) -> list[Operation]:
        """Loads the streams, and what all packs share, before any of it is used."""
        flow, groups = self._flow, dict[Axes, list[SSAValue]]()
        loads = [op for op in ops if flow.is_plain_load(op)]
        if len(loads) == len(ops) and all(_is_copied(fills[op.results[0]]) for op in loads):
            return ops
        for op in loads:
            axes = self._context.axes_of(op)
            if flow.axes(op) == self._axes or not loops_along(self._piece, axes, Binding.UNROLL):
                groups.setdefault(axes, []).append(op.results[0])
        for axes, values in groups.items():
            ahead = Sweep(self._context, self._piece, axes, self._values)
            tiles = {value: ahead.new_tile(value) for value in values}
            self._values.update(tiles)
            for op in loads:
                if isinstance(op, LoadOp) and op.result in tiles and ahead._is_mask_steady(op):
                    ahead._load_if_masked_in(op, tiles.pop(op.result))
            with ahead._each_pack():
                ahead._pack([op for op in loads if op.results[0] in tiles], tiles)
        return [op for op in ops if not (op.results and op.results[0] in self._values)]

    def _is_mask_steady(self, op: LoadOp) -> bool:
        """Whether `op` has a mask that stays the same along a pack and along an unrolled loop."""
        names = self._access(op).mask_names
        is_packwise = not self._lane or self._lane.name not in names
        return bool(names) and is_packwise and any(k.name not in names for k in self._unrolled)

    @located
    def _load_if_masked_in(self, op: LoadOp, tile: Tile) -> None:
        """Tests the mask outside the loops that it can, so a warp skips a cat's other parts."""
        out, access = self._out, self._access(op)
        assert isinstance(tile.array.type, MemRefType)
        with out.counted(tile.array.type.element_count(), "slot") as slot:
            out.store(zero(out, tile.dtype, tile.width), tile.array, slot)
        outer = [loop for loop in self._unrolled if loop.name in access.mask_names]
        inner = [loop for loop in self._unrolled if loop not in outer]
        self._accesses[op] = replace(access, mask=())
        with out.loops(outer), out.when(out.test(access.mask)), self._each_pack(inner):
            self._pack([op], {op.result: tile})

    def _pack(self, ops: Sequence[Operation], fills: Mapping[SSAValue, Tile]) -> None:
        out, lane = self._out, self._lane
        varying: dict[Operation, None] = {}
        pending = dict(fills)
        each_element: list[Callable[[], object]] = []
        afterwards: list[Callable[[], object]] = []
        step = Step.of(out, self._piece, lane) if lane else None
        stepwise: list[Operation] = []
        for op in ops:
            is_access = isinstance(op, LoadOp | StoreOp) and self._access(op).width > 1
            if not self._varies(op, varying):
                self._emit(op)
                continue
            is_stepwise = step and self._is_stepwise(op, step, varying.keys() - stepwise)
            varying[op] = None
            if is_stepwise:
                stepwise.append(op)
            elif is_access and isinstance(op, LoadOp) and not self._reads_varying(op, varying):
                tile = pending.get(op.result)
                direct = tile and tile.width == self._access(op).width
                self._load_packs(op, pending.pop(op.result) if direct else None)
            elif is_access and isinstance(op, StoreOp) and not self._idle_axes(op):
                access = self._access(op)
                gather, packs = self._staging(op.value, access.width)
                each_element.append(gather)
                afterwards.append(partial(self._store_packs, op, packs))
            else:
                each_element.append(partial(self._emit, op))
        for value, tile in pending.items():
            if not lane or lane.name not in tile.element.names:
                tile.write(out, self._read(value))
            elif tile.width == 1:
                each_element.append(partial(self._write, value, tile))
            else:
                gather, packs = self._staging(value, tile.width)
                each_element.append(gather)
                afterwards.append(partial(self._write_packs, tile, packs))
        if step and stepwise:
            ends = step.at_both_ends(partial(self._emit_all, stepwise))
            each_element.insert(0, lambda: self._values.update(step.choose(*ends)))
        with out.loops([lane] if lane and each_element else []):
            for action in each_element:
                action()
        for action in afterwards:
            action()

    def _is_stepwise(self, op: Operation, step: Step, others: Container[Operation]) -> bool:
        """Whether `op` gives at most two values in a pack. The `others` may give more."""
        is_pure = not isinstance(op, ReduceOp | StoreOp | SubscriptOp)
        is_level = step.axis not in self._flow.axes(op)
        return is_pure and is_level and not self._reads_varying(op, others)

    def _emit_all(self, ops: Sequence[Operation]) -> dict[SSAValue, SSAValue]:
        for op in ops:
            self._emit(op)
        return {op.results[0]: self._read(op.results[0]) for op in ops}

    def _varies(self, op: Operation, varying: Mapping[Operation, None]) -> bool:
        """Whether `op` must run for each element of a pack."""
        if not self._lane:
            return False
        if isinstance(op, ReduceOp | StoreOp) or self._reads_varying(op, varying):
            return True
        if isinstance(op, LoadOp):
            return self._lane.name in self._access(op).names
        return any(self._lane.name in self._in_loops(expr).names for expr in exprs_of(op))

    def _reads_varying(self, op: Operation, varying: Container[Operation]) -> bool:
        assert self._lane is not None
        sources = self._flow.producers[op]
        tiles = (self._values.get(result) for source in sources for result in source.results)
        return any(source in varying for source in sources) or any(
            isinstance(tile, Tile) and self._lane.name in tile.element.names for tile in tiles
        )

    @located
    def _load_packs(self, op: LoadOp, tile: Tile | None) -> None:
        out, access = self._out, self._access(op)
        assert self._lane is not None
        name = _name_of(op.result)
        tile = tile or Tile.in_registers(out, access.dtype, [self._lane], name, access.width)
        is_plain = (
            not (access.mask or access.is_shifted or cuda.is_shared(access.memory))
            and access.width * access.dtype.itemsize >= 4
        )
        for start in access.packs():
            slot = tile.slot.substitute(start)
            if cuda.is_shared(tile.array) and is_plain and self._flow.is_plain_load(op):
                at = out.index(access.address.substitute(start))
                out.op(cuda.AsyncCopyOp, (access.memory, at, tile.array, out.index(slot)))
            else:
                out.store(access.load(out, start), tile.array, slot)
        self._values[op.result] = tile

    def _staging(
        self, value: SSAValue, width: int
    ) -> tuple[Callable[[], None], Callable[[Mapping[str, Expr]], SSAValue]]:
        """A step that collects each element of `value`, and one that makes a pack of them."""
        out, lane, source, dtype = self._out, self._lane, value, tensor(value).dtype
        assert lane is not None
        cast = value.owner
        # The hardware rounds two floats at once.
        is_fresh = value not in self._held and value not in self._context.staged
        if isinstance(cast, CastOp) and dtype.is_narrow_float and is_fresh:
            source = cast.input if tensor(cast.input).dtype is DType.f32 else value
        staged = Tile.in_registers(out, tensor(source).dtype, [lane], "staged")

        def pack(start: Mapping[str, Expr]) -> SSAValue:
            operands = staged.array, out.index(start[lane.name])
            result: SSAValue = out.op(vector.LoadOp, operands, storage_type(staged.dtype, width))
            if source is not value:
                result = out.op(arith.TruncFOp, (result,), storage_type(dtype, width))
            return result

        return partial(self._write, source, staged), pack

    def _write(self, value: SSAValue, tile: Tile) -> None:
        tile.write(self._out, self._read(value))

    def _write_packs(self, tile: Tile, pack: Callable[[Mapping[str, Expr]], SSAValue]) -> None:
        assert self._lane is not None
        for first in range(0, self._lane.count, tile.width):
            start = {self._lane.name: as_expr(first)}
            self._out.store(pack(start), tile.array, tile.slot.substitute(start))

    @located
    def _store_packs(self, op: StoreOp, pack: Callable[[Mapping[str, Expr]], SSAValue]) -> None:
        access = self._access(op)
        with self._out.when(self._out.test(self._ownership(op))):
            for start in access.packs():
                access.store_pack(self._out, pack(start), start)

    def _idle_axes(self, op: StoreOp) -> list[str]:
        return sorted(self._axes - self._flow.domain[op])

    def _ownership(self, op: StoreOp) -> list[Condition]:
        """Of all the iterations that compute the same element, only the first stores it."""
        idle = (equal(self._in_loops(symbol(axis)), 0) for axis in self._idle_axes(op))
        return [*(c for c in self._first_of_others(op) if c not in self._owner), *idle]

    def _common_owner(self, sinks: Sequence[Operation]) -> list[Condition]:
        """Threads that have nothing to store need not compute it either."""
        each = [self._first_of_others(op) if isinstance(op, StoreOp) else [] for op in sinks]
        return [condition for condition in each[0] if all(condition in other for other in each)]

    def _first_of_others(self, op: StoreOp) -> list[Condition]:
        """Holds in the first iteration of the loops around this sweep that `op` ignores."""
        flow, named = self._flow, op.at.data.names
        is_in_row_loop = op not in flow.epilogue
        return [
            equal(loop.variable, 0)
            for loop in self._piece.loops
            if not loop.axes <= self._axes and loop.name not in named
            if loop.binding.is_parallel
            or (is_in_row_loop and loop.binding is Binding.SERIAL and not loop.axes & flow.swept)
        ]

    def _access(self, op: LoadOp | StoreOp) -> Access:
        if op not in self._accesses:
            memory = self._held[op.buffer]
            assert isinstance(memory, SSAValue)
            access = Access.of(op, memory, self._piece.index, self._lane, self._context)
            axes = frozenset[str]().union(*(self._flow.axes(p) for p in self._flow.producers[op]))
            if isinstance(op, LoadOp) and self._lane and axes & self._lane.axes:
                access = replace(access, width=1, is_shifted=False)
            self._accesses[op] = access
        return self._accesses[op]

    def _in_loops(self, expr: Expr) -> Expr:
        return self._context.in_loops(self._piece, expr)

    def _read(self, value: SSAValue) -> SSAValue:
        place = self._values[value]
        return place.read(self._out) if isinstance(place, Tile) else place

    @located
    def _emit(self, op: Operation) -> None:
        """Runs `op` for one element."""
        out = self._out
        match op:
            case StoreOp():
                with out.when(out.test(self._ownership(op))):
                    access = self._access(op)
                    out.store(self._read(op.value), access.memory, access.address)
            case ReduceOp():
                tiles = self._context.accumulators[op, self._piece]
                reducer, state = self._context.reducer(op), [tile.read(out) for tile in tiles]
                new = [self._read(operand) for operand in op.operands]
                state = list(
                    reducer.merge(state, new) if op.resumes else reducer.update(state, new[0])
                )
                for tile, value in zip(tiles, state):
                    tile.write(out, value)
            case SubscriptOp():
                bind_subscript(self._context, self._piece, op, self._read(op.value))
            case LoadOp():
                self._values[op.result] = self._access(op).load(out)
            case _:
                args = [self._read(operand) for operand in op.operands]
                self._values[op.results[0]] = value_of(self._context, self._piece, op, args)


def _is_copied(tile: Tile) -> bool:
    """Whether loads can go straight to `tile` without waiting for each other."""
    return not cuda.is_shared(tile.array) or tile.width > 1


def _name_of(value: SSAValue) -> str:
    owner = value.owner
    return (owner.buffer if isinstance(owner, LoadOp) else value).name_hint or "held"
