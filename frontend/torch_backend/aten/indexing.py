"""Ops that read at computed positions. An index out of range is an error, as in torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, as_expr, product
from fuser.dialects.fusion.searches import count_leading
from fuser.dialects.fusion.values import Value, common_shape, where
from fuser.frontend.torch_backend.aten.rules import Result, Untranslatable, refuse_if, rule

MASKED = "the size of a masked selection depends on the data"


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


def is_mask(index: Value) -> bool:
    return index.dtype in (DType.i1, DType.u8)


class Picks:
    """The elements or slices of `x` that tensors of indices name, one tensor for each of some of
    its dimensions."""

    def __init__(self, x: Value, given: Mapping[int, Value]) -> None:
        refuse_if(any(map(is_mask, given.values())), MASKED)
        self._x, self._dims = x, [*given]
        self.indices = {
            dim: counted_from_start(index, x.shape[dim]) for dim, index in given.items()
        }
        self._shape = common_shape([index.shape for index in given.values()])
        self.place = self._dims[0] if self._dims[-1] - self._dims[0] < len(given) else 0
        """Where the indices' dimensions go: first, unless the indexed dimensions are adjacent."""
        others = [dim for dim in range(x.rank) if dim not in given]
        self._before, self._after = others[: self.place], others[self.place :]
        self._order = [*self._before, *self._dims, *self._after]

    def position(self) -> Value:
        """Along the dimension that `merged` makes."""
        shape, (position, *others) = self._x.shape, self.indices.values()
        for dim, index in zip(self._dims[1:], others):
            position = position * shape[dim] + index
        # A bad index could land in another row, or overflow into the tensor.
        for dim, index in self.indices.items() if others else ():
            position = where((index >= 0) & (index < shape[dim]), position, -1)
        return position

    def flat(self, index: Value) -> Value:
        return index.expand(self._shape).reshape([product(self._shape)])

    def merged(self) -> Value:
        """`x`, with the indexed dimensions as one."""
        return self._x.permute(self._order).reshape(self._around(self._x.count(self._dims)))

    def unmerged(self, value: Value, sizes: Sequence[Expr] | None = None) -> Value:
        """Undoes `merged`. The indexed dimensions get `sizes`, or else those that they had."""
        value = value.reshape(self._around(*(sizes or (self._x.shape[dim] for dim in self._dims))))
        return value.permute([self._order.index(dim) for dim in range(self._x.rank)])

    def one_for_each(self, values: Value) -> Value:
        """`values` as an assignment broadcasts them, with the picks along one dimension."""
        shape = self._around(*self._shape)
        values = values.reshape(values.shape[max(values.rank - len(shape), 0) :])
        return values.expand(shape).reshape(self._around(product(self._shape)))

    def _around(self, *sizes: Expr) -> list[Expr]:
        shape = self._x.shape
        return [*(shape[d] for d in self._before), *sizes, *(shape[d] for d in self._after)]


@rule("index.Tensor _unsafe_index.Tensor", takes_complex=True)
def _index(out: Result, x: Value, indices: Sequence[Value | None]) -> Value:
    picks = Picks(x, {dim: index for dim, index in enumerate(indices) if index is not None})
    return _take(picks.merged(), picks.place, picks.position()).reshape(out.shape)


@rule("take", takes_complex=True)
def _take_flat(out: Result, x: Value, index: Value) -> Value:
    return _index(out, x.reshape([x.count(range(x.rank))]), [index])


@rule("bucketize.Tensor")
def _bucketize(out: Result, x: Value, boundaries: Value, _: bool, is_right: bool) -> Value:
    refuse_if(boundaries.rank != 1, "torch refuses its boundaries")
    return _search(out, boundaries, x, is_right)


@rule("searchsorted.Tensor")
def _searchsorted(
    out: Result, rows: Value, x: Value, _: bool, is_right: bool, side: str | None, sorter: object
) -> Value:
    refuse_if(sorter is not None, "no translation for a sorter")
    has_one_side = side in (None, "right") or (side == "left" and not is_right)
    has_rows = rows.rank == 1 or (rows.rank == x.rank > 1 and rows.shape[:-1] == x.shape[:-1])
    refuse_if(not (has_one_side and has_rows), "torch may refuse its operands")
    return _search(out, rows, x, is_right or side == "right")


def _search(out: Result, boundaries: Value, x: Value, is_right: bool) -> Value:
    """The boundaries are one row, or one for each row of `x`."""
    refuse_if(boundaries.dtype is not x.dtype, "its boundaries have another dtype")
    if (length := boundaries.shape[-1].constant) is None:
        raise Untranslatable("the number of boundaries is symbolic")
    if not length:
        return out.of(0)
    x = with_dimensions(x.rounded())
    rows = boundaries.rounded().expand(x.with_size(x.rank - 1, as_expr(length)))

    def passes(boundary: Value) -> Value:  # NaN passes them all
        return ~(boundary > x if is_right else boundary >= x)

    return count_leading(rows, x.rank - 1, x.shape, passes, length).reshape(out.shape)
