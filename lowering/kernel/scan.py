"""Scans the stretch of a row that a block has in hand.

A thread's neighbouring elements are a *run*. Each run is folded to a total, and the threads work
out from the totals what lies before each run: by shuffles within a warp, and through shared memory
between warps. Then each run is folded again from there, and this time its prefixes are kept. A
*carry* passes what came before from one run of the block's to the next, and on through a serial
loop. All of it goes in a fixed order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from xdsl.dialects import arith, gpu
from xdsl.ir import SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, equal
from fuser.dialects.fusion.combiners import combiner_of
from fuser.dialects.sched.body import ScanOp
from fuser.dialects.sched.dataflow import Axes
from fuser.dialects.sched.nest import Loop, Piece, count, position
from fuser.dialects.sched.schedule import Binding
from fuser.lowering.emit.arithmetic import Arithmetic, constant, select
from fuser.lowering.emit.emitter import INDEX, Emitter
from fuser.lowering.kernel.context import KernelContext, tile_loops
from fuser.lowering.kernel.elements import value_of
from fuser.lowering.kernel.reducers import Reducer, State
from fuser.lowering.kernel.teams import Team, count_of, number_of
from fuser.lowering.kernel.tiles import Tile

Tiles = Sequence[Tile]
"""One for each part of a state."""


@contextmanager
def walking_backwards(out: Emitter, loops: Sequence[Loop]) -> Iterator[None]:
    """Makes open loops count down."""
    if not loops:
        yield
        return
    values = [out.index(loop.extent - 1 - loop.variable) for loop in loops]
    with out.scope():
        for loop, value in zip(loops, values):
            out.bind(loop.name, value)
        yield


class CustomReducer(Reducer):
    """A combiner has no identity, so the state has one more part, which is 0 while it is empty."""

    def __init__(self, context: KernelContext, piece: Piece, op: ScanOp) -> None:
        super().__init__(op.kind.data, Arithmetic(context.out, DType.i32))
        assert op.by is not None
        self._out, self._dtypes = context.out, op.state_dtypes
        self._combiner = combiner_of(op.by.data, tuple(self._dtypes))
        self._run = partial(value_of, context, piece)

    def identity(self) -> State:
        return [constant(self._out, 0, dtype) for dtype in (*self._dtypes, DType.i32)]

    def update(self, state: State, element: State) -> State:
        return self.merge(state, element)

    def merge(self, a: State, b: State) -> State:
        out, both = self._out, self._combiner([*a[:-1], *b[:-1]], self._run)
        has_a, has_b = (self.m.apply("ne", state[-1], 0) for state in (a, b))
        parts = (select(out, has_a, select(out, has_b, z, x), y) for x, y, z in zip(a, b, both))
        return [*parts, self.m.apply("bitwise_or", a[-1], b[-1])]


class Scan:
    """Is made before the serial loop along the row. Each iteration of that calls `clear`, hands in
    the elements that are in range, and calls `run`."""

    def __init__(self, context: KernelContext, piece: Piece, axes: Axes, op: ScanOp) -> None:
        self.op, self._out = op, context.out
        self._reducer = CustomReducer(context, piece, op) if op.by else context.reducer(op)
        self._is_set = [self._reducer.m.value(1)] if op.by else []
        self._team = Team.of(piece, op.axes)
        self._is_repeated = bool(piece.bound_to(Binding.SERIAL))
        local, digits = tile_loops(piece, axes), piece.digits(*op.axes)
        threads = next((n for n, k in enumerate(digits) if k.binding is Binding.THREAD), 0)
        self._rows = [loop for loop in local if loop not in digits]
        self._runs = [loop for loop in digits[:threads] if loop in local]
        self._run = [loop for loop in digits[threads:] if loop in local]
        self._carry = self._identities(self._rows, "carry")
        self._elements: Tiles = ()
        self._start: Tiles = ()
        context.intakes[op] = self._take

    def clear(self) -> None:
        """What is out of range stays the identity."""
        self._elements = self._identities([*self._rows, *self._runs, *self._run], "prefixes")
        if self.op.start:
            self._start = self._identities(self._rows, "start")

    def _take(self, operands: Sequence[SSAValue]) -> None:
        self._write([*self._elements, *self._start], [*operands, *self._is_set])

    def run(self) -> Tiles:
        """Replaces each element by its prefix."""
        out, merge = self._out, self._reducer.merge
        runs = [*self._rows, *self._runs]
        totals, before = self._identities(runs, "total"), self._identities(runs, "before")
        elements = [self._in_order(tile) for tile in self._elements]
        with out.loops(runs):
            with out.loops(self._run):
                self._write(totals, merge(self._read(totals), self._read(elements)))
            self._across_lanes(totals, before)
        shared = self._share(totals) if count_of(self._team.warps) > 1 else ()
        with out.loops(runs):
            earlier = (
                self._advance_by_warps(shared) if shared else self._advance(self._read(totals))
            )
            if self._start:
                earlier = merge(self._read(self._start), earlier)
            self._write(before, merge(earlier, self._read(before)))
            with out.loops(self._run):
                old = self._read(before)
                self._write(before, new := merge(old, self._read(elements)))
                self._write(elements, old if self.op.exclusive else new)
        return self._elements

    def _across_lanes(self, totals: Tiles, before: Tiles) -> None:
        """In each round, two groups of lanes trade their totals, and become one group."""
        out, merge = self._out, self._reducer.merge
        for digit in (digit for digit in self._team.lanes if digit.count > 1):
            lane = out.index(self._rank(digit.value, digit.count))
            with out.loop(digit.count.bit_length() - 1, "round") as round_:
                bit = out.op(arith.ShLIOp, (out.index(1), round_), INDEX)
                is_later = out.compare("ne", out.op(arith.AndIOp, (lane, bit), INDEX), out.index(0))
                lanes = out.op(arith.ShLIOp, (out.index(digit.stride), round_), INDEX)
                mine, so_far = self._read(totals), self._read(before)
                other: State = [
                    out.op(cuda.ShuffleOp, (value, lanes), value.type) for value in mine
                ]
                self._write(before, self._choose(is_later, merge(other, so_far), so_far))
                if self.op.by:  # The other kinds give the same in either order.
                    mine, other = (
                        self._choose(is_later, *k) for k in ((other, mine), (mine, other))
                    )
                self._write(totals, merge(mine, other))

    def _share(self, totals: Tiles) -> list[SSAValue]:
        out, team, runs = self._out, self._team, [*self._rows, *self._runs]
        size = count(runs) * count_of(team.warps) * count_of(team.rows)
        arrays = [out.shared_array(tile.dtype, 1, size, "totals") for tile in totals]
        if self._is_repeated:  # Another warp may still be reading the last totals.
            out.op(gpu.BarrierOp)
        with out.when(out.test([equal(number_of(team.lanes), 0)])), out.loops(runs):
            for array, value in zip(arrays, self._read(totals)):
                out.store(value, array, self._slot(self._own_warp))
        out.op(gpu.BarrierOp)
        return arrays

    def _advance(self, total: State) -> State:
        """Adds `total` to the carry, and returns the carry from before."""
        earlier = self._read(self._carry)
        self._write(self._carry, self._reducer.merge(earlier, total))
        return earlier

    def _advance_by_warps(self, shared: Sequence[SSAValue]) -> State:
        """Adds the total of each warp to the carry, and returns the carry from before its own."""
        out, own = self._out, self._identities([], "earlier")
        with out.counted(count_of(self._team.warps), "warp") as warp:
            earlier = self._advance([out.load(array, self._slot(warp)) for array in shared])
            is_own = out.compare("eq", out.index(warp), out.index(self._own_warp))
            self._write(own, self._choose(is_own, earlier, self._read(own)))
        return self._read(own)

    @property
    def _own_warp(self) -> Expr:
        return self._rank(number_of(self._team.warps), count_of(self._team.warps))

    def _slot(self, warp: Expr) -> Expr:
        team, run = self._team, position([*self._rows, *self._runs])
        return (run * count_of(team.warps) + warp) * count_of(team.rows) + number_of(team.rows)

    def _rank(self, place: Expr, places: int) -> Expr:
        """How many of some places the scan passes before this one."""
        return places - 1 - place if self.op.reverse else place

    def _in_order(self, tile: Tile) -> Tile:
        """The tile, as loops see it that count in the direction of the scan."""
        ranks = {k.name: self._rank(k.variable, k.count) for k in (*self._runs, *self._run)}
        return replace(tile, element=tile.element.substitute(ranks))

    def _identities(self, loops: Sequence[Loop], name: str) -> Tiles:
        dtypes = [*self.op.state_dtypes, *[DType.i32] * len(self._is_set)]
        tiles = [Tile.in_registers(self._out, each, loops, name) for each in dtypes]
        with self._out.loops(loops):
            self._write(tiles, self._reducer.identity())
        return tiles

    def _choose(self, condition: SSAValue, a: State, b: State) -> State:
        return [select(self._out, condition, x, y) for x, y in zip(a, b)]

    def _read(self, tiles: Tiles) -> State:
        return [tile.read(self._out) for tile in tiles]

    def _write(self, tiles: Tiles, state: State) -> None:
        for tile, value in zip(tiles, state, strict=True):
            tile.write(self._out, value)
