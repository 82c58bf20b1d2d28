"""The passes from a `fusion` graph to scheduled kernels, in the order they run."""

from __future__ import annotations

from xdsl.passes import ModulePass

from fuser.passes.canonicalize import CanonicalizePass
from fuser.passes.concretize import ConcretizePass
from fuser.passes.cse import CsePass
from fuser.passes.finish_grid_reductions import FinishGridReductionsPass
from fuser.passes.fold_casts import FoldCastsPass
from fuser.passes.fold_views import FoldViewsPass
from fuser.passes.form_kernels import FormKernelsPass
from fuser.passes.hand_schedule import ApplyHandSchedulePass
from fuser.passes.layouts import PropagateLayoutsPass
from fuser.passes.mark_aliases import MarkAliasesPass
from fuser.passes.move_pad import MovePadPass
from fuser.passes.move_split_cat import MoveSplitCatPass
from fuser.passes.one_hot_sums import OneHotSumsPass
from fuser.passes.philox_blocks import PhiloxBlocksPass
from fuser.passes.remove_broadcast_squeeze import RemoveBroadcastSqueezePass
from fuser.passes.remove_empty import RemoveEmptyPass
from fuser.passes.running_softmax import RunningSoftmaxPass
from fuser.passes.schedule import SchedulePass
from fuser.passes.segment import SegmentPass
from fuser.passes.trivial_reductions import TrivialReductionsPass
from fuser.passes.unify_extents import UnifyExtentsPass
from fuser.passes.welford_to_two_passes import WelfordToTwoPassesPass


def graph_passes() -> list[ModulePass]:
    """They end in a segmented module."""
    return [
        UnifyExtentsPass(),
        ConcretizePass(),  # shows which sizes are 0 or 1
        RemoveEmptyPass(),
        TrivialReductionsPass(),  # leaves reshapes to fold
        OneHotSumsPass(),  # leaves casts and views to fold
        CanonicalizePass(),  # drops idle casts, which would hide chains of views
        FoldCastsPass(),
        RemoveBroadcastSqueezePass(),
        CsePass(),  # lets the parts of a cat share their scalars
        MoveSplitCatPass(),
        MovePadPass(),
        FoldViewsPass(),  # the two before leave idle slices and pads
        CsePass(),
        MarkAliasesPass(),  # before layouts, since an alias can have any
        PropagateLayoutsPass(),
        SegmentPass(),
    ]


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
        RunningSoftmaxPass(),  # these two change how often a row is walked
        WelfordToTwoPassesPass(),
        SchedulePass(),
        PhiloxBlocksPass(),  # after the heuristics, which need not see its quotients
        FinishGridReductionsPass(),
    ]
