"""Folds the reductions along the rows of a product's tile, which leave a result for each column.

Eight lanes of each warp hold the same columns. In each of three rounds a lane hands half of its
columns to another and takes in half of that one's, so it shuffles 7/8 of a value for each column
where folding all columns everywhere would take 3. The warps then meet in shared memory, and each
thread finishes one column.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import gpu
from xdsl.ir import SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.expr import ZERO, Expr, as_expr, equal, less
from fuser.dialects.common.integers import ceil_div
from fuser.dialects.sched.body import ReduceOp
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.nest import Limit, Loop, Piece, count, position
from fuser.dialects.sched.partners import LANE_COLUMNS
from fuser.dialects.sched.schedule import Binding
from fuser.dialects.sched.tensor_cores import BlockTile
from fuser.lowering.emit.arithmetic import select
from fuser.lowering.kernel.context import Held, KernelContext
from fuser.lowering.kernel.tiles import Tile

_LANES = LANE_COLUMNS // 2
"""Those that hold different columns of a row."""


class ColumnFold:
    def __init__(
        self, context: KernelContext, body: Piece, block: BlockTile, length: Expr, turn: Expr
    ) -> None:
        """There are `length` columns in all. Even and odd `turn`s use different shared memory, so
        one barrier for each tile is enough."""
        self._context, self._out, self._body, self._block = context, context.out, body, block
        self._length, self._turn = length, turn
        self._warps = [*block.warpgroups, block.layout[0]]

    def run(self, ops: Sequence[ReduceOp], held: Held) -> Piece:
        """Adds the results of `ops`, which are partial, to `held`. Returns the piece in which the
        threads have them."""
        out = self._out
        arrays = {}
        for op in ops:
            with out.at(op):
                arrays[op] = self._fold_lanes(op)
        out.op(gpu.BarrierOp)
        piece, shares, column = self._one_column_for_each_thread()
        for op in ops:
            with out.at(op):
                held.update(zip(op.results, self._fold_warps(op, arrays[op], shares, column)))
        return piece

    def _slot(self, warp: Expr, column: Expr) -> Expr:
        return (self._turn % 2 * count(self._warps) + warp) * self._block.columns + column

    def _fold_lanes(self, op: ReduceOp) -> list[SSAValue]:
        """Returns the arrays in shared memory that hold each warp's states."""
        out, reducer = self._out, self._context.reducer(op)
        states = [tile.array for tile in self._context.accumulators[op, self._body]]
        _, quad, lane, *_ = self._block.layout
        kept, first = self._block.columns // _LANES, ZERO
        for bit in (4, 2, 1):
            kept, is_upper = kept // 2, quad.variable // bit % 2
            first += is_upper * kept
            takes_upper = out.test([equal(is_upper, 1)])
            assert takes_upper is not None
            with out.counted(kept, "column") as at:
                halves = [[out.load(state, at + k * kept) for k in range(2)] for state in states]
                own = [select(out, takes_upper, upper, lower) for lower, upper in halves]
                sent = (select(out, takes_upper, lower, upper) for lower, upper in halves)
                got = [out.op(cuda.ShuffleOp, (v, out.index(bit * _LANES)), v.type) for v in sent]
                for state, value in zip(states, reducer.merge(own, got)):
                    out.store(value, state, at)
        size = 2 * count(self._warps) * self._block.columns
        arrays = [out.shared_array(dtype, 1, size, "partial") for dtype in op.state_dtypes]
        with out.counted(kept, "column") as at:
            column = (first + at) // 2 * LANE_COLUMNS + 2 * lane.variable + (first + at) % 2
            for state, array in zip(states, arrays):
                out.store(out.load(state, at), array, self._slot(position(self._warps), column))
        return arrays

    def _one_column_for_each_thread(self) -> tuple[Piece, list[Loop], Expr]:
        out, body, block = self._out, self._body, self._block
        axes, threads = frozenset([block.column_axis]), body.bound_to(Binding.THREAD)

        def loop(stem: str, extent: int, binding: Binding) -> Loop:
            return Loop(out.new_variable(stem, extent), as_expr(extent), axes, binding)

        thread = loop("thread", count(self._warps) * WARP, Binding.THREAD)
        out.bind(thread.name, out.index(position(threads)))
        share = loop("share", ceil_div(block.columns, thread.count), Binding.UNROLL)
        column = position([share, thread])
        inside = body.bound_to(Binding.THREAD, Binding.UNROLL, Binding.VECTOR)
        index = dict(body.substitute({each.name: ZERO for each in inside}).index)
        index[block.column_axis] += column
        limits = less(column, block.columns), less(index[block.column_axis], self._length)
        loops = *(each for each in body.loops if each not in inside), thread, share
        return Piece(loops, index, tuple(Limit(axes, each) for each in limits)), [share], column

    def _fold_warps(
        self, op: ReduceOp, arrays: list[SSAValue], shares: list[Loop], column: Expr
    ) -> list[Tile]:
        out, reducer = self._out, self._context.reducer(op)
        tiles = [Tile.in_registers(out, dtype, shares, op.kind.data) for dtype in op.state_dtypes]
        with out.loops(shares), out.when(out.test([less(column, self._block.columns)])):
            state, *others = (
                [out.load(array, self._slot(as_expr(warp), column)) for array in arrays]
                for warp in range(count(self._warps))
            )
            total: Sequence[SSAValue] = state
            for other in others:
                total = reducer.merge(total, other)
            for tile, value in zip(tiles, total):
                tile.write(out, value)
        return tiles
