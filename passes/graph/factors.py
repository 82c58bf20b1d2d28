"""Stores what a chain reads densely, unless it can read that well as it is.

TMA must be able to cut tiles from a factor. A table of queries by keys, such as a bias, is read
once for each batch and each kernel, so it should be neither strided nor looked up each time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.expr import ONE, ZERO, Expr, at_most, product, symbol
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import ALIGNMENT, Tensor, tensor
from fuser.dialects.fusion.attention import TensorCoreOp, WeightedSumOp
from fuser.dialects.fusion.ops import (
    BoundaryOp,
    BroadcastOp,
    CastOp,
    CopyOp,
    GatherOp,
    GraphOp,
    IdentityOp,
    PermuteOp,
    PointwiseOp,
    ReshapeOp,
    ViewOp,
)
from fuser.dialects.fusion.program import FuncOp
from fuser.dialects.ptx import MAX_MAP_RANK
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.index_maps import normal_index, operand_index
from fuser.passes.graph.graph_pass import erase_dead_ops
from fuser.passes.graph.layouts import Layouts

# A larger table stays in the kernel, which then needs no memory of the square of its length.
_MAX_COMPUTED_TABLE = 2**25


def views_of(factor: SSAValue) -> tuple[list[ViewOp], SSAValue]:
    """The views that a kernel looks through, and the value that it then finds in memory."""
    views: list[ViewOp] = []
    while isinstance(op := factor.owner, ViewOp) and op.type.strides is None:
        if not all(isinstance(use.operation, GraphOp) for use in factor.uses):
            break
        views.append(op)
        factor = op.input
    return views, factor


def lay_out_factors(func: FuncOp, facts: Facts) -> None:
    products = [op for op in func.block.ops if isinstance(op, TensorCoreOp)]
    if not products:
        return
    for op in products:
        for position in range(len(op.factors)):
            _round_early(op.factors[position])
    erase_dead_ops(func)
    layouts, copies = Layouts(func, facts), dict[SSAValue, SSAValue]()

    def store(user: Operation, position: int, kind: type[IdentityOp]) -> None:
        if (value := user.operands[position]) not in copies:
            copies[value] = _dense_copy(value, kind, user)
        user.operands[position] = copies[value]

    for op in products:
        for position, factor in enumerate(op.operands):
            if factor in op.factors and not _has_tiles(factor, layouts, facts):
                store(op, position, CopyOp)
        for spread in _tables_of(op) if isinstance(op, WeightedSumOp) else ():
            if not _is_read_in_rows(spread.input, layouts, facts):
                store(spread, 0, BoundaryOp)


def _round_early(factor: SSAValue) -> None:
    """Moves a cast before its views, so that a factor is stored before it is repeated or turned."""
    cast_op = factor.owner
    if not isinstance(cast_op, CastOp) or cast_op.type.strides is not None:
        return
    views, source = views_of(cast_op.input)
    if not views or not all(isinstance(op, BroadcastOp | PermuteOp | ReshapeOp) for op in views):
        return
    steps: list[GraphOp] = [CastOp.get(source, cast_op.type.dtype)]
    for view in reversed(views):
        type_ = replace(view.type, dtype=cast_op.type.dtype)
        steps.append(type(view).of(steps[-1].results, [type_], **view.properties))
    Rewriter.replace_op(cast_op, [inherit(step, cast_op) for step in steps])


def _tables_of(chain: WeightedSumOp) -> Iterator[BroadcastOp | CastOp]:
    """The ops that repeat whole matrices for the weights of several batches, or first cast them."""
    pending, seen = [chain.weights], {chain.weights}
    while pending:
        op = pending.pop().owner
        if not isinstance(op, PointwiseOp | ViewOp) or isinstance(op, IdentityOp):
            continue
        if op.type.rank < 2 or 1 in op.type.stored_shape[-2:]:
            continue
        if isinstance(op, BroadcastOp) and op.type.expanded and not op.source.expanded:
            reader = op.input.owner if isinstance(op.input.owner, CastOp) else op
            if not isinstance(views_of(reader.input)[1].owner, PointwiseOp):
                yield reader
        pending += (each for each in op.operands if each not in seen)
        seen.update(op.operands)


def _is_read_in_rows(table: SSAValue, layouts: Layouts, facts: Facts) -> bool:
    """A lookup by the distance of a key reads no matrix, but buckets of it take a logarithm."""
    source = views_of(table)[1]
    if isinstance(source.owner, GatherOp):
        least = facts.estimate(product(tensor(table).shape[-2:]))
        places = set(_matrices_under(source.owner.index, least, facts))
        if not all(isinstance(each.owner, PointwiseOp | ViewOp) for each in places):
            return False
        is_dear = any(tensor(each).dtype.is_float for each in places)
        return not (is_dear and facts.holds(at_most(tensor(table).numel, _MAX_COMPUTED_TABLE)))
    strides = _strides_of(table, layouts, facts)
    return any(strides.get(symbol(name)) == 1 for name in _names_for(table)[-2:])


def _matrices_under(value: SSAValue, least: int, facts: Facts) -> Iterator[SSAValue]:
    """Itself, and those that it is computed from. A matrix may be flat, so its size counts."""
    if facts.estimate(product(tensor(value).stored_shape)) >= least:
        yield value
        if isinstance(op := value.owner, PointwiseOp | ViewOp):
            for operand in op.operands:
                yield from _matrices_under(operand, least, facts)


def _names_for(value: SSAValue) -> list[str]:
    return [f"index.{dim}" for dim in range(tensor(value).rank)]


def _strides_of(value: SSAValue, layouts: Layouts, facts: Facts) -> dict[Expr, Expr]:
    """The terms of an element's address, by the part of its index that each multiplies."""
    type_, (views, source), names = tensor(value), views_of(value), _names_for(value)
    known = facts.known.over(dict(zip(names, type_.shape)))
    index = normal_index(map(symbol, names), type_, known)
    for view in views:
        index = normal_index(operand_index(view, index, known), view.source, known)
    strides: dict[Expr, Expr] = {}
    for monomial, factor in known.simplify(layouts.storage(source).address(index)).terms.items():
        place = Expr({tuple(atom for atom in monomial if atom.names & set(names)): 1})
        strides[place] = strides.get(place, ZERO) + Expr({monomial: factor}).split(place)[0]
    return strides


