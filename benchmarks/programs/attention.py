"""Attention, through torch's own ops and written out."""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from programs.common import program, randn, training


def qkv(*shape):
    return [randn(*shape) for _ in range(3)]


@program(full=(4, 16, 4096, 128), tiny=(1, 2, 8, 8))
def causal_sdpa_train(compiler, *shape):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return training(compiler, attend, *qkv(*shape))


@program(full=(2, 8, 2048, 128), tiny=(1, 2, 8, 8))
def softcap_written_out_train(compiler, batch, heads, length, width):
    def attend(q, k, v):
        position = torch.arange(length, device=q.device)
        scores = 30 * torch.tanh(q @ k.mT * width**-0.5 / 30)
        scores = scores.masked_fill(position[:, None] < position, -torch.inf)
        return scores.float().softmax(-1).to(q.dtype) @ v

    return training(compiler, attend, *qkv(batch, heads, length, width))


@program(full=(16, 12, 512, 64), tiny=(1, 2, 8, 8))
def bias_written_out_train(compiler, batch, heads, length, width):
    def attend(q, k, v, bias):
        return (q @ k.mT * width**-0.5 + bias).float().softmax(-1).to(q.dtype) @ v

    inputs = *qkv(batch, heads, length, width), randn(heads, length, length)
    return training(compiler, attend, *inputs)


@program(full=(2, 16, 4096, 128))
def flex_window_train(compiler, batch, heads, length, width):
    def is_in_window(batch, head, query, key):
        return (query >= key) & (query - key < 1024)

    def alibi(score, batch, head, query, key):
        return score + (key - query) * (head + 1) / 256

    mask = create_block_mask(is_in_window, None, None, length, length)

    def attend(q, k, v):
        return flex_attention(q, k, v, alibi, mask)

    return training(compiler, attend, *qkv(batch, heads, length, width))
