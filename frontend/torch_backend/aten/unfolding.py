"""The ops that lay windows out as a dimension, and those that add them up again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuser.dialects.common.expr import ONE, ZERO, Expr, as_expr
from fuser.dialects.common.tensor import Shape
from fuser.dialects.fusion.values import Value
from fuser.frontend.torch_backend.aten.rules import Result, refuse_if, rule
from fuser.frontend.torch_backend.aten.taps import (
    MAX_TAPS,
    Walk,
    all_of,
    constants,
    sum_where,
    window,
    zero_unless,
)


class _Axis(NamedTuple):
    size: Expr
    length: int
    step: int
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.length - 1) * self.dilation + 1

    @property
    def windows(self) -> Expr:
        return (self.size + 2 * self.padding - self.span) // self.step + 1


def _unfold(x: Value, dim: int, axis: _Axis) -> Value:
    """Replaces `dim` by the windows and the elements of each."""
    sizes = axis.windows, as_expr(axis.length)
    steps, start = (as_expr(axis.step), as_expr(axis.dilation)), as_expr(-axis.padding)
    x = window(x, dim, sizes, start, steps)
    if not axis.padding:
        return x
    positions = x.positions(dim) * axis.step + x.positions(dim + 1) * axis.dilation + start
    return zero_unless((positions >= 0) & (positions < axis.size), x)


def _fold(x: Value, dim: int, axis: _Axis) -> Value:
    """The transpose of `_unfold`. Element `k` of window `i` lies at `i*step + k`, if `k` counts
    the gaps of a dilation too. So the part of each window from `n*step` on, laid end to end,
    covers every position at most once."""
    step, count = axis.step, x.shape[dim]
    refuse_if(axis.span > MAX_TAPS * step, "too many of its windows overlap")
    x = window(x, dim + 1, [as_expr(axis.span)], ZERO, [ONE], as_expr(axis.dilation))
    merged = (*x.shape[:dim], count * step, *x.shape[dim + 2 :])
    terms = []
    for first in range(0, axis.span, step):
        part = window(x, dim + 1, [as_expr(step)], as_expr(first), [ONE]).reshape(merged)
        walk = Walk.of(axis.padding - first, 1)
        conditions = [walk.is_inside(part, dim, axis.size)]
        if first + step > axis.span or axis.dilation > 1:
            windows = Walk.of(walk.start, 1, step).positions(part, dim, axis.size)
            offsets = walk.positions(part, dim, axis.size) - windows * step + first
            conditions += offsets < axis.span, offsets.fmod(axis.dilation).eq(0)
        terms.append((all_of(conditions), walk.read(part, dim, axis.size).wide()))
    return sum_where(terms)


@rule("unfold unfold_copy", takes_complex=True)
def _unfold_dim(out: Result, x: Value, dim: int, length: int, step: int) -> Value:
    if not x.rank:
        return x.reshape(out.shape)
    dim = x.dim(dim)
    x = _unfold(x, dim, _Axis(x.shape[dim], length, step))
    return x.permute([*(d for d in range(x.rank) if d != dim + 1), dim + 1])


@rule("unfold_backward")
def _unfold_backward(
    out: Result, grad: Value, _: object, dim: int, length: int, step: int
) -> Value:
    refuse_if(not grad.dtype.is_float, "no translation for integers")
    if not out.shape or not length:
        return grad.reshape(()) if length else out.of(0)
    dim, last = dim % len(out.shape), len(out.shape)
    grad = grad.rounded().permute([*range(dim + 1), last, *range(dim + 1, last)])
    return _fold(grad, dim, _Axis(out.shape[dim], length, step))


def _image_axes(image: Shape, *settings: Sequence[int]) -> list[_Axis]:
    kernel, dilation, padding, stride = settings
    given = (kernel, 1), (stride, 1), (padding, 0), (dilation, 1)
    columns = (constants(numbers, 2, least) for numbers, least in given)
    return [_Axis(*row) for row in zip(image[-2:], *columns)]


@rule("im2col", takes_complex=True)
def _im2col(out: Result, x: Value, *settings: Sequence[int]) -> Value:
    refuse_if(x.dtype.is_integer, "torch refuses its dtype")
    rows, columns = _image_axes(x.shape, *settings)
    first = x.rank - 2
    x = _unfold(_unfold(x.rounded(), first + 1, columns), first, rows)
    return x.permute([*range(first), first + 1, first + 3, first, first + 2]).reshape(out.shape)


@rule("col2im")
def _col2im(out: Result, x: Value, _: object, *settings: Sequence[int]) -> Value:
    refuse_if(not x.dtype.is_float, "no translation for integers")
    rows, columns = _image_axes(out.shape, *settings)
    first, lengths = len(out.shape) - 2, map(as_expr, (rows.length, columns.length))
    x = x.rounded().reshape([*out.shape[:first], *lengths, rows.windows, columns.windows])
    x = x.permute([*range(first), first + 2, first, first + 3, first + 1])
    return _fold(_fold(x, first, rows), first + 1, columns)
