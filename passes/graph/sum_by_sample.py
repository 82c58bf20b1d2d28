"""Adds up columns one sample at a time, where the sums beside them do so.

    %a = fusion.sum %x dims [1] : f32[b, n]          %a = fusion.sum %x dims [1] : f32[b, n]
    %c = fusion.sum %y dims [0, 1] : f32[n]    ->    %p = fusion.sum %y dims [1] : f32[b, n]
                                                     %c = fusion.sum %p dims [0] : f32[n]

A kernel that reduces rows can carry column sums of only one kind. The gradient of a norm that each
sample modulates has both, and would read its operands once for each.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, product
from fuser.dialects.common.locations import inherit
from fuser.dialects.fusion.ops import GraphOp, ReductionOp, ReshapeOp, SumOp
from fuser.dialects.fusion.program import FuncOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass
from fuser.passes.heuristics.inner_outer import MIN_SAMPLE_ROWS


@dataclass(frozen=True)
class SumBySamplePass(GraphPass):
    """Split a sum over all rows in two, if its neighbours add up the rows of each sample."""

    name = "sum-by-sample"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        for group in _neighbours(func):
            sums = [op for op in group if isinstance(op, SumOp) and _adds_rows(op)]
            samples = {_samples_and_rows(op) for op in sums if op.dims.data[0] > 0}
            reduces_rows = any(op.dims.data == (op.source.rank - 1,) for op in group)
            if len(samples) != 1 or not reduces_rows:
                continue
            ((count, rows),) = samples
            wholes = [op for op in sums if op.dims.data[0] == 0 and op.type.dtype is DType.f32]
            if wholes and count != 1 and facts.reaches(rows, MIN_SAMPLE_ROWS):
                for op in wholes:
                    _split(op, count, rows)


def _neighbours(func: FuncOp) -> Iterable[list[ReductionOp]]:
    """The reductions of equally many rows and columns that wait for the same call."""
    last_call: dict[object, int] = {}
    groups: dict[Hashable, list[ReductionOp]] = {}
    for position, op in enumerate(func.block.ops):
        earlier = (last_call.get(value.owner, -1) for value in op.operands)
        last_call[op] = max(earlier, default=-1) if isinstance(op, GraphOp) else position
        if isinstance(op, ReductionOp):
            key = last_call[op], op.source.numel, op.source.shape[-1]
            groups.setdefault(key, []).append(op)
    return groups.values()


def _adds_rows(op: SumOp) -> bool:
    return op.dims.data == tuple(range(op.dims.data[0], op.source.rank - 1))


def _samples_and_rows(op: SumOp) -> tuple[Expr, Expr]:
    shape, first = op.source.shape, op.dims.data[0]
    return product(shape[:first]), product(shape[first:-1])


def _split(op: SumOp, samples: Expr, rows: Expr) -> None:
    by_sample = ReshapeOp.get(op.input, [samples, rows, op.source.shape[-1]])
    parts = SumOp.get(by_sample.result, [1])
    steps: list[Operation] = [by_sample, parts, SumOp.get(parts.results[0], [0])]
    Rewriter.replace_op(op, [inherit(step, op) for step in steps])
