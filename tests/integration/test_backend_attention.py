"""Attention under torch.compile: written out, through SDPA's slow path, and `flex_attention`."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, needs_gpu
from support.attention import (
    assert_as_precise_as_eager,
    assert_fused_and_precise,
    causal,
    flex_anywhere,
    places,
    randn,
    step,
    weighted,
)
from support.backend import compiled, fresh_dynamo  # noqa: F401
from support.products import needs_wgmma
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fuser
from fuser.frontend.torch_backend.attention import block_lists, dropout

pytestmark = needs_wgmma


def qkv(*shape):
    return [randn(*shape) for _ in range(3)]


def with_einsum(q, k, v):
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / 8
    is_hidden = torch.ones(scores.shape[-2:], device=q.device).tril() == 0
    return torch.einsum("bhij,bjhd->bihd", scores.masked_fill(is_hidden, -math.inf).softmax(-1), v)


def with_bias(q, k, v, bias):
    return weighted(q @ k.mT / 8 + bias, v)


def with_dropout(q, k, v):
    return F.dropout((q @ k.mT / 8).softmax(-1), 0.5) @ v


def kernels_of(function, *shapes):
    """The report for these sizes."""
    inputs = [
        torch.empty(s, dtype=torch.bfloat16, device="meta", requires_grad=True) for s in shapes
    ]
    return str(fuser.report(function, *inputs))


def test_a_learned_bias_gets_its_gradient():
    assert_fused_and_precise(with_bias, [*qkv(2, 1, 64, 32), randn(1, 64, 64)])


def test_a_table_of_relative_positions_gets_its_gradient():
    """That of the scores is stored for the scatter, so chains may read their weights."""

    def attend(q, k, v, table):
        query, key = places(q, k)
        scores = q @ k.mT / 4 + table[query - key + 40]
        return weighted(torch.where(key <= query, scores, -math.inf), v)

    assert_fused_and_precise(attend, [*qkv(1, 1, 40, 16), randn(80)])


@needs_gpu
@pytest.mark.parametrize("is_causal", [False, True])
def test_sdpa_is_fused_where_torch_takes_its_memory_efficient_kernel(is_causal):
    def attend(q, k, v, bias=None):
        with sdpa_kernel(SDPBackend.MATH if q.itemsize == 8 else SDPBackend.EFFICIENT_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, bias, is_causal=is_causal)

    biases = [] if is_causal else [randn(3, 100, 100)]
    assert_fused_and_precise(attend, [*qkv(2, 3, 100, 40), *biases])


def test_einsum_and_a_mask_of_ones():
    assert_fused_and_precise(with_einsum, qkv(1, 40, 2, 32))


def test_the_blocks_of_a_mask_from_memory_are_listed(monkeypatch):
    def within_documents(q, k, v, documents):
        is_apart = documents[:, None] != documents
        return weighted((q @ k.mT / 4).masked_fill(is_apart, -math.inf), v)

    for name in ("MIN_SIDE", "MIN_SCORES", "MIN_SHARING"):
        monkeypatch.setattr(block_lists, name, 1)
    *inputs, documents = *qkv(1, 1, 170, 16), torch.arange(170, device=DEVICE) // 128
    run, (clean, *_) = assert_fused_and_precise(within_documents, [*inputs, documents])
    inputs[2][..., 128:, :] = math.nan  # any tile that read these would spread them
    result = run(*(x.requires_grad_() for x in inputs), documents)
    assert torch.equal(result[..., :128, :], clean[..., :128, :])


def test_a_mask_of_chunks_skips_tiles():
    def within_chunks(q, k, v):
        query, key = places(q, k)
        return weighted((q @ k.mT / 4).masked_fill(key // 64 > query // 64, -math.inf), v)

    *_, v = inputs = qkv(1, 1, 260, 16)
    expected = within_chunks(*inputs)[..., :64, :]
    v[..., 256:, :] = math.nan  # any tile that read these would spread them
    actual = compiled(within_chunks)(*inputs)[..., :64, :]
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.02)


def test_one_compilation_serves_other_lengths():
    run, _ = assert_fused_and_precise(causal, qkv(1, 1, 70, 32), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_precise_as_eager(step(run, inputs := qkv(1, 1, 90, 32)), causal, inputs)


def test_nothing_of_queries_by_keys_is_saved():
    saved, inputs = [], [x.requires_grad_() for x in qkv(1, 1, 64, 16)]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(with_dropout)(*inputs)
    assert 0 < max(x.numel() for x in saved) <= inputs[0].numel()


def test_a_row_that_is_wholly_masked_gives_what_its_program_gives():
    def three_ways(q, k, v):
        query, key = places(q, k)
        scores, lowest = q @ k.mT / 8, torch.finfo(q.dtype).min
        with sdpa_kernel(SDPBackend.MATH):
            zeros = F.scaled_dot_product_attention(q, k, v, key < query)
        nans = weighted(scores.masked_fill(key >= query, -math.inf), v)
        return zeros, nans, weighted((k @ q.mT).masked_fill(key >= query, lowest), v)

    *_, v = inputs = qkv(1, 1, 40, 16)
    zeros, nans, means = (y[0, 0] for y in compiled(three_ways)(*inputs))
    assert not zeros[0].any() and nans[0].isnan().all() and nans[1:].isfinite().all()
    torch.testing.assert_close(means[0], v[0, 0].mean(0))


def test_the_gradient_of_a_row_under_a_huge_mask_is_that_of_a_mean():
    def attend(q, k, v, is_padding):
        return weighted(q @ k.mT / 8 + is_padding * torch.finfo(torch.bfloat16).min, v)

    inputs = [*qkv(1, 1, 40, 16), (torch.arange(40, device=DEVICE) > 30)[:, None]]
    assert_fused_and_precise(attend, inputs)


def test_dropout_hides_the_same_weights_in_backward():
    q, k, _ = (x.requires_grad_() for x in qkv(1, 1, 32, 16))
    v = torch.eye(32, dtype=q.dtype, device=DEVICE)[None, None].requires_grad_()
    kept, grad = compiled(with_dropout)(q, k, v), randn(1, 1, 32, 32)
    expected = (q @ k.mT / 8).softmax(-1) * (kept != 0) * 2 @ v
    assert 0.4 < (kept != 0).float().mean() < 0.6
    results = ((y, *torch.autograd.grad(y, (q, k, v), grad)) for y in (kept, expected))
    torch.testing.assert_close(*results, atol=0.02, rtol=0.02)


def test_the_weights_that_dropout_keeps_are_independent():
    is_kept = dropout.kept(torch.tensor([1, 2]), (4, 512, 512), 0.1).double()
    limit = 5 / is_kept.numel() ** 0.5
    assert abs(is_kept.mean() - 0.9) < 0.3 * limit
    x = (is_kept - 0.9) / 0.3
    down, across = x.roll(1, 1), x.roll(1, 2)
    for others in (x.roll(1, 0), down, across, down * across * down.roll(1, 2)):
        assert (x * others).mean().abs() < limit
    assert all(abs(x.mean(dim).var() * 512 - 1) < 0.15 for dim in (1, 2))


def test_flex_attention_gives_its_log_sum_exp_and_zeros_for_an_empty_row():
    blocks = create_block_mask(lambda b, h, i, j: j < i, None, None, 130, 130, DEVICE, 64)

    def attend(q, k, v):
        out, log_total = flex_attention(q, k, v, block_mask=blocks, return_lse=True)
        return out, log_total[..., 1:]

    with flex_anywhere():
        _, (out, *_) = assert_fused_and_precise(attend, qkv(1, 1, 130, 16))
    assert not out[0, 0, 0].any()


def test_flex_attention_adds_up_the_gradients_of_what_it_looks_up():
    def attend(q, k, v, bias, scales, offsets):
        def changed(score, batch, head, query, key):
            return score * scales[head, query] + bias[key, query] + offsets[key]

        return flex_attention(q, k, v, changed)

    with flex_anywhere():
        inputs = [*qkv(1, 2, 40, 16), randn(48, 40), randn(2, 40), randn(40)]
        assert_fused_and_precise(attend, inputs)
        report = fuser.report(attend, *(x.requires_grad_() for x in inputs))
    assert "index" not in str(report)


def test_flex_attention_warns_where_it_cannot_be_fused():
    inputs = [x.float() for x in qkv(1, 1, 32, 16)]
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, 32, 32, DEVICE, 16)

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda s, *_: s.tanh(), blocks)

    with (
        flex_anywhere(),
        pytest.warns(RuntimeWarning, match="stores its scores, since it needs bfloat16"),
    ):
        actual = step(compiled(attend), inputs)
        torch.testing.assert_close(actual, step(attend, inputs), atol=1e-4, rtol=1e-4)


def test_a_training_step_has_one_kernel_for_each_walk():
    report = kernels_of(causal, *[(4, 16, 4096, 128)] * 3)
    assert report.count("1 x attention") == 3 and report.count(", 0 left to ATen") == 2


def returning_the_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def in_float32(q, k, v):
    return (q.float() @ k.float().mT).softmax(-1) @ v.float()


def along_the_queries(q, k, v):
    return (q @ k.mT).softmax(-2) @ v


@pytest.mark.parametrize("function", [returning_the_weights, in_float32, along_the_queries])
def test_other_programs_stay_as_they_are(function):
    with torch.no_grad():
        assert "attention" not in kernels_of(function, *[(1, 2, 64, 32)] * 3)
