"""What a chain asks of segmentation: its factors in memory, and nothing as large as its weights."""

from __future__ import annotations

from typing import cast

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.expr import product
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.attention import ScoresOp, TensorCoreOp, WeightedSumOp
from fuser.dialects.fusion.ops import (
    ELEMENTWISE_OPS,
    BroadcastOp,
    CastOp,
    GraphOp,
    PointwiseOp,
    ViewOp,
)
from fuser.passes.chains.worth import MAX_SCORES
from fuser.passes.graph.factors import views_of
from fuser.passes.segmentation.graph import RootedGraph


def root_chains(graph: RootedGraph) -> set[Operation]:
    """Adds the roots, and gives the ops that each chain should compute for itself."""
    own: set[Operation] = set()
    products = [op for op in graph.ops if isinstance(op, TensorCoreOp)]
    for op in products:
        if isinstance(op, WeightedSumOp):
            graph.roots.add(op)
        for factor in op.factors:
            views, source = views_of(factor)
            own.update(views)
            if isinstance(source.owner, GraphOp):
                graph.roots.add(source.owner)
    if any(isinstance(op, ScoresOp) for op in products):
        _root_stored_scores(graph)
    for op in products:
        if isinstance(op, WeightedSumOp):
            own |= _middle(graph, op)
    return own


def _root_stored_scores(graph: RootedGraph) -> None:
    """What follows from scores goes through memory, unless its reader is a chain or a pointwise op
    of the same attention. So a bias that layers share gets one gradient from each."""
    sources: dict[SSAValue, frozenset[Operation]] = {}
    for op in graph.ops:
        read = [value for value in op.operands if value in sources and graph.is_inlined(value)]
        scores = frozenset[Operation]().union(*map(sources.__getitem__, read))
        if isinstance(op, ScoresOp):
            sources[op.result] = frozenset([op])
        elif isinstance(op, PointwiseOp | ViewOp) and 0 < len(scores) <= MAX_SCORES:
            sources[op.results[0]] = scores
        elif not isinstance(op, WeightedSumOp):
            graph.roots.update(map(_narrowest, read))


def _narrowest(value: SSAValue) -> Operation:
    """The op before any views and widening casts."""
    op = cast(GraphOp, value.owner)
    if (
        isinstance(op, ViewOp | CastOp)
        and tensor(op.input).dtype.itemsize <= op.type.dtype.itemsize
    ):
        return _narrowest(op.input)
    return op


def _middle(graph: RootedGraph, chain: WeightedSumOp) -> set[Operation]:
    """The ops before the weights that are as large as one matrix of them, or read no memory.
    Random numbers are too dear for that, so they are stored before they are broadcast."""
    estimate, found, reading = graph.facts.estimate, set[Operation](), set[Operation]()
    matrix = estimate(product(tensor(chain.weights).shape[-2:]))
    drawn, scored = set[Operation](), set[Operation]()
    for op in graph.body([chain])[:-1]:
        assert isinstance(op, GraphOp)
        owners = {value.owner for value in op.operands}
        if not all(map(graph.is_inlined, op.operands)) or not reading.isdisjoint(owners):
            reading.add(op)
        if isinstance(op, BroadcastOp) and op.type.expanded and owners & drawn:
            graph.roots.add(cast(Operation, views_of(op.input)[1].owner))
        elif isinstance(op, ELEMENTWISE_OPS["philox"]) or owners & drawn:
            drawn.add(op)
        if isinstance(op, ScoresOp) or owners & scored:
            scored.add(op)
        is_large = estimate(product(op.type.stored_shape)) >= matrix
        is_cheap = op not in drawn and (is_large or isinstance(op, ViewOp) or op not in reading)
        if op in scored or is_cheap:
            found.add(op)
    return found
