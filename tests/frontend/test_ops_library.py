"""The ops that run as calls to torch, between kernels."""

import math

import pytest
import torch
from support.ops import DTYPES, assert_matches, check_cases, run, sample, wide
from torch.nn import functional

from fuser import DataType

PRODUCTS = [
    ((5,), (5,)),
    ((5,), (2, 5, 3)),
    ((4, 5), (5,)),
    ((4, 1), (1, 3)),
    ((4, 0), (0, 3)),
    ((2, 1, 4, 5), (3, 5, 7)),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_matmul(dtype):
    inputs = [sample(dtype, *shape) for pair in PRODUCTS for shape in pair]
    outputs = run(lambda ops, *h: list(map(ops.matmul, h[::2], h[1::2])), *inputs)
    for got, a, b, shapes in zip(outputs, inputs[::2], inputs[1::2], PRODUCTS):
        assert_matches(got, wide(a) @ wide(b), shapes, dtype, atol=8 * torch.finfo(dtype).eps)


def test_linear_between_kernels():
    x, w, b = (sample(torch.float32, *shape) for shape in [(2, 3, 9), (7, 5), (5,)])
    x, w = x[..., 1:8], w.T
    y = functional.linear(x, w)
    cases = {
        "plain": (lambda ops, x, w, b: ops.linear(x, w), y),
        "fused": (lambda ops, x, w, b: ops.relu(ops.linear(ops.neg(x), w, b)), (b - y).relu()),
        "wide bias": (lambda ops, x, w, b: ops.linear(x, w, ops.expand(b, [3, 5])), y + b),
        "one row": (lambda ops, x, w, b: ops.linear(x, ops.select(w, 0, 0)), y[..., 0]),
    }
    check_cases(cases, x, w, b, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_grouped_mm(dtype):
    a, b, left, right = (sample(dtype, *s) for s in [(16, 16), (16, 16), (3, 8, 16), (3, 16, 8)])
    spans, ends = [slice(0, 5), slice(5, 5), slice(5, 16)], torch.tensor([5, 5, 16]).int()
    x, y = wide(a), wide(b)
    expected = [
        torch.cat([x[span] @ matrix for span, matrix in zip(spans, wide(right))]),
        torch.cat([matrix @ y[:, span] for span, matrix in zip(spans, wide(left))], 1),
        torch.stack([x[:, span] @ y[span] for span in spans]),
    ]

    def outputs(ops, a, b, left, right, ends):
        return [ops.grouped_mm(*pair, ends) for pair in [(a, right), (left, b), (a, b)]]

    for form, got in enumerate(run(outputs, a, b, left, right, ends)):
        assert_matches(got, expected[form], form, dtype, atol=16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.sweep
def test_sorts_and_scans(dtype):
    x = sample(dtype, 9, 5).T[1:]
    w, few = wide(x), lambda ops, x: ops.slice(x, [0, 0], [2, 9])
    cases = {
        "cumsum": (lambda ops, x: ops.cumsum(x, -1), w.cumsum(-1), dtype),
        "cumprod": (lambda ops, x: ops.cumprod(few(ops, x), 0), w[:2].cumprod(0), dtype),
    }
    if not dtype.is_complex:
        order = w.argsort(dim=1, descending=True, stable=True)
        cases |= {
            "cummax": (lambda ops, x: ops.cummax(x, 1), w.cummax(1).values, dtype),
            "cummin": (lambda ops, x: ops.cummin(x, 0, 1), w.cummin(0).values.clamp(max=1), dtype),
            "argsort": (lambda ops, x: ops.argsort(x, 1, True, True), order),
            "topk": (lambda ops, x: ops.topk(x, 3, sorted=True)[0], w.topk(3).values, dtype),
        }
    check_cases(cases, x, atol=1e-5)


@pytest.mark.parametrize("k", [0, 1, 4])
def test_topk_of_a_run_time_count(k):
    x = torch.tensor([[3, math.nan, -math.inf, 1], [0, 2, math.inf, -1]]).T
    values, indices = run(lambda ops, x, k: ops.topk(x, k, 0, False, True), x, k)
    torch.testing.assert_close((values, indices), tuple(x.topk(k, 0, False)), equal_nan=True)


def test_scattered_writes_leave_their_input_alone():
    x, source = sample(torch.float32, 6, 4), sample(torch.float32, 3, 4)
    index, rows = torch.rand(6, 4).argsort(0)[:2, :3], torch.tensor([5, 0, 5], dtype=torch.int32)
    cases = {
        "scatter": (lambda ops, x, s, i, r: ops.scatter(x, i, s, 0), x.scatter(0, index, source)),
        "add": (
            lambda ops, x, s, i, r: ops.index_put_accumulate(x, r, s),
            x.index_add(0, rows, source),
        ),
        "input": (lambda ops, x, s, i, r: x, x),
    }
    check_cases(cases, x, source, index, rows)


def attention_inputs(dtype, batch=(2, 3), keys=6):
    return [sample(dtype, *batch, length, 8) for length in (6, keys, keys)]


def attend(dropout_p, is_causal=False, scale=None):
    def outputs(ops, q, k, v, grad):
        options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
        output, logsumexp, seed, offset = ops.sdpfa_fwd(q, k, v, **options)
        state = {"philox_seed": seed, "philox_offset": offset, **options}
        return output, logsumexp, *ops.sdpfa_bwd(grad, q, k, v, output, logsumexp, **state)

    return outputs


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "batch, keys, is_causal, scale",
    [((2, 3), 9, False, None), ((2, 1, 2), 6, True, 0.5), ((1, 1), 4, True, None)],
)
def test_attention_and_its_gradients(dtype, batch, keys, is_causal, scale):
    inputs = attention_inputs(dtype, batch, keys)
    grad, (q, k, v) = sample(dtype, *inputs[0].shape), (wide(x).requires_grad_() for x in inputs)
    output, logsumexp, *gradients = run(attend(0.0, is_causal, scale), *inputs, grad)
    expected = functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale)
    scores = q @ k.mT * (scale or 8**-0.5) + torch.full(
        (6, keys), -math.inf if is_causal else 0
    ).triu(1)
    atol = 16 * torch.finfo(dtype).eps
    assert_matches(logsumexp, scores.logsumexp(-1), "logsumexp", torch.float32, atol=atol)
    wanted = [expected, *torch.autograd.grad(expected, (q, k, v), wide(grad))]
    for label, got, value in zip("oqkv", [output, *gradients], wanted):
        assert_matches(got, value, label, dtype, atol=atol)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_attention_drops_the_same_weights_both_ways(dtype):
    """The output is linear in the values, so `grad . output` equals `value . grad_value`."""
    q, k, v = attention_inputs(dtype)
    grad = sample(dtype, *q.shape)
    output, _, _, _, of_value = run(attend(0.5), q, k, v, grad)
    assert not torch.allclose(output, run(attend(0.0), q, k, v, grad)[0], atol=0.1)
    products = (wide(grad) * output).sum((2, 3)), (wide(v) * of_value).sum((2, 3))
    torch.testing.assert_close(*products, rtol=0, atol=64 * torch.finfo(dtype).eps)


def test_attention_with_a_bias_a_mask_and_run_time_options():
    q, k, v = attention_inputs(torch.float32)
    bias, mask = sample(torch.float32, 3, 6, 6), torch.rand(6, 6) < 0.6
    mask[2] = False

    def outputs(ops, q, k, v, bias, mask, scale, is_causal):
        causal = ops.sdpfa_fwd(q, k, v, is_causal=is_causal, scale=ops.mul(scale, 2))[0]
        return ops.sdpfa_fwd(q, k, v, bias, mask, scale=scale)[0], causal

    attention = functional.scaled_dot_product_attention
    expected = [
        attention(q, k, v, bias.masked_fill(~mask, -math.inf), scale=0.25),
        attention(q, k, v, is_causal=True, scale=0.5),
    ]
    torch.testing.assert_close(run(outputs, q, k, v, bias, mask, 0.25, True), expected)


def test_a_product_of_fp8_matrices():
    a, b = (sample(torch.float8_e4m3fn, 4, 4) for _ in "ab")
    (got,) = run(lambda ops, a, b: ops.cast(ops.matmul(a, b), DataType.Float), a, b)
    torch.testing.assert_close(got, a.float() @ b.float(), rtol=0.07, atol=0.01)
