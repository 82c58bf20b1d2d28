"""The base class and the helpers of the passes that rewrite tensor graphs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
)
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import CopyOp, ViewOp
from fuser.dialects.fusion.program import AliasOp, FuncOp, ReturnOp, functions_of
from fuser.dialects.fusion.values import Body
from fuser.passes.analysis.facts import Facts, state_requirements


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
    PatternRewriteWalker(_KeepLocation(applier)).rewrite_region(func.body)


class _KeepLocation(RewritePattern):
    """What a pattern inserts gets the location of the op that it matched."""

    def __init__(self, pattern: RewritePattern) -> None:
        self._pattern = pattern

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        def inserted(new: Operation) -> None:
            inherit(new, op)

        rewriter.operation_insertion_handler.append(inserted)
        self._pattern.match_and_rewrite(op, rewriter)
        rewriter.operation_insertion_handler.pop()


def is_seen(value: SSAValue) -> bool:
    """Whether the caller gets `value` or a view of it."""
    pending = [value]
    while pending:
        for use in pending.pop().uses:
            if isinstance(use.operation, ReturnOp):
                return True
            if isinstance(use.operation, ViewOp | AliasOp):
                pending.append(use.operation.result)
    return False


def forward(op: Operation, value: SSAValue, rewriter: PatternRewriter) -> None:
    """Replaces the op's result by `value`, or by a copy of it if the caller gets that result."""
    result = op.results[0]
    if is_seen(result):
        rewriter.replace(op, CopyOp.of([value], [tensor(result)]))
    else:
        rewriter.replace(op, (), (value,))


def replace_by_body(
    op: Operation, body: Body, results: Sequence[SSAValue], rewriter: PatternRewriter
) -> None:
    rewriter.replace(op, [body.block.detach_op(each) for each in list(body.block.ops)], results)


def erase_dead_ops(func: FuncOp) -> None:
    for op in reversed(list(func.block.ops)):
        if not any(result.first_use for result in op.results) and is_trivially_dead(op):
            func.block.erase_op(op)
