"""Replaces each op of another package by its formula, so that no later pass needs the package."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import CopyOp
from fuser.dialects.fusion.program import FuncOp
from fuser.dialects.fusion.registered import FORMULAS, Formula
from fuser.dialects.fusion.values import Body, Value
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns


@dataclass(frozen=True)
class ExpandOpsPass(GraphPass):
    """Replace each op of another package by its formula."""

    name = "expand-registered-ops"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        apply_patterns(func, [_Expand()])


class _Expand(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if formula := FORMULAS.get(op.name):
            replace(op, rewriter, formula, *op.operands)


def replace(
    op: Operation, rewriter: PatternRewriter, formula: Formula, *operands: SSAValue
) -> None:
    """Replaces the op by `formula` of the operands, cast and broadcast to the op's type."""
    body, wanted = Body(), tensor(op.results[0])
    value = formula(*(Value(body, each, tensor(each).dtype).wide() for each in operands))
    result = value.to(wanted.dtype).rounded().expand(wanted.shape).ssa
    # The op's result may reach the caller, who must not get the memory of an operand.
    if result in operands or tensor(result) != wanted:
        result = body.add(CopyOp.of([result], [wanted])).ssa
    rewriter.replace(op, [body.block.detach_op(new) for new in list(body.block.ops)], [result])
