"""Moves the copies into each ring to a warp of their own, in a warpgroup that joins the block.

    for each tile:                   if this is the ring's producer:
      for each step:                     for each tile, for each step: reserve, copy
        reserve, copy          ->    else:
        await, mma, release              for each tile:
      epilogue                               for each step: await, mma, release
                                             epilogue

The producers need few registers, and give the rest to the consumers. With several teams, each is a
copy of the consumers that takes tiles in turn, so one's epilogue runs under another's products.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from xdsl.dialects import gpu, scf
from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects import ptx, tile
from fuser.dialects.common.expr import Expr, at_most, equal
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.tensor_cores import PRODUCER_WARPS, register_budgets
from fuser.lowering.tiles.editor import Editor, TilePass, erase, ops_in

_PRODUCING = tile.ReserveOp, tile.CopyOp


@dataclass(frozen=True)
class SpecializeWarpsPass(TilePass):
    """Give the copies to producer warps, and the tiles to teams of consumers in turn."""

    name = "specialize-warps"

    def rewrite(self, out: Editor) -> None:
        for loop in ops_in(out.func, scf.ForOp):
            if isinstance(teams := loop.attributes.pop(tile.TEAMS, None), IntegerAttr):
                _Roles(out, loop, teams.value.data).write()


class _Roles:
    def __init__(self, out: Editor, loop: scf.ForOp, teams: int) -> None:
        self._out, self._loop, self._teams = out, loop, teams
        self._rings = [op.result for op in ops_in(out.func, tile.RingOp)]
        self._team_threads = out.config.threads
        self._team_warps = self._team_threads // WARP
        if ops_in(loop, tile.LoadOp):
            raise PassFailedException("specialize-warps needs pipeline-loads to have run")
        if len(self._rings) > PRODUCER_WARPS:
            raise PassFailedException(f"a kernel can have {PRODUCER_WARPS} rings")

    def write(self) -> None:
        out, consumers = self._out, self._teams * self._team_warps
        if self._teams > 1:
            self._number_warps_within_teams()
        budgets = register_budgets(consumers * WARP // ptx.WARPGROUP)
        with out.before(self._loop):
            warp = out.warp()

            def produce() -> None:
                if budgets.are_traded:
                    out.write(ptx.SetMaxRegistersOp, count=budgets.producer)
                self._produce(warp - consumers)

            def consume() -> None:
                if budgets.are_traded:
                    out.write(ptx.SetMaxRegistersOp, count=budgets.consumer, grow=True)
                self._consume(warp // self._team_warps)

            out.branch(out.test([at_most(consumers, warp)]), produce, consume)
        erase([self._loop])
        threads = (consumers + PRODUCER_WARPS) * WARP
        replace(out.config, threads=threads, min_blocks=1).attach(out.func)

    def _number_warps_within_teams(self) -> None:
        out = self._out
        for op in ops_in(out.func, ptx.WarpIdOp):
            with out.before(op):
                within = out.index(out.warp() % self._team_warps)
            Rewriter.replace_op(op, (), [within])

    def _produce(self, warp: Expr) -> None:
        out = self._out
        for number, ring in enumerate(self._rings):
            with out.when(out.test([equal(warp, number), equal(out.lane(), 0)])):
                out.append(loop := self._loop.clone())
                if isinstance(ring.owner, tile.RingOp) and ring.owner.is_multicast:
                    out.write(tile.DrainOp, ring)  # no block may leave while another can signal it
            own = (use.operation for use in ring.uses if loop.is_ancestor(use.operation))
            _keep_only(loop, [op for op in own if isinstance(op, (*_PRODUCING, tile.AdvanceOp))])

    def _consume(self, team: Expr) -> None:
        out, loop = self._out, self._loop.clone()
        erase([op for op in loop.walk() if isinstance(op, _PRODUCING)])
        for barrier in ops_in(loop, gpu.BarrierOp):
            with out.before(barrier):
                out.write(ptx.BarrierOp, 1 + team, threads=self._team_threads)
            erase([barrier])
        if self._teams > 1:
            idle = loop.clone()
            _keep_only(idle, ops_in(idle, tile.AdvanceOp))
            for number, ring in enumerate(self._rings):
                self._take_turns(loop.body.block, ring, team, 1 + (1 + number) * self._teams)
            self._skip_other_turns(loop, idle, team)
        out.append(loop)

    def _take_turns(self, body: Block, ring: SSAValue, team: Expr, first_barrier: int) -> None:
        """A team waits for the one before it to have left the ring. It must: the parity of an
        mbarrier tells only whether a stage is full in this lap or the next."""
        out, threads = self._out, 2 * self._team_threads
        span = [op for op in body.ops if any(a.ring is ring for a in ops_in(op, tile.AwaitOp))]
        if not span:
            return
        with out.when(out.test([equal(team, self._teams - 1)])):
            out.write(ptx.BarrierOp, first_barrier, threads=threads, arrive=True)
        with out.before(span[0]):
            out.write(ptx.BarrierOp, first_barrier + team, threads=threads)
        with out.after(span[-1]):
            following = first_barrier + (team + 1) % self._teams
            out.write(ptx.BarrierOp, following, threads=threads, arrive=True)

    def _skip_other_turns(self, loop: scf.ForOp, idle: scf.ForOp, team: Expr) -> None:
        """In the turns of other teams, `loop` does what `idle` does: it moves the cursors on."""
        out, turn = self._out, loop.body.block.args[0]
        idle.body.block.args[0].replace_all_uses_with(turn)
        (*work, end), (*skips, _) = loop.body.block.ops, idle.body.block.ops
        with out.before(end):
            is_own = out.test([equal(out.named(turn) % self._teams, team)])
            out.branch(is_own, lambda: self._move_here(work), lambda: self._move_here(skips))
        idle.erase()

    def _move_here(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            op.detach()  # type: ignore[no-untyped-call]
            with self._out.at(op):
                self._out.append(op)


def _keep_only(loop: scf.ForOp, roots: list[Operation]) -> None:
    """Erases from `loop` all but `roots`, the ops around them, and those that feed either."""
    kept: set[Operation] = {loop}
    pending = list(roots)
    while pending:
        op = pending.pop()
        if op not in kept and loop.is_ancestor(op):
            kept.add(op)
            pending += (value.op for value in op.operands if isinstance(value, OpResult))
            pending += filter(None, [op.parent_op()])
    inside = [op for op in loop.walk() if op not in kept and op.parent_op() in kept]
    erase(op for op in reversed(inside) if not isinstance(op, scf.YieldOp))
