"""One walk over some axes, which does a stage's stores and feeds its reductions.

for serial loops:
    for unrolled loops: load the operands into registers   // all in flight at once
    for each scan: compute its operands like this, and replace them by their prefixes
    for unrolled loops, where in range:
        compute what the whole vector shares, and load its other operands
        for the elements of the vector: compute, accumulate
        store the vector
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from xdsl.dialects import arith, vector
from xdsl.ir import Operation, SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.base import exprs_of
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ZERO, Condition, Expr, as_expr, equal, symbol
from fuser.dialects.common.integers import largest_power_of_two_dividing
from fuser.dialects.common.tensor import ALIGNMENT, tensor
from fuser.dialects.fusion.ops import CastOp
from fuser.dialects.sched.body import LoadOp, ReduceOp, RowOp, ScanOp, StoreOp, SubscriptOp
from fuser.dialects.sched.dataflow import Axes, producer
from fuser.dialects.sched.nest import Loop, Piece
from fuser.dialects.sched.partners import PartnerOp
from fuser.dialects.sched.schedule import Binding, Memory
from fuser.lowering.emit.emitter import located
from fuser.lowering.emit.types import storage_type
from fuser.lowering.kernel.accesses import MemoryAccess, zero
from fuser.lowering.kernel.context import Held, KernelContext, loops_along, producers_of, tile_loops
from fuser.lowering.kernel.elements import value_of
from fuser.lowering.kernel.interleave import Interleaving
from fuser.lowering.kernel.masks import loops_in_range, unswitch
from fuser.lowering.kernel.scan import Scan, walking_backwards
from fuser.lowering.kernel.straddle import Straddle
from fuser.lowering.kernel.subscripts import Subscripts
from fuser.lowering.kernel.tiles import Tile

VectorAt = Callable[[Mapping[str, Expr]], SSAValue]
"""Gives the vector that starts at a value of the vector loop's variable."""


