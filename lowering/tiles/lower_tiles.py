"""Replaces the `tile` dialect by instructions of the `ptx` dialect."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects import gpu
from xdsl.ir import SSAValue
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects import ptx, tile
from fuser.dialects.common.expr import equal
from fuser.dialects.common.integers import round_up
from fuser.dialects.sched.device import WARP
from fuser.lowering.tiles.editor import Editor, TilePass, erase, ops_in
from fuser.lowering.tiles.fragments import lower_read
from fuser.lowering.tiles.products import lower_chain, lower_mma
from fuser.lowering.tiles.rings import Place, Ring
from fuser.lowering.tiles.staging import Staging


@dataclass(frozen=True)
class LowerTilesPass(TilePass):
    """Lower rings to mbarriers and TMA, and products and stores of tiles to their instructions."""

    name = "lower-tiles"

    def rewrite(self, out: Editor) -> None:
        func = out.func
        if ops_in(func, tile.LoadOp):
            raise PassFailedException("lower-tiles needs pipeline-loads to have run")
        ops = [op for op in func.walk() if op.dialect_name() == "tile"]
        out.shared_bytes = round_up(out.shared_bytes, ptx.SWIZZLE_BYTES)
        declared = ops_in(func, tile.RingOp)
        maps = ptx.tensor_maps_of(func)
        last = next(op for op in reversed(func.body.block.ops) if op in (*maps, *declared))
        with out.after(last):
            with out.when(out.test([equal(out.thread(), WARP)])):  # the first warp has other work
                for map_ in (each for each in maps if not each.vector):
                    out.write(ptx.PrefetchMapOp, map_.result)
            staging = Staging(out, ops_in(func, tile.StoreOp))
            rings: dict[SSAValue, Ring] = {op.result: Ring(out, op) for op in declared}
            for ring in rings.values():
                ring.initialize()
            out.write(ptx.ClusterSyncOp) if out.config.cluster > 1 else out.op(gpu.BarrierOp)
        places: dict[SSAValue, Place] = {}
        for op in ops:
            with out.before(op):
                match op:
                    case tile.ReserveOp():
                        rings[op.ring].reserve(op)
                    case tile.CopyOp():
                        rings[op.ring].copy(op)
                    case tile.AwaitOp():
                        places |= rings[op.ring].wait(op)
                    case tile.AdvanceOp():
                        rings[op.ring].advance()
                    case tile.ReleaseOp():
                        rings[op.ring].release(op)
                    case tile.DrainOp():
                        rings[op.ring].drain()
                    case tile.MmaOp():
                        lower_mma(out, op, places[op.lhs], places[op.rhs])
                    case tile.ChainOp():
                        lower_chain(out, op, places[op.rhs])
                    case tile.ReadOp():
                        lower_read(out, op, places[op.tile])
                    case tile.StoreOp():
                        staging.store(op)
        erase([*reversed(ops), *(each for each in maps if each.vector)])
        with out.before(ops_in(func, gpu.ReturnOp)[0]):
            staging.drain()
        out.commit_shared_bytes()
