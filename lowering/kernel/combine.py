"""Folds the accumulators of the threads that share a row.

Lanes of a warp trade states by shuffles. Each warp then leaves its state in shared memory: that of
its own block, or of every block of the cluster. Each thread that needs the total gathers it there.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

from xdsl.dialects import arith, gpu
from xdsl.ir import SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ZERO, Expr, as_expr, delinearize, equal, less
from fuser.dialects.common.integers import (
    ceil_div,
    next_power_of_two,
)
from fuser.dialects.sched.body import ReduceOp
from fuser.dialects.sched.nest import Loop, Piece, count, position
from fuser.dialects.sched.schedule import Binding
from fuser.lowering.emit.emitter import INDEX, Emitter, located
from fuser.lowering.kernel.context import KernelContext, tile_loops
from fuser.lowering.kernel.reducers import State
from fuser.lowering.kernel.teams import Digit, Team, count_of, number_of

# Up to this many partial results, each vector_loop reads them all rather than shuffling again.
_FEW_PARTIALS = 4
# Tensor cores leave each thread many sums. It is worth a barrier to save one warp this many reads.
_MANY_READS = 32


class Mbarriers:
    """A kernel's mbarriers: two for each exchange across the cluster, for even and odd rows."""

    def __init__(self, out: Emitter, exchanges: int) -> None:
        self._out = out
        self._taken = 0
        self._is_ready = False
        self.array = out.shared_array(DType.i64, 1, 2 * exchanges, "mbarriers")
        out.op(cuda.MbarrierInitOp, (self.array,))

    @staticmethod
    def initialize(context: KernelContext, pieces: Sequence[Piece]) -> Mbarriers | None:
        """Returns None if no reduction spans the cluster."""
        flow = context.flow
        cluster = pieces[0].bound_to(Binding.CLUSTER)
        spanning = [op for op in flow.reductions if any(k.axes <= op.axes for k in cluster)]
        exchanges = {
            None if k.carried else (flow.stage[k], flow.axes(k) & flow.nested) for k in spanning
        }
        return Mbarriers(context.out, len(exchanges) * len(pieces)) if exchanges else None

    def wait_for_cluster(self) -> None:
        if not self._is_ready:
            self._out.op(cuda.ClusterWaitOp)
            self._is_ready = True

    def take_pair(self) -> int:
        self.wait_for_cluster()
        self._taken += 2
        return self._taken - 2


def _lowest(lanes: Sequence[Digit], wanted: int) -> list[Digit]:
    """The low bits of `lanes` that are enough to count to `wanted`."""
    result: list[Digit] = []
    for digit in reversed(lanes):
        reach = min(digit.count, next_power_of_two(ceil_div(wanted, count_of(result))))
        result.insert(0, replace(digit, value=digit.value % reach, count=reach))
    return result


