"""The whole way from a `fusion` graph to the GPU level."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.fusion.ops import GraphOp
from fuser.dialects.fusion.program import entry_of, is_sharded
from fuser.lowering.lower_to_gpu import LowerToGpuPass
from fuser.passes.pipeline import (
    buffer_passes,
    graph_passes,
    hand_passes,
    kernel_passes,
    sharding_passes,
)
from fuser.passes.scheduling.prune_guards import PruneGuardsPass
from fuser.passes.segmentation.segment import is_scheduled_by_hand


@dataclass(frozen=True)
class FusionToGpuPass(ModulePass):
    """Run all the passes that a module still needs. Takes `index-bits` and `exact`."""

    name = "fusion-to-gpu"
    index_bits: int | None = None
    exact: bool = False

    def passes(self, module: ModuleOp) -> list[ModulePass]:
        late = [*kernel_passes(self.index_bits), LowerToGpuPass(self.exact), PruneGuardsPass()]
        if is_scheduled_by_hand(module):
            return [*hand_passes(self.index_bits), *late]
        late = [*buffer_passes(), *late]
        if is_sharded(module):
            return [*sharding_passes(), *graph_passes(), *late]
        entry = entry_of(module)
        is_segmented = not any(isinstance(op, GraphOp) for op in entry.block.ops) and any(
            op.regions for op in module.ops if op is not entry
        )
        return late if is_segmented else [*graph_passes(), *late]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each in self.passes(op):
            each.apply(ctx, op)
