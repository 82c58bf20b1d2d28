"""Matrix products under torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, slow_except
from support.backend import assert_like_eager, aten_calls, compiled, fresh_dynamo  # noqa: F401
from support.products import integers, needs_wgmma

import fuser

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_mm", "_scaled_mm_v2"}


def randn(*shape, device=DEVICE):
    return (torch.randn(shape, device=device) * shape[-1] ** -0.25).bfloat16()


def gelu_mlp(x, up, bias, down):
    return x + F.linear(F.gelu(F.linear(x, up, bias)), down)


def gated_mlp(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def lora(x, w, down, up):
    return F.linear(x, w) + 2 * F.linear(F.linear(x, down), up)


CASES = {
    gelu_mlp: [(2, 12, 16), (40, 16), (40,), (16, 40)],
    gated_mlp: [(24, 16), (40, 16), (40, 16), (16, 40)],
    lora: [(24, 16), (32, 16), (8, 16), (32, 8)],
    torch.baddbmm: [(2, 1, 24), (2, 16, 8), (2, 8, 24)],
}


@needs_wgmma
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_a_training_step_calls_no_product_of_the_library(function):
    inputs, run = (
        [randn(*shape) for shape in CASES[function]],
        compiled(function, matmul="generated"),
    )
    assert_like_eager(function, inputs, run, rtol=0.05, atol=0.1)
    with aten_calls() as calls:
        run(*(x.requires_grad_() for x in inputs)).sum().backward()
    assert PRODUCTS.isdisjoint(calls)


@needs_wgmma
def test_a_convolution_of_one_pixel_in_channels_last_is_a_product():
    def function(x, w, bias):
        return F.conv2d(x, w, bias).relu()

    x = randn(2, 16, 5, 3).contiguous(memory_format=torch.channels_last)
    inputs, run = [x, randn(24, 16, 1, 1) / 2, randn(24)], compiled(function, matmul="generated")
    output = run(*inputs)
    torch.testing.assert_close(output, function(*inputs), rtol=0.03, atol=0.03)
    assert output.is_contiguous(memory_format=torch.channels_last)
    with aten_calls() as calls:
        run(*inputs)
    assert not calls.keys() & PRODUCTS


@needs_wgmma
@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_gradient_of_its_input_is_a_product_too(is_frozen):
    def function(x, w, bias):
        return F.conv2d(x.relu(), w, bias)

    x, dy = (integers(2, 5, 3, channels).movedim(-1, 1) for channels in (16, 24))
    inputs = [x, integers(24, 16).view(24, 16, 1, 1), integers(24)]
    wanted = [each.requires_grad_() for each in inputs[: 1 if is_frozen else 3]]
    run = compiled(function, matmul="generated")
    ours, theirs = (torch.autograd.grad(f(*inputs), wanted, dy) for f in (run, function))
    assert all(map(torch.equal, ours, theirs)) and ours[0].stride() == x.stride()
    with aten_calls() as calls:
        run(*inputs).backward(dy)
    assert PRODUCTS.isdisjoint(calls) and calls["convolution_backward"] == (not is_frozen)


@needs_wgmma
def test_a_dynamic_count_of_rows():
    run, weights = compiled(gated_mlp, dynamic=True, matmul="generated"), CASES[gated_mlp][1:]
    weights = [randn(*shape) for shape in weights]
    for rows in (19, 31, 70):
        x = randn(rows, 16)
        torch.testing.assert_close(run(x, *weights), gated_mlp(x, *weights), rtol=0.05, atol=0.1)


@needs_wgmma
def test_experts_call_no_grouped_product_of_the_library():
    def experts(x, up, down, ends):
        return F.grouped_mm(F.grouped_mm(x, up.mT, offs=ends).relu(), down.mT, offs=ends)

    ends = torch.tensor([8, 8, 24], dtype=torch.int32, device=DEVICE)
    inputs = [randn(24, 16), randn(3, 32, 16), randn(3, 16, 32), ends]
    run = compiled(experts, matmul="generated")
    assert_like_eager(experts, inputs, run, rtol=0.05, atol=0.1)
    with aten_calls() as calls:
        run(*(x.requires_grad_(x is not ends) for x in inputs)).float().square().sum().backward()
    assert "_grouped_mm" not in calls


def attention_inputs(x, gain, w, cos, sin):
    heads = F.linear(x * gain, w).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2)
    low, high = heads.chunk(2, -1)
    return heads * cos + torch.cat([-high, low], -1) * sin


@needs_wgmma
def test_a_prologue_behind_a_view_and_a_rotary_embedding_make_one_kernel():
    weights, run = [integers(24), integers(48, 24)], compiled(attention_inputs, matmul="generated")
    inputs = [integers(2, 20, 24), *weights, integers(20, 16), integers(20, 16)]
    expected = attention_inputs(*(x.float() for x in inputs))
    assert torch.equal(run(*inputs), expected.bfloat16())
    shapes = (8, 8192, 128), (128,), (128, 128), (8192, 64), (8192, 64)
    large = (randn(*shape, device="meta") for shape in shapes)
    (graph,) = fuser.report(attention_inputs, *large).graphs
    assert [region.kernels for region in graph.regions] == [("matmul",)]


@needs_wgmma
def test_a_log_sum_exp_never_stores_its_logits():
    def function(x, w, bias):
        return (F.linear(x, w).float() + bias).logsumexp(1)

    bias = torch.tensor([[0], [torch.inf], [-torch.inf], [torch.nan]] * 6, device=DEVICE)
    inputs = [integers(24, 16), integers(72, 16), bias]
    output = compiled(function, matmul="generated")(*inputs)
    torch.testing.assert_close(output, function(*inputs), equal_nan=True)
    large = (randn(*shape, device="meta") for shape in ((4096, 1024), (32768, 1024), (4096, 1)))
    (graph,) = fuser.report(function, *large).graphs
    assert graph.regions[0].kernels[0] == "matmul" and not graph.left_to_aten


def scaled_inputs(is_by_row):
    """Small integers and powers of two, which even a fast sum keeps exact."""
    factors = [integers(rows, 144, dtype=torch.float8_e4m3fn) for rows in (80, 48)]
    shapes = [(80, 1), (1, 48)] if is_by_row else [(), ()]
    scales = [2.0 ** torch.randint(-3, 0, shape, device=DEVICE) for shape in shapes]
    return [*factors, *scales, integers(1, 48)[0]]


def scaled_layer(x, w, a, b, bias, is_fast=True):
    return torch._scaled_mm(x, w.T, a, b, bias, None, torch.bfloat16, is_fast).relu()


@needs_wgmma
@pytest.mark.parametrize("is_fast", [False, True])
@pytest.mark.parametrize("is_by_row", slow_except([False, True], [True]))
def test_a_scaled_product_of_8_bit_floats(is_by_row, is_fast):
    x, w, a, b, bias, _ = inputs = [*scaled_inputs(is_by_row), is_fast]
    run = compiled(scaled_layer, matmul="generated")
    expected = (x.float() @ w.float().T * a * b + bias).relu().bfloat16()
    assert torch.equal(run(*inputs), expected)
    with aten_calls() as calls:
        run(*inputs)
    assert PRODUCTS.isdisjoint(calls)


def scaled_by_recipe(x, w, a, b, bias):
    kind = F.ScalingType.RowWise if a.ndim else F.ScalingType.TensorWise
    return F.scaled_mm(x, w.T, a, kind, b, kind, bias=bias).relu()


@needs_wgmma
@pytest.mark.parametrize("function, mixed", [(scaled_layer, 0), (scaled_by_recipe, 1)])
def test_one_factor_may_be_of_the_other_8_bit_float(function, mixed):
    if function is scaled_by_recipe and torch.__version__ < "2.13":
        pytest.skip("Dynamo cannot trace F.scaled_mm yet")
    inputs, run = scaled_inputs(is_by_row=bool(mixed)), compiled(function, matmul="generated")
    inputs[mixed] = inputs[mixed].to(torch.float8_e5m2)
    x, w, a, b, bias = inputs
    output = run(*inputs)
    assert torch.equal(output, (x.float() @ w.float().T * a * b + bias).relu().bfloat16())
    with aten_calls() as calls:
        run(*inputs)
    assert PRODUCTS.isdisjoint(calls)


@needs_wgmma
def test_an_8_bit_result_saturates():
    def function(x, w, scale):
        return torch._scaled_mm(x, w.T, scale, scale, out_dtype=torch.float8_e4m3fn)

    x, w, _ = inputs = [*scaled_inputs(False)[:2], torch.tensor(4.0, device=DEVICE)]
    wide, output = x.float() @ w.float().T * 16, compiled(function, matmul="generated")(*inputs)
    expected = function(*inputs) if DEVICE == "cuda" else wide.clamp(-448, 448).to(output.dtype)
    assert wide.abs().max() > 500 and torch.equal(output.float(), expected.float())


def test_a_scaled_product_is_summed_precisely_unless_it_asks_to_be_fast():
    shapes = (8192, 1024), (8192, 1024), (), (), (8192,)
    dtypes = *[torch.float8_e4m3fn] * 2, torch.float32, torch.float32, torch.bfloat16
    inputs = [torch.empty(s, dtype=dtype, device="meta") for s, dtype in zip(shapes, dtypes)]
    for is_fast in (False, True):
        (graph,) = fuser.report(scaled_layer, *inputs, is_fast).graphs
        (kernel,) = graph.explanation.kernels
        assert ("step_sums" in kernel.source) != is_fast and not graph.left_to_aten


@needs_wgmma
def test_float32_factors_are_rounded_to_tf32_only_while_torch_allows_it(restoring_precision):
    def function(x, w):
        return F.linear(x, w).relu()

    x, w = 1 + torch.rand(40, 40, device=DEVICE), torch.eye(40, device=DEVICE)
    run = compiled(function, matmul="generated")
    for precision in ("highest", "high", "highest"):
        torch.set_float32_matmul_precision(precision)
        error = (run(x, w) - x).abs().max()
        assert 2**-12 < error <= 2**-11 if precision == "high" else error == 0


@needs_wgmma
def test_the_gradients_of_a_tf32_product_are_generated(restoring_precision):
    torch.set_float32_matmul_precision("high")
    x, w, dy = (
        integers(*s, dtype=torch.float32).contiguous() for s in ((21, 16), (24, 16), (21, 24))
    )
    run, inputs = compiled(F.linear, matmul="generated"), (x.requires_grad_(), w.requires_grad_())
    dx, dw = torch.autograd.grad(run(*inputs), inputs, dy)
    assert torch.equal(dx, dy @ w) and torch.equal(dw, dy.T @ x)
    with aten_calls() as calls:
        run(*inputs).backward(dy)
    assert PRODUCTS.isdisjoint(calls)


def test_library_keeps_every_product():
    inputs, run = [randn(*shape) for shape in CASES[lora]], compiled(lora, matmul="library")
    run(*inputs)
    with aten_calls() as calls:
        run(*inputs)
    assert calls["mm"] == 3


def test_the_report_says_which_products_are_generated_and_why_not_the_others():
    shapes = (16384, 768), (3072, 768), (3072, 768), (768, 3072)
    (graph,) = fuser.report(gated_mlp, *(randn(*shape, device="meta") for shape in shapes)).graphs
    (region,) = graph.regions
    assert region.kernels == ("matmul",) and region.ops.count("aten.mm") == 2
    (kept,) = graph.left_to_aten
    assert (kept.count, kept.op) == (1, "aten.mm") and "by itself the library" in kept.reason


def test_a_bad_mode_is_refused():
    with pytest.raises(Exception, match="matmul must be one of"):
        compiled(torch.sin, matmul=True)(torch.ones(2))
