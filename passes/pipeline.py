"""The passes from a `fusion` graph to scheduled kernels, in the order they run."""

from __future__ import annotations

from xdsl.passes import ModulePass

from fuser.passes.batching.batch_calls import BatchCallsPass
from fuser.passes.buffers.bufferize import BufferizePass
from fuser.passes.buffers.settled import MarkSettledPass
from fuser.passes.chains.schedule import ScheduleChainsPass
from fuser.passes.chains.simplify import SimplifyChainsPass
from fuser.passes.graph.canonicalize import CanonicalizePass
from fuser.passes.graph.concretize import ConcretizePass
from fuser.passes.graph.cse import CsePass
from fuser.passes.graph.fold_casts import FoldCastsPass
from fuser.passes.graph.fold_views import FoldViewsPass
from fuser.passes.graph.lay_out_calls import LayOutCallsPass
from fuser.passes.graph.layouts import PropagateLayoutsPass
from fuser.passes.graph.mark_aliases import MarkAliasesPass
from fuser.passes.graph.move_pad import MovePadPass
from fuser.passes.graph.move_split_cat import MoveSplitCatPass
from fuser.passes.graph.narrow_updates import NarrowUpdatesPass
from fuser.passes.graph.one_hot_sums import OneHotSumsPass
from fuser.passes.graph.order_scatters import OrderScattersPass
from fuser.passes.graph.remove_broadcast_squeeze import RemoveBroadcastSqueezePass
from fuser.passes.graph.remove_empty import RemoveEmptyPass
from fuser.passes.graph.reverse_scans import ReverseScansPass
from fuser.passes.graph.sort_scatters import SortScattersPass
from fuser.passes.graph.split_long_rows import SplitLongRowsPass
from fuser.passes.graph.store_tapped import StoreTappedPass
from fuser.passes.graph.sum_by_sample import SumBySamplePass
from fuser.passes.graph.trivial_reductions import TrivialReductionsPass
from fuser.passes.graph.unify_extents import UnifyExtentsPass
from fuser.passes.kernels.form_kernels import FormKernelsPass
from fuser.passes.products.form_chains import FormChainsPass
from fuser.passes.products.merge import MergeProductsPass
from fuser.passes.products.stream import StreamProductsPass
from fuser.passes.scheduling.finish_grid_reductions import FinishGridReductionsPass
from fuser.passes.scheduling.hand_schedule import ApplyHandSchedulePass
from fuser.passes.scheduling.philox_blocks import PhiloxBlocksPass
from fuser.passes.scheduling.running_softmax import RunningSoftmaxPass
from fuser.passes.scheduling.schedule import SchedulePass
from fuser.passes.scheduling.start_grid_scans import StartGridScansPass
from fuser.passes.scheduling.welford_to_two_passes import WelfordToTwoPassesPass
from fuser.passes.segmentation.segment import SegmentPass
from fuser.passes.sharding.combine import CombineCollectivesPass
from fuser.passes.sharding.partition import PartitionPass
from fuser.passes.sharding.propagate import PropagateShardingsPass


def whole_program_passes() -> list[ModulePass]:
    """They end in a module whose values all have their shardings."""
    return [
        UnifyExtentsPass(),
        ConcretizePass(),  # shows which dimensions stretch, and how reshapes group them
        TrivialReductionsPass(),
        CanonicalizePass(),
        FoldViewsPass(),  # a split may survive two views that it survives neither of
        CsePass(),  # equal values share their collectives
        PropagateShardingsPass(),
    ]


def partitioning_passes() -> list[ModulePass]:
    return [PartitionPass(), CombineCollectivesPass()]


def sharding_passes() -> list[ModulePass]:
    """For a module with a mesh: they end in the program that each rank runs."""
    return [*whole_program_passes(), *partitioning_passes()]


def graph_passes(matmul: str = "auto") -> list[ModulePass]:
    """They end in a segmented module."""
    return [
        UnifyExtentsPass(),
        ConcretizePass(),  # shows which sizes are 0 or 1
        StreamProductsPass(matmul),  # leaves copies, casts and views to fold
        RemoveEmptyPass(),
        OrderScattersPass(),  # leaves scatters that accumulate
        SortScattersPass(),  # leaves long sorts, and views to fold
        TrivialReductionsPass(),  # leaves reshapes to fold
        OneHotSumsPass(),  # leaves casts and views to fold
        ReverseScansPass(),
        CanonicalizePass(),  # drops idle casts, which would hide chains of views
        FoldCastsPass(),
        SplitLongRowsPass(),  # once no idle op hides what a scan could fuse with
        NarrowUpdatesPass(),  # before views are merged, which would hide how writes nest
        RemoveBroadcastSqueezePass(),
        CsePass(),  # lets the parts of a cat share their scalars
        FormChainsPass(matmul),  # once a softmax names its operand by one value
        SumBySamplePass(),  # leaves reshapes to fold
        MoveSplitCatPass(),
        MovePadPass(),
        FoldViewsPass(),  # the two before leave idle slices and pads
        CsePass(),
        StoreTappedPass(),  # after the rewrites, which change what a value costs
        LayOutCallsPass(),  # before aliases, which take their layouts from it
        MarkAliasesPass(),  # before layouts, since an alias can have any
        PropagateLayoutsPass(),
        SegmentPass(),
    ]


def buffer_passes() -> list[ModulePass]:
    """They take a segmented module, and are the last to need all of its steps."""
    return [BufferizePass(), BatchCallsPass(), MarkSettledPass()]


def hand_passes(index_bits: int | None = None) -> list[ModulePass]:
    """For a graph that carries a schedule: those that leave its tensors and reductions in place."""
    return [
        UnifyExtentsPass(),
        ConcretizePass(),
        RemoveEmptyPass(),
        TrivialReductionsPass(),
        CanonicalizePass(),
        FoldCastsPass(),
        CsePass(),
        PropagateLayoutsPass(),
        ApplyHandSchedulePass(index_bits),
    ]


def kernel_passes(index_bits: int | None = None) -> list[ModulePass]:
    return [
        FormKernelsPass(index_bits),
        SimplifyChainsPass(),
        ScheduleChainsPass(),  # the passes below leave a scheduled kernel alone
        MergeProductsPass(),
        RunningSoftmaxPass(),  # these two change how often a row is walked
        WelfordToTwoPassesPass(),
        SchedulePass(),
        PhiloxBlocksPass(),  # after the heuristics, which need not see its quotients
        StartGridScansPass(),
        FinishGridReductionsPass(),
    ]
