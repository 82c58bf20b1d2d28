"""`nvfuser.contrib.nn.normalization`: instance norms whose two passes are each one fusion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.frontend.definition import FusionDefinition
from fuser.frontend.graph.data_type import DataType
from fuser.frontend.lru import LRUCache
from fuser.runtime.common.torch_private import InstanceNorm

__all__ = ["InstanceNorm1dNVFuser", "InstanceNorm2dNVFuser", "InstanceNorm3dNVFuser"]

_CACHE = LRUCache(256)


class _Builder:
    """The steps that both passes share, for tensors of shape `[batch, channel, *space]`."""

    def __init__(self, fd: FusionDefinition, x: Any) -> None:
        self.fd = fd
        self.ops: Any = fd.ops
        self.space = list(range(2, x.ndim))
        self.dtype = DataType.Double if x.dtype() is DataType.Double else DataType.Float
        self.count = fd.define_scalar(1)
        for dim in self.space:
            self.count = fd.ops.mul(self.count, x.size(dim))

    def wide(self, value: Any) -> Any:
        return self.ops.cast(value, self.dtype)

    def spread(self, value: Any) -> Any:
        """From one value for each channel, or for each channel of each sample."""
        flags = [value.ndim == 1, False, *[True] * len(self.space)]
        return self.ops.broadcast(self.wide(value), flags)

    def output(self, value: Any, like: Any) -> None:
        self.fd.add_output(self.ops.cast(value, like.dtype()))


def _run(define: Callable[..., None], inputs: Sequence[Any], **flags: bool) -> list[torch.Tensor]:
    fd = FusionDefinition()

    def declare(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return fd.from_pytorch(value)
        return None if value is None else fd.define_scalar()

    handles = [declare(value) for value in inputs]
    define(_Builder(fd, handles[0]), *handles, **flags)
    fd.fec = _CACHE.cache_compile(fd.fusion)
    return fd.execute([value for value in inputs if value is not None])


def _forward(b: _Builder, x: Any, *operands: Any, own_statistics: bool) -> None:
    ops, (weight, bias, running_mean, running_var, momentum, eps) = b.ops, operands
    if own_statistics:
        variance, mean = ops.var_mean(b.wide(x), b.space, correction=0)
        unbiased = ops.mul(variance, ops.truediv(b.wide(b.count), ops.sub(b.count, 1)))
        for running, batch in ((running_mean, mean), (running_var, unbiased)):
            if running is not None:
                average = ops.div(ops.sum(batch, [0]), x.size(0))
                b.fd.add_output(ops.lerp(b.wide(running), average, momentum), running)
    else:
        variance, mean = b.wide(running_var), ops.set(b.wide(running_mean))
    invstd = ops.rsqrt(ops.add(variance, eps))
    y = ops.mul(ops.sub(b.wide(x), b.spread(mean)), b.spread(invstd))
    y = y if weight is None else ops.mul(y, b.spread(weight))
    b.output(y if bias is None else ops.add(y, b.spread(bias)), x)
    b.fd.add_output(mean)
    b.fd.add_output(invstd)


def _backward(b: _Builder, x: Any, *operands: Any, own_statistics: bool) -> None:
    ops, (grad, weight, bias, mean, invstd) = b.ops, operands
    normal = ops.mul(ops.sub(b.wide(x), b.spread(mean)), b.spread(invstd))
    dx = grad = b.wide(grad)
    dot, total = ops.sum(ops.mul(grad, normal), b.space), ops.sum(grad, b.space)
    if own_statistics:
        through_statistics = ops.add(b.spread(total), ops.mul(normal, b.spread(dot)))
        dx = ops.sub(grad, ops.div(through_statistics, b.count))
    dx = ops.mul(dx, b.spread(invstd))
    b.output(dx if weight is None else ops.mul(dx, b.spread(weight)), x)
    for parameter, sums in ((weight, dot), (bias, total)):
        if parameter is not None:
            b.output(ops.sum(sums, [0]), parameter)


class _InstanceNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own_statistics: bool, *inputs: Any) -> torch.Tensor:
        y, mean, invstd = _run(_forward, inputs, own_statistics=own_statistics)
        ctx.save_for_backward(*inputs[:3], mean, invstd)
        ctx.own_statistics = own_statistics
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, bias, mean, invstd = ctx.saved_tensors
        inputs = x, grad, weight, bias, mean, invstd
        results = iter(_run(_backward, inputs, own_statistics=ctx.own_statistics))
        gradients = [None if each is None else next(results) for each in (x, weight, bias)]
        return None, *gradients, None, None, None, None


class _FusedInstanceNorm(InstanceNorm):
    def _apply_instance_norm(self, input: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = _InstanceNormFunction.apply(  # type: ignore[no-untyped-call]
            self.training or not self.track_running_stats,
            input,
            self.weight,
            self.bias,
            self.running_mean,
            self.running_var,
            float(self.momentum or 0),
            float(self.eps),
        )
        return output


class InstanceNorm1dNVFuser(_FusedInstanceNorm, torch.nn.InstanceNorm1d):
    pass


class InstanceNorm2dNVFuser(_FusedInstanceNorm, torch.nn.InstanceNorm2d):
    pass


class InstanceNorm3dNVFuser(_FusedInstanceNorm, torch.nn.InstanceNorm3d):
    pass
