"""Average pooling, with fixed or adaptive windows, and its gradients."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from fuser.dialects.common.dtypes import DType
from fuser.dialects.fusion.values import Value, compute_type
from fuser.frontend.torch_backend.aten.pooled_axes import (
    Axis,
    adaptive_axes,
    as_tiles,
    fixed_axes,
    tile_lengths,
)
from fuser.frontend.torch_backend.aten.rules import Result, refuse_if, rule
from fuser.frontend.torch_backend.aten.taps import MAX_TAPS, rounded_to


def _lengths(axis: Axis, x: Value) -> Value:
    """How many elements each window averages."""
    first, end, margin = axis.windows.first, axis.windows.end, axis.margin
    length = (end.start - first.start) // first.divisor
    is_even = first + length == end
    if is_even and (margin is None or _stays_within(axis, margin)):
        return x.body.value(length, compute_type(x.dtype))
    low, high = (each.positions(x, axis.dim, axis.pooled_size) for each in (first, end))
    if margin is not None:
        low, high = low.maximum(-margin), high.minimum(axis.size + margin)
    return (high - low).to(DType.i32).to(compute_type(x.dtype))


def _stays_within(axis: Axis, margin: int) -> bool:
    ends = axis.windows.first + margin, axis.windows.end + (margin - 1)
    return all(end.stays_within(axis.size + 2 * margin, axis.pooled_size) for end in ends)


def _average(x: Value, axes: Sequence[Axis], divisor: int | None = None) -> Value:
    refuse_if(not x.dtype.is_float, "no translation for integers")
    if all(axis.pooled_size == 1 and _is_whole(axis) for axis in axes):
        total = x.sum([axis.dim for axis in axes])
    elif max(lengths := tile_lengths(axes), default=0) > MAX_TAPS:
        total = as_tiles(x.rounded(), axes, lengths).sum([x.rank], keepdim=False)
    else:
        total = x.rounded()
        for axis in axes:
            total = axis.windows.sum(total, axis.dim, axis.pooled_size)
    return total * _scale(x, axes, divisor)


def _is_whole(axis: Axis) -> bool:
    return axis.windows.first(0) == 0 and axis.windows.end(0) == axis.size


def _scale(x: Value, axes: Sequence[Axis], divisor: int | None) -> Value | float:
    refuse_if(divisor == 0, "torch refuses its divisor")
    shares = (_lengths(axis, x).reciprocal() for axis in axes)
    return 1 / divisor if divisor else reduce(operator.mul, shares)


def _average_backward(grad: Value, axes: Sequence[Axis], divisor: int | None = None) -> Value:
    refuse_if(not grad.dtype.is_float, "no translation for integers")
    dtype, grad = grad.dtype, grad.rounded() * _scale(grad, axes, divisor)
    for axis in axes:
        grad = axis.windows.transposed().sum(grad, axis.dim, axis.size)
    return rounded_to(dtype, grad)


def _avg_pool(rank: int, out: Result, x: Value, *args: Any) -> Value:
    kernel, stride, padding, _, counts_padding, divisor = args
    axes = fixed_axes(
        rank, x.shape, out.shape, kernel, stride, padding, counts_padding=counts_padding
    )
    return _average(x, axes, divisor)


def _avg_pool_backward(rank: int, out: Result, grad: Value, _: object, *args: Any) -> Value:
    kernel, stride, padding, _, counts_padding, divisor = args
    axes = fixed_axes(
        rank, out.shape, grad.shape, kernel, stride, padding, counts_padding=counts_padding
    )
    return _average_backward(grad, axes, divisor)


def _adaptive_avg_pool(rank: int, out: Result, x: Value, _: object) -> Value:
    return _average(x, adaptive_axes(rank, x.shape, out.shape))


def _adaptive_avg_pool_backward(rank: int, out: Result, grad: Value, _: object) -> Value:
    return _average_backward(grad, adaptive_axes(rank, out.shape, grad.shape))


for _rank in (2, 3):  # torch pools one dimension as two
    rule(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    rule(f"avg_pool{_rank}d_backward")(partial(_avg_pool_backward, _rank))
    rule(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_avg_pool, _rank))
    rule(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_avg_pool_backward, _rank))
