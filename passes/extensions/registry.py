"""The passes of other packages.

They run on a definition before its plans are looked up, and then its registered ops are expanded.
What is left is plain IR, whose text is the key of every cache. So no plan outlives a change to a
package, and neither workers nor saved files need the package.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.fusion.program import FuncOp, HintOp
from fuser.dialects.fusion.registered import FORMULAS
from fuser.dialects.text import IRError, make_context, verify
from fuser.passes.extensions.expand_ops import ExpandOpsPass
from fuser.passes.segmentation.segment import is_scheduled_by_hand

REGISTERED: dict[str, type[ModulePass]] = {}


def register_pass(cls: type[ModulePass]) -> type[ModulePass]:
    """Runs `cls()` on every graph that is compiled from now on."""
    if not (isinstance(cls, type) and issubclass(cls, ModulePass) and hasattr(cls, "name")):
        raise TypeError(f"expected a subclass of ModulePass that has a name, got {cls!r}")
    cls()  # fails here if an option has no default
    REGISTERED[cls.name] = cls
    return cls


@dataclass(frozen=True)
class RegisteredPassesPass(ModulePass):
    """Run the passes of other packages on a graph."""

    name = "registered-passes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not _takes_passes(op):
            return
        # What they leave serves all sizes, so they must not learn anything from hints.
        hints = [op.body.block.detach_op(each) for each in list(op.ops) if isinstance(each, HintOp)]
        try:
            for each in list(REGISTERED.values()):
                _apply(each(), ctx, op)
        finally:
            Rewriter.insert_op(hints, InsertPoint.at_start(op.body.block))


def _takes_passes(module: ModuleOp) -> bool:
    """Not once it is segmented, nor if a schedule names its values."""
    bodies = [type(op) for op in module.ops if op.regions]
    return bool(REGISTERED) and bodies == [FuncOp] and not is_scheduled_by_hand(module)


def _apply(each: ModulePass, ctx: Context, module: ModuleOp) -> None:
    try:
        each.apply(ctx, module)
    except PassFailedException as error:
        raise PassFailedException(f"{each.name}, which sees no hints, failed: {error}") from error
    try:
        verify(module)
    except IRError as error:
        raise PassFailedException(f"{each.name} left bad IR: {error}") from error


def extension_passes(module: ModuleOp) -> list[ModulePass]:
    """Those that make plain IR of the module. There are none unless a package has a part in it."""
    if _takes_passes(module):
        return [RegisteredPassesPass(), ExpandOpsPass()]
    return [ExpandOpsPass()] if _has_registered_ops(module) else []


def _has_registered_ops(module: ModuleOp) -> bool:
    return bool(FORMULAS) and any(op.name in FORMULAS for op in module.walk())


def apply_extensions(module: ModuleOp) -> ModuleOp | None:
    """Makes plain IR of the module. If registered passes ran, returns what it would be without
    them, against which they can be checked."""
    untouched = module.clone() if _takes_passes(module) else None
    for each in extension_passes(module):
        each.apply(make_context(), module)
    if untouched is not None:
        ExpandOpsPass().apply(make_context(), untouched)
    return untouched
