from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from fuser.dialects.fusion.program import FuncOp
from fuser.extend import GraphPass, apply_patterns, forward, register_pass
from fuser.passes.facts import Facts


@register_pass
class DropIdleReluPass(GraphPass):
    """relu(squareplus(x)) -> squareplus(x), which is NaN or at least +0."""

    name = "smooth-drop-idle-relu"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        apply_patterns(func, [DropIdleRelu()])


class DropIdleRelu(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        source = op.operands[0].owner if op.name == "fusion.relu" else None
        if isinstance(source, Operation) and source.name == "smooth.squareplus":
            forward(op, op.operands[0], rewriter)
