"""Definitions that run on both fuser and nvFuser, with their inputs."""

import torch

from support import DEVICE, randn

CASES = {}


def case(make_inputs):
    def register(function):
        CASES[function.__name__] = function, make_inputs
        return function

    return register


def ints(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, dtype=dtype, device=DEVICE)


def floats(*shapes, dtype=torch.float32):
    return lambda: [randn(*shape, dtype=dtype) for shape in shapes]


@case(floats((33, 256), (256,), (256,), dtype=torch.bfloat16))
def layer_norm(fd, types, x, weight, bias):
    ops, wide = fd.ops, fd.ops.cast(x, types.Float)
    variance, mean = ops.var_mean(wide, [1], 0, True)
    normal = ops.mul(ops.sub(wide, mean), ops.rsqrt(ops.add(variance, 1e-5)))
    return ops.cast(ops.add(ops.mul(normal, weight), bias), types.BFloat16), mean, variance


@case(floats((5, 7, 131)))
def softmax(fd, types, x):
    shifted = fd.ops.exp(fd.ops.sub(x, fd.ops.max(x, [2], True)))
    return [fd.ops.div(shifted, fd.ops.sum(shifted, [2], True))]


@case(floats((9, 17), (9, 17), dtype=torch.float16))
def narrow_floats_widen(fd, types, x, y):
    ops = fd.ops
    return ops.add(x, y), ops.neg(x), ops.abs(x), ops.exp(y), ops.where(ops.lt(x, y), x, 0.0)


@case(lambda: [ints(-50, 50, 6, 11, dtype=torch.int32), ints(1, 9, 6, 11)])
def integer_division(fd, types, a, b):
    ops = fd.ops
    return ops.div(a, b), ops.truediv(a, b), ops.fmod(a, b), ops.remainder(a, b), ops.mul(a, 0.5)


@case(lambda: [ints(0, 2, 8, 19).bool(), ints(-9, 9, 8, 19, dtype=torch.int32)])
def integer_reductions(fd, types, mask, x):
    return fd.ops.sum(mask, [1]), fd.ops.sum(x, [0]), fd.ops.max(x, [1]), fd.ops.min(x)


@case(floats((2, 3, 5, 16), (5, 16), (5, 16)))
def rotary_embedding(fd, types, x, cos, sin):
    ops = fd.ops
    low, high = (ops.slice(x, [0, 0, 0, a], [2, 3, 5, a + 8]) for a in (0, 8))
    return [ops.add(ops.mul(x, cos), ops.mul(ops.cat([ops.neg(high), low], -1), sin))]


@case(floats((6, 10)))
def pad_and_crop(fd, types, x):
    padded = fd.ops.pad(x, [2, -3, 1, 0], fd.define_scalar(1.5))
    return padded, fd.ops.sum(padded, [1])


@case(floats((12, 20)))
def reshape_and_permute(fd, types, x):
    y = fd.ops.permute(fd.ops.reshape(fd.ops.tanh(x), [3, 4, -1, 5]), [2, 0, 3, 1])
    return y, fd.ops.sum(y, [1, 3])


@case(lambda: [randn(13, 8), ints(0, 13, 5), ints(0, 8, 13, 3)])
def indexing(fd, types, x, rows, columns):
    return fd.ops.index_select(x, rows, 0), fd.ops.take_along_axis(x, columns, 1)


@case(lambda: [randn(4, 9), 2.5, 3])
def scalars_and_factories(fd, types, x, scale, count):
    steps = fd.ops.iota(count, fd.define_scalar(2), fd.define_scalar(3), types.Int)
    filled = fd.ops.full([count, 4], scale, types.Half)
    return fd.ops.mul(x, scale), steps, filled


@case(lambda: [randn(4, 8, 5, 6).to(memory_format=torch.channels_last), randn(8)])
def channels_last_bias(fd, types, x, bias):
    return [fd.ops.silu(fd.ops.add(x, fd.ops.broadcast(bias, [True, False, True, True])))]


@case(lambda: [randn(7, 12), randn(12).expand(7, 12), torch.tensor(3.0)])
def expanded_and_host_inputs(fd, types, x, rows, scale):
    return fd.ops.mul(fd.ops.add(x, rows), scale), fd.ops.sum(rows, [0])


@case(floats((3, 16, 32), (24, 32), (3, 16, 24), dtype=torch.bfloat16))
def linear_and_residual(fd, types, x, weight, residual):
    return [fd.ops.cast(fd.ops.add(fd.ops.linear(x, weight), residual), types.BFloat16)]


@case(floats((5, 9), (5, 9), dtype=torch.complex64))
def complex_numbers(fd, types, a, b):
    product = fd.ops.mul(a, b)
    return product, fd.ops.abs(product), fd.ops.imag(product), fd.ops.sum(a, [1])


@case(floats((6, 14), (6, 14)))
def update_in_place(fd, types, state, x):
    new = fd.ops.add(fd.ops.mul(state, 0.9), x)
    fd.add_output(new, state)
    return [fd.ops.stride_order(fd.ops.mul(x, 2.0), [0, 1])]


@case(floats((6, 6), dtype=torch.float64))
def special_functions(fd, types, x):
    ops = fd.ops
    return ops.erf(x), ops.log(x), ops.round(x), ops.clamp(x, -0.5, 0.25), ops.triu(x, 1)


def define(package, function, inputs):
    types = package.DataType
    with package.FusionDefinition() as fd:
        handles = [
            fd.from_pytorch(value)
            if isinstance(value, torch.Tensor)
            else fd.define_scalar(dtype=types.Int if isinstance(value, int) else types.Double)
            for value in inputs
        ]
        for output in function(fd, types, *handles):
            fd.add_output(output)
    return fd
