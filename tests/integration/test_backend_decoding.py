"""Generating tokens: attention with few queries, and transformers' models with a static cache."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from support.backend import OPTIONS, compiled, fresh_dynamo  # noqa: F401

import fuser


def left_to_aten(report):
    return [each.op for graph in report.graphs for each in graph.left_to_aten]


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def attend_to_copies(q, k, v, mask):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=0.2)


@pytest.mark.parametrize(
    "function, queries, length", [(attend, 1, 1100), (attend, 2, 1061), (attend_to_copies, 3, 21)]
)
def test_attention_with_few_queries_is_written_out(function, queries, length):
    q = randn(2, queries, 4, 16, dtype=torch.bfloat16).transpose(1, 2)
    k, v = (randn(2, 2, length, 16, dtype=torch.bfloat16) for _ in range(2))
    mask = torch.rand(2, 1, queries, length, device=DEVICE) < 0.5
    mask[0, :, 0] = False
    actual = compiled(function)(q, k, v, mask)
    exact = function(q.double(), k.double(), v.double(), mask)
    eager = function(q, k, v, mask)
    assert actual.squeeze().stride() == eager.squeeze().stride()
    assert (actual - exact).abs().max() <= 2 * (eager - exact)[1].abs().max()
    assert left_to_aten(fuser.report(function, q, k, v, mask)) == []


def test_attention_that_needs_its_backward_stays_with_the_library():
    q, k, v = (randn(1, 2, length, 32).requires_grad_() for length in (1, 1024, 1024))
    forward, _ = fuser.report(F.scaled_dot_product_attention, q, k, v).graphs
    assert [each.op for each in forward.left_to_aten if "attention" in each.op]


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_generate_with_a_static_cache(family):
    import transformers

    config = getattr(transformers, f"{family}Config")(
        vocab_size=320,
        hidden_size=128,
        intermediate_size=272,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        initializer_range=0.2,
    )
    model = getattr(transformers, f"{family}ForCausalLM")(config).to(DEVICE).eval()
    prompt = torch.tensor([[1, 5, 7]], device=DEVICE)
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}

    def generate(tokens, **more):
        cache = transformers.StaticCache(config, max_cache_len=64)
        return model.generate(
            prompt, past_key_values=cache, max_new_tokens=tokens, **settings, **more
        )

    expected = generate(6, disable_compile=True)
    recipe = transformers.CompileConfig(backend="fuser", mode=None, options=OPTIONS, fullgraph=True)
    recipe._compile_all_devices = True
    generate(2, compile_config=recipe)
    compiles = fuser.stats().compiles
    actual = generate(6, compile_config=recipe)
    assert fuser.stats().compiles == compiles > 0
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)

    cache = actual.past_key_values
    with torch.no_grad():
        (graph,) = fuser.report(model, prompt[:, :1], past_key_values=cache).graphs
    assert graph.copied_bytes == 0
    assert not [each.op for each in graph.left_to_aten if "attention" in each.op]
    accesses = (each for step in graph.explanation.steps for each in step.accesses)
    stored = (each.bytes_moved for each in accesses if each.is_write)
    assert max(stored) < cache.layers[0].keys.nbytes / 2


def test_one_kernel_writes_both_caches():
    def step(keys, values, projected, position):
        key, value = projected.view(2, 8, 1, 64)
        keys[:, position], values[:, position] = key * 2, value

    caches = [torch.empty(8, 2048, 64, device="meta") for _ in range(2)]
    projected = torch.empty(1024, device="meta")
    position = torch.empty(1, dtype=torch.int64, device="meta")
    (graph,) = fuser.report(step, *caches, projected, position).graphs
    assert len(graph.explanation.kernels) == 1 and graph.copied_bytes == 0
