"""Lowers the tiles of a kernel without TMA and `wgmma`, in which all warps both copy and multiply.

    for each step:                      start the copies of the first depth - 1 steps
      %a = tile.load %ring, ...         for each step:
      tile.mma %sums, ..., %a    ->       wait for this step's copies, and for the whole block
                                          start the copies of the step depth - 1 ahead
                                          ldmatrix, mma.sync

The one barrier of a step serves twice: all threads' copies have landed, and all warps have left the
stage that is filled next. Steps past the end commit empty groups, so that the count stays right.
The walk of a chain is such a loop too. The tiles that stay for all its steps join the first group.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from xdsl.dialects import gpu, scf
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects import cuda, ptx, tile
from fuser.dialects.common.expr import ZERO, Expr, less
from fuser.dialects.common.integers import round_up
from fuser.lowering.tiles.editor import Editor, TilePass, erase, ops_in
from fuser.lowering.tiles.fragments import lower_read
from fuser.lowering.tiles.rings import Place, SharedBytes, element_of
from fuser.lowering.tiles.staging import Staging
from fuser.lowering.tiles.thread_copies import copy_tile
from fuser.lowering.tiles.warp_products import lower_mmas, lower_warp_chain


@dataclass(frozen=True)
class MultistagePass(TilePass):
    """Lower a ring that all threads fill to `cp.async`, and its products to `mma.sync`."""

    name = "lower-multistage"
    BY_THREADS = True

    def rewrite(self, out: Editor) -> None:
        out.shared_bytes = round_up(out.shared_bytes, ptx.SWIZZLE_BYTES)
        tile_ops = [op for op in out.func.walk() if op.dialect_name() == "tile"]
        loops = ops_in(out.func, scf.ForOp)
        if walk := next((loop for loop in loops if loop.attributes.pop(tile.WALK, None)), None):
            _Walk(out, walk).write_with_memory()
        else:
            self._write_products(out, tile_ops)
        for loop in loops:
            loop.attributes.pop(tile.TEAMS, None)
        erase([*reversed(tile_ops), *ptx.tensor_maps_of(out.func)])
        out.commit_shared_bytes()

    def _write_products(self, out: Editor, tile_ops: list[Operation]) -> None:
        (ring, *others), loads = ops_in(out.func, tile.RingOp), ops_in(out.func, tile.LoadOp)
        loops = [*dict.fromkeys(op.parent_op() for op in loads)]
        stages = [
            _Stage(out, loop, ring.depth.data) for loop in loops if isinstance(loop, scf.ForOp)
        ]
        stores = ops_in(out.func, tile.StoreOp)
        lowered = {
            ring,
            *stores,
            *(op for stage in stages for op in (*stage.loads, *stage.products)),
        }
        if others or ring.depth.data < 2 or not stages or not lowered.issuperset(tile_ops):
            raise PassFailedException(
                f"{self.name} takes one ring of at least 2 stages, which feeds loops of products"
            )
        stage_bytes = max(sum(tile.bytes_of(op.tile) for op in each.loads) for each in stages)
        elements = [cuda.element_type(op.tile) for op in loads]
        with out.after(ring):  # the ring is idle after the products, so the stores use its memory
            start, staging = out.shared_bytes, Staging(out, stores)
            end, out.shared_bytes = out.shared_bytes, start
            memory = SharedBytes(out, ring.depth.data * stage_bytes, elements, "ring")
            out.shared_bytes = max(out.shared_bytes, end)
        for stage in stages:
            stage.write(memory, stage_bytes)
        if stores:
            with out.after(stages[-1].loop):
                out.op(gpu.BarrierOp)
        for store in stores:
            with out.before(store):
                staging.store(store)


class _Stage:
    """The loads and the products of one loop along a summed axis."""

    def __init__(self, out: Editor, loop: scf.ForOp, depth: int) -> None:
        self._out, self.loop, self._depth = out, loop, depth
        self.loads = [op for op in loop.body.block.ops if isinstance(op, tile.LoadOp)]
        self.products = [op for op in loop.body.block.ops if isinstance(op, tile.MmaOp)]

    def write(self, memory: SharedBytes, stage_bytes: int) -> None:
        out, ahead = self._out, self._depth - 1
        self._memory, self._stage_bytes = memory, stage_bytes
        with out.before(self.loop):
            out.op(gpu.BarrierOp)  # the loop before this one may still read the ring
            self._start()
            with out.counted(ahead, "ahead") as step:
                self._start_copies(step)
        self._multiply()

    def _start(self) -> None:
        """Writes what comes before the first copies."""

    def _multiply(self) -> None:
        with self._out.before(self.products[-1]):
            lower_mmas(self._out, self.products, self._next_stage())

    def _next_stage(self) -> dict[SSAValue, Place]:
        out, ahead = self._out, self._depth - 1
        step = out.named(self.loop.body.block.args[0])
        out.write(ptx.CopyWaitOp, pending=ahead - 1)
        out.op(gpu.BarrierOp)
        self._start_copies(step + ahead)
        return self._places(step)

    def _places(self, step: Expr) -> dict[SSAValue, Place]:
        start = step % self._depth * self._stage_bytes
        return self._memory.lay_out([op.tile for op in self.loads], start)

    def _start_copies(self, step: Expr) -> None:
        out = self._out
        with out.when(out.test([less(step, out.named(self.loop.ub))])):
            there: dict[SSAValue, SSAValue] = {self.loop.body.block.args[0]: out.index(step)}
            for op, (array, start) in zip(self.loads, self._places(step).values()):
                with out.at(op):
                    coordinates = [out.named(self._again(each, there)) for each in op.coordinates]
                    copy_tile(out, op, coordinates, array, out.named(start))
        out.write(ptx.CopyCommitOp)

    def _again(self, value: SSAValue, there: dict[SSAValue, SSAValue]) -> SSAValue:
        """`value` as it is in another step. `there` has the values that are known in that one."""
        if value not in there and isinstance(value, OpResult) and self.loop.is_ancestor(value.op):
            for operand in value.op.operands:
                self._again(operand, there)
            self._out.append(value.op.clone(there))
        return there.get(value, value)


class _Walk(_Stage):
    """The loop of a chain. All its loads make one stage."""

    def __init__(self, out: Editor, loop: scf.ForOp) -> None:
        super().__init__(out, loop, 0)
        depths = {cast(tile.RingOp, op.ring.owner).depth.data for op in self.loads}
        if len(depths) != 1 or min(depths) < 2:
            raise PassFailedException("with mma_sync, a walk needs one depth of at least 2")
        (self._depth,) = depths
        self._resident = [op for op in ops_in(out.func, tile.LoadOp) if op not in self.loads]
        self._known: dict[SSAValue, Place] = {}

    def write_with_memory(self) -> None:
        out, stage_bytes = self._out, sum(tile.bytes_of(op.tile) for op in self.loads)
        with out.after(ops_in(out.func, tile.RingOp)[-1]):
            for op in self._resident:
                memory = SharedBytes(out, tile.bytes_of(op.tile), [element_of(op.map)], "resident")
                self._known |= memory.lay_out([op.tile], ZERO)
            elements = [element_of(op.map) for op in self.loads]
            memory = SharedBytes(out, self._depth * stage_bytes, elements, "ring")
        self.write(memory, stage_bytes)
        with out.after(self.loop):  # the loop may have had no step
            out.write(ptx.CopyWaitOp, pending=0)

    def _start(self) -> None:
        for op in self._resident:
            with self._out.at(op):
                coordinates = [*map(self._out.named, op.coordinates)]
                copy_tile(self._out, op, coordinates, self._known[op.tile].array, ZERO)

    def _multiply(self) -> None:
        out, ops = self._out, list(self.loop.body.block.ops)
        with out.before(ops[0]):
            places = self._known | self._next_stage()
        for op in ops:
            with out.before(op):
                match op:
                    case tile.MmaOp():
                        lower_mmas(out, [op], places)
                    case tile.ChainOp():
                        lower_warp_chain(out, op, places)
                    case tile.ReadOp():
                        lower_read(out, op, places[op.tile])
