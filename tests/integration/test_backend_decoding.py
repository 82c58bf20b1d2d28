"""Generating tokens: attention with few queries, and transformers' models with a static cache."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from support.backend import OPTIONS, compiled, fresh_dynamo  # noqa: F401

import fuser
from fuser.runtime.simulator import record_traffic


def left_to_aten(report):
    return [each.op for graph in report.graphs for each in graph.left_to_aten]


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def attend_to_copies(q, k, v, mask):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=0.2)


def check_attention(function, q, k, v, mask):
    """It is as close to the exact result as eager is. For a query that sees no key, torch's own
    backends disagree, and it gives what eager gives."""
    actual, eager = compiled(function)(q, k, v, mask), function(q, k, v, mask)
    exact = function(q.double(), k.double(), v.double(), mask)
    sees_a_key = mask.any(-1, keepdim=True)
    assert actual.squeeze().stride() == eager.squeeze().stride()
    allowed = max(2 * ((eager - exact) * sees_a_key).abs().max(), 1e-6)
    assert ((actual - exact) * sees_a_key).abs().max() <= allowed
    torch.testing.assert_close(actual * ~sees_a_key, eager * ~sees_a_key, rtol=0.02, atol=0.01)
    report = fuser.report(function, q, k, v, mask)
    assert left_to_aten(report) == []
    return report.graphs[0].explanation.kernels


@pytest.mark.parametrize(
    "function, heads, queries, length, width, dtype",
    [
        (attend, 4, 1, 1100, 16, torch.bfloat16),
        (attend, 4, 2, 1061, 16, torch.bfloat16),
        (attend, 10, 3, 300, 80, torch.float16),
        (attend, 2, 1, 333, 64, torch.bfloat16),
        (attend_to_copies, 4, 3, 21, 16, torch.bfloat16),
        (attend_to_copies, 6, 1, 300, 24, torch.float32),
    ],
)
def test_attention_with_few_queries_is_written_out(function, heads, queries, length, width, dtype):
    q = randn(2, queries, heads, width, dtype=dtype).transpose(1, 2)
    k, v = (randn(2, 2, length, width, dtype=dtype) for _ in range(2))
    mask = torch.rand(2, 1, queries, length, device=DEVICE) < 0.5
    mask[0, :, 0] = False
    kernels = check_attention(function, q, k, v, mask)
    (products,) = [
        kernel
        for kernel in kernels
        if "sum" in {op.name for op in kernel.ops} and "max" in {op.name for op in kernel.ops}
    ][:1]
    assert products.schedule.count("sched.mma") == (2 if heads > 2 and dtype.itemsize == 2 else 0)


def test_attention_reads_only_the_chunks_that_the_mask_allows(monkeypatch):
    monkeypatch.setattr("fuser.passes.products.few_queries._LARGE_BYTES_PER_SM", 1)
    q, k, v = (
        randn(2, heads, length, 64, dtype=torch.bfloat16)
        for heads, length in [(4, 1), (1, 640), (1, 640)]
    )
    position = torch.arange(640, device=DEVICE)
    mask = torch.stack([position < 70, (position > 400) & (position < 440)])[:, None, None]
    check_attention(attend, q, k, v, mask)
    with record_traffic() as traffic:
        expected = compiled(attend)(q, k, v, mask)
    assert traffic.loaded.total() < k.nbytes
    k[0, :, 320:], v[1, :, :320] = torch.nan, torch.nan
    assert torch.equal(compiled(attend)(q, k, v, mask), expected)


@pytest.mark.parametrize(
    "rows, has_bias, stored",
    [(1, False, torch.bfloat16), (5, True, torch.bfloat16), (1, True, torch.int8)],
)
def test_products_that_share_their_rows_share_a_kernel(rows, has_bias, stored):
    def project(x, weights, biases):
        return [F.linear(x, w.to(x.dtype), bias) for w, bias in zip(weights, biases)]

    def integers(*shape):
        return torch.randint(-2, 3, shape, device=DEVICE).bfloat16()

    sizes = 300, 140, 137
    inputs = (
        integers(1, rows, 512),
        [integers(n, 512).to(stored) for n in sizes],
        [integers(n) if has_bias else None for n in sizes],
    )
    torch.testing.assert_close(compiled(project)(*inputs), project(*inputs), rtol=0, atol=0)
    (graph,) = fuser.report(project, *inputs).graphs
    assert sum("sum" in {op.name for op in kernel.ops} for kernel in graph.explanation.kernels) == 1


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


def test_weights_are_read_as_vectors_if_their_product_goes_only_to_a_cache():
    def step(values, x, w, position):
        values[:, :, position] = F.linear(x, w).view(8, 8, 1, 128)

    shapes = (8, 8, 512, 128), (8, 4096), (1024, 4096)
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    position = torch.empty(1, dtype=torch.int64, device="meta")
    (kernel,) = fuser.report(step, *inputs, position).graphs[0].explanation.kernels
    assert kernel.scheduler == "inner_reduction"


def signs(*shape):
    """Sums of their products are exact in any order."""
    return torch.randint(-1, 2, shape, device=DEVICE)


def rotate_halves(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def rotate_neighbours(x, cos, sin):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos[..., ::2], sin[..., ::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


@pytest.mark.parametrize(
    "rotate, batch, heads, width, dtype",
    [
        (rotate_halves, 1, (10, 5, 5), 32, torch.bfloat16),
        (rotate_halves, 5, (4, 2, 2), 144, torch.bfloat16),
        (rotate_neighbours, 3, (6, 5, 5), 16, torch.float32),
    ],
)
def test_the_product_rotates_its_results_and_writes_the_caches(rotate, batch, heads, width, dtype):
    def step(x, weights, cos, sin, position, keys, values):
        q, k, v = (F.linear(x, w).view(batch, 1, -1, width).transpose(1, 2) for w in weights)
        keys.index_copy_(2, position, rotate(k, cos, sin))
        values.index_copy_(2, position, v)
        return rotate(q, cos, sin)

    x, cos, sin = (signs(batch, 1, *shape).to(dtype) for shape in [[512], [1, width], [1, width]])
    weights = [signs(count * width, 512).to(dtype) for count in heads]
    inputs = x, weights, cos, sin, torch.tensor([3], device=DEVICE)
    caches = [x.new_zeros(batch, heads[1], 6, width) for _ in range(4)]
    assert torch.equal(compiled(step)(*inputs, *caches[:2]), step(*inputs, *caches[2:]))
    assert all(map(torch.equal, caches[:2], caches[2:]))
    (graph,) = fuser.report(step, *inputs, *caches[:2]).graphs
    assert len(graph.explanation.kernels) == 1 and not graph.left_to_aten and not graph.copied_bytes


@pytest.mark.parametrize("rows", [1, 9])
def test_one_matrix_may_hold_a_gate_and_its_value(rows):
    def gated(x, w):
        gate, value = F.linear(x, w).chunk(2, -1)
        return gate.relu() * value

    inputs = signs(rows, 512).bfloat16(), signs(2 * 77, 512).bfloat16()
    assert torch.equal(compiled(gated)(*inputs), gated(*inputs))
    (graph,) = fuser.report(gated, *inputs).graphs
    assert len(graph.explanation.kernels) == 1 and not graph.left_to_aten


@pytest.mark.parametrize("rows", [1, 3])
def test_eight_weights_in_each_word_of_a_transposed_matrix(rows):
    def linear(x, packed, scales):
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)
        levels = (packed[:, None] >> shifts[:, None] & 15).view(len(scales), 128, -1)
        return x @ ((levels.to(x.dtype) - 8) * scales).flatten(0, 1)

    packed = torch.randint(-(2**31), 2**31, (144, 72), dtype=torch.int32, device=DEVICE)
    x, scales = signs(rows, 1152).bfloat16(), signs(9, 1, 72).bfloat16()
    expected = linear(x.double(), packed, scales.double()).bfloat16()
    assert torch.equal(compiled(linear)(x, packed, scales), expected)
    (graph,) = fuser.report(linear, x, packed, scales).graphs
    assert "sched.mma" in graph.explanation.kernels[0].schedule


def test_weights_from_a_codebook_reach_tensor_cores():
    def linear(x, codes, book):
        return F.linear(x, book[codes.long()])

    codes = torch.randint(16, (200, 512), dtype=torch.uint8, device=DEVICE)
    inputs = signs(3, 512).bfloat16(), codes, signs(16).bfloat16()
    assert torch.equal(compiled(linear)(*inputs), linear(*inputs))
    (kernel,) = fuser.report(linear, *inputs).graphs[0].explanation.kernels
    assert "sched.mma" in kernel.schedule


def test_the_weights_of_chosen_experts_are_never_copied():
    def experts(x, router, weights):
        chosen = F.linear(x, router).argmax(-1)
        return torch.bmm(weights[chosen], x[..., None])

    router = torch.eye(4, 256, device=DEVICE)
    inputs = signs(3, 256).float(), router, signs(4, 50, 256).float()
    assert torch.equal(compiled(experts)(*inputs), experts(*inputs))
    (graph,) = fuser.report(experts, *inputs).graphs
    accesses = (each for step in graph.explanation.steps for each in step.accesses)
    assert max(each.bytes_moved for each in accesses if each.is_write) == 3 * 50 * 4
    assert not graph.left_to_aten
