"""Finds the lookups that a chain had better not repeat, as in a table of relative positions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.expr import product
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.attention import WeightedSumOp
from fuser.dialects.fusion.ops import GatherOp
from fuser.passes.analysis.facts import Facts

_MANY_MATRICES = 8


def shared_lookups(ops: Sequence[Operation], facts: Facts) -> Iterator[Operation]:
    """Each matrix of weights would wait for their indices, and then for their table. Those indices
    fill a matrix in memory already, so storing what they find takes little more."""
    chain = next((op for op in ops if isinstance(op, WeightedSumOp)), None)
    if chain is None or not any(isinstance(op, GatherOp) for op in ops):
        return
    weights, inside = tensor(chain.weights), set(ops)
    matrix, total = facts.estimate(product(weights.shape[-2:])), facts.estimate(weights.numel)
    readers: set[Operation] = set()

    def reads_a_matrix(value: SSAValue) -> bool:
        if value.owner in inside:
            return value.owner in readers
        return facts.estimate(product(tensor(value).stored_shape)) >= matrix

    for op in ops:
        if any(map(reads_a_matrix, op.operands)):
            readers.add(op)
        is_lookup = isinstance(op, GatherOp) and reads_a_matrix(op.index)
        if is_lookup and _MANY_MATRICES * facts.estimate(tensor(op.results[0]).numel) <= total:
            yield op
