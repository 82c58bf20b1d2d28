"""Ops that read at computed positions. An index out of range is an error, as in torch."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr
from fuser.dialects.fusion.values import Value, where
from fuser.frontend.torch_backend.aten.rules import Result, Untranslatable, refuse_if, rule


def with_dimensions(x: Value) -> Value:
    return x if x.rank else x.unsqueeze(0)


def counted_from_start(index: Value, size: Expr) -> Value:
    """A negative index counts from the end."""
    return where(index < 0, index.to(DType.i64) + size, index)


def _take(x: Value, dim: int, index: Value) -> Value:
    """Replaces `dim` by the dimensions of `index`. A 0-dim index counts as having size 1."""
    index = with_dimensions(index)
    before, after, last = x.shape[:dim], x.shape[dim + 1 :], dim + index.rank - 1
    places = [*range(dim), *range(last, last + len(after) + 1)]
    source = x.broadcast([*before, *index.shape[:-1], *x.shape[dim:]], places)
    return source.gather(
        last, index.broadcast([*before, *index.shape, *after], range(dim, last + 1))
    )


@rule("gather", takes_complex=True)
def _gather(out: Result, x: Value, dim: int, index: Value) -> Value:
    return with_dimensions(x).gather(x.dim(dim), with_dimensions(index)).reshape(out.shape)


@rule("index_select", takes_complex=True)
def _index_select(out: Result, x: Value, dim: int, index: Value) -> Value:
    return _take(with_dimensions(x), x.dim(dim), index).reshape(out.shape)


@rule("embedding", takes_complex=True)
def _embedding(out: Result, weight: Value, index: Value, *_: object) -> Value:
    return _take(weight, 0, index).reshape(out.shape)


@rule("flip", takes_complex=True)
def _flip(out: Result, x: Value, dims: Sequence[int]) -> Value:
    for dim in map(x.dim, dims if x.rank else ()):
        x = _take(x, dim, -x.body.iota(x.shape[dim]) + (x.shape[dim] - 1))
    return x


@rule("index.Tensor _unsafe_index.Tensor", takes_complex=True)
def _index(out: Result, x: Value, indices: Sequence[Value | None]) -> Value:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    is_mask = any(index.dtype in (DType.i1, DType.u8) for index in given.values())
    refuse_if(is_mask, "the size of a masked selection depends on the data")
    wrapped = {dim: counted_from_start(index, x.shape[dim]) for dim, index in given.items()}
    dims = list(wrapped)
    position = wrapped[dims[0]]
    for dim in dims[1:]:
        position = position * x.shape[dim] + wrapped[dim]
    if len(dims) > 1:  # a bad index could land in another row, or overflow into the tensor
        for dim in dims:
            position = where((wrapped[dim] >= 0) & (wrapped[dim] < x.shape[dim]), position, -1)
    # If the indexed dimensions are not adjacent, the indices' dimensions come first.
    place = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    others = [dim for dim in range(x.rank) if dim not in dims]
    sizes = [x.shape[dim] for dim in others]
    merged = x.permute([*others[:place], *dims, *others[place:]])
    merged = merged.reshape([*sizes[:place], x.count(dims), *sizes[place:]])
    return _take(merged, place, position).reshape(out.shape)


@rule("take", takes_complex=True)
def _take_flat(out: Result, x: Value, index: Value) -> Value:
    return _index(out, x.reshape([x.count(range(x.rank))]), [index])


@rule("bucketize.Tensor")
def _bucketize(out: Result, x: Value, boundaries: Value, _: bool, is_right: bool) -> Value:
    """A binary search whose steps are the same for each element, and so can be unrolled."""
    refuse_if(boundaries.rank != 1, "torch refuses its boundaries")
    refuse_if(boundaries.dtype is not x.dtype, "its boundaries have another dtype")
    if (length := boundaries.shape[0].constant) is None:
        raise Untranslatable("the number of boundaries is symbolic")
    x, boundaries = with_dimensions(x.rounded()), boundaries.rounded()
    passed = out.body.value(0, DType.i32).expand(x.shape)
    while length:
        half = max(length // 2, 1)
        boundary = _take(boundaries, 0, passed + (half - 1))
        stops = boundary > x if is_right else boundary >= x  # NaN passes them all
        passed, length = where(stops, passed, passed + half), length - half
    return passed.reshape(out.shape)
