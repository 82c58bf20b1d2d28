"""Finds the group of each tile, from a table that every block first builds in shared memory."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.dialects import arith, gpu
from xdsl.ir import SSAValue

from fuser.dialects import cuda, ptx
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, as_expr, at_most, less, minimum, symbol
from fuser.dialects.common.integers import ceil_div
from fuser.dialects.sched.groups import GroupOp
from fuser.lowering.emit.emitter import INDEX, Emitter, X
from fuser.lowering.emit.types import storage_type


class Run(NamedTuple):
    """The places of a group from `start` on."""

    group: Expr
    start: Expr
    end: Expr


class GroupTable:
    """For each group, where it starts and how many tiles come before it. The places past the last
    end make one more group. Ends that do not ascend are clamped, so no access is out of bounds."""

    def __init__(
        self, out: Emitter, op: GroupOp, ends: SSAValue, length: Expr, most: int, tile: int
    ) -> None:
        """There are at `most` so many groups, and a `tile` covers so many places."""
        self._out, self._op, self._ends, self._length = out, op, ends, length
        self._most, self._tile, self._count = most, tile, op.count.data
        self.most_tiles = length // tile + self._count + 1
        self._starts, self._firsts = (
            out.shared_array(DType.i32, 1, most + 2, name) for name in ("starts", "first_tiles")
        )
        thread = self._named(out.op(gpu.ThreadIdOp, (), INDEX, dimension=X), as_expr(2**31))
        with out.counted(ceil_div(most + 2, ptx.WARPGROUP), "share") as share:
            entry = share * ptx.WARPGROUP + thread
            with out.when(out.test([less(thread, ptx.WARPGROUP), less(entry, self._count + 2)])):
                self._fill(entry)
        out.op(gpu.BarrierOp)

    def _fill(self, entry: Expr) -> None:
        """Each thread walks all the groups, and keeps what it has found when it reaches its own."""
        out, length = self._out, self._length
        sums = out.local_array(INDEX, 2, "before")
        for slot in range(2):
            out.store(out.index(0), sums, slot)
        with out.loop(self._count + 1, "group", unroll=False) as counter:
            group = self._named(counter, self._count + 1)
            start, tiles = (self._named(out.load(sums, slot), as_expr(2**31)) for slot in range(2))
            there = {self._op.named.data: minimum(group, self._count - 1)}
            stored = out.load(self._ends, self._op.at.data.substitute(there))
            given = out.op(arith.IndexCastOp, (stored,), INDEX)
            is_real = out.compare("lt", counter, out.index(self._count))
            given = out.op(arith.SelectOp, (is_real, given, out.index(length)), INDEX)
            end = out.op(arith.MinSIOp, (given, out.index(length)), INDEX)
            end = out.op(arith.MaxSIOp, (end, out.index(start)), INDEX)
            out.op(cuda.CheckIndexOp, (out.compare("eq", end, given),))
            with out.when(out.test([less(group, entry)])):
                size = self._named(out.op(arith.SubiOp, (end, out.index(start)), INDEX), length + 1)
                out.store(end, sums, 0)
                out.store(out.index(tiles + size.ceil_div(self._tile)), sums, 1)
        for slot, table in enumerate((self._starts, self._firsts)):
            value = out.op(arith.IndexCastOp, (out.load(sums, slot),), storage_type(DType.i32))
            out.store(value, table, entry)

    def count_tiles(self) -> Expr:
        return self._read(self._firsts, self._count + 1, self.most_tiles + 1)

    def run_of(self, group: Expr) -> Run:
        start, end = (self._read(self._starts, group + k, self._length + 1) for k in range(2))
        return Run(group, start, end)

    def run_from(self, tile: Expr) -> Run:
        """Searches by halves for the last group that has at most `tile` tiles before it."""
        out, group = self._out, as_expr(0)
        for bit in reversed(range(self._most.bit_length())):
            further = minimum(group + 2**bit, self._count)
            is_before = out.test([at_most(self._read(self._firsts, further, as_expr(2**31)), tile)])
            assert is_before is not None
            choices = out.index(further), out.index(group)
            group = self._named(
                out.op(arith.SelectOp, (is_before, *choices), INDEX), self._count + 1
            )
        _, start, end = self.run_of(group)
        start += (tile - self._read(self._firsts, group, self.most_tiles)) * self._tile
        return Run(group, self._named(out.index(start), self._length), end)

    def _read(self, table: SSAValue, at: Expr, extent: Expr) -> Expr:
        out = self._out
        return self._named(out.op(arith.IndexCastOp, (out.load(table, at),), INDEX), extent)

    def _named(self, value: SSAValue, extent: Expr) -> Expr:
        name = self._out.new_variable("number", extent)
        self._out.bind(name, value)
        return symbol(name)
