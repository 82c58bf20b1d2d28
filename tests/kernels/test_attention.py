"""Chains that come from `fd.ops`, and every shape of their tiles."""

import math
from dataclasses import replace

import pytest
import torch
from support import DEVICE, define, schedulers, slow_except
from support.attention import randn
from support.products import SMALL_HOPPER, integers, needs_wgmma, steps_of

from fuser import DataType
from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.text import parse_module
from fuser.passes.chains import schedule
from fuser.passes.chains.tiling import Shape, Tiling
from fuser.passes.pipeline import graph_passes, kernel_passes
from fuser.runtime.cache import plan_cache
from fuser.runtime.compile import segments
from fuser.runtime.compile.compiler import Options, run_passes
from fuser.runtime.program import Program
from fuser.runtime.reference import kernel_reference

pytestmark = needs_wgmma


def softmax(ops, x):
    terms = ops.exp(ops.sub(x, ops.max(x, [-1], keepdim=True)))
    return ops.div(terms, ops.sum(terms, [-1], keepdim=True))


def scores_of(ops, q, k):
    return ops.mul(ops.matmul(q, ops.permute(k, [0, 2, 1])), 0.125)


def with_bias(ops, q, k, v, bias):
    scores = ops.add(scores_of(ops, q, k), bias)
    return ops.matmul(ops.cast(softmax(ops, scores), DataType.BFloat16), v)


def windowed(ops, q, k, v):
    scores = scores_of(ops, q, k)
    rows, columns = (ops.iota(scores.size(dim), 0, 1, DataType.Int) for dim in (1, 2))
    gap = ops.sub(
        ops.broadcast(rows, [True, False, True]), ops.broadcast(columns, [True, True, False])
    )
    is_seen = ops.bitwise_and(ops.ge(gap, 0), ops.lt(gap, 70))
    weights = softmax(ops, ops.where(is_seen, scores, -math.inf))
    return ops.matmul(ops.cast(weights, DataType.BFloat16), v)


def assert_attends(actual, q, k, v, bias):
    expected = (q.double() @ k.double().mT * 0.125 + bias).softmax(-1) @ v.double()
    torch.testing.assert_close(actual.double(), expected, atol=0.012, rtol=0.008)


@pytest.fixture(params=["wgmma", "mma_sync"])
def instruction(request, monkeypatch):
    """An H100 also runs the kernels of other cards, so only their choice is changed."""
    monkeypatch.setattr(DeviceSpec, "has_wgmma", request.param == "wgmma")
    return request.param


def forget():
    segments.forget()
    plan_cache.forget()


@pytest.fixture
def no_caches(monkeypatch):
    """They would not notice a patch."""
    monkeypatch.setenv("FUSER_CACHE_MB", "0")
    forget()
    yield
    forget()


@pytest.mark.usefixtures("no_caches")
def test_a_definition_that_writes_attention_out_is_one_kernel(instruction):
    inputs = randn(1, 40, 24), randn(1, 72, 24), randn(1, 72, 16), randn(1, 40, 72)
    fd = define(with_bias, inputs, SMALL_HOPPER)
    assert_attends(*fd.execute(inputs), *inputs)
    (kernel,) = fd.explain(inputs).kernels
    assert kernel.scheduler == "attention" and instruction in kernel.source
    fd.validate(inputs)


@pytest.mark.slow
def test_sdpfa_with_a_bias_and_a_mask_is_one_kernel():
    def attend(ops, q, k, v, bias, mask):
        return ops.sdpfa_fwd(q, k, v, bias, mask, is_causal=True)[:2]

    mask = torch.rand(1, 1, 48, 48, device=DEVICE) < 0.7
    inputs = *(randn(1, 2, 48, 32) for _ in range(3)), randn(1, 2, 48, 48), mask
    fd, library = (define(attend, inputs, matmul=each) for each in ("auto", "library"))
    torch.testing.assert_close(fd.execute(inputs), library.execute(inputs), atol=0.02, rtol=0.02)
    assert schedulers(fd, inputs) == ["attention"]


