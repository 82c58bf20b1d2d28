"""The frame of a pass that rewrites tensor graphs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import GreedyRewritePatternApplier, PatternRewriteWalker, RewritePattern
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from fuser.dialects.fusion.program import FuncOp, functions_of
from fuser.passes.facts import Facts, state_requirements


class GraphPass(ModulePass):
    """States the ops' requirements as checks first, so that a rewrite may drop any op."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        facts = Facts(op)
        for func in functions_of(op):
            state_requirements(func, facts)
            self.rewrite(func, facts)
            erase_dead_ops(func)

    @abstractmethod
    def rewrite(self, func: FuncOp, facts: Facts) -> None: ...


def apply_patterns(func: FuncOp, patterns: Sequence[RewritePattern]) -> None:
    applier = GreedyRewritePatternApplier(list(patterns), dce_enabled=False)
    PatternRewriteWalker(applier).rewrite_region(func.body)


def erase_dead_ops(func: FuncOp) -> None:
    for op in reversed(list(func.block.ops)):
        if is_trivially_dead(op):
            func.block.erase_op(op)
