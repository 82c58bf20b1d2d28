"""Merges equal ops. xDSL's own pass is not used: it takes ops with different result types in their
regions for equal."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from fuser.dialects.fusion.ops import CopyOp, GraphOp
from fuser.dialects.fusion.program import FuncOp
from fuser.passes.facts import Facts
from fuser.passes.graph_pass import GraphPass


@dataclass(frozen=True)
class CsePass(GraphPass):
    """Merge pure ops with equal operands, clauses and result types."""

    name = "fusion-cse"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        first: dict[Hashable, Operation] = {}
        for op in list(func.block.ops):
            if isinstance(op, GraphOp) and not isinstance(op, CopyOp):
                original = first.setdefault(op_key(op), op)
                if original is not op:
                    Rewriter.replace_op(op, (), original.results)


def op_key(op: Operation) -> Hashable:
    """Equal for ops without regions that compute the same."""
    return (op.name, tuple(op.operands), frozenset(op.properties.items()), tuple(op.result_types))