SHAPES = Shape(2, 64, overlap=True), Shape(3, 128, overlap=True), Shape(2, 128, overlap=False)


@pytest.mark.usefixtures("no_caches")
@pytest.mark.parametrize("shape", slow_except(SHAPES, ()), ids=str)
def test_a_block_takes_several_tiles_of_any_shape(shape, monkeypatch):
    monkeypatch.setattr(schedule, "best_tiling", lambda problem: Tiling(problem, shape))
    inputs = [randn(1, 270, 16) for _ in range(3)]
    fd = define(windowed, inputs, replace(SMALL_HOPPER, sms=1))
    gap = torch.arange(270, device=DEVICE)[:, None] - torch.arange(270, device=DEVICE)
    assert_attends(*fd.execute(inputs), *inputs, ((gap >= 0) & (gap < 70)).log())


TOTAL = """
fusion.func @sum(%q: bf16[3, 70, 24], %k: bf16[3, 100, 24], %b: bf16[70, 100]) -> (f32[70, 100]) {
  %scores = fusion.scores %q, %k : f32[3, 70, 100]
  %wide = fusion.cast %b : f32[70, 100]
  %spread = fusion.broadcast %wide dims [1, 2] : f32[expanded 3, 70, 100]
  %biased = fusion.add %scores, %spread : f32[3, 70, 100]
  %terms = fusion.tanh %biased : f32[3, 70, 100]
  %total = fusion.sum %terms dims [0] : f32[70, 100]
  fusion.return %total
}
"""


def test_scores_are_added_up_over_a_batch_without_being_stored():
    q, k, bias = inputs = randn(3, 70, 24), randn(3, 100, 24), randn(70, 100)
    program = Program(
        parse_module(TOTAL), Options(device_spec=replace(SMALL_HOPPER, sms=1), verify_each=True)
    )
    expected = (q.float() @ k.float().mT + bias).tanh().sum(0)
    torch.testing.assert_close(*program(inputs), expected, atol=1e-4, rtol=1e-4)
    assert steps_of(program.last_plan) == ["attention"]


LISTED = """
fusion.func @listed(%x: bf16[128, 16], %mask: i1[128, 128], %count: i32[2], %partial: i32[2, 2], %full: i32[2, 2]) -> (bf16[128, 16]) {
  %scores = fusion.scores %x, %x : f32[128, 128]
  %is_seen = fusion.block_mask %mask, %count, %partial, %count, %full block [64, 64] : i1[128, 128]
  %zero = fusion.constant 0.0 : f32
  %weights = fusion.where %is_seen, %scores, %zero : f32[128, 128]
  %sum = fusion.chain %weights, %x : bf16[128, 16]
  fusion.return %sum
}
"""  # noqa: E501


def test_a_kernel_and_its_reference_take_only_the_listed_blocks():
    x, mask = integers(128, 16), torch.rand(128, 128, device=DEVICE) < 0.5
    lists = [0, 1], [[0, 1], [1, 0]], [[1, 0], [0, 1]]
    inputs = x, mask, *(torch.tensor(each, dtype=torch.int32, device=DEVICE) for each in lists)
    is_seen = mask.clone()
    is_seen[:64], is_seen[64:, :64] = False, True
    expected = ((x.float() @ x.float().T * is_seen) @ x.float()).bfloat16()
    program = Program(parse_module(LISTED), Options(device_spec=SMALL_HOPPER))
    module = program.specialize_call(inputs, x.device)
    module = run_passes(module, [*graph_passes(), *kernel_passes()], program.options)
    (estimate,) = kernel_reference.estimate(module, inputs, x.device)
    assert torch.equal(*program(inputs), expected)
    assert torch.equal(estimate.value.bfloat16(), expected)
