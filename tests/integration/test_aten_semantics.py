"""What OpInfo's samples do not show of torch's semantics, checked on traced functions."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from aten_opinfo import LeftToAten, compile_graph, tensors_in, trace
from support import DEVICE, needs_gpu, randn, schedulers
from torch.utils.checkpoint import checkpoint

from fuser.frontend.torch_backend import backend
from fuser.frontend.torch_backend.aten.rules import RULES, Rule

NAN, INF = math.nan, math.inf
OPTIONS = {"simulate": DEVICE == "cpu", "strict": True}


class Fused:
    """All of `function` as one definition. Raises `LeftToAten` if a node has an objection."""

    def __init__(self, function, *examples, is_dynamic=False):
        self.module = trace(lambda *xs: tensors_in(function(*xs)), examples, is_dynamic)
        self.definition, self._inputs, _ = compile_graph(self.module)

    def inputs(self, *tensors):
        eager = torch.fx.Interpreter(self.module, garbage_collect_values=False)
        eager.run(*tensors)
        return [eager.env[node] for node in self._inputs]

    def __call__(self, *tensors):
        return self.definition.execute(self.inputs(*tensors), device=DEVICE)


def assert_as_in_torch(function, *tensors, is_dynamic=False, **tolerances):
    actual = Fused(function, *tensors, is_dynamic=is_dynamic)(*tensors)
    expected = tensors_in(function(*tensors))
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    return actual, expected


def assert_equal_to_torch(function, *tensors):
    for ours, theirs in zip(*assert_as_in_torch(function, *tensors, rtol=0, atol=0)):
        if ours.is_floating_point():
            assert torch.equal(ours.nan_to_num().signbit(), theirs.nan_to_num().signbit())


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def compiled(function, **settings):
    torch._dynamo.reset()
    return torch.compile(function, backend=backend, options=OPTIONS, fullgraph=True, **settings)


MIXES = [
    (torch.int64, torch.float16),
    (torch.bfloat16, torch.float16),
    (torch.uint8, torch.int8),
    (torch.bool, torch.int32),
    (torch.float32, torch.float64),
    (torch.int32, torch.int64),
]


@pytest.mark.parametrize(("first", "second"), MIXES, ids=str)
def test_promotion(first, second):
    def function(a, b):
        pairs = (a, b), (a, b[1]), (a[1], b), (a[1], b[1]), (a, 3), (b, 2.5), (b, True)
        ops = torch.add, torch.mul, torch.div, torch.lt, torch.eq
        return [op(*pair) for pair in pairs for op in ops], torch.where(a > 0, a, b), a.sum()

    a, b = tensor([0, 3, 200, 1]).to(first), tensor([-7, 3, 100, 1]).to(second)
    assert_as_in_torch(function, a, b)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_scalar_is_rounded_in_a_comparison_and_not_in_a_product(dtype):
    x = tensor([0.1, 0.3, 1e-3], dtype)
    assert_equal_to_torch(lambda x: (x == 0.1, x >= 0.3, x * 1e5, x * 0.1), x)


def test_values_are_rounded_before_they_are_compared_or_truncated():
    x = torch.linspace(0, 40, 500, device=DEVICE).bfloat16()
    assert_equal_to_torch(
        lambda x: ((x * 1.1).floor(), (x * 0.7).long(), x * 3 == x + x * 2, (x + 4000).argmax()),
        x,
    )


def test_rounding_of_intermediates():
    x = tensor([1.0], torch.bfloat16)
    tiny = 2.0**-10

    def result(function):
        return Fused(function, x)(x)[0].item()

    assert result(lambda x: (x + tiny) - 1) == tiny
    assert result(lambda x: (x.float() + tiny).bfloat16() - 1) == 0
    assert result(lambda x: (x + tiny).float() - 1) == 0
    assert result(lambda x: x + tiny > x.float()) == 0
    assert result(lambda x: ((y := x + tiny) - 1, y)) == 0
    assert result(lambda x: ((y := x + tiny) - 1) + y * 0) == 0


def test_special_values():
    values = tensor([NAN, INF, -INF, 0.0, -0.0, 1.5, -2.0, 7.0])

    def function(a, b):
        ops = torch.maximum, torch.fmin, torch.floor_divide, torch.copysign, torch.hypot
        ends = a.clamp(-1, 1), a.relu(), a.clamp(min=b), F.threshold(a, 0.5, 3), a.nan_to_num()
        return [op(a, b) for op in ops], a.remainder(b), a.div(b, rounding_mode="trunc"), ends

    assert_as_in_torch(function, values[:, None], values)
    assert_equal_to_torch(lambda a, b: (a.copysign(b), a // b), values[1:, None], values[1:])


def test_reductions_find_the_first_extreme_or_nan():
    x = tensor([[1, NAN, 3, NAN], [2, 5, 5, 2], [-INF] * 4, [INF, 0, INF, -INF]])
    assert_as_in_torch(lambda x: (x.argmax(1), x.argmin(), x.max(1), x.min(0), x.softmax(1)), x)


def test_reductions_of_nothing():
    def function(x):
        return x.sum(0), x.mean(0), x.prod(0), x.var(0), x.any(0), x.all(0), x.amax(1), x.norm()

    assert_as_in_torch(function, randn(0, 3))


def test_integer_division_follows_the_signs():
    a, b = tensor([-7, -6, 0, 6, 7])[:, None], tensor([-3, -1, 2, 7])
    assert_equal_to_torch(
        lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), 2**a, a**2), a, b
    )


def test_results_have_torchs_strides():
    def function(x, y):
        images = x.contiguous(memory_format=torch.channels_last)
        return images, images.relu(), y.T * 2, y.T.clone(), torch.zeros_like(y.T), y[::2].exp()

    for ours, theirs in zip(*assert_as_in_torch(function, randn(2, 3, 4, 5), randn(6, 7))):
        assert ours.stride() == theirs.stride()


def test_results_have_memory_of_their_own():
    x = randn(4, 1)
    results = Fused(lambda x: (x * 1, x.clone(), x.sum(1), x**1, x + 1, x + 1), x)(x)
    assert len({each.data_ptr() for each in (x, *results)}) == 7


def test_an_input_may_have_other_strides_than_its_example():
    x = randn(4, 5).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.T.contiguous(), lambda t: t.T):
        y = compiled(torch.sin)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), (x.cos(),))


def test_negative_indices_count_from_the_end():
    def function(x, i, j):
        return x[i], x[:, i, j], x[i, :, j], x[i[:, None], j], x.take(i), x[-1, -3:] * 2

    assert_equal_to_torch(function, randn(3, 4, 5), tensor([-3, 2, -1]), tensor([0, -4, 3]))


OUT_OF_RANGE = {
    "past the end": "x[i + 3]",
    "before the start": "x[i - 4]",
    "into the next row": "x[i, i + 4]",
    "into the previous row": "x[i + 1, i - 5]",
    "negative in an embedding": "torch.nn.functional.embedding(i - 1, x)",
    "negative in a gather": "x.gather(1, i[None] - 1)",
    "a class that does not exist": "torch.nn.functional.cross_entropy(x[:1], i + 4)",
}


@pytest.mark.skipif(DEVICE == "cuda", reason="a device-side assertion ends the CUDA context")
@pytest.mark.parametrize("code", OUT_OF_RANGE.values(), ids=OUT_OF_RANGE)
def test_an_index_out_of_range_is_an_error(code):
    x, i = randn(3, 4), tensor([0])
    definition = Fused(eval(f"lambda x, i: {code}"), x, i).definition
    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        definition.execute([x, i])


@needs_gpu
def test_an_index_out_of_range_is_an_assertion_on_a_gpu():
    script = (
        "import torch; from fuser.frontend.torch_backend import backend\n"
        "f = torch.compile(lambda x, i: x[i, i + 4] * 2, backend=backend)\n"
        "f(torch.ones(3, 4).cuda(), torch.tensor([0]).cuda()).item()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode and "device-side assert" in result.stderr


@needs_gpu
def test_a_cpu_scalar_tensor_is_passed_by_value():
    assert_as_in_torch(lambda x, s: (x * s, x > s, s - x), randn(5), torch.tensor(0.25))


def test_dynamic_sizes_share_one_definition_and_one_plan():
    def function(x):
        rows, columns = x.shape
        ramp = torch.arange(rows * columns, device=DEVICE).view(rows, columns) / columns
        return F.pad(x[1:, : columns // 2], (1, 2)).flip(0) * 2, (x + ramp).mean(1), x[-1] + rows

    fused = Fused(function, randn(6, 22), is_dynamic=True)
    for shape in (6, 22), (9, 26), (2, 7):
        torch.testing.assert_close(fused(x := randn(*shape)), list(function(x)))
    fused(randn(9, 26))
    plan = fused.definition._program().last_plan
    fused(randn(11, 26))
    assert fused.definition._program().last_plan is plan


def test_a_kernel_gets_a_size_that_its_operand_has_only_in_a_product():
    def function(x):
        return x.flatten().i0().sin()[: x.shape[0]].cos()

    run = compiled(function, dynamic=True)
    for x in randn(3, 4), randn(6, 2):
        torch.testing.assert_close(run(x), function(x))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.median(), "no translation for this op"),
        (lambda x: x.new_ones(100_000).sort()[0], "it keeps more than 4096 of a row"),
        (lambda x: x.to(torch.uint16), "torch.uint16 is not supported"),
        (lambda x: x.to(torch.complex64).var(), "no translation for complex numbers"),
        (lambda x: x.to("meta"), "it copies between devices"),
        (lambda x: x.half().nextafter(x.half()), "narrower than 32 bits"),
        (lambda x: x[2:].slice_scatter(x[:3]).as_strided([2], [1], 0), "as_strided reads"),
        (lambda x: x.as_strided_scatter(x[:2], [2], [2]), "these strides"),
        (lambda x: x[:: x.shape[0] - 2] * 2, "step is symbolic"),
    ],
)
def test_objections_say_why(function, reason):
    with pytest.raises(LeftToAten, match=reason):
        Fused(function, randn(5), is_dynamic=True)


def test_numbers_that_are_known_only_at_run_time():
    def function(x, n, scale):
        filled = torch.full([x.shape[0]], n, device=DEVICE).masked_fill(x[:, 0] > scale, n * 2)
        views = x[n:] * scale, x[:, n] + n, x.triu(n), x.roll(n, 1), x.clamp(max=n)
        return filled, views, torch.arange(n, 9, device=DEVICE) // 2, x.add(x, alpha=n) < n

    x, run = randn(6, 7), compiled(function, dynamic=True)
    for n, scale in (2, 0.5), (3, -1.5), (-2, 0.25):
        torch.testing.assert_close(run(x, n, scale), function(x, n, scale))


def test_a_fault_in_a_rule_is_a_failure_of_its_region(monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.erfinv.default, Rule(lambda out, x: 1 / 0, False))
    x = randn(3, 11).tanh()
    with pytest.raises(Exception, match="division by zero"):
        compiled(torch.erfinv)(x)


def test_layer_norm_backward_reads_its_inputs_once():
    def backward(grad, x, mean, rstd, weight):
        args = grad, x, [512], mean, rstd, weight, weight, [True] * 3
        return torch.ops.aten.native_layer_norm_backward(*args)

    tensors = randn(2048, 512), randn(2048, 512), randn(2048, 1), randn(2048, 1), randn(512)
    assert schedulers(Fused(backward, *tensors).definition, tensors)[0] == "inner_outer"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cross_entropy_backward_is_pointwise(dtype):
    def backward(grad, y, target):
        args = grad, y, target, None, 0, 2, grad.new_ones(())
        hot = torch.ops.aten.nll_loss_backward(*args)
        return torch._log_softmax_backward_data(hot, y, 1, y.dtype)

    tensors = randn(4, dtype=dtype), randn(4, 50, dtype=dtype).log_softmax(1), tensor([0, 2, 49, 7])
    assert_as_in_torch(backward, *tensors)
    assert schedulers(Fused(backward, *tensors).definition, tensors) == ["pointwise"]


def test_weighted_loss_of_one_row():
    def function(x):
        return F.cross_entropy(x, target, weight)

    x, target, weight = randn(5).requires_grad_(), tensor(3), randn(5).exp()
    gradients = [torch.autograd.grad(f(x), x) for f in (compiled(function), function)]
    torch.testing.assert_close(*gradients)


def test_a_one_hot_row_without_a_hit_sums_to_zero():
    def function(target, value):
        hits = torch.arange(5, device=DEVICE) == target[:, None]
        return torch.where(hits, value[:, None], 0).sum(1)

    assert_equal_to_torch(function, tensor([-1, 0, 4, 5, 2]), tensor([NAN, INF, 3, 1, -0.0]))


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (torch.rand_like, 0.5, 12**-0.5),
        (lambda x: torch.rand(x.shape, dtype=torch.float64, device=DEVICE), 0.5, 12**-0.5),
        (lambda x: torch.rand_like(x, dtype=torch.bfloat16).float(), 0.5, 12**-0.5),
        (torch.randn_like, 0, 1),
        (lambda x: x.clone().normal_(3, 2), 3, 2),
        (lambda x: x.clone().uniform_(-1, 5), 2, 3**0.5),
        (lambda x: torch.bernoulli(x * 0.2), 0.2, 0.4),
        (lambda x: F.dropout(x, 0.2), 1, 0.5),
    ],
)
def test_distributions(draw, mean, deviation):
    x = torch.ones(200, 200, device=DEVICE)
    first, second = compiled(lambda x: (draw(x), draw(x)))(x)
    assert first.mean().item() == pytest.approx(mean, abs=5 * deviation / 200)
    assert first.std().item() == pytest.approx(deviation, rel=0.03)
    assert torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1].abs() < 5 / 200


def test_random_numbers_follow_the_seed():
    function, x = compiled(lambda x: F.dropout(x, 0.5)), randn(64)
    torch.manual_seed(5)
    first, second = function(x), function(x)
    torch.manual_seed(5)
    assert torch.equal(function(x), first) and not torch.equal(first, second)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_has_one_mask_in_both_passes(is_checkpointed):
    def block(x):
        return F.dropout(F.dropout(x, 0.3).T, 0.3).T

    function = (lambda x: checkpoint(block, x, use_reentrant=False)) if is_checkpointed else block
    x = torch.ones(16, 24, device=DEVICE, requires_grad=True)
    y = compiled(function)(x)
    y.sum().backward()
    assert 0.3 < y.count_nonzero() / y.numel() < 0.7
    torch.testing.assert_close(x.grad, y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_gradient_of_a_maximum_finds_it_again(dtype):
    def function(a, b, c):
        return ((a * b).tanh() * c + a).amax(1)

    tensors = [randn(64, 16, dtype=dtype).requires_grad_() for _ in range(3)]
    compiled(function)(*tensors).sum().backward()
    assert all(x.grad.isfinite().all() for x in tensors) and tensors[2].grad.any(1).all()
