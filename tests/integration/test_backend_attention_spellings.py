"""The many ways in which programs write attention all reach the same kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE
from support.attention import (
    assert_as_precise_as_eager,
    assert_fused_and_precise,
    places,
    randn,
    step,
    weighted,
)
from support.backend import compiled, fresh_dynamo  # noqa: F401
from support.products import needs_wgmma

import fuser
from fuser.frontend.torch_backend import cache_keys
from fuser.frontend.torch_backend.attention import block_lists, prepare_attention

pytestmark = needs_wgmma

LOWEST = torch.finfo(torch.bfloat16).min


def hidden(scores):
    return torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)


def grouped_heads(q, k, v):
    scores = torch.einsum("tgh,sh->gts", q, k) / 4
    return torch.einsum("gts,sh->tgh", scores.masked_fill(hidden(scores), LOWEST).softmax(-1), v)


def heads_last(q, k, v):
    return torch.einsum("ijh,jhd->ihd", torch.einsum("ihd,jhd->ijh", q / 4, k).softmax(1), v)


def channels_first(q, k, v, kept):
    return v @ ((k.mT @ q / 4).softmax(-2) * kept)


def with_sinks(q, k, v, sinks):
    joined = torch.cat([q @ k.mT / 4, sinks[:, None, None].expand(-1, q.shape[-2], 1)], -1)
    return (joined - joined.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def with_learned_vectors(q, k, v, scale, bias):
    return (q @ k.mT / 8 * scale + bias).softmax(-1) @ v


def cleared_afterwards(q, k, v):
    query, key = places(q, k)
    is_hidden = key >= query
    scores = (q @ k.mT / 4).masked_fill(is_hidden, -math.inf)
    return scores.softmax(-1).masked_fill(is_hidden, 0) @ v


def without_softmax(q, k, v):
    return (q @ k.mT / 4).sigmoid().tril() @ v


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (grouped_heads, [(64, 2, 16), (64, 16), (64, 16)]),
        (heads_last, [(40, 2, 16), (48, 2, 16), (48, 2, 16)]),
        (channels_first, [(1, 16, 40), (1, 16, 40), (1, 24, 40), (40, 1)]),
        (with_sinks, [*[(2, 40, 16)] * 3, (2,)]),
        (with_learned_vectors, [*[(2, 40, 16)] * 3, (2, 40, 1), (40,)]),
        (cleared_afterwards, [(1, 40, 16)] * 3),
        (without_softmax, [(1, 128, 16)] * 3),
    ],
)
def test_values_and_gradients(function, shapes):
    inputs = [randn(*shape) for shape in shapes]
    if function is channels_first:
        inputs[-1] = inputs[-1] > 0
    assert_fused_and_precise(function, inputs)


def by_hand(x):
    terms = (x - x.amax(-1, keepdim=True).detach()).exp()
    return terms / terms.sum(dim=-1, keepdim=True)


def over_other_rows(x):
    terms = (x - x.amax(-1, keepdim=True)).exp()
    return terms / terms.sum(-2, keepdim=True)


def changed_meanwhile(x):
    shifted = x - x.amax(-1, keepdim=True)
    x.mul_(2)
    return shifted.softmax(-1)


SOFTMAXES = {
    "by hand": (by_hand, True),
    "log-sum-exp": (lambda x: torch.exp(x - torch.logsumexp(x, -1, keepdim=True)), True),
    "plus one": (lambda x: F.pad(x, (1, 0)).softmax(-1)[..., 1:], True),
    "other rows": (over_other_rows, False),
    "other shift": (lambda x: (x - x.amax(-2, keepdim=True)).softmax(-1), False),
    "changed": (changed_meanwhile, False),
}


@pytest.mark.parametrize("name", SOFTMAXES)
def test_only_a_softmax_is_taken_for_one(name):
    softmax, is_fused = SOFTMAXES[name]
    inputs = [torch.empty(2, 64, 16, dtype=torch.bfloat16, device="meta") for _ in range(3)]
    report = fuser.report(lambda q, k, v: softmax(q @ k.mT) @ v, *inputs)
    assert ("x attention" in str(report)) == is_fused


@pytest.fixture
def listing_small_masks(monkeypatch):
    for name in ("MIN_SIDE", "MIN_SCORES", "MIN_SHARING"):
        monkeypatch.setattr(block_lists, name, 1)


def assert_skips_the_last_keys(run, inputs, expected):
    inputs[2][..., 128:, :] = math.nan  # any tile that read these would spread them
    result = run(*(x.requires_grad_(x.is_floating_point() and x.ndim == 4) for x in inputs))
    assert torch.equal(result[..., :128, :], expected[..., :128, :])


def test_a_finite_mask_skips_tiles_but_leaves_a_covered_row_whole(listing_small_masks):
    def attend(q, k, v, is_hidden):
        return weighted(q @ k.mT / 4 + is_hidden.to(q.dtype) * LOWEST, v)

    is_hidden = torch.ones(140, 140, dtype=torch.bool, device=DEVICE).triu(1)
    is_hidden[130] = True
    inputs = [*(randn(1, 1, 140, 16) for _ in range(3)), is_hidden]
    run, (result, *_) = assert_fused_and_precise(attend, inputs)
    torch.testing.assert_close(result[0, 0, 130], inputs[2][0, 0].mean(0))
    assert_skips_the_last_keys(run, inputs, result)


def test_a_constant_finite_mask_needs_no_lists():
    def attend(q, k, v):
        return weighted(q @ k.mT / 4 + q.new_full((260, 260), -1e9).triu(1), v)

    *_, v = inputs = [randn(1, 260, 16) for _ in range(3)]
    expected = attend(*inputs)[:, :64]
    v[:, 256:] = math.nan
    torch.testing.assert_close(compiled(attend)(*inputs)[:, :64], expected, atol=0.02, rtol=0.02)


def test_sdpa_with_a_padding_mask_skips_the_padding(listing_small_masks):
    def attend(q, k, v, is_token):
        return F.scaled_dot_product_attention(q, k, v, is_token[None], enable_gqa=True)

    is_token = torch.arange(140, device=DEVICE) < 100
    inputs = [randn(1, 2, 140, 16), randn(1, 1, 140, 16), randn(1, 1, 140, 16), is_token]
    run, (result, *_) = assert_fused_and_precise(attend, inputs)
    assert_skips_the_last_keys(run, inputs, result)


def test_a_tile_takes_queries_and_not_the_heads_that_share_its_keys():
    shapes = (1024, 4, 64), (1024, 64), (1024, 64)
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    (region,) = fuser.report(grouped_heads, *inputs).graphs[0].regions
    assert region.steps[0].blocks <= 4 * 1024 // 64


def test_a_projection_saves_the_result_for_attention_at_any_length():
    def attend(q, k, v, weight):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return (by_hand(q @ k.mT / 4) @ v).transpose(1, 2).flatten(2) @ weight

    inputs, saved = [*(randn(2, 40, 2, 16) for _ in range(3)), randn(32, 8)], []
    run = compiled(attend, dynamic=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        actual = step(run, inputs)
    assert_as_precise_as_eager(actual, attend, inputs)
    large = {x.data_ptr() for x in saved if x.numel() >= inputs[0].numel()}
    assert len(large) == 4


def test_a_query_that_may_see_no_key_gets_what_the_library_gives_it():
    def attend(q, k, v, is_seen):
        return F.scaled_dot_product_attention(q, k, v, is_seen)

    is_seen = torch.ones(40, 40, dtype=torch.bool, device=DEVICE).tril(-2)
    inputs = [*(randn(1, 1, 40, 16) for _ in range(3)), is_seen]
    torch.testing.assert_close(compiled(attend)(*inputs), attend(*inputs), atol=0.02, rtol=0.02)


@pytest.mark.parametrize(("length", "is_stored"), [(512, True), (8192, False)])
def test_a_bias_from_buckets_is_looked_up_once_for_the_batch(length, is_stored):
    def attend(q, k, v, table):
        query, key = places(q, k)
        buckets = (query - key).abs().float().log1p().long()
        return (q @ k.mT + F.embedding(buckets, table).permute(2, 0, 1)).softmax(-1) @ v

    shapes = *[(4, 8, length, 64)] * 3, (16, 8)
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    *_, last = fuser.report(attend, *inputs).graphs[0].regions
    assert last.kernels == ("attention",) and ("aten.embedding" not in last.ops) == is_stored


def test_a_length_that_depends_on_data_stays_unfused():
    def attend(q, k, is_kept):
        k = k[:, is_kept]
        torch._check(k.shape[1] > 1)
        scores = q @ k.mT
        return by_hand(scores + torch.zeros_like(scores)) @ k

    inputs = randn(2, 40, 16), randn(2, 40, 16), torch.arange(40, device=DEVICE) % 2 == 0
    torch.testing.assert_close(compiled(attend)(*inputs), attend(*inputs), atol=0.1, rtol=0.05)


def test_a_graph_with_rewritten_attention_can_be_cached():
    def attend(q, k, v, is_seen):
        x = F.scaled_dot_product_attention(q, k, v, is_seen).transpose(1, 2).flatten(2)
        return by_hand(x @ x.mT).sum(0)

    def backend(module, examples):
        prepare_attention(module, "auto", eager_random=False)
        assert "scaled_dot" not in str([node.target for node in module.graph.nodes])
        assert cache_keys.objection(module, examples) is None
        return module.forward

    inputs = *(randn(1, 2, 40, 16) for _ in range(3)), randn(40, 40) > 0
    actual = torch.compile(attend, backend=backend, fullgraph=True)(*inputs)
    torch.testing.assert_close(actual, attend(*inputs), atol=0.1, rtol=0.1)
