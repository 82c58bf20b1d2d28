"""Merges equal ops. xDSL's own pass is not used: it takes ops with different result types in their
regions for equal."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.ops import CopyOp, GraphOp, ViewOp
from fuser.dialects.fusion.program import FuncOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass, is_seen


@dataclass(frozen=True)
class CsePass(GraphPass):
    """Merge pure ops with equal operands, clauses and result types."""

    name = "fusion-cse"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        first: dict[Hashable, Operation] = {}
        for op in list(func.block.ops):
            if isinstance(op, OpaqueOp) and op.fence:
                first.clear()  # memory may hold other values after it
            elif isinstance(op, GraphOp) and not isinstance(op, CopyOp):
                original = first.setdefault(op_key(op), op)
                if original is not op:
                    _merge(op, original)


def _merge(op: GraphOp, original: Operation) -> None:
    """If the caller gets both results, one becomes a copy, so that they share no memory."""
    copies, values = [], []
    for result, same in zip(op.results, original.results):
        if not isinstance(op, ViewOp) and is_seen(result) and is_seen(same):
            copies.append(inherit(CopyOp.of([same], [tensor(result)]), op))
            same = copies[-1].result
        values.append(same)
    Rewriter.replace_op(op, copies, values)


def op_key(op: Operation) -> Hashable:
    """Two ops without regions have equal keys if they compute the same."""
    return (op.name, tuple(op.operands), frozenset(op.properties.items()), tuple(op.result_types))