def _has_tiles(factor: SSAValue, layouts: Layouts, facts: Facts) -> bool:
    strides, names = _strides_of(factor, layouts, facts), _names_for(factor)
    offset = strides.pop(ONE, ZERO)
    sides = [strides.pop(symbol(name), ZERO) for name in names[-2:]]
    if len(strides) > MAX_MAP_RANK - 2 or not all(_is_digit(each, names[:-2]) for each in strides):
        return False
    inner = next((side for side in reversed(sides) if facts.known.same(side, ONE)), None)
    if inner is None:
        return False
    sides.remove(inner)
    pitches, vector = [*sides, *strides.values()], ALIGNMENT // tensor(factor).dtype.itemsize
    is_aligned = all(facts.divides(vector, each) for each in (offset, *pitches))
    return is_aligned and all(facts.holds(at_most(1, each)) for each in pitches)


def _is_digit(place: Expr, names: list[str]) -> bool:
    """Whether it becomes an axis by itself, once the kernel's axes are split at its divisors."""
    atom = place.atom
    if atom and atom.kind in ("div", "mod"):
        return _is_digit(atom.args[0], names)
    return place.name in names


def _dense_copy(value: SSAValue, kind: type[IdentityOp], user: Operation) -> SSAValue:
    """Its rows start on the boundaries that TMA needs."""
    type_ = Tensor(tensor(value).dtype, tensor(value).shape)
    vector = ALIGNMENT // type_.dtype.itemsize
    padded = replace(type_, shape=(*type_.shape[:-1], type_.shape[-1].ceil_div(vector) * vector))
    copy = kind.of([value], [replace(type_, strides=padded.dense_strides(range(type_.rank)))])
    first = next(op for op in cast(Block, user.parent).ops if value in op.operands)
    Rewriter.insert_op(inherit(copy, user), InsertPoint.before(first))
    return copy.result
