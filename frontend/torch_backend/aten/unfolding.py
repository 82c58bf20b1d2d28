"""The ops that lay windows out as a dimension, and those that add them up again."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.dialects.common.expr import ONE, ZERO, Expr, as_expr
from fuser.dialects.fusion.values import Value
from fuser.frontend.torch_backend.aten.rules import Result, refuse_if, rule
from fuser.frontend.torch_backend.aten.taps import (
    MAX_TAPS,
    Slide,
    Walk,
    all_of,
    slides,
    sum_where,
    window,
    zero_unless,
)


def _unfold(x: Value, dim: int, slide: Slide) -> Value:
    """Replaces `dim` by the windows and the elements of each."""
    size = x.shape[dim]
    sizes = slide.windows(size), as_expr(slide.length)
    steps, start = (as_expr(slide.stride), as_expr(slide.dilation)), as_expr(-slide.padding)
    x = window(x, dim, sizes, start, steps)
    if not slide.padding:
        return x
    positions = x.positions(dim) * slide.stride + x.positions(dim + 1) * slide.dilation + start
    return zero_unless((positions >= 0) & (positions < size), x)


def _fold(x: Value, dim: int, slide: Slide, size: Expr) -> Value:
    """The transpose of `_unfold`. Element `k` of window `i` lies at `i*step + k`, if `k` counts
    the gaps of a dilation too. So the part of each window from `n*step` on, laid end to end,
    covers every position at most once."""
    step, count = slide.stride, x.shape[dim]
    refuse_if(slide.span > MAX_TAPS * step, "too many of its windows overlap")
    x = window(x, dim + 1, [as_expr(slide.span)], ZERO, [ONE], as_expr(slide.dilation))
    merged = (*x.shape[:dim], count * step, *x.shape[dim + 2 :])
    terms = []
    for first in range(0, slide.span, step):
        part = window(x, dim + 1, [as_expr(step)], as_expr(first), [ONE]).reshape(merged)
        walk = Walk.of(slide.padding - first, 1)
        conditions = [walk.is_inside(part, dim, size)]
        if first + step > slide.span or slide.dilation > 1:
            windows = Walk.of(walk.start, 1, step).positions(part, dim, size)
            offsets = walk.positions(part, dim, size) - windows * step + first
            conditions += offsets < slide.span, offsets.fmod(slide.dilation).eq(0)
        terms.append((all_of(conditions), walk.read(part, dim, size).wide()))
    return sum_where(terms)


@rule("unfold unfold_copy", takes_complex=True)
def _unfold_dim(out: Result, x: Value, dim: int, length: int, step: int) -> Value:
    if not x.rank:
        return x.reshape(out.shape)
    dim = x.dim(dim)
    x = _unfold(x, dim, Slide(length, step))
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
    return _fold(grad, dim, Slide(length, step), out.shape[dim])


def _image_slides(*settings: Sequence[int]) -> list[Slide]:
    kernel, dilation, padding, stride = settings
    return slides(2, kernel, stride, padding, dilation)


@rule("im2col", takes_complex=True)
def _im2col(out: Result, x: Value, *settings: Sequence[int]) -> Value:
    refuse_if(x.dtype.is_integer, "torch refuses its dtype")
    rows, columns = _image_slides(*settings)
    first = x.rank - 2
    x = _unfold(_unfold(x.rounded(), first + 1, columns), first, rows)
    return x.permute([*range(first), first + 1, first + 3, first, first + 2]).reshape(out.shape)


@rule("col2im")
def _col2im(out: Result, x: Value, _: object, *settings: Sequence[int]) -> Value:
    refuse_if(not x.dtype.is_float, "no translation for integers")
    (rows, columns), (height, width) = _image_slides(*settings), out.shape[-2:]
    first, lengths = len(out.shape) - 2, map(as_expr, (rows.length, columns.length))
    x = x.rounded().reshape(
        [*out.shape[:first], *lengths, rows.windows(height), columns.windows(width)]
    )
    x = x.permute([*range(first), first + 2, first, first + 3, first + 1])
    return _fold(_fold(x, first, rows, height), first + 1, columns, width)
