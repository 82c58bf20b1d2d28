"""The whole way from a `fusion` graph to the GPU level."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.fusion.ops import GraphOp
from fuser.dialects.fusion.program import entry_of, is_sharded
from fuser.lowering.lower_to_gpu import LowerToGpuPass
from fuser.lowering.tiles.lower_tiles import LowerTilesPass
from fuser.lowering.tiles.multistage import MultistagePass
from fuser.lowering.tiles.pipeline_chains import PipelineChainsPass
from fuser.lowering.tiles.pipeline_loads import PipelineLoadsPass
from fuser.lowering.tiles.specialize_warps import SpecializeWarpsPass
from fuser.passes.pipeline import (
    buffer_passes,
    graph_passes,
    hand_passes,
    kernel_passes,
    sharding_passes,
)
from fuser.passes.products.fuse import FuseProductsPass
from fuser.passes.products.pitches import PadPitchesPass
from fuser.passes.scheduling.prune_guards import PruneGuardsPass
from fuser.passes.segmentation.segment import is_scheduled_by_hand


def lowering_passes(exact: bool = False) -> list[ModulePass]:
    return [
        LowerToGpuPass(exact),
        MultistagePass(),  # these five concern only kernels with products
        PipelineChainsPass(),
        PipelineLoadsPass(),
        SpecializeWarpsPass(),
        LowerTilesPass(),
    ]


@dataclass(frozen=True)
class FusionToGpuPass(ModulePass):
    """Run all the passes that a module still needs. Takes `index-bits`, `exact` and `matmul`."""

    name = "fusion-to-gpu"
    index_bits: int | None = None
    exact: bool = False
    matmul: str = "auto"

    def passes(self, module: ModuleOp) -> list[ModulePass]:
        late = [*kernel_passes(self.index_bits), *lowering_passes(self.exact), PruneGuardsPass()]
        if is_scheduled_by_hand(module):
            return [*hand_passes(self.index_bits), *late]
        late = [
            PadPitchesPass(),
            FuseProductsPass(self.matmul, self.exact),
            *buffer_passes(),
            *late,
        ]
        if is_sharded(module):
            return [*sharding_passes(), *graph_passes(self.matmul), *late]
        entry = entry_of(module)
        is_segmented = not any(isinstance(op, GraphOp) for op in entry.block.ops) and any(
            op.regions for op in module.ops if op is not entry
        )
        return late if is_segmented else [*graph_passes(self.matmul), *late]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each in self.passes(op):
            each.apply(ctx, op)
