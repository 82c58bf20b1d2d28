"""Random products with few rows, with random ops before and after them."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE
from support.backend import compiled

from fuser.passes.products import stream

PROLOGUES = [
    lambda x: x,
    lambda x: x.relu(),
    lambda x: x.softmax(-1),
    lambda x: x.flip(-1) * 2,
    lambda x: F.rms_norm(x, x.shape[-1:]),
    lambda x: F.layer_norm(x, x.shape[-1:]),
]
EPILOGUES = [
    lambda y, other: [y],
    lambda y, other: [F.silu(y) * other],
    lambda y, other: [y + other, y.mT],
    lambda y, other: [y.softmax(-1), other.sum(-1)],
    lambda y, other: [torch.cat([y, other], -1)[..., 1:]],
    lambda y, other: [y.sum(0) - other.amax()],
]


def stacked(w):
    return torch.stack([w & 15, w >> 4], -1).flatten(-2)


def shifted(w):
    shifts = torch.arange(0, 8, 4, device=w.device, dtype=w.dtype)
    return ((w[..., None] >> shifts) & 15).flatten(-2)


# The dtype that holds the weights, how many are in one element, and how they are decoded.
FORMATS = [
    *[(torch.float32, 1, lambda w: w)] * 3,
    (torch.bfloat16, 1, lambda w: w),
    (torch.int8, 1, lambda w: w),
    (torch.float8_e4m3fn, 1, lambda w: w),
    (torch.uint8, 2, stacked),
    (torch.uint8, 2, shifted),
    (torch.uint8, 2, lambda w: torch.cat([w & 15, w >> 4], -1)),
]


def laid_out(draw, values):
    """The same values, perhaps transposed, or as a part of a larger tensor."""
    match draw.randrange(5):
        case 0:
            return values.mT.contiguous().mT
        case 1:
            return torch.cat([values, values], -1)[..., : values.shape[-1]]
        case 2:
            return torch.cat([values.flatten()[:1], values.flatten()])[1:].view(values.shape)
    return values


@pytest.mark.parametrize("seed", range(150 if DEVICE == "cuda" else 12))
def test_a_random_product_with_few_rows(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dtype, packed, decode = draw.choice(FORMATS)
    before, after = draw.choice(PROLOGUES), draw.choice(EPILOGUES)
    m, n = draw.choice([1, 1, 1, 2, 3, 4, 6, 11]), draw.choice([1, 2, 7, 64, 131, 600])
    k = draw.choice([1, 3, 16, 64, 100, 257, 1024] + [5000] * (n < 64))
    batch = draw.choice([(), (), (1,), (3,)])
    own_batch = draw.choice([(), batch])

    def weights():
        values = torch.randint(0 if packed > 1 else -100, 100, (*own_batch, n, k), device=DEVICE)
        return laid_out(draw, values.to(dtype))

    def function(x, first, second):
        x = before(x)
        y, other = (x @ (decode(w).to(x.dtype) / (50 * k**0.5)).mT for w in (first, second))
        return after(y, other)

    def plain(x, first, second):
        x = before(x) / (50 * k**0.5)
        return after(*(x @ decode(w).to(x.dtype).mT for w in (first, second)))

    function = draw.choice([function, plain, plain])
    x = laid_out(draw, torch.randn(*batch, m, k * packed, device=DEVICE))
    inputs = x, weights(), weights()
    torch.compiler.reset()
    with mock.patch.object(stream, "_MIN_BYTES_PER_SM", 0):
        actual = compiled(function, dynamic=draw.random() < 0.25)(*inputs)
    torch.testing.assert_close(actual, function(*inputs), rtol=1e-4, atol=1e-4)
