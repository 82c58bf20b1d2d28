"""Makes the products of a chain asynchronous, and passes their factors through their rings.

    for each step:                      for each step:
      %k = tile.load ...                  await %k
      tile.mma %scores, %q, %k            fence, tile.mma %scores, commit
      %weights = f(%scores)       ->      wait; release the last step's %v, and this step's %k
      %v = tile.load ...                  %weights = f(%scores)
      tile.chain %sums, %weights, %v      await %v
                                          fence, tile.chain %sums, commit

With `overlap`, as here, nothing waits between a step's last products and the next step's first.
With `turns`, a warpgroup issues those two only after the warpgroup before it has, so the tensor
cores work for one while the others compute their weights.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from fuser.dialects import ptx, tile
from fuser.dialects.common.attributes import NamesAttr
from fuser.dialects.common.expr import equal
from fuser.dialects.sched.device import WARP
from fuser.lowering.tiles.editor import Editor, TilePass, ops_in
from fuser.lowering.tiles.pipeline_loads import split_loads, stages_in

_FIRST_BARRIER = 8
"""The lower numbers are for `specialize-warps`."""


@dataclass(frozen=True)
class PipelineChainsPass(TilePass):
    """Order the products of each chain among its loads and its arithmetic."""

    name = "pipeline-chains"

    def rewrite(self, out: Editor) -> None:
        for loop in ops_in(out.func, scf.ForOp):
            if isinstance(words := loop.attributes.pop(tile.WALK, None), NamesAttr):
                _Walk(out, loop).write(tile.OVERLAP in words.data, tile.TURNS in words.data)


class _Walk:
    def __init__(self, out: Editor, loop: scf.ForOp) -> None:
        self._out, self._loop, self._block = out, loop, loop.body.block
        self._first = [op for op in self._block.ops if isinstance(op, tile.MmaOp)]
        self._last = [op for op in self._block.ops if isinstance(op, tile.ChainOp)]
        self._sums = [op.accumulators for op in self._last]

    def write(self, overlaps: bool, takes_turns: bool) -> None:
        out, loop, first, last = self._out, self._loop, self._first, self._last
        stages = self._split(stages_in(self._block), [*first, *last])
        late = [stage for stage in stages if _is_read_by(stage, last)]
        assert loop.parent is not None
        resident = self._split(stages_in(loop.parent), first)
        overlaps = overlaps and bool(first)
        turns = _Turns(out, loop) if takes_turns and first else None

        if first:
            with out.before(first[0]):
                out.write(ptx.WgmmaFenceOp)
            with out.after(first[-1]):
                out.write(ptx.WgmmaCommitOp)
                if turns:
                    turns.pass_on()
            scores = [op.accumulators for op in first]
            with out.before(self._first_use([*scores, *self._sums], after=first[-1])):
                # An earlier wait for the last products alone would make the assembler serialize.
                out.write(ptx.WgmmaWaitOp, *scores, *(self._sums if overlaps else ()), pending=0)
                if overlaps:
                    with out.when(out.compare("ne", self._block.args[0], loop.lb)):
                        self._release(late, now=first[-1])
                self._release(stage for stage in stages if stage not in late)
        with out.before(last[0]):
            if turns:
                turns.take()
            out.write(ptx.WgmmaFenceOp, *self._sums, *dict.fromkeys(op.lhs for op in last))
        with out.after(last[-1]):
            out.write(ptx.WgmmaCommitOp)
            if not overlaps:
                out.write(ptx.WgmmaWaitOp, *self._sums, pending=0)
                self._release(late)
        if turns:
            with out.before(loop):
                turns.take()
        with out.after(loop):
            if turns:
                turns.pass_on()
            self._release(resident)
            if overlaps:
                out.write(ptx.WgmmaWaitOp, *self._sums, pending=0)
                with out.when(out.compare("lt", loop.lb, loop.ub)):
                    self._release(late)

    def _split(
        self, stages: Iterable[list[tile.LoadOp]], products: Sequence[Operation]
    ) -> list[tile.AwaitOp]:
        """Of the stages that hold factors. The others are for `pipeline-loads`."""
        own = (loads for loads in stages if any(_is_read_by(op, products) for op in loads))
        return [split_loads(self._out, loads) for loads in own]

    def _first_use(self, arrays: Sequence[SSAValue], after: Operation) -> Operation:
        users = {use.operation for array in arrays for use in array.uses}
        later: Iterable[Operation] = (op for op in self._block.ops if after.is_before_in_block(op))
        return next(op for op in later if op in self._last or not users.isdisjoint(op.walk()))

    def _release(self, stages: Iterable[tile.AwaitOp], now: Operation | None = None) -> None:
        """Releases this step's stages or, at the op `now`, those of the step before."""
        for stage in stages:
            has_advanced = now is not None and stage.is_before_in_block(now)
            self._out.write(tile.ReleaseOp, stage.ring, behind=1 + has_advanced)


def _is_read_by(source: Operation, readers: Sequence[Operation]) -> bool:
    return any(use.operation in readers for result in source.results for use in result.uses)


class _Turns:
    """Each warpgroup has a barrier, at which it waits and the one before it arrives."""

    def __init__(self, out: Editor, loop: scf.ForOp) -> None:
        self._out, self._count = out, out.config.threads // ptx.WARPGROUP
        tiles = loop.parent_op()
        assert tiles is not None
        with out.before(tiles):
            self._own = out.index(out.warp() // (ptx.WARPGROUP // WARP))
            with out.when(out.test([equal(out.named(self._own), self._count - 1)])):
                self.pass_on()

    def take(self) -> None:
        own = _FIRST_BARRIER + self._out.named(self._own)
        self._out.write(ptx.BarrierOp, own, threads=2 * ptx.WARPGROUP)

    def pass_on(self) -> None:
        following = _FIRST_BARRIER + (self._out.named(self._own) + 1) % self._count
        self._out.write(ptx.BarrierOp, following, threads=2 * ptx.WARPGROUP, arrive=True)
