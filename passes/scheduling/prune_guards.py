"""Leaves the runtime only the guards that it must test.

    guard n >= 2                     guard n >= 3080
    guard n/8 >= 385           ->    guard m*n <= 1000000
    guard 2*m*n <= 2000000
    guard m <= 1000000

It runs last, since a proof in another pass may need a fact in the form in which it was asked.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from fuser.dialects.fusion.program import CheckOp, GuardOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.guards import necessary


@dataclass(frozen=True)
class PruneGuardsPass(ModulePass):
    """Simplify the guards, and drop those that the others imply."""

    name = "prune-guards"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        guards = [each for each in op.ops if isinstance(each, GuardOp)]
        if not guards:
            return
        checks = [each.condition.data for each in op.ops if isinstance(each, CheckOp)]
        kept = necessary((guard.condition.data for guard in guards), checks, Facts(op).signed)
        Rewriter.replace_op(guards.pop(), [GuardOp.of(condition=each) for each in kept])
        for guard in guards:
            Rewriter.erase_op(guard)
