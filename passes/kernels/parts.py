"""Gives a home to what follows from only some results of a streamed product, as the keys do of the
product for queries, keys and values. Such a value is stored under a mask."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeGuard

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.expr import Condition, Expr, at_most, equal, less
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import (
    ELEMENTWISE_OPS,
    BroadcastOp,
    CatOp,
    GraphOp,
    PointwiseOp,
    SliceOp,
    SumOp,
    ViewOp,
)
from fuser.passes.analysis.index_maps import Index, normal_index, reshape_index, result_index


class Part(NamedTuple):
    place: Index
    mask: tuple[Condition, ...] = ()
    """Where it holds, `place` names each element once."""


def is_streamed_product(op: Operation) -> TypeGuard[SumOp]:
    """Whether `op` sums a multiply by a broadcast, which is how `contract` is written out."""
    term = op.input.owner if isinstance(op, SumOp) else None
    factors = term.operands if isinstance(term, ELEMENTWISE_OPS["mul"]) else ()
    return any(isinstance(factor.owner, BroadcastOp) for factor in factors)


def parts_of(
    ops: Sequence[GraphOp], results: Mapping[SSAValue, Index], known: Simplifier
) -> dict[SSAValue, Part]:
    """Spreads forwards from the homes of the products' `results`."""
    found = {value: Part(index) for value, index in results.items()}
    sources = {value: [value] for value in results}
    """For each value that follows from the products, the nearest ones before it with a home."""
    for op in ops:
        result = op.results[0]
        before = [each for operand in op.operands for each in sources.get(operand, ())]
        if not before or result in found:
            continue
        part = None if op.type.expanded else _after(op, found, known)
        if not part and isinstance(op, CatOp | PointwiseOp | ViewOp):
            part = _like_one_of(before, result, found, known)
        if part and (mask := known.simplify_mask(part.mask)) is not None:
            found[result] = Part(normal_index(part.place, op.type, known), mask)
            before = [result, *before]
        sources[result] = list(dict.fromkeys(before))
    return {value: part for value, part in found.items() if part.mask}


def _after(op: Operation, found: Mapping[SSAValue, Part], known: Simplifier) -> Part | None:
    source = next((operand for operand in op.operands if operand in found), None)
    if source is None:
        return None
    index, mask = found[source]
    if isinstance(op, SliceOp):
        return _sliced(op, index, mask)
    if isinstance(op, ViewOp):
        return Part(result_index(op, index, known) or (), mask)
    is_alike = isinstance(op, PointwiseOp) and op.type.rank == len(index)
    return found[source] if is_alike else None


def _sliced(op: SliceOp, index: Index, mask: tuple[Condition, ...]) -> Part:
    inner: list[Expr] = []
    bounds = zip(index, op.start.data, op.step.data, op.type.shape, op.source.shape)
    for coordinate, start, step, count, size in bounds:
        shifted = coordinate - start
        inner.append(shifted // step)
        if count != size:
            mask += at_most(0, shifted), less(shifted, count * step), equal(shifted % step, 0)
    return Part(tuple(inner), mask)


def _like_one_of(
    before: Sequence[SSAValue], value: SSAValue, found: Mapping[SSAValue, Part], known: Simplifier
) -> Part | None:
    """A cat of slices is taken to put each element back where it was."""
    type_ = tensor(value)
    alike = (each for each in before if known.same(tensor(each).numel, type_.numel))
    if type_.expanded or (source := next(alike, None)) is None:
        return None
    index, mask = found[source]
    return Part(reshape_index(index, tensor(source).shape, type_.shape, known), mask)
