"""Nearest, linear and cubic resampling in one to three dimensions, and their gradients.

Output `i` lies at the coordinate `(start + i*step) / divisor` of the input. torch works that out in
floating point. Here it is a fraction, so that the addresses are integer arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, ZERO, Expr, as_expr, common_factor, maximum
from fuser.dialects.common.integers import next_power_of_two
from fuser.dialects.fusion.ops import BoundaryOp
from fuser.dialects.fusion.values import Value, compute_type, where
from fuser.frontend.torch_backend.aten.rules import Formula, Result, Untranslatable, refuse_if, rule
from fuser.frontend.torch_backend.aten.taps import (
    Walk,
    Windows,
    is_at_most,
    rounded_to,
    sum_of,
    sum_where,
    zero_unless,
)

_FIRST_SPATIAL_DIM = 2
_MAX_DENOMINATOR = 1000
_CUBIC_SHARPNESS = -0.75


class _Axis(NamedTuple):
    dim: int
    size: Expr
    new_size: Expr
    scale: float | None

    def ratio(self) -> tuple[Expr, Expr] | None:
        """The distance between two outputs, as a fraction. None if it is no simple one."""
        if self.scale is None:
            return self.size, self.new_size
        fraction = Fraction(self.scale).limit_denominator(_MAX_DENOMINATOR)
        step, divisor = as_expr(fraction.denominator), as_expr(fraction.numerator)
        is_covered = is_at_most(self.new_size * step, self.size * divisor)
        return (step, divisor) if float(fraction) == self.scale and is_covered else None


def _axes(
    shape: Sequence[Expr], new_shape: Sequence[Expr], scales: Sequence[float | None]
) -> Iterator[_Axis]:
    refuse_if(len(shape) != _FIRST_SPATIAL_DIM + len(scales), "torch refuses its rank")
    for dim, given in enumerate(scales, _FIRST_SPATIAL_DIM):
        refuse_if(not isinstance(given, int | float | None), "its scale is symbolic")
        size, new_size, scale = shape[dim], new_shape[dim], given if given and given > 0 else None
        for factor in (1, 2) if scale else ():
            # Some of torch's kernels ignore the scale at these sizes, and others do not.
            is_special = new_size == factor * size and scale != factor
            refuse_if(is_special, "its scale disagrees with its sizes")
        yield _Axis(dim, size, new_size, scale)


# Nearest


def _nearest_walk(axis: _Axis, is_centered: bool) -> Walk | None:
    """None unless it picks the elements that torch picks, whose rounding can move an edge."""
    if (ratio := axis.ratio()) is None:
        return None
    walk = Walk.of(ratio[0] * is_centered, 2 * ratio[0], 2 * ratio[1])
    start, step, divisor = walk.start.constant, walk.step.constant, walk.divisor.constant
    if start is None or step is None or divisor is None:
        return None
    if divisor == next_power_of_two(divisor):  # then torch's arithmetic is exact too
        return walk
    size, count = axis.size.constant, axis.new_size.constant
    if size is None or count is None:
        return None
    scale = np.float32(1 / axis.scale) if axis.scale else np.float32(size) / np.float32(count)
    rounded = (np.arange(count, dtype=np.float32) + np.float32(is_centered / 2)) * scale
    exact = (start + np.arange(count) * step) // divisor
    return walk if np.array_equal(np.floor(rounded), exact) else None


def _nearest(is_centered: bool, out: Result, x: Value, _: object, *scales: float | None) -> Value:
    refuse_if(not x.dtype.is_float and x.dtype is not DType.u8, "torch refuses its dtype")
    x = x.rounded()
    for axis in _axes(x.shape, out.shape, scales):
        if walk := _nearest_walk(axis, is_centered):
            x = walk.read(x, axis.dim, axis.new_size)
        else:
            x = _nearest_as_rounded(x, axis, is_centered)
    return x


def _nearest_as_rounded(x: Value, axis: _Axis, is_centered: bool) -> Value:
    number = partial(x.body.value, dtype=DType.f32)
    scale = number(1 / axis.scale) if axis.scale else number(axis.size) / axis.new_size
    outputs = number(x.body.iota(axis.new_size, axis.dim, x.rank)) + is_centered / 2
    nearest = (outputs * scale).to(DType.i64).minimum(axis.size - 1)
    return x.gather(axis.dim, nearest.expand(x.with_size(axis.dim, axis.new_size)))


def _nearest_backward(
    is_centered: bool, out: Result, grad: Value, _: object, __: object, *scales: float | None
) -> Value:
    refuse_if(not grad.dtype.is_float, "no translation for integers")
    grad = grad.rounded()
    for axis in _axes(out.shape, grad.shape, scales):
        if (walk := _nearest_walk(axis, is_centered)) is None:
            raise Untranslatable("its windows depend on rounding")
        grad = Windows.of(walk, 1).transposed().sum(grad, axis.dim, axis.size)
    return rounded_to(out.dtype, grad)


# Linear and cubic


class _Filter(NamedTuple):
    radius: int
    weight: Callable[[Value], Value]
    """Of an element at that distance from the coordinate, which is not negative."""


def _cubic_weight(d: Value) -> Value:
    a = _CUBIC_SHARPNESS
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return where(d <= 1, near, where(d < 2, far, 0))


_LINEAR = _Filter(1, lambda d: (1 - d).maximum(0))
_CUBIC = _Filter(2, _cubic_weight)


class _Interpolation:
    """Along one axis. Past an edge of the input, the filter reads the element at that edge."""

    def __init__(self, axis: _Axis, filter_: _Filter, aligns_corners: bool) -> None:
        self._axis, self._filter = axis, filter_
        if aligns_corners:
            fraction = [ZERO, axis.size - 1, maximum(axis.new_size - 1, 1)]
        elif ratio := axis.ratio():
            fraction = [ratio[0] - ratio[1], 2 * ratio[0], 2 * ratio[1]]
        else:
            raise Untranslatable("its scale is no simple fraction")
        shared = common_factor(*fraction)
        self._start, self._step, self._divisor = (each // shared for each in fraction)
        self._is_identity = axis.size == axis.new_size
        self._windows = Windows.of(Walk.of(*fraction) + (1 - filter_.radius), 2 * filter_.radius)

    def forward(self, x: Value) -> Value:
        dim, _, count, _ = self._axis
        if self._is_identity:
            return x
        outputs = x.body.iota(count, dim, x.rank)
        terms = []
        for tap in self._windows.taps():
            offset = self._offset(outputs, tap.positions(x, dim, count), x.dtype)
            terms.append(tap.read(x, dim, count) * self._filter.weight(offset.abs()))
        return sum_of(terms)

    def backward(self, grad: Value) -> Value:
        dim, size, _, _ = self._axis
        if self._is_identity:
            return grad
        refuse_if(self._step == 0, "its windows are too large to unroll")
        taps = self._windows.transposed().taps()
        table = self._transposed_weights(grad, taps)
        terms = []
        for row, tap in enumerate(taps):
            weight = table.narrow(0, as_expr(row), ONE).reshape([size]).placed([dim], grad.rank)
            terms.append((weight.ne(0), weight * tap.read(grad, dim, size)))
        return sum_where(terms)

    def _transposed_weights(self, grad: Value, taps: Sequence[Walk]) -> Value:
        """For each tap, its weight at each input. The edges make this too long a formula to repeat
        for each element, so a small kernel stores it."""
        _, size, count, _ = self._axis
        body, weight = grad.body, self._filter.weight
        inputs = body.iota(size, 1, 2)
        outputs = taps[0].positions(inputs, 1, size) + body.iota(as_expr(len(taps)), 0, 2)
        offset = self._offset(outputs, inputs, grad.dtype)
        weights = weight(offset.abs())
        for edge, outward in ((0, offset), (size - 1, -offset)):
            beyond = (weight((outward + n).abs()) for n in range(1, 1 + self._filter.radius))
            weights += zero_unless(inputs.eq(edge), sum_of(beyond))
        weights = zero_unless((outputs >= 0) & (outputs < count), weights)
        return body.add(BoundaryOp.get(weights.ssa))

    def _offset(self, outputs: Value, inputs: Value, dtype: DType) -> Value:
        """How far the coordinates of `outputs` lie after `inputs`."""
        parts = outputs * self._step + self._start - inputs * self._divisor
        unit = parts.body.value(self._divisor, compute_type(dtype)).reciprocal()
        return unit * parts.to(DType.i32)  # the difference is small, whatever its terms are


def _interpolate(
    filter_: _Filter, out: Result, x: Value, _: object, aligns_corners: bool, *scales: Any
) -> Value:
    refuse_if(not x.dtype.is_float, "no translation for integers")
    x = x.rounded()
    for axis in _axes(x.shape, out.shape, scales):
        x = _Interpolation(axis, filter_, aligns_corners).forward(x)
    return x


def _interpolate_backward(filter_: _Filter, out: Result, grad: Value, *args: Any) -> Value:
    _, _, aligns_corners, *scales = args
    refuse_if(not grad.dtype.is_float, "no translation for integers")
    grad = grad.rounded()
    for axis in _axes(out.shape, grad.shape, scales):
        grad = _Interpolation(axis, filter_, aligns_corners).backward(grad)
    return rounded_to(out.dtype, grad)


def _rules(name: str, forward: Formula, backward: Formula, kind: object) -> None:
    rule(f"{name}.default")(partial(forward, kind))
    rule(f"{name}_backward.default")(partial(backward, kind))


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _rules(f"upsample_nearest{_rank}d", _nearest, _nearest_backward, False)
    _rules(f"_upsample_nearest_exact{_rank}d", _nearest, _nearest_backward, True)
    _rules(f"upsample_{_linear}{_rank}d", _interpolate, _interpolate_backward, _LINEAR)
_rules("upsample_bicubic2d", _interpolate, _interpolate_backward, _CUBIC)
