"""Average pooling, with fixed or adaptive windows, and its gradients."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import Shape
from fuser.dialects.fusion.values import Value, compute_type
from fuser.frontend.torch_backend.aten.rules import Result, refuse_if, rule
from fuser.frontend.torch_backend.aten.taps import Walk, Windows, constants, rounded_to


@dataclass(frozen=True)
class _Axis:
    dim: int
    size: Expr
    count: Expr
    windows: Windows
    margin: int | None = None
    """How many elements past each edge count towards an average. None if no window gets there."""

    def lengths(self, x: Value) -> Value:
        """How many elements each window averages."""
        first, end, margin = self.windows.first, self.windows.end, self.margin
        length = (end.start - first.start) // first.divisor
        is_even = first + length == end
        if is_even and (margin is None or self._stays_within(margin)):
            return x.body.value(length, compute_type(x.dtype))
        low, high = (each.positions(x, self.dim, self.count) for each in (first, end))
        if margin is not None:
            low, high = low.maximum(-margin), high.minimum(self.size + margin)
        return (high - low).to(DType.i32).to(compute_type(x.dtype))

    def _stays_within(self, margin: int) -> bool:
        ends = self.windows.first + margin, self.windows.end + (margin - 1)
        return all(end.stays_within(self.size + 2 * margin, self.count) for end in ends)


def _fixed_axes(
    rank: int,
    shape: Shape,
    pooled: Shape,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    counts_padding: bool,
) -> Iterator[_Axis]:
    lengths, steps = constants(kernel, rank, 1), constants(stride or kernel, rank, 1)
    settings = zip(lengths, steps, constants(padding, rank, 0))
    for dim, (length, step, pad) in enumerate(settings, len(shape) - rank):
        windows = Windows.of(Walk.of(-pad, step), length)
        yield _Axis(dim, shape[dim], pooled[dim], windows, pad if counts_padding else 0)


def _adaptive_axes(rank: int, shape: Shape, pooled: Shape) -> Iterator[_Axis]:
    for dim in range(len(shape) - rank, len(shape)):
        yield _Axis(dim, shape[dim], pooled[dim], Windows.adaptive(shape[dim], pooled[dim]))


def _average(x: Value, axes: Sequence[_Axis], divisor: int | None = None) -> Value:
    refuse_if(not x.dtype.is_float, "no translation for integers")
    if all(axis.count == 1 and _is_whole(axis) for axis in axes):
        total = x.sum([axis.dim for axis in axes])
    else:
        total = x.rounded()
        for axis in axes:
            total = axis.windows.sum(total, axis.dim, axis.count)
    return total * _scale(x, axes, divisor)


def _is_whole(axis: _Axis) -> bool:
    return axis.windows.first(0) == 0 and axis.windows.end(0) == axis.size


def _scale(x: Value, axes: Sequence[_Axis], divisor: int | None) -> Value | float:
    refuse_if(divisor == 0, "torch refuses its divisor")
    shares = (axis.lengths(x).reciprocal() for axis in axes)
    return 1 / divisor if divisor else reduce(operator.mul, shares)


def _average_backward(grad: Value, axes: Sequence[_Axis], divisor: int | None = None) -> Value:
    refuse_if(not grad.dtype.is_float, "no translation for integers")
    dtype, grad = grad.dtype, grad.rounded() * _scale(grad, axes, divisor)
    for axis in axes:
        grad = axis.windows.transposed().sum(grad, axis.dim, axis.size)
    return rounded_to(dtype, grad)


def _avg_pool(rank: int, out: Result, x: Value, *args: Any) -> Value:
    kernel, stride, padding, _, counts_padding, divisor = args
    axes = _fixed_axes(rank, x.shape, out.shape, kernel, stride, padding, counts_padding)
    return _average(x, list(axes), divisor)


def _avg_pool_backward(rank: int, out: Result, grad: Value, _: object, *args: Any) -> Value:
    kernel, stride, padding, _, counts_padding, divisor = args
    axes = _fixed_axes(rank, out.shape, grad.shape, kernel, stride, padding, counts_padding)
    return _average_backward(grad, list(axes), divisor)


def _adaptive_avg_pool(rank: int, out: Result, x: Value, _: object) -> Value:
    return _average(x, list(_adaptive_axes(rank, x.shape, out.shape)))


def _adaptive_avg_pool_backward(rank: int, out: Result, grad: Value, _: object) -> Value:
    return _average_backward(grad, list(_adaptive_axes(rank, out.shape, grad.shape)))


for _rank in (2, 3):  # torch pools one dimension as two
    rule(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    rule(f"avg_pool{_rank}d_backward")(partial(_avg_pool_backward, _rank))
    rule(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_avg_pool, _rank))
    rule(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_avg_pool_backward, _rank))