class Combine:
    """Combines the reductions of one stage. In a loop over `rows`, even and odd rows use different
    slots of shared memory, so one barrier for each row is enough."""

    def __init__(
        self,
        context: KernelContext,
        piece: Piece,
        mbarriers: Mbarriers | None,
        rows: Sequence[Loop],
    ) -> None:
        self._context = context
        self._out = context.out
        self._piece = piece
        self._mbarriers = mbarriers
        self._row = position(rows)
        self._slot_sets = 2 if rows else 1

    def run(self, ops: Sequence[ReduceOp], is_for_all: bool) -> None:
        """Leaves the total in the first thread of each row or, if `is_for_all`, in every one."""
        team = Team.of(self._piece, ops[0].axes)
        blocks = [k for k in self._piece.bound_to(Binding.CLUSTER) if k.axes <= ops[0].axes]
        for op in ops:
            with self._out.loops(self._tile_loops(op)):
                self._shuffle(op, team.lanes)
        # With one row to a block, there are few enough states for each warp to send its own.
        is_direct = blocks and count_of(team.rows) == 1 and not any(map(self._tile_loops, ops))
        if count_of(team.warps) > 1 and not is_direct:
            self._across_warps(ops, team, is_for_all or bool(blocks))
        if blocks:
            self._across_blocks(ops, team, team.warps if is_direct else (), blocks)
        for op in ops:
            if not op.partial and op.state_size > 1:
                with self._out.loops(self._tile_loops(op)):
                    self._set(op, self._context.reducer(op).finish(self._state(op)))

    def _across_warps(self, ops: Sequence[ReduceOp], team: Team, is_for_all: bool) -> None:
        out = self._out
        partials = count_of(team.warps)
        arrays = {op: self._arrays(op, team, partials) for op in ops}
        with out.when(out.test([equal(number_of(team.lanes), 0)])):
            for op in ops:
                with out.loops(self._tile_loops(op)):
                    for array, value in zip(arrays[op], self._state(op)):
                        out.store(
                            value, array, self._slot(op, team, number_of(team.warps), partials)
                        )
        out.op(gpu.BarrierOp)
        states = sum(count(self._tile_loops(op)) for op in ops if op in self._context.mmas)
        if states * (partials - 2) >= _MANY_READS:
            return self._gather_together(ops, team, arrays, partials)
        is_alone = not is_for_all and (count_of(team.lanes) < 8 or partials <= _FEW_PARTIALS)
        first = equal(number_of([*team.warps, *team.lanes]), 0)
        with out.when(out.test([first] if is_alone else ())):
            for op in ops:
                self._gather(
                    op, replace(team, lanes=()) if is_alone else team, arrays[op], partials
                )

    def _gather_together(
        self,
        ops: Sequence[ReduceOp],
        team: Team,
        arrays: Mapping[ReduceOp, list[SSAValue]],
        partials: int,
    ) -> None:
        for op in ops:
            self._fold_together(op, team, arrays[op], partials)
        self._out.op(gpu.BarrierOp)
        for op in ops:
            with self._out.loops(self._tile_loops(op)):
                slot = self._slot(op, team, ZERO, partials)
                self._set(op, [self._out.load(array, slot) for array in arrays[op]])

    def _fold_together(
        self, op: ReduceOp, team: Team, arrays: list[SSAValue], partials: int
    ) -> None:
        """The threads of a row share out its states, and leave each total in the first partial."""
        out, reducer = self._out, self._context.reducer(op)
        threads, states = [*team.warps, *team.lanes], count(self._tile_loops(op))
        with out.counted(ceil_div(states, count_of(threads)), "state") as iteration:
            state = iteration * count_of(threads) + number_of(threads)
            with out.when(out.test([less(state, states)])):
                slots = [self._slot(op, team, as_expr(n), partials, state) for n in range(partials)]
                each: list[State] = [[out.load(a, slot) for a in arrays] for slot in slots]
                for array, value in zip(arrays, reduce(reducer.merge, each)):
                    out.store(value, array, slots[0])

    def _across_blocks(
        self, ops: Sequence[ReduceOp], team: Team, warps: Sequence[Digit], blocks: list[Loop]
    ) -> None:
        """Threads that hold the same state share the work of sending it to each block."""
        out, mbarriers = self._out, self._mbarriers
        assert mbarriers is not None
        senders = team.lanes if warps else [*team.warps, *team.lanes]
        partials = count(blocks) * count_of(warps)
        own = position(blocks) * count_of(warps)
        arrays = {op: self._arrays(op, team, partials) for op in ops}
        mbarrier = mbarriers.array, out.index(self._row % 2 + mbarriers.take_pair())
        with out.counted(ceil_div(count(blocks), count_of(senders)), "target") as iteration:
            target = iteration * count_of(senders) + number_of(senders)
            places = delinearize(target, (loop.extent for loop in blocks))
            rank = position(self._piece.bound_to(Binding.CLUSTER))
            rank = rank.substitute({loop.name: place for loop, place in zip(blocks, places)})
            with out.when(out.test([less(target, count(blocks))])):
                for op in ops:
                    with out.loops(self._tile_loops(op)):
                        slot = out.index(self._slot(op, team, own + number_of(warps), partials))
                        for array, value in zip(arrays[op], self._state(op)):
                            out.op(
                                cuda.AsyncStoreOp, (value, array, slot, out.index(rank), *mbarrier)
                            )
        size = sum(self._size(op, team, partials) * op.state_bytes for op in ops)
        phase = self._row // 2 % 2
        out.op(cuda.MbarrierWaitOp, (*mbarrier, out.index(size), out.index(phase)))
        for op in ops:
            self._gather(op, team, arrays[op], partials)

    @located
    def _gather(self, op: ReduceOp, team: Team, arrays: list[SSAValue], partials: int) -> None:
        out, reducer = self._out, self._context.reducer(op)
        readers = _lowest(team.lanes, partials) if partials > _FEW_PARTIALS else []
        step = count_of(readers)

        def read(partial: Expr) -> State:
            return [out.load(array, self._slot(op, team, partial, partials)) for array in arrays]

        with out.loops(self._tile_loops(op)):
            if partials < step:
                self._set(op, reducer.identity())
            with out.when(out.test([less(number_of(readers), partials)])):
                self._set(op, read(number_of(readers)))
            if partials > step:
                with out.counted((partials - 1) // step, "gather") as iteration:
                    partial = (iteration + 1) * step + number_of(readers)
                    with out.when(out.test([less(partial, partials)])):
                        self._set(op, reducer.merge(self._state(op), read(partial)))
            self._shuffle(op, readers)

    @located
    def _shuffle(self, op: ReduceOp, digits: Sequence[Digit]) -> None:
        out = self._out
        for digit in digits:
            if digit.count > 1:
                with out.loop(digit.count.bit_length() - 1, "round") as iteration:
                    lanes = out.op(arith.ShLIOp, (out.index(digit.stride), iteration), INDEX)
                    mine = self._state(op)
                    other = [out.op(cuda.ShuffleOp, (value, lanes), value.type) for value in mine]
                    self._set(op, self._context.reducer(op).merge(mine, other))

    def _tile_loops(self, op: ReduceOp) -> list[Loop]:
        return tile_loops(self._piece, self._context.axes_of(op))

    def _state(self, op: ReduceOp) -> State:
        return [tile.read(self._out) for tile in self._context.accumulators[op, self._piece]]

    def _set(self, op: ReduceOp, state: State) -> None:
        for tile, value in zip(self._context.accumulators[op, self._piece], state):
            tile.write(self._out, value)

    def _size(self, op: ReduceOp, team: Team, partials: int) -> int:
        return count(self._tile_loops(op)) * partials * count_of(team.rows)

    def _arrays(self, op: ReduceOp, team: Team, partials: int) -> list[SSAValue]:
        size = self._slot_sets * self._size(op, team, partials)
        return [self._out.shared_array(dtype, 1, size, "partial") for dtype in op.state_dtypes]

    def _slot(
        self, op: ReduceOp, team: Team, partial: Expr, partials: int, element: Expr | None = None
    ) -> Expr:
        element = position(self._tile_loops(op)) if element is None else element
        slot = (element * partials + partial) * count_of(team.rows) + number_of(team.rows)
        return self._row % 2 * self._size(op, team, partials) + slot
