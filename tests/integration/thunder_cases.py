"""Programs that Lightning Thunder compiles onto fuser. Each runs in a process of its own, since
`install()` has to come before the first import of Thunder or of a real nvFuser.

python thunder_cases.py CASE
"""

import copy
import sys
from functools import partial

import torch
import torch.nn.functional as F
from support import DEVICE, randn
from torch import nn

import fuser
import fuser.compat
from fuser.runtime.measure.profiler import record

BATCH, LENGTH, WIDTH, HEADS = 2, 16, 64, 2


class Block(nn.Module):
    """GPT-2's, with attention either spelled out or as one op."""

    def __init__(self, is_spelled_out):
        super().__init__()
        self.is_spelled_out = is_spelled_out
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).split(WIDTH, dim=-1)
        q, k, v = (part.view(BATCH, LENGTH, HEADS, -1).transpose(1, 2) for part in parts)
        if self.is_spelled_out:
            steps = torch.arange(LENGTH, device=x.device)
            scores = q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5
            mixed = scores.masked_fill(steps[:, None] < steps, float("-inf")).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class LanguageModel(nn.Module):
    """Llama's parts: an embedding, RMS norm, rotation by halves, a gate, and the loss."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(50, WIDTH), nn.RMSNorm(WIDTH, eps=1e-6)
        self.gate, self.head = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 50)

    def forward(self, tokens, targets):
        x = self.norm(self.embedding(tokens))
        angles = torch.arange(LENGTH, device=x.device).to(x.dtype)[:, None]
        low, high = x.chunk(2, dim=-1)
        x = x * angles.cos() + torch.cat([-high, low], dim=-1) * angles.sin()
        gate, value = self.gate(x).chunk(2, dim=-1)
        return F.cross_entropy(self.head(F.silu(gate) * value).flatten(0, 1), targets)


def compiled(function, **options):
    import thunder

    return thunder.jit(function, executors=[thunder.nvfuser_executor], **options)


def assert_ran_on_fuser(traces, calls):
    fusions = []
    for trace in traces:
        found = [bound for bound in trace.bound_symbols if bound.sym.is_fusion]
        assert found, f"Thunder made no fusion in {trace}"
        fusions += found
    for bound in fusions:
        assert isinstance(bound._call_ctx[bound.sym.name].last_used, fuser.FusionDefinition)
    assert len(calls) == len(fusions)
    assert any(kernel.scheduler != "library" for call in calls for kernel in call.kernels)


def step(model, inputs, weights):
    """The output, and the gradients of the inputs and the parameters."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    output = model(*inputs)
    leaves = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    return [output, *torch.autograd.grad(output, leaves, weights.to(output.dtype))]


def trains_like_eager(model, inputs, weights, **options):
    """Each result is as near to eager's in float64 as eager's own is, within a small factor."""
    import thunder

    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    exact = step(copy.deepcopy(model).double(), wide, weights)
    eager = step(model, inputs, weights)
    jitted = compiled(model, **options)
    # The profiler sees one thread, and autograd has another for each GPU.
    with torch.autograd.set_multithreading_enabled(False), record() as calls:
        results = step(jitted, inputs, weights)
    traces = thunder.last_traces(jitted)[-1], thunder.last_backward_traces(jitted)[-1]
    assert_ran_on_fuser(traces, calls)
    assert len(results) == len(eager)
    for result, theirs, truth in zip(results, eager, exact):
        assert (result.dtype, result.shape) == (theirs.dtype, theirs.shape)
        floor = torch.finfo(result.dtype).eps * truth.norm()
        assert (result - truth).norm() <= 3 * max((theirs - truth).norm(), floor), (result, theirs)


def block(dtype, is_spelled_out=True, **options):
    model = Block(is_spelled_out).to(DEVICE, dtype)
    x, weights = (randn(BATCH, LENGTH, WIDTH, dtype=dtype) for _ in range(2))
    trains_like_eager(model, [x], weights, **options)


def language_model():
    tokens = torch.randint(50, (BATCH, LENGTH), device=DEVICE)
    targets = tokens.flatten().roll(1)
    targets[::5] = -100
    trains_like_eager(LanguageModel().to(DEVICE), [tokens, targets], randn())


def dropout_uses_one_mask_in_both_directions():
    x = (randn(64, 256).abs() + 1).requires_grad_()
    before = fuser.stats().compiles
    y = compiled(lambda x: F.dropout(x, 0.25))(x)
    y.backward(torch.ones_like(y))
    assert fuser.stats().compiles > before
    assert abs((y == 0).float().mean() - 0.25) < 0.02
    torch.testing.assert_close(y, x * x.grad)


def update_in_place():
    def update(average, x):
        return average.mul_(0.9).add_(x, alpha=0.1).sum(0)

    average, x = randn(8, 33), randn(8, 33)
    expected_average, before = average.clone(), fuser.stats().compiles
    torch.testing.assert_close(compiled(update)(average, x), update(expected_average, x))
    torch.testing.assert_close(average, expected_average)
    assert fuser.stats().compiles > before


_PRODUCTS = {"nv_enable_linear": True, "nv_enable_matmul": True}
CASES = {
    "block_float32": partial(block, torch.float32),
    "block_bfloat16": partial(block, torch.bfloat16),
    "block_with_products": partial(block, torch.float32, **_PRODUCTS),
    "block_with_attention": partial(block, torch.bfloat16, False, nv_enable_sdpa=True, **_PRODUCTS),
    "language_model": language_model,
    "dropout": dropout_uses_one_mask_in_both_directions,
    "update_in_place": update_in_place,
}


if __name__ == "__main__":
    fuser.compat.install()
    torch.manual_seed(0)
    CASES[sys.argv[1]]()
