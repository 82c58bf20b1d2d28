"""Attention in the ways that people write it, and a check against float64."""

import math
import re
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.nn.attention import flex_attention

from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.frontend.torch_backend.aten_compiler import AtenCompiler
from support import DEVICE
from support.backend import compiled

LIBRARY = r"mm\b|attention|fuser\.(attend|scores|chain|block_mask)"


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def places(q, k):
    """Those of the queries as a column, and those of the keys as a row."""
    rows, columns = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
    return rows[:, None], columns


def weighted(scores, v):
    wide = torch.promote_types(scores.dtype, torch.float32)
    return scores.to(wide).softmax(-1).to(v.dtype) @ v


def causal(q, k, v):
    query, key = places(q, k)
    return weighted((q @ k.mT * q.shape[-1] ** -0.5).masked_fill(query < key, -math.inf), v)


@contextmanager
def flex_anywhere():
    """torch refuses the gradient of `flex_attention` on the CPU only for Inductor's sake."""
    with (
        patch.object(flex_attention, "_validate_device", lambda *_: None),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        yield


def step(function, inputs):
    """The results, and the gradients of a fixed mix of them."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(0)
    grads = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in results]
    return [*results, *torch.autograd.grad(results, [x for x in inputs if x.requires_grad], grads)]


def assert_as_precise_as_eager(actual, function, inputs):
    """The mean error is at most twice eager's. The worst may be one more rounding off, which is
    chance in a small tensor."""
    exact = step(function, [x.double() if x.is_floating_point() else x for x in inputs])
    for ours, eager, truth in zip(actual, step(function, inputs), exact, strict=True):
        assert ours.dtype is eager.dtype and ours.isfinite().all()
        error, allowed = (ours - truth).abs(), 2 * (eager - truth).abs()
        rounding = torch.finfo(inputs[0].dtype).eps * truth.abs()
        assert error.mean() <= max(allowed.mean(), rounding.mean())
        assert error.max() <= allowed.max() + rounding.max()


@contextmanager
def expecting_chains():
    """Each graph that is compiled in the block has chains, and leaves no product to torch."""
    left, make_runner = [], AtenCompiler.make_runner

    def spy(compiler, module, translated, *args):
        names = {op.name for op in translated.module.walk()}
        assert names & {"fusion.attend", "fusion.chain"}
        calls = (op for op in translated.module.walk() if isinstance(op, OpaqueOp))
        left.append([op.operator.data for op in calls if re.search(LIBRARY, op.operator.data)])
        return make_runner(compiler, module, translated, *args)

    with patch.object(AtenCompiler, "make_runner", spy):
        yield
    assert left and not any(left), left


def assert_fused_and_precise(function, inputs, **options):
    run = compiled(function, **options)
    with expecting_chains():
        actual = step(run, inputs)
    assert_as_precise_as_eager(actual, function, inputs)
    return run, actual
