"""Tidies the axes of a finished body: orders them as memory is, merges them, and names them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import permutations
from math import prod

from xdsl.ir import Block

from fuser.dialects.common.attributes import BindingsAttr, ExprMap, NameAttr, NamesAttr
from fuser.dialects.common.base import exprs_of, map_exprs
from fuser.dialects.common.expr import ZERO, Expr, symbol
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.common.tensor import tensor
from fuser.dialects.sched.body import ContractOp, LoadOp, ReduceOp, RowOp, StoreOp, SubscriptOp
from fuser.dialects.sched.chain_ops import OwnAxisOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.index_maps import distance_along


def coalesce(axes: dict[str, Expr], body: Block, known: Simplifier) -> dict[str, Expr]:
    """Merges axes `a` and `b` wherever they only ever appear as `a * extent(b) + b`."""
    axes = dict(axes)
    row_ops = [op for op in body.ops if isinstance(op, RowOp)]
    exprs = dict.fromkeys(expr for op in body.ops for expr in exprs_of(op))
    for outer, inner in permutations(list(axes), 2):
        if outer not in axes or inner not in axes:
            continue
        if any((outer in op.axes) != (inner in op.axes) for op in row_ops):
            continue
        merged = {inner: symbol(inner) - symbol(outer) * axes[inner]}
        if not any(outer in expr.substitute(merged).names for expr in exprs):
            axes[inner] = known.simplify(axes[inner] * axes.pop(outer))
            _rewrite(body, lambda expr: expr.substitute({outer: ZERO}))  # noqa: B023
            for op in row_ops:
                op.over = NamesAttr(tuple(axis for axis in op.over.data if axis != outer))
            return coalesce(axes, body, known)
    return axes


def order_by_stride(axes: dict[str, Expr], body: Block, facts: Facts) -> dict[str, Expr]:
    """The accesses that span the most points vote by their bytes, and stores break a tie. Where
    slices are both gathered and scattered, no address names the axis that counts them. Then those
    accesses vote, and not the loads of their indices."""
    spans = {
        op: prod(facts.estimate(size) for axis, size in axes.items() if axis in op.at.data.names)
        for op in body.ops
        if isinstance(op, LoadOp | StoreOp)
    }
    subscripts = {op.named.data for op in body.ops if isinstance(op, SubscriptOp)}
    slices = [
        op
        for op in spans
        if op.at.data.names & subscripts and any(op.at.data.slope(axis) == 1 for axis in axes)
    ]
    is_scatter = any(isinstance(op, StoreOp) for op in slices)
    # No address of a product names every axis either, but there the weights count.
    is_product = any(isinstance(op, ReduceOp) and op.is_product for op in body.ops)
    if is_scatter and not (is_product or any(axes.keys() <= op.at.data.names for op in spans)):
        spans = {op: spans[op] for op in slices}
    widest = max(spans.values())
    votes: Counter[tuple[str, ...]] = Counter()
    for op in (op for op, span in spans.items() if span == widest):
        steps = {axis: step_along(op.at.data, axis, facts) for axis in axes}
        order = tuple(sorted(axes, key=lambda axis: (steps[axis] != 0, -steps[axis])))
        votes[order] += 16 * tensor(op.buffer).dtype.itemsize + isinstance(op, StoreOp)
    return {axis: axes[axis] for axis in votes.most_common(1)[0][0]}


def step_along(address: Expr, axis: str, facts: Facts) -> int:
    """An estimate of how many elements apart the first two points along `axis` lie. If they share
    an element, as packed values and enlarged images do, it is the step to a later one."""
    steps = (distance_along(address, axis, points, facts) for points in (1, 2, 4, 8, 32, 256))
    return next(filter(None, steps), 0)


def rename(axes: dict[str, Expr], body: Block, facts: Facts) -> dict[str, Expr]:
    """Reduced axes become r, r1, ..., those of products s, s1, ..., the others i, j, k, ..., and
    subscripts g, g1, ..."""
    row_ops = [op for op in body.ops if isinstance(op, RowOp)]
    subscripts = [op for op in body.ops if isinstance(op, SubscriptOp)]
    plain = (op for op in row_ops if not (isinstance(op, ReduceOp) and op.carried))
    reduced = {axis for op in plain for axis in op.axes}
    letters: Iterator[str] = iter("ijkl")
    wishes = {axis: "r" if axis in reduced else next(letters, "i") for axis in axes}
    products = [op for op in body.ops if isinstance(op, ContractOp | OwnAxisOp)]
    wishes |= {op.axis: "s" for op in products}
    names: dict[str, str] = {}
    for old, wish in (wishes | {op.named.data: "g" for op in subscripts}).items():
        names[old] = facts.fresh(wish, names.values())
    symbols: Mapping[str, Expr] = {old: symbol(new) for old, new in names.items()}
    _rewrite(body, lambda expr: facts.known.compact(expr.substitute(symbols)))
    for op in row_ops:
        op.over = NamesAttr(tuple(names[axis] for axis in axes if axis in op.axes))
    for product in products:
        product.over = BindingsAttr(((names[product.axis], product.length),))
    for subscript in subscripts:
        subscript.named = NameAttr(names[subscript.named.data])
    return {names[axis]: facts.known.compact(extent) for axis, extent in axes.items()}


def _rewrite(body: Block, function: ExprMap) -> None:
    for op in body.ops:
        if op.properties:
            map_exprs(op, function)
