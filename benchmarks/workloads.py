"""The workloads: each once from primitive `fd.ops`, and once in torch.

A definition takes `DataType` from its caller, so that it runs on this compiler and on nvFuser.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

EPS = 1e-5
GELU_SCALE, GELU_CUBIC = 0.7978845608028654, 0.044715


class Builder:
    """`fd.ops`, with the few idioms that the workloads share."""

    def __init__(self, fd, data_type, narrow):
        self._ops, self.types, self._narrow = fd.ops, data_type, narrow

    def __getattr__(self, name):
        return getattr(self._ops, name)

    def wide(self, x):
        return self.cast(x, self.types.Float)

    def narrow(self, x):
        return self.cast(x, self._narrow)

    def along(self, x, like, dims):
        return self.broadcast_in_dim(x, like.shape(), dims)

    def row_sum(self, x):
        return self.along(self.sum(x, [1]), x, [0])

    def row_mean(self, x):
        return self.along(self.div(self.sum(x, [1]), x.size(1)), x, [0])

    def times_sigmoid(self, x):
        return self.mul(x, self.sigmoid(x))

    def gelu_tanh(self, x):
        cubic = self.mul(self.mul(self.mul(x, x), x), GELU_CUBIC)
        return self.tanh(self.mul(self.add(x, cubic), GELU_SCALE))

    def normalize(self, x, dims):
        kept = [dim for dim in range(x.ndim) if dim not in dims]
        var, mean = self.var_mean(x, dims, correction=0)
        rstd = self.rsqrt(self.add(var, EPS))
        return self.mul(self.sub(x, self.along(mean, x, kept)), self.along(rstd, x, kept))

    def affine(self, x, weight, bias, dim):
        return self.add(self.mul(x, self.along(weight, x, [dim])), self.along(bias, x, [dim]))

    def rms(self, x, weight):
        mean = self.div(self.sum(self.mul(x, x), [1]), x.size(1))
        rstd = self.along(self.rsqrt(self.add(mean, EPS)), x, [0])
        return self.narrow(self.mul(self.mul(x, rstd), self.along(weight, x, [1])))


@dataclass(frozen=True)
class Workload:
    shape: tuple[int, ...]
    inputs: Callable
    """From a function that makes a random tensor, and the sizes."""
    graph: Callable
    """From a `Builder` and the inputs, the float ones already cast to float32."""
    eager: Callable
    dtype: torch.dtype = torch.bfloat16

    def make_inputs(self, device, shape=None, dtype=None):
        def random(*sizes, dtype=dtype or self.dtype):
            return torch.randn(sizes, dtype=dtype, device=device)

        return list(self.inputs(random, *(shape or self.shape)))

    def define(self, api, inputs):
        """`api` is the module `fuser` or `nvfuser_direct`."""
        names = {torch.bfloat16: "BFloat16", torch.float16: "Half", torch.float32: "Float"}
        with api.FusionDefinition() as fd:
            builder = Builder(fd, api.DataType, getattr(api.DataType, names[inputs[0].dtype]))
            handles = [fd.from_pytorch(value) for value in inputs]
            args = [
                builder.wide(h) if v.is_floating_point() else h for h, v in zip(handles, inputs)
            ]
            outputs = self.graph(builder, *args)
            for output in outputs if isinstance(outputs, tuple) else (outputs,):
                fd.add_output(output)
        return fd


def bias_gelu(b, x, bias):
    x = b.add(x, b.along(bias, x, [1]))
    return b.narrow(b.mul(b.mul(x, 0.5), b.add(b.gelu_tanh(x), 1.0)))


def rope(b, q, cos, sin):
    *outer, size = q.shape()
    half = b.div(size, 2)
    low, high = (b.slice(q, [0, 0, 0, 0], [*outer, half]), b.slice(q, [0, 0, 0, half], q.shape()))
    turned = b.cat([b.neg(high), low], 3)
    cos, sin = b.along(cos, q, [2, 3]), b.along(sin, q, [2, 3])
    return b.narrow(b.add(b.mul(q, cos), b.mul(turned, sin)))


def rope_eager(q, cos, sin):
    low, high = q.chunk(2, -1)
    return q * cos + torch.cat([-high, low], -1) * sin


def cat_sum(b, x, y, z):
    joined = b.cat([b.mul(x, 0.3), b.mul(y, 0.3), z], 1)
    return b.narrow(joined), b.sum(joined, [0])


def cat_sum_eager(x, y, z):
    joined = torch.cat([0.3 * x, 0.3 * y, z], 1)
    return joined, joined.sum(0)


def gelu_bwd_bias_grad(b, grad, x):
    tanh = b.gelu_tanh(x)
    inner = b.mul(b.add(b.mul(b.mul(x, x), 3 * GELU_CUBIC), 1.0), GELU_SCALE)
    slope = b.mul(b.mul(x, b.sub(1.0, b.mul(tanh, tanh))), inner)
    dx = b.mul(grad, b.mul(b.add(b.add(tanh, 1.0), slope), 0.5))
    return b.narrow(dx), b.narrow(b.sum(dx, [0]))


def gelu_bwd_bias_grad_eager(grad, x):
    dx = torch.ops.aten.gelu_backward(grad, x, approximate="tanh")
    return dx, dx.sum(0)


def add_rmsnorm(b, x, residual, weight):
    total = b.add(x, residual)
    return b.narrow(total), b.rms(total, weight)


def add_rmsnorm_eager(x, residual, weight):
    total = x + residual
    return total, F.rms_norm(total, total.shape[1:], weight, EPS)


def softmax(b, x):
    e = b.exp(b.sub(x, b.along(b.max(x, [1]), x, [0])))
    return b.narrow(b.mul(e, b.along(b.reciprocal(b.sum(e, [1])), x, [0])))


def softmax_bwd(b, grad, y):
    return b.narrow(b.mul(y, b.sub(grad, b.row_sum(b.mul(grad, y)))))


def cross_entropy(b, x, label):
    top = b.max(x, [1])
    total = b.sum(b.exp(b.sub(x, b.along(top, x, [0]))), [1])
    picked = b.squeeze(b.take_along_axis(x, b.broadcast(label, [False, True]), 1), [1])
    return b.narrow(b.sub(b.add(top, b.log(total)), picked))


def cross_entropy_inputs(random, m, n):
    x = random(m, n)
    return x, torch.randint(n, (m,), device=x.device)


def layernorm_bwd(b, grad, x, weight, mean, rstd):
    rstd = b.along(rstd, x, [0])
    normal = b.mul(b.sub(x, b.along(mean, x, [0])), rstd)
    scaled = b.mul(grad, b.along(weight, x, [1]))
    drift = b.add(b.row_mean(scaled), b.mul(normal, b.row_mean(b.mul(scaled, normal))))
    dx = b.mul(b.sub(scaled, drift), rstd)
    return (b.narrow(dx), b.narrow(b.sum(b.mul(grad, normal), [0])), b.narrow(b.sum(grad, [0])))


def layernorm_bwd_inputs(random, m, n):
    x = random(m, n)
    var, mean = torch.var_mean(x.float(), 1, correction=0)
    return random(m, n), x, random(n), mean, torch.rsqrt(var + EPS)


def layernorm_bwd_eager(grad, x, weight, mean, rstd):
    stats = mean[:, None], rstd[:, None]
    backward = torch.ops.aten.native_layer_norm_backward
    return backward(grad, x, x.shape[1:], *stats, weight, weight, [True] * 3)


def groupnorm_silu(b, x, weight, bias):
    n, c, h, w = x.shape()
    groups = b.normalize(b.reshape(x, [n, 32, b.div(c, 32), h, w]), [2, 3, 4])
    return b.narrow(b.times_sigmoid(b.affine(b.reshape(groups, x.shape()), weight, bias, 1)))


def _wide_sum(*dims):
    return lambda x: x.sum(dims, dtype=torch.promote_types(x.dtype, torch.float32))


def _matrices(count, vectors=0):
    return lambda random, m, n: (
        [random(m, n) for _ in range(count)] + [random(n) for _ in range(vectors)]
    )


def _images(memory_format):
    def inputs(random, n, c, h, w):
        return (random(n, c, h, w).contiguous(memory_format=memory_format), random(c), random(c))

    return inputs


def _layernorm(*shape):
    return Workload(
        shape,
        _matrices(1, 2),
        lambda b, x, weight, bias: b.narrow(b.affine(b.normalize(x, [1]), weight, bias, 1)),
        lambda x, weight, bias: F.layer_norm(x, x.shape[1:], weight, bias, EPS),
    )


def _softmax(*shape):
    return Workload(shape, _matrices(1), softmax, lambda x: x.softmax(1))


def _batchnorm(memory_format):
    return Workload(
        (128, 256, 56, 56),
        _images(memory_format),
        lambda b, x, weight, bias: b.narrow(b.affine(b.normalize(x, [0, 2, 3]), weight, bias, 1)),
        lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True, eps=EPS),
    )


WORKLOADS = {
    "bias_gelu": Workload(
        (16384, 8192),
        _matrices(1, 1),
        bias_gelu,
        lambda x, bias: F.gelu(x + bias, approximate="tanh"),
    ),
    "silu_mul": Workload(
        (8192, 14336),
        _matrices(2),
        lambda b, x, y: b.narrow(b.mul(b.times_sigmoid(x), y)),
        lambda x, y: F.silu(x) * y,
    ),
    "rope": Workload(
        (4, 32, 8192, 128),
        lambda random, *shape: (random(*shape), random(*shape[2:]), random(*shape[2:])),
        rope,
        rope_eager,
    ),
    "transpose_add": Workload(
        (8192, 8192),
        lambda random, m, n: (random(m, n), random(n, m)),
        lambda b, x, y: b.narrow(b.relu(b.add(x, b.permute(y, [1, 0])))),
        lambda x, y: torch.relu(x + y.T),
    ),
    "sum_rows": Workload((32768, 8192), _matrices(1), lambda b, x: b.sum(x, [1]), _wide_sum(1)),
    "sum_columns": Workload((32768, 8192), _matrices(1), lambda b, x: b.sum(x, [0]), _wide_sum(0)),
    "sum_all": Workload(
        (32768, 8192), _matrices(1), lambda b, x: b.sum(x, [0, 1]), _wide_sum(0, 1)
    ),
    "cat_sum": Workload((32768, 768), _matrices(3), cat_sum, cat_sum_eager, torch.float32),
    "gelu_bwd_bias_grad": Workload(
        (16384, 8192), _matrices(2), gelu_bwd_bias_grad, gelu_bwd_bias_grad_eager
    ),
    "rmsnorm": Workload(
        (32768, 4096),
        _matrices(1, 1),
        Builder.rms,
        lambda x, weight: F.rms_norm(x, x.shape[1:], weight, EPS),
    ),
    "add_rmsnorm": Workload((16384, 4096), _matrices(2, 1), add_rmsnorm, add_rmsnorm_eager),
    "layernorm": _layernorm(32768, 4096),
    "layernorm_odd": _layernorm(32768, 4099),
    "softmax": _softmax(32768, 4096),
    "softmax_short": _softmax(2097152, 64),
    "softmax_wide": _softmax(1024, 131072),
    "softmax_bwd": Workload(
        (32768, 4096),
        _matrices(2),
        softmax_bwd,
        lambda grad, y: torch._softmax_backward_data(grad, y, 1, y.dtype),
    ),
    "cross_entropy": Workload(
        (8192, 50257),
        cross_entropy_inputs,
        cross_entropy,
        lambda x, label: F.cross_entropy(x, label, reduction="none"),
    ),
    "layernorm_bwd": Workload(
        (32768, 4096), layernorm_bwd_inputs, layernorm_bwd, layernorm_bwd_eager
    ),
    "batchnorm_nchw": _batchnorm(torch.contiguous_format),
    "batchnorm_nhwc": _batchnorm(torch.channels_last),
    "groupnorm_silu": Workload(
        (64, 512, 64, 64),
        _images(torch.contiguous_format),
        groupnorm_silu,
        lambda x, weight, bias: F.silu(F.group_norm(x, 32, weight, bias, EPS)),
    ),
}


def as_list(outputs):
    return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)


def exact_outputs(workload, inputs):
    return as_list(workload.eager(*(x.double() if x.is_floating_point() else x for x in inputs)))


def relative_error(output, exact):
    return float((output.double() - exact).norm() / exact.norm().clamp(min=1e-30))


def check(outputs, exact):
    """Each output must be as near to the float64 one as its dtype allows."""
    assert len(outputs) == len(exact)
    for position, (output, wanted) in enumerate(zip(outputs, exact)):
        rounding = relative_error(wanted.to(output.dtype), wanted)  # large for subnormal numbers
        limit = max(torch.finfo(output.dtype).eps, 2e-5, 1.01 * rounding)
        error = relative_error(output, wanted)
        assert output.shape == wanted.shape and error <= limit, (
            f"output {position} is off by {error}"
        )
