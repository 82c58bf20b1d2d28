"""Matrix products with the ops around them."""

import torch
import torch.nn.functional as F

from programs.common import (
    inference,
    program,
    randint,
    randn,
    rms_norm,
    rope,
    swiglu_block,
    swiglu_weights,
    training,
    weight,
)


def bare(*shapes):
    """A function that runs one product for each `(m, n, k)`, and nothing else."""
    pairs = [(randn(m, k), weight(n, k).T) for m, n, k in shapes]
    return lambda: [a @ b for a, b in pairs]


@program(full=(8192, 4096, 4096), tiny=(8, 16, 16))
def linear_residual(compiler, m, n, k):
    def layer(x, w, residual):
        return F.linear(x, w) + residual

    inputs = randn(m, k), weight(n, k), randn(m, n)
    return inference(compiler, layer, *inputs, bare_products=bare((m, n, k)))


@program(full=(16384, 768, 3072), tiny=(8, 8, 16))
def gelu_mlp_train(compiler, rows, width, hidden):
    def block(x, up, up_bias, down, down_bias):
        return x + F.linear(F.gelu(F.linear(x, up, up_bias)), down, down_bias)

    activations = [(rows, hidden, width), (rows, width, hidden)] * 2
    products = bare(*activations, (hidden, width, rows), (width, hidden, rows))
    x, up, up_bias = randn(rows, width), weight(hidden, width), randn(hidden)
    down, down_bias = weight(width, hidden), randn(width)
    return training(compiler, block, x, up, up_bias, down, down_bias, bare_products=products)


@program(full=(8192, 2048, 8192), tiny=(8, 8, 16))
def swiglu_mlp_train(compiler, rows, width, hidden):
    products = bare(*[(rows, hidden, width), (rows, width, hidden), (hidden, width, rows)] * 3)
    inputs = randn(rows, width), *swiglu_weights(width, hidden)
    return training(compiler, swiglu_block, *inputs, bare_products=products)


@program(full=(8192, 2048, 32, 8), tiny=(8, 16, 2, 1))
def norm_qkv_rope(compiler, rows, width, heads, kv_heads):
    head = width // heads

    def project(x, gain, wq, wk, wv, cos, sin):
        normed = rms_norm(x, gain)
        q, k, v = (F.linear(normed, w).view(rows, -1, head) for w in (wq, wk, wv))
        return rope(q, cos, sin), rope(k, cos, sin), v

    outputs = width, kv_heads * head, kv_heads * head
    inputs = [randn(rows, width), randn(width), *(weight(n, width) for n in outputs)]
    inputs += [randn(rows, 1, head), randn(rows, 1, head)]
    return inference(compiler, project, *inputs, bare_products=bare((rows, sum(outputs), width)))


@program(full=(4096, 1024, 128256), tiny=(8, 8, 32))
def linear_cross_entropy_train(compiler, rows, width, classes):
    def loss(x, w, labels):
        return F.cross_entropy(F.linear(x, w).float(), labels)

    products = bare((rows, classes, width), (rows, width, classes), (classes, width, rows))
    inputs = randn(rows, width), weight(classes, width), randint(classes, rows)
    return training(compiler, loss, *inputs, bare_products=products)


@program(full=(8192, 4096, 16), tiny=(8, 16, 4))
def lora(compiler, rows, width, rank):
    def layer(x, w, down, up):
        return F.linear(x, w) + 2 * F.linear(F.linear(x, down), up)

    inputs = randn(rows, width), weight(width, width), weight(rank, width), weight(width, rank)
    return inference(compiler, layer, *inputs, bare_products=bare((rows, width, width)))


# With so few rows, the products below are bound by the bytes of their weights.


@program(full=(1, 4096, 14336), tiny=(1, 8, 16))
def decode_mlp_1(compiler, rows, width, hidden):
    return inference(compiler, swiglu_block, randn(rows, width), *swiglu_weights(width, hidden))


@program(full=(16, 4096, 14336), tiny=(2, 8, 16))
def decode_mlp_16(compiler, *sizes):
    return decode_mlp_1(compiler, *sizes)


@program(full=(4, 28672, 8192), tiny=(2, 16, 16))
def int8_weights(compiler, m, n, k):
    def layer(x, w, scales):
        return F.linear(x, w.to(x.dtype)) * scales

    quantized = (randint(255, n, k) - 127).to(torch.int8)
    return inference(compiler, layer, randn(m, k), quantized, randn(n, scale=1e-3))
