"""Backward saves a part of a residual stream, and frees what it saved early."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE
from support.backend import assert_like_eager, compiled, fresh_dynamo  # noqa: F401
from torch.fx.experimental.proxy_tensor import make_fx

from fuser.frontend.torch_backend.aten.weight_gradients import compute_weight_gradients_first

WIDTH = 8


def gated(x, weight, gate):
    for _ in range(2):
        x = x + gate * (F.layer_norm(x, [WIDTH]) * gate @ weight)
    return F.layer_norm(x, [WIDTH]).sum(0)


def under_autocast(x, weight, gate):
    for _ in range(2):
        x = x + F.layer_norm(x, [WIDTH], gate).half() @ weight.half()
    return F.layer_norm(x, [WIDTH]).sum(0)


def plain(x, weight, gate):
    for _ in range(2):
        x = x + F.layer_norm(x, [WIDTH], gate) @ weight
    return F.layer_norm(x, [WIDTH]).sum(0)


@pytest.mark.parametrize(
    ("function", "streams", "tolerance"),
    [(gated, 6, 1e-4), (under_autocast, 3.5, 2e-2), (plain, 5, 1e-4)],
)
def test_every_second_residual_is_computed_again_where_that_saves_memory(
    function, streams, tolerance
):
    """Each block saves the input of its product and, with a gate, the result too."""
    inputs = [torch.randn(shape, device=DEVICE) for shape in ((32, WIDTH), (WIDTH, WIDTH), WIDTH)]
    assert_like_eager(function, inputs, run := compiled(function), atol=tolerance, rtol=tolerance)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        run(*(x.requires_grad_() for x in inputs))
    assert (
        sum(x.nbytes for x in saved if x.numel() == inputs[0].numel()) == streams * inputs[0].nbytes
    )


def test_the_gradient_of_a_weight_comes_before_that_of_the_input():
    def step(x, weight, grad):
        return torch.autograd.grad(F.linear(x, weight, weight[:, 0]), (x, weight), grad)

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((6, 4), (5, 4), (6, 5))]
    module = make_fx(step, tracing_mode="fake")(*inputs)
    compute_weight_gradients_first(module.graph)
    module.graph.lint()
    products = module.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    assert [node.meta["val"].shape for node in products] == [(5, 4), (6, 4)]
