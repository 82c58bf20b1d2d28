"""Replaces the `tile` dialect by instructions of the `ptx` dialect."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects import gpu
from xdsl.ir import SSAValue
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects import ptx, tile
from fuser.dialects.common.integers import round_up
from fuser.lowering.tiles.editor import Editor, TilePass, erase, ops_in
from fuser.lowering.tiles.fragments import Staging, lower_read
from fuser.lowering.tiles.products import lower_chain, lower_mma
from fuser.lowering.tiles.rings import Place, Ring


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
        with out.after(declared[-1]):
            staging = Staging(out, ops_in(func, tile.StoreOp))
            rings: dict[SSAValue, Ring] = {op.result: Ring(out, op) for op in declared}
            for ring in rings.values():
                ring.initialize()
            self._synchronize(out)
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
                    case tile.MmaOp():
                        lower_mma(out, op, places[op.lhs], places[op.rhs])
                    case tile.ChainOp():
                        lower_chain(out, op, places[op.rhs])
                    case tile.ReadOp():
                        lower_read(out, op, places[op.tile])
                    case tile.StoreOp():
                        staging.store(op)
        erase(reversed(ops))
        with out.before(ops_in(func, gpu.ReturnOp)[0]):
            staging.drain()
            if out.config.cluster > 1:  # no block may leave while another can still signal it
                out.write(ptx.WarpSyncOp)
                self._synchronize(out)
        out.commit_shared_bytes()

    @staticmethod
    def _synchronize(out: Editor) -> None:
        out.write(ptx.ClusterSyncOp) if out.config.cluster > 1 else out.op(gpu.BarrierOp)
