"""A view is an index map: from an element of its result to the element of its operand."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fuser.dialects.common.expr import (
    ONE,
    ZERO,
    Expr,
    at_most,
    delinearize,
    linearize,
    maximum,
    minimum,
    symbol,
    total,
)
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.common.tensor import Shape, Tensor
from fuser.dialects.fusion.ops import BroadcastOp, PermuteOp, ReshapeOp, SliceOp, ViewOp, WindowOp
from fuser.passes.analysis.facts import Facts

Index = tuple[Expr, ...]


def operand_index(op: ViewOp | WindowOp, index: Index, known: Simplifier) -> Index:
    match op:
        case BroadcastOp():
            return tuple(index[dim] for dim in op.dims.data)
        case PermuteOp():
            return tuple(index[op.dims.data.index(dim)] for dim in range(len(index)))
        case SliceOp():
            return tuple(a + i * s for a, i, s in zip(op.start.data, index, op.step.data))
        case WindowOp():
            dim, made = op.dim.data, op.new_dims
            walked = total(index[d] * step for d, step in zip(made, op.steps.data))
            place = known.simplify(maximum(op.start.data + walked, 0)) // op.divisor.data
            return *index[:dim], minimum(place, op.source.shape[dim] - 1), *index[made.stop :]
    assert isinstance(op, ReshapeOp)
    return reshape_index(index, op.type.shape, op.source.shape, known)


def result_index(op: ViewOp, index: Index, known: Simplifier) -> Index | None:
    """The inverse of `operand_index`, with 0 for stretched dimensions. A slice has none."""
    match op:
        case BroadcastOp():
            placed = dict(zip(op.dims.data, index))
            return tuple(placed.get(dim, ZERO) for dim in range(op.type.rank))
        case PermuteOp():
            return tuple(index[dim] for dim in op.dims.data)
        case ReshapeOp():
            return reshape_index(index, op.source.shape, op.type.shape, known)
    return None


def normal_index(index: Iterable[Expr], of: Tensor, known: Simplifier) -> Index:
    """The simplest index that names an element with the same value."""
    return tuple(
        ZERO if size == 1 else known.simplify(i) for i, size in zip(index, of.stored_shape)
    )


def reshape_index(index: Index, shape: Shape, other: Shape, known: Simplifier) -> Index:
    """The index into `other` of the same row-major position as `index` into `shape`."""
    result = [ZERO] * len(other)
    for dims, other_dims in reshape_groups(shape, other, known):
        position = linearize((index[d] for d in dims), (shape[d] for d in dims))
        sizes = [known.simplify(other[d]) for d in other_dims]
        for dim, coordinate in zip(other_dims, delinearize(known.simplify(position), sizes)):
            result[dim] = coordinate
    return tuple(result)


def reshape_groups(a: Shape, b: Shape, known: Simplifier) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions with provably equal products. Sizes of 1 are in none."""
    left = [dim for dim, size in enumerate(a) if size != 1]
    right = [dim for dim, size in enumerate(b) if size != 1]
    groups = []
    while left or right:
        i, j = _first_boundary([a[d] for d in left], [b[d] for d in right], known)
        groups.append((left[:i], right[:j]))
        left, right = left[i:], right[j:]
    return groups


def _first_boundary(a: list[Expr], b: list[Expr], known: Simplifier) -> tuple[int, int]:
    left = ONE
    for i, left_size in enumerate(a[:-1], 1):
        left, right = left * left_size, ONE
        for j, right_size in enumerate(b[:-1], 1):
            right *= right_size
            if known.same(left, right):
                return i, j
    return len(a), len(b)


def view_layout(op: ViewOp, source: Tensor, known: Simplifier) -> Tensor | None:
    """The strides and offset that show the view in the memory of `source`, if any do."""
    names = [f"index.{dim}" for dim in range(op.type.rank)]
    known = known.over(dict(zip(names, op.type.shape)))
    index = normal_index(map(symbol, names), op.type, known)
    address = known.simplify(
        source.address(normal_index(operand_index(op, index, known), source, known))
    )
    strides = [address.slope(name) for name in names]
    plain = [known.compact(s) for s in strides if s is not None and s.names.isdisjoint(names)]
    if len(plain) < len(names):
        return None
    for dim in reversed(range(len(plain))):  # Callers compare these strides with torch's.
        if op.type.shape[dim] == 1:
            plain[dim] = plain[dim + 1] * op.type.shape[dim + 1] if dim + 1 < len(plain) else ONE
    offset = known.compact(address.substitute(dict.fromkeys(names, ZERO)))
    return replace(op.type.logical(), strides=tuple(plain) or None, offset=offset)


def same_layout(a: Tensor, b: Tensor, known: Simplifier) -> bool:
    """Whether equal indices name equal addresses."""
    if a.rank != b.rank or not all(map(known.same, (a.offset, *a.shape), (b.offset, *b.shape))):
        return False
    return all(size == 1 or known.same(x, y) for size, x, y in zip(a.shape, a.layout, b.layout))


def may_overlap_itself(layout: Tensor, facts: Facts) -> bool:
    """False if each dimension steps over all that the ones inside it span."""
    pairs = [(size, stride) for size, stride in zip(layout.shape, layout.layout) if size != 1]
    span = ONE
    for size, stride in sorted(pairs, key=lambda pair: facts.estimate(pair[1])):
        if not (layout.is_empty or facts.holds(at_most(span, stride))):
            return True
        span += (size - 1) * stride
    return False


def distance_along(address: Expr, axis: str, points: int, facts: Facts) -> int:
    """An estimate of how many elements an address moves over the first `points` along `axis`."""
    origin = {name: facts.hints.get(name, 0) for name in address.names}
    return abs(address.evaluate(origin | {axis: points}) - address.evaluate(origin))


def with_other_dims(order: Sequence[int], rank: int) -> list[int]:
    """An order of all the dimensions, in which those that `order` lacks keep their places."""
    rest = iter(order)
    return [next(rest) if dim in order else dim for dim in range(rank)]
