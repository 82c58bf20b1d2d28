"""The passes that a module with a mesh needs before the usual ones, in the order they run."""

from __future__ import annotations

from xdsl.passes import ModulePass

from fuser.passes.canonicalize import CanonicalizePass
from fuser.passes.concretize import ConcretizePass
from fuser.passes.cse import CsePass
from fuser.passes.fold_views import FoldViewsPass
from fuser.passes.sharding.combine import CombineCollectivesPass
from fuser.passes.sharding.partition import PartitionPass
from fuser.passes.sharding.propagate import PropagateShardingsPass
from fuser.passes.trivial_reductions import TrivialReductionsPass
from fuser.passes.unify_extents import UnifyExtentsPass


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
    return [*whole_program_passes(), *partitioning_passes()]
