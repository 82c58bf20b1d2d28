"""A bias and a norm fuse with their neighbours in both directions, and save little."""

import copy

import pytest
import torch
from support import DEVICE
from support.backend import assert_like_eager, compiled, fresh_dynamo  # noqa: F401
from torch import nn

import fuser
from fuser.frontend.torch_backend import aten  # noqa: F401  (it defines the ops that normalize)


def assert_trains_like_eager(model, x, dynamic=False):
    model, results = model.to(DEVICE), []
    for each in (compiled(ours := copy.deepcopy(model), dynamic), model):
        y = each(leaf := x.clone().requires_grad_())
        y.backward(torch.linspace(-1, 2, y.numel(), device=DEVICE).view(y.shape))
        owner = model if each is model else ours
        results.append([y, leaf.grad, *(p.grad for p in owner.parameters()), *owner.buffers()])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    assert results[0][0].stride() == results[1][0].stride()


def saved_images(model, x):
    """How many tensors as large as `x` backward gets, apart from `x` and the result."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = compiled(model.to(DEVICE))(x)
    return len(
        {t.data_ptr() for t in saved if t.numel() >= x.numel()} - {x.data_ptr(), y.data_ptr()}
    )


@pytest.mark.parametrize(
    ("layer", "shape", "dynamic"),
    [
        (lambda: nn.Conv2d(4, 6, 3), (2, 4, 7, 7), False),
        (lambda: nn.Conv2d(4, 4, 5, groups=4), (2, 4, 7, 7), False),
        (lambda: nn.ConvTranspose1d(4, 6, 3, stride=2), (3, 4, 9), True),
    ],
)
def test_a_bias_and_its_gradient_fuse(layer, shape, dynamic):
    model, x = nn.Sequential(layer(), nn.Tanh()), torch.randn(shape, device=DEVICE)
    assert_trains_like_eager(model, x, dynamic)
    forward, backward = fuser.report(model, x).graphs
    assert {"aten.add", "aten.tanh"} <= {op for region in forward.regions for op in region.ops}
    assert "aten.sum" in {op for region in backward.regions for op in region.ops}


NORMS = {
    "batch": lambda: nn.BatchNorm2d(4),
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm2d(4),
    "frozen": lambda: nn.BatchNorm2d(4).eval(),
}


@pytest.mark.parametrize(
    ("norm", "activation", "dynamic"),
    [
        ("batch", nn.ReLU, False),
        ("batch", nn.SiLU, True),
        ("group", nn.ReLU, True),
        ("instance", nn.SiLU, False),
        ("frozen", nn.ReLU, False),
    ],
)
def test_a_norm_before_an_activation_trains_like_eager(norm, activation, dynamic):
    model = nn.Sequential(NORMS[norm](), activation(), nn.Conv2d(4, 4, 3, bias=False))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    x = torch.randn(3, 4, 6, 6, device=DEVICE).contiguous(memory_format=torch.channels_last)
    assert_trains_like_eager(model, x, dynamic)


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_the_result_of_a_norm_is_not_saved(norm):
    x = torch.randn(3, 4, 6, 6, device=DEVICE, requires_grad=True)
    assert saved_images(nn.Sequential(NORMS[norm](), nn.SiLU()), x) == 0


class Modulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.scale = nn.LayerNorm(6), nn.Parameter(torch.randn(3, 1, 1, 6))

    def forward(self, x):
        return self.norm(x) * (1 + self.scale)


def test_the_result_of_a_modulated_layer_norm_is_not_saved():
    x = torch.randn(3, 4, 6, 6, device=DEVICE)
    assert_trains_like_eager(Modulated(), x.mT)
    assert saved_images(Modulated(), x.requires_grad_()) == 0


@pytest.mark.parametrize(
    ("name", "statistics", "weights"),
    [("channels", (4,), 4), ("channels", (3, 2), 4), ("rows", (3, 4, 1), 5)],
)
def test_the_ops_that_normalize_also_run_in_torch(name, statistics, weights):
    op = getattr(torch.ops.fuser, f"normalize_{name}")
    shapes = (3, 4, 5), statistics, statistics, (weights,), (weights,)
    operands = [torch.randn(shape, device=DEVICE) for shape in shapes]
    torch.testing.assert_close(compiled(lambda *args: op(*args))(*operands), op(*operands))


def modulated(x, shift, scale, bias):
    return torch.layer_norm(x + bias, x.shape[-1:]) * (1 + scale) + shift


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_norm_that_each_sample_modulates(dynamic):
    shapes = (3, 37, 24), (3, 1, 24), (3, 1, 24), (24,)
    inputs = [torch.randn(shape, device=DEVICE) for shape in shapes]
    assert_like_eager(modulated, inputs, compiled(modulated, dynamic))


def test_the_gradient_of_a_modulated_norm_reads_its_operands_once():
    shapes = (32, 256, 1024), (32, 1, 1024), (32, 1, 1024), (1024,)
    inputs = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    _, backward = fuser.report(modulated, *inputs).graphs
    assert sum(each.fused_bytes for each in backward.regions) < 3.5 * inputs[0].nbytes
