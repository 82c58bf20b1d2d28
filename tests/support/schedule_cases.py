"""Small fusions for tests to schedule by hand."""

from collections.abc import Callable
from dataclasses import dataclass

from fuser import DataType


@dataclass(frozen=True)
class Case:
    """`define(ops, *inputs)` gives the tensor to schedule and then the outputs. In `inputs` and in
    `axes`, which are those of that tensor, a letter is a size."""

    inputs: str
    axes: str
    define: Callable
    walks_twice: bool = False


def bias_gelu(ops, x, bias):
    y = ops.add(x, bias)
    return (gelu := ops.mul(y, ops.sigmoid(ops.mul(y, 1.702)))), gelu


def outer_product(ops, a, b):
    rows = ops.exp(a)
    return (y := ops.mul(ops.broadcast(rows, [False, True]), b)), y, rows


def transpose_add(ops, x, y):
    return (moved := ops.permute(x, [2, 0, 1])), ops.add(moved, y)


def reshape(ops, x):
    flat = ops.reshape(scaled := ops.mul(x, 2.0), [x.size(0), -1])
    return scaled, ops.neg(flat)


def pad_cat(ops, x, y):
    return (joined := ops.cat([ops.pad(ops.abs(x), [1, 2]), ops.abs(y)], 1)), joined


def gather(ops, x, keys):
    index = ops.cast(ops.gt(keys, 0.0), DataType.Int)
    picked = ops.take_along_axis(ops.pad(x, [0, 1]), index, 1)
    return picked, ops.add(picked, x)


def row_sum(ops, x, w):
    return (total := ops.sum(y := ops.mul(x, w), [1])), ops.neg(total), y


def column_max(ops, x):
    return (top := ops.max(x, [0])), top


def full_sum(ops, x):
    return (total := ops.sum(ops.abs(x))), total


def outer_inner_sum(ops, x):
    return (total := ops.sum(x, [0, 2])), ops.broadcast(total, [True, False])


def variance(ops, x):
    var, mean = ops.var_mean(ops.cast(x, DataType.Float), [1], 0)
    return mean, var, mean


def softmax(ops, x):
    top = ops.max(x, [1])
    e = ops.exp(ops.sub(x, ops.broadcast(top, [False, True])))
    return top, ops.div(e, ops.sum(e, [1], keepdim=True))


def layer_norm(ops, x, weight, bias):
    var, mean = ops.var_mean(wide := ops.cast(x, DataType.Float), [1], 0)
    centered = ops.sub(wide, ops.broadcast(mean, [False, True]))
    y = ops.mul(centered, ops.broadcast(ops.rsqrt(ops.add(var, 1e-2)), [False, True]))
    return mean, ops.cast(ops.add(ops.mul(y, weight), bias), x.dtype()), mean


def center_channels(ops, x):
    total = ops.sum(x, [0, 2])
    return total, ops.sub(x, ops.broadcast(total, [True, False, True]))


def group_norm(ops, x):
    grouped = ops.reshape(x, [x.size(0), -1])
    scale = ops.sum(ops.mul(grouped, grouped), [1])
    return scale, ops.reshape(ops.mul(grouped, ops.broadcast(scale, [False, True])), x.shape())


def norm_backward(ops, x, grad):
    rows = ops.sum(ops.mul(x, grad), [1])
    return rows, ops.sub(grad, ops.broadcast(rows, [False, True])), ops.sum(grad, [0])


CASES = {
    case.define.__name__: case
    for case in [
        Case("mn n", "m n", bias_gelu),
        Case("m n", "m n", outer_product),
        Case("mkn nmk", "n m k", transpose_add),
        Case("mkn", "m k n", reshape),
        Case("mn mk", "m n+k+3", pad_cat),
        Case("mn mn", "m n", gather),
        Case("mn n", "m n", row_sum),
        Case("mn", "m n", column_max),
        Case("mkn", "m k n", full_sum),
        Case("mkn", "m k n", outer_inner_sum),
        Case("mn", "m n", variance),
        Case("mn", "m n", softmax, walks_twice=True),
        Case("mn n n", "m n", layer_norm, walks_twice=True),
        Case("kmn", "k m n", center_channels, walks_twice=True),
        Case("mkn", "m k*n", group_norm, walks_twice=True),
        Case("mn mn", "m n", norm_backward, walks_twice=True),
    ]
}
