"""Attention with random changes of the scores, masks, sizes and layouts, forward and backward.

As a script, it runs the seeds from its first argument to its second.
"""

import math
import random
import sys
import traceback
from functools import reduce
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import DEVICE
from support.attention import assert_fused_and_precise, flex_anywhere, randn, weighted
from support.products import needs_wgmma


def draw_change(rng, heads, rows, length, dtype):
    """A function of a score, a head, a query, a key and its tensors; and those tensors."""
    cap, slope = rng.choice([3, 20]), rng.choice([0.01, 0.05])
    return rng.choice(
        [
            lambda: (lambda s, h, i, j: cap * torch.tanh(s / cap), []),
            lambda: (lambda s, h, i, j: s - (i - j).abs() * (h + 1) * slope, []),
            lambda: (lambda s, h, i, j: torch.where(s > 0, s, s * 0.5), []),
            lambda: (lambda s, h, i, j: s * torch.sigmoid(s), []),
            lambda: (
                lambda s, h, i, j, t: s + t[h, i, j],
                [randn(heads, rows, length, dtype=dtype)],
            ),
            lambda: (lambda s, h, i, j, t: s + t[j], [randn(length, dtype=dtype)]),
            lambda: (
                lambda s, h, i, j, t: s + t[i - j + length],
                [randn(rows + length, dtype=dtype)],
            ),
        ]
    )()


def draw_mask(rng, rows, length):
    """Each row keeps at least one key."""
    width, shift = rng.choice([1, 20, 64, 100]), rng.choice([0, 1, 64, max(length - rows, 0)])
    documents = (torch.rand(max(rows, length), device=DEVICE) < 0.02).cumsum(0)
    last = length - 1
    return rng.choice(
        [
            lambda i, j: i + shift >= j,
            lambda i, j: (j > i - width) | (j == last),
            lambda i, j: (j <= i) & (j + width + max(rows - length, 0) > i),
            lambda i, j: (j < width) | (j <= i),
            lambda i, j: j // width <= i // width,
            lambda i, j: ~(j > i + shift) & ((j - i) % 2 == 0) | (j == 0),
            lambda i, j: (documents[i] == documents[j]) | (j == 0),
            lambda i, j: j >= 0,
        ]
    )


def check(seed, longest=130):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    torch.compiler.reset()
    batch, groups, shared = (rng.choice([1, 2, 3] if longest > 200 else [1]) for _ in range(3))
    heads, dtype = groups * shared, rng.choice([torch.bfloat16, torch.float16])
    rows, length = (rng.choice([64, 128, longest, rng.randint(32, longest)]) for _ in range(2))
    size = rng.choice([32, 40, 64, 64, 80, 128, 128, 192, 256])
    sizes = (
        (heads, rows, size),
        (groups, length, size),
        (groups, length, rng.choice([size, size, 64])),
    )
    is_by_token = rng.random() < 0.5
    qkv = [
        randn(batch, n, h, d, dtype=dtype).transpose(1, 2)
        if is_by_token
        else randn(batch, h, n, d, dtype=dtype)
        for h, n, d in sizes
    ]
    changes = [draw_change(rng, heads, rows, length, dtype) for _ in range(rng.randrange(3))]
    mask = draw_mask(rng, rows, length)

    def changed(scores, h, i, j, tensors):
        rest = iter(tensors)
        return reduce(lambda s, c: c[0](s, h, i, j, *[next(rest) for _ in c[1]]), changes, scores)

    def written_out(q, k, v, *tensors):
        h, i, j = (torch.arange(n, device=DEVICE) for n in (heads, rows, length))
        h, i = h[:, None, None], i[:, None]
        k, v = (x[:, :, None].expand(-1, -1, shared, -1, -1).flatten(1, 2) for x in (k, v))
        scores = changed(q @ k.mT * size**-0.5, h, i, j, tensors)
        return weighted(torch.where(mask(i, j), scores, -math.inf), v)

    block = rng.choice([64, 128, 128, (128, 64), 256])
    blocks = create_block_mask(
        lambda b, h, i, j: mask(i, j), None, None, rows, length, DEVICE, block
    )

    def flex(q, k, v, *tensors):
        def score_mod(s, b, h, i, j):
            return changed(s, h, i, j, tensors)

        return flex_attention(q, k, v, score_mod, blocks, enable_gqa=True)

    inputs = [*qkv, *(tensor for _, tensors in changes for tensor in tensors)]
    with flex_anywhere():
        assert_fused_and_precise(flex if seed % 2 else written_out, inputs, matmul="generated")


@needs_wgmma
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_attention(seed):
    check(seed)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        try:
            check(seed, 200 if DEVICE == "cpu" else 700)
            print(seed, "ok", flush=True)
        except Exception:
            print(seed, traceback.format_exc(-3), flush=True)
