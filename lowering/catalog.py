"""Every pass by its name, for those who spell their own pipeline."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass, PassPipeline
from xdsl.utils.exceptions import ArgSpecParseError

from fuser.dialects.text import make_context, verify
from fuser.lowering.pipeline import FusionToGpuPass, lowering_passes
from fuser.passes.extensions.expand_ops import ExpandOpsPass
from fuser.passes.extensions.registry import REGISTERED, RegisteredPassesPass, extension_passes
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

PASSES: dict[str, type[ModulePass]] = {
    each.name: type(each)
    for each in (
        RegisteredPassesPass(),
        ExpandOpsPass(),
        *graph_passes(),
        PadPitchesPass(),
        FuseProductsPass(),
        *buffer_passes(),
        *kernel_passes(),
        *lowering_passes(),
        PruneGuardsPass(),
        FusionToGpuPass(),
        *hand_passes(),
        *sharding_passes(),
    )
}


def parse_passes(spec: str) -> Sequence[ModulePass]:
    """Raises `ValueError` for an unknown pass or a bad option."""
    factories = {name: (lambda cls=cls: cls) for name, cls in (PASSES | REGISTERED).items()}
    try:
        passes = PassPipeline.parse_spec(factories, spec).passes  # type: ignore[arg-type]
    except ArgSpecParseError as error:
        raise ValueError(str(error)) from None
    for each in passes:
        if isinstance(each, FusionToGpuPass):
            kernel_passes(each.index_bits)  # the passes that get an option check it
    return passes


def run_each(passes: Sequence[ModulePass], module: ModuleOp) -> Iterator[ModulePass]:
    """Yields each pass once it has run and its result is verified."""
    for each in _expanded(passes, module):
        each.apply(make_context(), module)
        verify(module)
        yield each


def _expanded(passes: Sequence[ModulePass], module: ModuleOp) -> Iterator[ModulePass]:
    """Lazily, since what `fusion-to-gpu` runs depends on what the passes before it have done."""
    for each in passes:
        if isinstance(each, FusionToGpuPass):
            yield from extension_passes(module)
            yield from each.passes(module)
        else:
            yield each