class Sweep:
    """Reads earlier results from `held`, and adds to it only the values that it is told to fill.
    A caller that gives `subscripts` checks them too, and so cannot have it store."""

    def __init__(
        self,
        context: KernelContext,
        piece: Piece,
        axes: Axes,
        held: Held,
        subscripts: Subscripts | None = None,
    ) -> None:
        self._context = context
        self._out = context.out
        self._flow = context.flow
        self._piece = piece
        self._axes = axes
        self._held = held
        self._values: Held = dict(held)
        self._vector_loop = next(iter(loops_along(piece, axes, Binding.VECTOR)), None)
        self._unrolled = loops_along(piece, axes, Binding.UNROLL)
        self._mask = piece.mask(axes)
        self._owner: list[Condition] = []
        self._accesses: dict[Operation, MemoryAccess] = {}
        self._checks_subscripts = subscripts is None
        self._subscripts = subscripts or Subscripts(context, piece, ())

    def new_tile(self, value: SSAValue, memory: Memory = Memory.REGISTERS) -> Tile:
        """A tile that this sweep can fill with `value`."""
        op = self._context.cats.get(value, [value.owner])[0]
        dtype = tensor(value).dtype
        loops = tile_loops(self._piece, self._axes)
        width = 1
        if isinstance(op, LoadOp):
            access = self._access(op)
            width = access.width
            if self._flow.is_plain_load(op):
                loops = [
                    loop
                    for loop in loops
                    if loop is not self._vector_loop or loop.name in access.names
                ]
        elif self._vector_loop and (dtype.itemsize < 4 or memory is Memory.SHARED):
            widest = ALIGNMENT // dtype.itemsize
            width = min(largest_power_of_two_dividing(self._vector_loop.count), widest)
        if memory is Memory.SHARED:
            threads = self._piece.bound_to(Binding.THREAD)
            return Tile.in_shared(self._out, dtype, loops, threads, width)
        return Tile.in_registers(self._out, dtype, loops, _name_of(value), width)

    def run(self, sinks: Sequence[Operation], fills: Mapping[SSAValue, Tile]) -> None:
        """Does the stores and reductions in `sinks`, and writes `fills` to their tiles."""
        roots = [*sinks, *producers_of(fills)]
        serial = loops_along(self._piece, self._axes & self._flow.swept, Binding.SERIAL)
        out, context = self._out, self._context
        needed = self._flow.needed_for(roots, known=producers_of(self._held))
        scans = [Scan(context, self._piece, self._axes, k) for k in needed if isinstance(k, ScanOp)]
        # All threads take part in a scan, and by the same path.
        self._owner = self._common_owner(sinks) if sinks and not (fills or scans) else []
        iteration = partial(self._iteration, roots, fills, scans)
        with (
            context.serial_loops(serial, needed if serial else ()),
            walking_backwards(out, serial if any(scan.op.reverse for scan in scans) else ()),
            out.when(out.test(self._owner)),
        ):
            if context.is_unswitched and self._unrolled and not scans:
                unswitch(out, self._mask, self._unrolled, iteration)
            else:
                iteration()
        self._held.update(fills)

    def _iteration(
        self, roots: Sequence[Operation], fills: Mapping[SSAValue, Tile], scans: Sequence[Scan]
    ) -> None:
        self._values = dict(self._held)
        ops = self._copy_to_shared(roots)
        if cats := [op for op in ops if op.results and self._load_cat(op.results[0], fills)]:
            known = {*producers_of(self._values), *cats}
            ops = [op for op in self._flow.needed_for(set(roots) - known, known) if op in ops]
            fills = {value: tile for value, tile in fills.items() if value.owner not in cats}
        if self._unrolled:
            ops = self._load_ahead(ops, fills)
        for scan in scans:
            self._scan(scan)
        if scans:
            known = producers_of(self._values)
            ops = [op for op in self._flow.needed_for(roots, known) if op not in known]
        with self._each_vector():
            self._lower_vector(ops, fills)

    def _scan(self, scan: Scan) -> None:
        before = dict(self._values)
        with self._out.at(scan.op):
            scan.clear()
            with self._each_vector():
                self._lower_vector(self._flow.needed_for([scan.op], producers_of(before)), {})
            self._values = before | dict(zip(scan.op.results, scan.run()))

    def _each_vector(self, loops: Sequence[Loop] | None = None) -> AbstractContextManager[None]:
        return loops_in_range(self._out, self._unrolled if loops is None else loops, self._mask)

    def compute(self, values: Sequence[SSAValue]) -> None:
        """Computes `values` and holds them: in tiles, unless this sweep has no loops or mask."""
        if self._vector_loop or self._unrolled or self._mask or self._context.copied_to_shared:
            self.run((), {value: self.new_tile(value) for value in values})
            return
        ops = self._flow.needed_for(producers_of(values), known=producers_of(self._held))
        self._lower_vector(ops, {})
        self._held.update((value, self._values[value]) for value in values)

    def prefetch(self, loads: Iterable[LoadOp]) -> None:
        """Asks the L2 cache for the vectors of plain `loads`."""
        out = self._out
        start = {self._vector_loop.name: ZERO} if self._vector_loop else {}
        with self._each_vector():
            for access in map(self._access, loads):
                if not cuda.is_shared(access.memory):
                    mask = (each.map(lambda e: e.substitute(start)) for each in access.mask)
                    with out.when(out.test(mask)):
                        at = out.index(access.address.substitute(start))
                        out.op(cuda.PrefetchOp, (access.memory, at))

    def _copy_to_shared(self, roots: Sequence[Operation]) -> list[Operation]:
        """Does the shared-memory copies that `roots` need, and returns the ops that remain."""

        def needed_for(ops: Sequence[Operation]) -> list[Operation]:
            return self._flow.needed_for(ops, known=producers_of(self._values))

        for op in needed_for(roots):
            for value in self._context.copied_to_shared.intersection(op.results):
                ahead = Sweep(self._context, self._piece, self._context.axes_of(op), self._values)
                tile = ahead.new_tile(value, Memory.SHARED)
                with ahead._each_vector():
                    ahead._lower_vector(needed_for([op]), {value: tile})
                if isinstance(op, LoadOp):
                    self._out.op(cuda.AsyncWaitOp)
                self._values[value] = tile
        return [
            op for op in needed_for(roots) if self._context.copied_to_shared.isdisjoint(op.results)
        ]

    def _load_ahead(self, ops: list[Operation], fills: Mapping[SSAValue, Tile]) -> list[Operation]:
        """Issues the plain loads of all unrolled iterations before any result is used, so that they
        are in flight together. Returns the ops that remain."""
        flow = self._flow
        groups: dict[Axes, list[SSAValue]] = {}
        loads = [op for op in ops if flow.is_plain_load(op)]
        if len(loads) == len(ops) and all(_is_copied(fills[op.results[0]]) for op in loads):
            return ops
        # No factor of a product has an element for each point, so each serves several iterations.
        addresses = (op.at.data for op in flow.ops if isinstance(op, LoadOp))
        is_product = flow.reduced and not any(flow.space <= at.names for at in addresses)
        for op in loads:
            if is_product and isinstance(op, LoadOp) and self._load_interleaved(op):
                continue
            axes = self._context.axes_of(op)
            is_whole = flow.axes(op) == self._axes
            if is_whole or is_product or not loops_along(self._piece, axes, Binding.UNROLL):
                groups.setdefault(axes, []).append(op.results[0])
        for axes, values in groups.items():
            ahead = Sweep(self._context, self._piece, axes, self._values)
            tiles = {value: ahead.new_tile(value) for value in values}
            self._values.update(tiles)
            for op in loads:
                if isinstance(op, LoadOp) and op.result in tiles and ahead._is_mask_steady(op):
                    tile = tiles.pop(op.result)
                    tile.clear(self._out, zero(self._out, tile.dtype, tile.width))
                    ahead._load_if_masked_in(op, tile)
            with ahead._each_vector():
                ahead._lower_vector([op for op in loads if op.results[0] in tiles], tiles)
        return [op for op in ops if not (op.results and op.results[0] in self._values)]

    def _load_cat(self, value: SSAValue, fills: Mapping[SSAValue, Tile]) -> bool:
        """Loads `value` ahead into one tile, if it is a cat of loads of whole vectors."""
        if not (parts := self._context.cats.get(value)):
            return False
        axes = {self._context.axes_of(op) for op in (*parts, producer(value))}
        ahead = Sweep(self._context, self._piece, max(axes, key=len), self._values)
        tile = fills.get(value) or ahead.new_tile(value)
        is_alike = len(axes) == 1 and all(ahead._access(op).width == tile.width > 1 for op in parts)
        if not is_alike or cuda.is_shared(tile.array):
            return False
        tile.clear(self._out, zero(self._out, tile.dtype, tile.width))
        for op in parts:
            ahead._load_if_masked_in(op, tile)
        self._values[value] = tile
        return True

    def _load_interleaved(self, op: LoadOp) -> bool:
        """Loads `op` ahead as whole vectors, if two loops interleave along it."""
        if not (loops := Interleaving.of(self._out, self._piece, self._access(op))):
            return False
        ahead = Sweep(self._context, loops.piece, self._context.axes_of(op), self._values)
        tile = ahead.new_tile(op.result)
        with ahead._each_vector():
            ahead._lower_vector([op], {op.result: tile})
        self._values[op.result] = loops.as_read(tile)
        return True

    def _is_mask_steady(self, op: LoadOp) -> bool:
        """Whether `op` has a mask that is constant along a vector and along an unrolled loop."""
        names = self._access(op).mask_names
        is_same_in_vector = not self._vector_loop or self._vector_loop.name not in names
        return (
            bool(names) and is_same_in_vector and any(k.name not in names for k in self._unrolled)
        )

    @located
    def _load_if_masked_in(self, op: LoadOp, tile: Tile) -> None:
        """Tests the mask outside as many loops as it can, so a warp skips a cat's other parts."""
        out, access = self._out, self._access(op)
        outer = [loop for loop in self._unrolled if loop.name in access.mask_names]
        inner = [loop for loop in self._unrolled if loop not in outer]
        self._accesses[op] = replace(access, mask=())
        with out.loops(outer), out.when(out.test(access.mask)), self._each_vector(inner):
            self._lower_vector([op], {op.result: tile})

    def _lower_vector(self, ops: Sequence[Operation], fills: Mapping[SSAValue, Tile]) -> None:
        """Lowers `ops` for one vector, in three parts: what its elements share and the vector
        loads at once, then a loop over `each_element`, and the vector stores `afterwards`."""
        out, vector_loop = self._out, self._vector_loop
        if self._checks_subscripts:
            self._subscripts = Subscripts(self._context, self._piece, ops)
        varying: dict[Operation, None] = {}
        pending = dict(fills)
        each_element: list[Callable[[], object]] = []
        afterwards: list[Callable[[], object]] = []
        straddle = Straddle.of(out, self._piece, vector_loop) if vector_loop else None
        two_valued: list[Operation] = []
        for op in ops:
            is_wide = isinstance(op, LoadOp | StoreOp) and self._is_wide(op, varying)
            if not self._varies(op, varying):
                self._emit(op)
                continue
            many_valued = varying.keys() - two_valued
            varying[op] = None
            if straddle and self._is_two_valued(op, straddle, many_valued):
                two_valued.append(op)
            elif is_wide and isinstance(op, LoadOp):
                tile = pending.get(op.result)
                is_direct = tile and tile.width == self._access(op).width
                self._load_vectors(op, pending.pop(op.result) if is_direct else None)
            elif is_wide and isinstance(op, StoreOp) and not self._idle_axes(op):
                gather, vector_at = self._gathering(op.value, self._access(op).width)
                each_element.append(gather)
                afterwards.append(partial(self._store_vectors, op, vector_at))
            else:
                each_element.append(partial(self._emit, op))
        for value, tile in pending.items():
            if not vector_loop or vector_loop.name not in tile.element.names:
                tile.write(out, self._read(value))
            elif tile.width == 1:
                each_element.append(partial(self._write, value, tile))
            else:
                gather, vector_at = self._gathering(value, tile.width)
                each_element.append(gather)
                afterwards.append(partial(self._write_vectors, tile, vector_at))
        if straddle and two_valued:
            ends = straddle.at_both_ends(partial(self._emit_all, two_valued))
            each_element.insert(0, lambda: self._values.update(straddle.choose(*ends)))
        with out.loops([vector_loop] if vector_loop and each_element else []):
            for action in each_element:
                action()
        if self._checks_subscripts:
            self._subscripts.check()
        for action in afterwards:
            action()

    def _is_wide(self, op: LoadOp | StoreOp, varying: Container[Operation]) -> bool:
        """Whether `op` moves vectors, which needs subscripts that are the same all along one."""
        subscripts = (each for each in self._flow.producers[op] if isinstance(each, SubscriptOp))
        return self._access(op).width > 1 and not any(each in varying for each in subscripts)

    def _is_two_valued(
        self, op: Operation, straddle: Straddle, others: Container[Operation]
    ) -> bool:
        """Whether `op` has at most two values in a vector. The `others` may have more."""
        is_pure = not isinstance(op, RowOp | StoreOp | SubscriptOp)
        ignores_axis = straddle.axis not in self._flow.axes(op)
        return is_pure and ignores_axis and not self._reads_varying(op, others)

    def _emit_all(self, ops: Sequence[Operation]) -> dict[SSAValue, SSAValue]:
        for op in ops:
            self._emit(op)
        return {op.results[0]: self._read(op.results[0]) for op in ops}

    def _varies(self, op: Operation, varying: Mapping[Operation, None]) -> bool:
        """Whether `op` must run for each element of a vector."""
        if not self._vector_loop:
            return False
        if isinstance(op, RowOp | StoreOp) or self._reads_varying(op, varying):
            return True
        if isinstance(op, LoadOp):
            return self._vector_loop.name in self._access(op).names
        return any(self._vector_loop.name in self._in_loops(expr).names for expr in exprs_of(op))

    def _reads_varying(self, op: Operation, varying: Container[Operation]) -> bool:
        assert self._vector_loop is not None
        sources = self._flow.producers[op]
        tiles = (self._values.get(result) for source in sources for result in source.results)
        return any(source in varying for source in sources) or any(
            isinstance(tile, Tile) and self._vector_loop.name in tile.element.names
            for tile in tiles
        )

    @located
    def _load_vectors(self, op: LoadOp, tile: Tile | None) -> None:
        out, access = self._out, self._access(op)
        assert self._vector_loop is not None
        name = _name_of(op.result)
        tile = tile or Tile.in_registers(out, access.dtype, [self._vector_loop], name, access.width)
        is_plain = (
            not (access.mask or access.is_shifted or cuda.is_shared(access.memory))
            and access.width * access.dtype.itemsize >= 4
        )
        for start in access.vector_starts():
            slot = tile.slot.substitute(start)
            if cuda.is_shared(tile.array) and is_plain and self._flow.is_plain_load(op):
                at = out.index(access.address.substitute(start))
                out.op(cuda.AsyncCopyOp, (access.memory, at, tile.array, out.index(slot)))
            else:
                out.store(access.load(out, start), tile.array, slot)
        self._values[op.result] = tile

    def _gathering(self, value: SSAValue, width: int) -> tuple[Callable[[], None], VectorAt]:
        """Returns an action that collects one element of `value`, and a function that makes a
        vector of the collected elements."""
        out, vector_loop = self._out, self._vector_loop
        assert vector_loop is not None
        dtype = tensor(value).dtype
        source = self._before_rounding(value)
        elements = Tile.in_registers(out, tensor(source).dtype, [vector_loop], "elements")

        def vector_at(start: Mapping[str, Expr]) -> SSAValue:
            operands = elements.array, out.index(start[vector_loop.name])
            result: SSAValue = out.op(vector.LoadOp, operands, storage_type(elements.dtype, width))
            if source is not value:
                result = out.op(arith.TruncFOp, (result,), storage_type(dtype, width))
            return result

        return partial(self._write, source, elements), vector_at

    def _before_rounding(self, value: SSAValue) -> SSAValue:
        """The f32 that `value` is about to be rounded from, or else `value`. Rounding is cheaper
        on a whole vector, since the hardware rounds two floats at once."""
        cast = value.owner
        is_computed_here = value not in self._held and value not in self._context.copied_to_shared
        if isinstance(cast, CastOp) and is_computed_here and tensor(value).dtype.is_narrow_float:
            return cast.input if tensor(cast.input).dtype is DType.f32 else value
        return value

    def _write(self, value: SSAValue, tile: Tile) -> None:
        tile.write(self._out, self._read(value))

    def _write_vectors(self, tile: Tile, vector_at: VectorAt) -> None:
        assert self._vector_loop is not None
        for first in range(0, self._vector_loop.count, tile.width):
            start = {self._vector_loop.name: as_expr(first)}
            self._out.store(vector_at(start), tile.array, tile.slot.substitute(start))

    @located
    def _store_vectors(self, op: StoreOp, vector_at: VectorAt) -> None:
        access = self._access(op)
        with self._out.when(self._out.test(self._ownership(op))):
            for start in access.vector_starts():
                access.store_vector(self._out, vector_at(start), start)

    def _idle_axes(self, op: StoreOp) -> list[str]:
        return sorted(self._axes - self._flow.domain[op])

    def _ownership(self, op: StoreOp) -> list[Condition]:
        """Of all the iterations that compute the same element, only the first stores it."""
        idle = (equal(self._in_loops(symbol(axis)), 0) for axis in self._idle_axes(op))
        return [*(c for c in self._first_of_others(op) if c not in self._owner), *idle]

    def _common_owner(self, sinks: Sequence[Operation]) -> list[Condition]:
        """The conditions that all `sinks` share. Threads that fail them skip the whole sweep."""
        each = [self._first_of_others(op) if isinstance(op, StoreOp) else [] for op in sinks]
        return [condition for condition in each[0] if all(condition in other for other in each)]

    def _first_of_others(self, op: StoreOp) -> list[Condition]:
        """Selects the first iteration of each outer loop that the address of `op` ignores."""
        flow = self._flow
        named = op.at.data.names
        is_in_row_loop = op not in flow.epilogue
        return [
            equal(loop.variable, 0)
            for loop in self._piece.loops
            if not loop.axes <= self._axes and loop.name not in named
            if loop.binding.is_parallel
            or (is_in_row_loop and loop.binding is Binding.SERIAL and not loop.axes & flow.swept)
        ]

    def _access(self, op: LoadOp | StoreOp) -> MemoryAccess:
        if op not in self._accesses:
            memory = self._held[op.buffer]
            assert isinstance(memory, SSAValue)
            piece, vector_loop, context = self._piece, self._vector_loop, self._context
            access = MemoryAccess.of(op, memory, piece.index, vector_loop, context)
            if vector_loop and piece.merged and access.address.slope(vector_loop.name) is None:
                index = piece.linear_index(context.nest.axes)
                linear = MemoryAccess.of(op, memory, index, vector_loop, context)
                access = linear if linear.width > 1 else access
            if isinstance(op, StoreOp) and self._flow.may_collide(op):
                access = replace(access, may_collide=True)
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
                self._subscripts.check()
                with out.when(out.test(self._ownership(op))):
                    self._access(op).store(out, self._read(op.value))
            case ReduceOp():
                tiles = self._context.accumulators[op, self._piece]
                reducer = self._context.reducer(op)
                state = [tile.read(out) for tile in tiles]
                new = [self._read(operand) for operand in op.operands]
                step = reducer.merge if op.resumes else reducer.update
                for tile, value in zip(tiles, step(state, new)):
                    tile.write(out, value)
            case RowOp():
                self._context.intakes[op]([self._read(operand) for operand in op.operands])
            case SubscriptOp():
                self._subscripts.bind(op, self._read(op.value))
            case LoadOp():
                self._values[op.result] = self._access(op).load(out)
            case PartnerOp():
                sums = self._values[op.value]
                assert isinstance(sums, Tile)
                self._values[op.result] = sums.at({op.axis: op.at.data}).read(out)
            case _:
                args = [self._read(operand) for operand in op.operands]
                self._values[op.results[0]] = value_of(self._context, self._piece, op, args)


def _is_copied(tile: Tile) -> bool:
    """Whether loads can go straight to `tile` without waiting for each other."""
    return not cuda.is_shared(tile.array) or tile.width > 1


def _name_of(value: SSAValue) -> str:
    owner = value.owner
    return (owner.buffer if isinstance(owner, LoadOp) else value).name_hint or "held"
