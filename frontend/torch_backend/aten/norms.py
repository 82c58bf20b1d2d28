"""Softmax and the normalizations, written so that the segmenter needs few kernels for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fuser.dialects.common.expr import ONE, Expr, ExprLike, as_expr
from fuser.dialects.fusion.ops import MaxOp
from fuser.dialects.fusion.values import Operand, Value, where
from fuser.frontend.torch_backend.aten.reductions import reduced_dims
from fuser.frontend.torch_backend.aten.rules import Result, refuse_if, rule
from fuser.runtime.common.torch_types import TORCH_DTYPES

Values = list[Value | None]


@rule("_softmax")
def _softmax(out: Result, x: Value, dim: int, _: object = None) -> Value:
    dims, x = reduced_dims(x, dim), x.wide()
    weights = (x - x.reduce(MaxOp, dims, keepdim=True)).exp()
    return weights * weights.sum(dims).reciprocal()


@rule("_safe_softmax")
def _safe_softmax(out: Result, x: Value, dim: int) -> Value:
    """A fully masked row gives zeros."""
    x = out.of(x).wide()
    is_masked = x.reduce(MaxOp, reduced_dims(x, dim), keepdim=True).eq(-math.inf)
    return where(is_masked, 0, _softmax(out, x, dim))


@rule("_softmax_backward_data")
def _softmax_backward(out: Result, grad: Value, y: Value, dim: int, _: object) -> Value:
    return (grad - (grad * y).sum(reduced_dims(y, dim))) * y


class _Statistics(NamedTuple):
    mean: Value
    rstd: Value

    def normalize(self, x: Value) -> Value:
        return (x - self.mean) * self.rstd


def _measure(x: Value, dims: Sequence[int], eps: Operand) -> _Statistics:
    mean, squares = x.moments(dims)
    return _Statistics(mean, (squares / x.count(dims) + eps).rsqrt())


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x * weight if weight else x
    return x + bias if bias else x


def _input_gradient(grad: Value, normal: Value, rstd: Value, dims: Sequence[int]) -> Value:
    """`grad` is the gradient of `normal`, which is the input normalized over `dims`."""
    return (grad - (grad.mean(dims) + normal * (grad * normal).mean(dims))) * rstd


def _affine_gradients(grad: Value, normal: Value, dims: Sequence[int]) -> list[Value]:
    return [(grad * normal).sum(dims, keepdim=False), grad.sum(dims, keepdim=False)]


def _reshaped(out: Result, values: Sequence[Value]) -> Values:
    return [None if shape is None else x.reshape(shape) for x, shape in zip(values, out.shapes)]


def _refuse_empty(x: Value) -> None:
    refuse_if(x.count(range(x.rank)) == 0, "the input is empty")


def normalize_rows(
    out: Result, x: Value, mean: Value, rstd: Value, weight: Value | None, bias: Value | None
) -> Value:
    """With statistics that have a size of 1 along the normalized dimensions."""
    return _affine(_Statistics(mean, rstd).normalize(x.wide()), weight, bias)


@rule("native_layer_norm")
def _layer_norm(
    out: Result, x: Value, shape: Sequence[Expr], weight: Value, bias: Value, eps: Operand
) -> Values:
    _refuse_empty(x)
    statistics = _measure(x := x.wide(), range(x.rank - len(shape), x.rank), eps)
    return [normalize_rows(out, x, *statistics, weight, bias), *statistics]


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    out: Result,
    grad: Value,
    x: Value,
    shape: Sequence[Expr],
    mean: Value,
    rstd: Value,
    weight: Value | None,
    *_: object,
) -> Values:
    split, grad = x.rank - len(shape), grad.wide()
    normal = _Statistics(mean, rstd).normalize(x)
    dx = _input_gradient(_affine(grad, weight, None), normal, rstd, range(split, x.rank))
    return [dx, *_affine_gradients(grad, normal, range(split))]


@rule("_fused_rms_norm.default")
def _rms_norm(
    out: Result, x: Value, shape: Sequence[int], weight: Value | None, eps: Operand | None
) -> Values:
    _refuse_empty(x)
    x = x.wide()
    eps = torch.finfo(TORCH_DTYPES[x.dtype]).eps if eps is None else eps
    rstd = ((x * x).mean(range(x.rank - len(shape), x.rank)) + eps).rsqrt()
    return _reshaped(out, [_affine(x * rstd, weight, None), rstd])


@rule("_fused_rms_norm_backward")
def _rms_norm_backward(
    out: Result, grad: Value, x: Value, shape: Sequence[int], rstd: Value, weight: Value, _: object
) -> Values:
    split = x.rank - len(shape)
    rstd = rstd.reshape([*x.shape[:split], *[ONE] * len(shape)])
    scaled, normal = _affine(grad, weight, None), x * rstd
    dx = (scaled - normal * (scaled * normal).mean(range(split, x.rank))) * rstd
    return [dx, (grad * normal).sum(range(split), keepdim=False)]


def _grouped(x: Value, groups: ExprLike) -> Value:
    """Splits [batch, channels, ...] into [batch, groups, channels of a group, ...]."""
    return x.wide().reshape([x.shape[0], as_expr(groups), x.shape[1] // groups, *x.shape[2:]])


def _per_channel(values: Value | None, like: Value) -> Value | None:
    return None if values is None else values.placed([1], like.rank)


def normalize_channels(
    out: Result, x: Value, mean: Value, rstd: Value, weight: Value | None, bias: Value | None
) -> Value:
    """With the statistics of each channel, or of each group of each sample."""
    if mean.rank == 1:
        normal = _Statistics(*(each.placed([1], x.rank) for each in (mean, rstd))).normalize(x)
    else:
        statistics = _Statistics(*(each.placed([0, 1], x.rank + 1) for each in (mean, rstd)))
        normal = statistics.normalize(_grouped(x, mean.shape[1])).reshape(x.shape)
    return _affine(normal, _per_channel(weight, x), _per_channel(bias, x))


@rule("native_group_norm")
def _group_norm(
    out: Result,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Expr,
    channels: Expr,
    area: Expr,
    groups: int,
    eps: Operand,
) -> Values:
    _refuse_empty(x)
    grouped = _grouped(x, groups)
    statistics = _measure(grouped, range(2, grouped.rank), eps)
    normal = statistics.normalize(grouped).reshape(x.shape)
    y = _affine(normal, _per_channel(weight, x), _per_channel(bias, x))
    return _reshaped(out, [y, *statistics])


@rule("native_group_norm_backward")
def _group_norm_backward(
    out: Result,
    grad: Value,
    x: Value,
    mean: Value,
    rstd: Value,
    weight: Value | None,
    batch: Expr,
    channels: Expr,
    area: Expr,
    groups: int,
    _: object,
) -> Values:
    scaled = _grouped(_affine(grad, _per_channel(weight, x), None), groups)
    mean, rstd = (each.placed([0, 1], scaled.rank) for each in (mean, rstd))
    normal = _Statistics(mean, rstd).normalize(_grouped(x, groups))
    dx = _input_gradient(scaled, normal, rstd, range(2, scaled.rank))
    return _reshaped(out, [dx, *_affine_gradients(grad, normal.reshape(x.shape), _batch_dims(x))])


def _batch_dims(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


@rule("_native_batch_norm_legit_functional")
def _batch_norm(
    out: Result,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    is_training: bool,
    momentum: Operand,
    eps: Operand,
) -> Values:
    """The output, the mean and rstd that it used, and the new running statistics."""
    _refuse_empty(x)
    x, running = x.wide(), [running_mean, running_var]
    if running_mean and running_var and not is_training:
        mean, variance = running_mean.wide(), running_var.wide()
    else:
        count = x.count(_batch_dims(x))
        mean, squares = x.moments(_batch_dims(x), keepdim=False)
        variance, share = squares / count, out.body.value(momentum, x.dtype)
        batch = mean, squares / (count - 1)
        running = [
            None if old is None else new * share + old * (1 - share)
            for old, new in zip(running, batch)
        ]
    rstd = (variance + eps).rsqrt()
    return [normalize_channels(out, x, mean, rstd, weight, bias), mean, rstd, *running]


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(
    out: Result, x: Value, weight: Value, bias: Value, _: bool, momentum: Operand, eps: Operand
) -> Values:
    return _batch_norm(
        out, x, weight, bias, None, None, is_training=True, momentum=momentum, eps=eps
    )


@rule("_native_batch_norm_legit_no_training")
def _batch_norm_in_evaluation(out: Result, *args: Any) -> Values:
    x, weight, bias, running_mean, running_var, momentum, eps = args
    return _batch_norm(out, x, weight, bias, running_mean, running_var, False, momentum, eps)


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    out: Result,
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value,
    running_var: Value,
    mean: Value,
    rstd: Value,
    is_training: bool,
    eps: Operand,
    _: object,
) -> Values:
    if not is_training:
        mean, rstd = running_mean, (running_var + eps).rsqrt()
    grad, dims = grad.wide(), _batch_dims(x)
    normal = _Statistics(mean.placed([1], x.rank), rstd.placed([1], x.rank)).normalize(x)
    # The weight is constant over `dims`, so these two sums also give the input's gradient.
    sums = _affine_gradients(grad, normal, dims)
    if is_training:
        slope, shift = ((each / x.count(dims)).placed([1], x.rank) for each in sums)
        grad = grad - (shift + normal * slope)
    return [grad * _affine(rstd.wide(), weight, None).placed([1], x.rank), *sums]
