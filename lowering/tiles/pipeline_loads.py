"""Passes loaded tiles through their ring, so that a load can run ahead of its readers.

    %a = tile.load %ring, %x, ...           tile.reserve %ring bytes 16384
    tile.mma %sums, ..., %a, ...            tile.copy %ring, %x, ...
                                      ->    %a = tile.await %ring
                                            tile.advance %ring
                                            tile.mma %sums, ..., %a, ...
                                            tile.release %ring behind 1

Products become asynchronous too. In a loop, one step's products still run while the next step's
are issued, so each step releases the stage of the step before, and the last is released after it.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from fuser.dialects import ptx, tile
from fuser.lowering.tiles.editor import Editor, TilePass, ops_in


@dataclass(frozen=True)
class PipelineLoadsPass(TilePass):
    """Split each load of a tile into a copy to its ring, a wait and a release."""

    name = "pipeline-loads"

    def rewrite(self, out: Editor) -> None:
        blocks = dict.fromkeys(op.parent for op in ops_in(out.func, tile.LoadOp))
        for stage in [stage for block in blocks if block for stage in stages_in(block)]:
            _pipeline(out, stage)


def stages_in(block: Block) -> list[list[tile.LoadOp]]:
    runs = groupby(block.ops, lambda op: op.ring if isinstance(op, tile.LoadOp) else None)
    return [[op for op in run if isinstance(op, tile.LoadOp)] for ring, run in runs if ring]


def split_loads(out: Editor, loads: list[tile.LoadOp]) -> tile.AwaitOp:
    """Writes all of a stage's way through its ring but the release."""
    ring, offset = loads[0].ring, 0
    with out.before(loads[0]):
        out.write(tile.ReserveOp, ring, bytes=sum(tile.bytes_of(load.tile) for load in loads))
        for load in loads:
            panels, rows, _ = tile.shape_of(load.tile)
            clauses = {"panels": panels, "rows": rows, "offset": offset, **load.properties}
            with out.at(load):
                out.write(tile.CopyOp, *load.operands, **clauses)
            offset += tile.bytes_of(load.tile)
        out.append(wait := tile.AwaitOp.get(ring, gives=[load.tile.type for load in loads]))
        out.append(tile.AdvanceOp.get(ring))
    for load, result in zip(loads, wait.tiles):
        Rewriter.replace_op(load, (), [result])
    return wait


def _pipeline(out: Editor, loads: list[tile.LoadOp]) -> None:
    wait = split_loads(out, loads)
    ring, block, advance = wait.ring, wait.parent, wait.next_op
    assert block is not None and advance is not None
    readers = {use.operation for each in wait.tiles for use in each.uses}
    span = [op for op in block.ops if not readers.isdisjoint(op.walk())] or [advance]
    products = {op: outer for outer in span for op in ops_in(outer, tile.ProductOp)}
    accumulators = list(dict.fromkeys(op.accumulators for op in products))
    if accumulators:
        factors = dict.fromkeys(op.lhs for op in products if isinstance(op, tile.ChainOp))
        with out.before(next(iter(products.values()))):
            out.write(ptx.WgmmaFenceOp, *factors)
    loop = block.parent_op()
    with out.after(span[-1]):
        if accumulators:
            out.write(ptx.WgmmaCommitOp)
        if not all(isinstance(op, tile.MmaOp) for op in readers):
            out.write(ptx.ProxyFenceOp)  # TMA will overwrite what the threads have read
            out.write(ptx.WarpSyncOp)
        elif isinstance(loop, scf.ForOp) and _can_overlap(loop, ring, accumulators):
            _overlap(out, loop, ring, accumulators)
            return
        if accumulators:
            out.write(ptx.WgmmaWaitOp, *accumulators, pending=0)
        out.write(tile.ReleaseOp, ring, behind=1)


def _can_overlap(loop: scf.ForOp, ring: SSAValue, accumulators: list[SSAValue]) -> bool:
    """A step holds two stages, and nothing but products may touch accumulators that are in use."""

    def users_inside(value: SSAValue) -> list[Operation]:
        return [use.operation for use in value.uses if loop.is_ancestor(use.operation)]

    stages = [op for op in users_inside(ring) if isinstance(op, tile.LoadOp | tile.AwaitOp)]
    is_deep = isinstance(ring.owner, tile.RingOp) and ring.owner.depth.data > 1
    return (
        is_deep
        and len(stages) == 1
        and bool(accumulators)
        and not any(loop.is_ancestor(array.owner) for array in accumulators)
        and all(isinstance(op, tile.MmaOp) for each in accumulators for op in users_inside(each))
    )


def _overlap(out: Editor, loop: scf.ForOp, ring: SSAValue, accumulators: list[SSAValue]) -> None:
    """The loop runs at least once, as a product of no elements has no kernel."""
    out.write(ptx.WgmmaWaitOp, pending=1)
    with out.when(out.compare("ne", loop.body.block.args[0], loop.lb)):
        out.write(tile.ReleaseOp, ring, behind=2)
    with out.after(loop):
        out.write(ptx.WgmmaWaitOp, *accumulators, pending=0)
        out.write(tile.ReleaseOp, ring, behind=1)
