"""Gradients are eager's when an input or a result of forward is overwritten before backward."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from support.backend import compiled, fresh_dynamo  # noqa: F401
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fuser.frontend.torch_backend import overwrites

MODIFIED = "modified by an inplace operation"


def gradients(step, function, inputs):
    """`step` calls `function` and gives a loss. Only the first input needs a gradient."""
    x, *others = copy.deepcopy(inputs)
    step(function, x.requires_grad_(), *others).backward()
    return x.grad, others


def assert_same_gradients(step, function, inputs, **settings):
    expected = gradients(step, function, inputs)
    assert_close(gradients(step, compiled(function, **settings), inputs), expected)


def summed(function, *inputs):
    return function(*inputs).sum()


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(factor)
        return x * factor.cos()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos(), None


READERS = {
    "autograd function": lambda x, b: Scale.apply(x, b + 1),
    "flip": lambda x, b: x * b.flip(0),
    "chain": lambda x, b: (x + b).sin().cos(),
    "view": lambda x, b: x * (b[1:2] + 1),
    "cast": lambda x, b: x.double() * b.double(),
    "mask": lambda x, b: torch.where(b > 0, x, 0),
    "clone": lambda x, b: x * b.clone(),
    "checkpoint": lambda x, b: checkpoint(torch.mul, x.exp(), b + 1, use_reentrant=False),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("writer", ["forward", "after a break", "caller"])
def test_an_input_is_overwritten(reader, writer):
    def function(x, b):
        y = READERS[reader](x, b)
        if writer == "after a break":
            torch._dynamo.graph_break()
        if writer != "caller":
            b.neg_()
        return y

    def step(function, x, b):
        y = function(x, b)
        b.mul_(3)
        return y.sum()

    step = step if writer == "caller" else summed
    assert_same_gradients(step, function, [randn(4, 6), randn(4, 6)], fullgraph=False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_overwritten_input_with_gaps(dynamic):
    def step(function, x, memory):
        y = function(x, memory[:, ::2].t())
        memory.zero_()
        return y.sum()

    assert_same_gradients(step, READERS["chain"], [randn(3, 4), randn(4, 6)], dynamic=dynamic)


def test_forward_overwrites_an_input_that_needs_a_gradient():
    def function(x):
        y = (x + 1).sin()
        x.mul_(2)
        return y

    def step(function, x):
        y = function(h := x * 1)
        return (y * h).sum()

    assert_same_gradients(step, function, [randn(5)])


def test_the_new_value_of_an_input_is_used():
    assert_same_gradients(summed, lambda x, b: x * b.add_(1), [randn(5), randn(5)])


def saved_tensors(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*inputs)
    return saved


def test_a_codebook_is_read_and_updated_without_a_copy():
    def function(x, codebook, rows):
        loss = (x * codebook[rows]).square()
        codebook.mul_(0.9)
        return loss

    inputs = [randn(3, 8), randn(100, 8), torch.tensor([5, 70, 5], device=DEVICE)]
    assert_same_gradients(summed, function, inputs)
    saved = saved_tensors(compiled(function), inputs[0].requires_grad_(), *inputs[1:])
    assert max(x.numel() for x in saved) == 3 * 8


def with_head(head):
    def function(x, w):
        h = F.linear(x, w)
        return h, head(h).sum()

    return function


def scaling_the_result(function, *inputs):
    h, loss = function(*inputs)
    h.mul_(3)
    return loss


def softmax_head(h):
    return (h * 2).softmax(-1).square()


def test_a_result_is_overwritten():
    assert_same_gradients(
        scaling_the_result, with_head(softmax_head), [randn(2, 3, 4), randn(5, 4)]
    )


@pytest.mark.parametrize(
    "function",
    [with_head(torch.sin), lambda x, w: (h := x * 2, h.clamp(0).sum())],
    ids=["we save it", "we save a mask"],
)
def test_overwriting_a_result_that_eager_saves_raises(function):
    for run in function, compiled(function):
        with pytest.raises(RuntimeError, match=MODIFIED):
            gradients(scaling_the_result, run, [randn(2, 3, 4), randn(5, 4)])


def test_what_only_an_unused_result_saves_may_be_overwritten():
    def step(function, x):
        h, _, loss = function(x)
        h.mul_(3)
        return loss

    assert_same_gradients(step, lambda x: (h := x * 2, h.clamp(0), x.sin().sum()), [randn(9)])


def test_beyond_the_budget_only_forwards_own_updates_are_protected(monkeypatch):
    monkeypatch.setattr(overwrites, "_MIN_BUDGET_BYTES", 0)

    def updating(x, b):
        y = x * b.flip(0)
        b.add_(1)
        return y

    assert_same_gradients(summed, updating, [randn(5), randn(5)])
    run, inputs = compiled(with_head(softmax_head)), [randn(2, 3, 4), randn(5, 4)]
    with pytest.raises(RuntimeError, match=f"{MODIFIED}.*result 0.*out-of-place"):
        gradients(scaling_the_result, run, inputs)


def test_what_eager_saves_is_not_copied():
    x, b = randn(9).requires_grad_(), randn(9)
    saved = saved_tensors(compiled(lambda x, b: Scale.apply(x.sin(), b)), x, b)
    assert {each.data_ptr() for each in saved} == {x.data_ptr(), b.data_ptr()}


def test_a_models_biases_are_not_copied():
    layers = [layer for _ in range(20) for layer in (Bias(), nn.GELU())]
    model = nn.Sequential(*layers).to(DEVICE)
    biases = {bias.data_ptr() for bias in model.parameters()}
    saved = saved_tensors(compiled(model), randn(16, 8))
    assert {x.data_ptr() for x in saved if x.ndim == 1} == biases


class Bias(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return x + self.bias


def test_a_module_with_statistics_runs_twice_before_backward():
    model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4)).to(DEVICE)
    reference, x = copy.deepcopy(model), randn(2, 6, 4)
    for run in compiled(model, fullgraph=False), reference:
        (run(x[0]).sin() * run(x[1])).sum().backward()
    assert_close(
        *([p.grad for p in m.parameters()] for m in (model, reference)), atol=1e-4, rtol=1e-4
    )


def test_a_watched_result_is_freed():
    h, loss = compiled(lambda x: (h := x * 2, h.clamp(0).sum()))(randn(9).requires_grad_())
    memory = weakref.ref(h.untyped_storage())
    del h
    assert memory() is None
    loss.backward()
