"""Scans, selection, scatters and windows. All of them are bound by memory."""

import torch
import torch.nn.functional as F

from programs.common import inference, program, randint, randn, randn32, training


@program(full=(8192, 8192), tiny=(4, 64))
def softmax_cumsum(compiler, rows, columns):
    return inference(compiler, lambda x: x.float().softmax(-1).cumsum(-1), randn(rows, columns))


@program(full=(2**26,), tiny=(300,))
def cumsum_long(compiler, length):
    return inference(compiler, lambda x: (x > 0).cumsum(0, dtype=torch.int32), randn32(length))


@program(full=(8, 4096, 2048), tiny=(2, 16, 8))
def cumsum_outer(compiler, *shape):
    return inference(compiler, lambda x: F.logsigmoid(x).cumsum(1).exp(), randn32(*shape) + 8)


@program(full=(262144, 128, 8), tiny=(8, 16, 2))
def router_topk(compiler, tokens, experts, k):
    def route(logits):
        weights, chosen = logits.softmax(-1).topk(k)
        return weights / weights.sum(-1, keepdim=True), chosen

    return inference(compiler, route, randn32(tokens, experts))


@program(full=(256, 128256, 50), tiny=(2, 300, 5))
def vocabulary_topk(compiler, rows, vocabulary, k):
    def likeliest(logits):
        return (logits / 0.7).topk(k).values.softmax(-1)

    return inference(compiler, likeliest, randn32(rows, vocabulary))


@program(full=(16384, 1024), tiny=(4, 32))
def sort_rows(compiler, *shape):
    return inference(compiler, lambda x: tuple(x.abs().sort(dim=-1, stable=True)), randn32(*shape))


@program(full=(500_000, 4_000_000, 64), tiny=(10, 40, 8))
def message_passing(compiler, nodes, edges, width):
    def propagate(x, source, target, weights):
        return torch.zeros_like(x).index_add(0, target, x[source] * weights[:, None]).relu()

    x, source, target = randn32(nodes, width), randint(nodes, edges), randint(nodes, edges)
    return inference(compiler, propagate, x, source, target, randn32(edges))


@program(full=(32768, 50304, 1024), tiny=(16, 10, 8))
def embedding_train(compiler, tokens, vocabulary, width):
    def embed(ids, table):
        return F.embedding(ids, table) * width**0.5

    return training(compiler, embed, randint(vocabulary, tokens), randn(vocabulary, width))


@program(full=(128, 64, 112), tiny=(2, 8, 8))
def relu_maxpool_train(compiler, batch, channels, size):
    images = randn(batch, channels, size, size).contiguous(memory_format=torch.channels_last)
    return training(compiler, lambda x: F.max_pool2d(x.relu(), 3, 2, 1), images)


@program(full=(16, 256, 64), tiny=(1, 4, 4))
def upsample_add_train(compiler, batch, channels, size):
    def merge(coarse, fine):
        return F.interpolate(coarse, scale_factor=2, mode="bilinear") + fine

    coarse, fine = (randn32(batch, channels, edge, edge) for edge in (size, 2 * size))
    return training(compiler, merge, coarse, fine)


@program(full=(8, 4096, 2048), tiny=(1, 8, 4))
def causal_conv_train(compiler, batch, length, width):
    def convolve(x, taps):
        padded = F.conv1d(x.transpose(1, 2), taps, padding=3, groups=width)
        return F.silu(padded[..., :length]).transpose(1, 2)

    return training(compiler, convolve, randn(batch, length, width), randn(width, 1, 4))
