"""Products with few rows, which read each weight once, into registers."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, TOY_DEVICE, checked, define, randn, schedulers

import fuser
from fuser import DataType
from fuser.runtime.compile.nvrtc import compile_source
from fuser.runtime.simulator import record_traffic

BF16, F32 = DataType.BFloat16, DataType.Float
on_simulator = pytest.mark.skipif(DEVICE != "cpu", reason="only the simulator counts bytes")


def integers(*shape, dtype=torch.bfloat16, high=3):
    """Their sums are exact in any order."""
    return torch.randint(-high, high + 1, shape, device=DEVICE).to(dtype)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def static(function, inputs, device_spec=None):
    with fuser.FusionDefinition() as fd:
        handles = [fd.from_pytorch(each, static_sizes=True) for each in inputs]
        fd.add_output(function(fd.ops, *handles))
    return checked(fd, device_spec)


def kinds(fd, inputs):
    return {step.kind for step in fd.explain(inputs).steps}


def linear(ops, x, w):
    return ops.linear(x, w)


def int8_linear(ops, x, w):
    return ops.linear(x, ops.cast(w, BF16))


def int4_linear(ops, x, packed, scales):
    rows, groups = scales.shape()
    halves = ops.bitwise_and(packed, 15), ops.bitwise_right_shift(packed, 4)
    pairs = ops.cat([ops.broadcast(half, [False, False, True]) for half in halves], 2)
    levels = ops.sub(ops.cast(ops.reshape(pairs, [rows, groups, -1]), F32), 8)
    weights = ops.mul(levels, ops.broadcast(scales, [False, False, True]))
    return ops.linear(x, ops.reshape(ops.cast(weights, BF16), [rows, -1]))


def gated_block(ops, x, gain, gate, up, down):
    wide = ops.cast(x, F32)
    squares = ops.sum(ops.mul(wide, wide), [1], keepdim=True)
    normed = ops.mul(ops.mul(wide, ops.rsqrt(squares)), ops.broadcast(gain, [True, False]))
    normed = ops.cast(normed, x.dtype())
    hidden = ops.mul(ops.silu(ops.linear(normed, gate)), ops.linear(normed, up))
    return ops.add(x, ops.linear(ops.cast(hidden, x.dtype()), down))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "m, n, k", [(1, 64, 256), (2, 37, 528), (3, 50, 131), (4, 2, 9008), (5, 1001, 6), (6, 24, 64)]
)
@pytest.mark.sweep
def test_sizes_and_layouts(m, n, k, is_transposed, dtype):
    w = integers(k, n, dtype=dtype).T if is_transposed else integers(n, k, dtype=dtype)
    inputs = [integers(m, k, dtype=dtype), w, integers(n, dtype=dtype)]
    fd = define(lambda ops, x, w, bias: ops.linear(x, w, bias), inputs, TOY_DEVICE)
    is_streamed = dtype is torch.float32 or m == 1 or (k >= 256 and not is_transposed)
    assert kinds(fd, inputs) == {"kernel" if is_streamed else "library"}
    if is_streamed:  # cuBLAS may round its partial sums
        expected = F.linear(*(each.double() for each in inputs)).to(dtype)
        torch.testing.assert_close(fd.execute(inputs)[0], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "m, n, k, dtype, is_transposed",
    [
        (16, 64, 512, torch.bfloat16, False),
        (27, 24, 272, torch.bfloat16, False),
        (9, 21, 777, torch.bfloat16, False),
        (2, 9, 2052, torch.bfloat16, False),
        (1, 40, 272, torch.int8, False),
        (33, 150, 320, torch.int8, False),
        (1, 48, 300, torch.int8, True),
        (20, 35, 257, torch.int8, True),
    ],
)
@pytest.mark.sweep
def test_on_tensor_cores(m, n, k, dtype, is_transposed):
    w = integers(k, n, dtype=dtype).T if is_transposed else integers(n, k, dtype=dtype)
    inputs = x, _ = [integers(m, k), w]
    fd = define(int8_linear if dtype is torch.int8 else linear, inputs, TOY_DEVICE)
    assert torch.equal(fd.execute(inputs)[0], F.linear(x.double(), w.double()).bfloat16())
    assert "sched.mma" in fd.explain(inputs).kernels[0].schedule


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("is_written", [False, True])
def test_only_weights_that_nothing_writes_are_loaded_before_the_wait(rows, is_written):
    inputs = x, first, second = [integers(*shape) for shape in [(rows, 272), (528, 272), (24, 528)]]
    hidden = F.linear(x.double(), first.double()).sign()
    expected = F.linear(hidden, second.double()).bfloat16()
    with fuser.FusionDefinition() as fd:
        handles = [fd.from_pytorch(each) for each in inputs]
        hidden = fd.ops.cast(fd.ops.sign(fd.ops.linear(*handles[:2])), BF16)
        fd.add_output(fd.ops.linear(hidden, handles[2]))
        if is_written:
            fd.add_output(fd.ops.cast(fd.ops.neg(handles[2]), BF16), handles[2])
    kernels = checked(fd, TOY_DEVICE).explain(inputs).kernels
    is_early = [bool(re.search("sched.preload .* early", each.schedule)) for each in kernels]
    assert sum(is_early) == (0 if is_written else 1) and not is_early[0]
    assert "releasing" not in kernels[0].schedule
    assert torch.equal(fd.execute(inputs)[0], expected)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_gated_block_with_its_norm(rows):
    inputs = [randn(rows, 136), randn(136), randn(50, 136), randn(50, 136), randn(136, 50)]
    x, gain, gate, up, down = inputs
    normed = F.normalize(x) * gain
    expected = x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)
    fd = define(gated_block, inputs, TOY_DEVICE)
    torch.testing.assert_close(fd.execute(inputs)[0], expected, rtol=1e-5, atol=1e-4)
    assert len(schedulers(fd, inputs)) == (2 if rows == 1 else 3)


@on_simulator
@pytest.mark.parametrize("rows", [1, 7])
def test_int8_weights_are_read_once_and_never_stored(rows):
    inputs = x, w = [integers(rows, 512), integers(32, 512, dtype=torch.int8, high=127)]
    fd = define(int8_linear, inputs, TOY_DEVICE)
    with record_traffic() as traffic:
        (y,) = fd.execute(inputs)
    assert torch.equal(y, F.linear(x.double(), w.double()).bfloat16())
    assert traffic.stored.total() == y.nbytes
    assert [size for (name, _), size in traffic.loaded.items() if name == "in1"] == [w.nbytes]


@pytest.mark.parametrize("rows", [1, 2])
def test_packed_int4_weights_with_group_scales(rows):
    packed = torch.randint(256, (24, 192), device=DEVICE).to(torch.uint8)
    inputs = x, _, scales = [integers(rows, 384), packed, integers(24, 6)]
    levels = torch.stack([packed & 15, packed >> 4], -1).view(24, 6, -1).double() - 8
    expected = F.linear(x.double(), (levels * scales[..., None]).flatten(1)).bfloat16()
    for fd in define(int4_linear, inputs, TOY_DEVICE), static(int4_linear, inputs, TOY_DEVICE):
        assert torch.equal(fd.execute(inputs)[0], expected)
        assert schedulers(fd, inputs) == ["inner_reduction"]


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_float8_weight_is_decoded_exactly(stored, dtype):
    def scaled_linear(ops, x, w, scales):
        weights = ops.mul(ops.cast(w, F32), ops.broadcast(scales, [False, True]))
        return ops.linear(x, ops.cast(weights, x.dtype()))

    codes = torch.arange(256, device=DEVICE).to(torch.uint8).diag().view(stored)
    inputs = x, _, scales = [integers(2, 256, dtype=dtype), codes, randn(256, dtype=dtype) / 8]
    fd = define(scaled_linear, inputs, TOY_DEVICE)
    expected = x * (codes.to(dtype).diagonal() * scales)
    torch.testing.assert_close(fd.execute(inputs)[0], expected, rtol=0, atol=0, equal_nan=True)
    assert "widen_pair<" in fd.explain(inputs).kernels[0].source


def test_one_plan_serves_no_more_rows_than_it_streams():
    w = integers(40, 256)
    fd = define(linear, [integers(2, 256), w], TOY_DEVICE)
    for rows in (2, 3, 40, 1):
        x = integers(rows, 256)
        assert torch.equal(fd.execute([x, w])[0], F.linear(x.double(), w.double()).bfloat16())
        assert kinds(fd, [x, w]) == {"library" if rows == 40 else "kernel"}


@pytest.mark.parametrize(
    "function, inputs, options",
    [
        (linear, [meta(33, 4096), meta(4096, 4096)], {}),
        (lambda ops, x, w: ops.matmul(x, w), [meta(64, 1, 512), meta(1, 512, 512)], {}),
        (linear, [meta(4, 3000), meta(4096, 3000)], {}),
        (linear, [meta(1, 64), meta(64, 64)], {}),
        (linear, [meta(1, 4096), meta(4096, 4096)], {"matmul": "library"}),
        (linear, [meta(1, 512, dtype=torch.float64), meta(512, 512, dtype=torch.float64)], {}),
    ],
    ids=["many rows", "many batches", "half sectors", "small", "the option", "float64"],
)
def test_what_stays_with_the_library(function, inputs, options):
    assert kinds(define(function, inputs, **options), inputs) == {"library"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "function, inputs, kernels",
    [
        (gated_block, [meta(1, 4096), meta(4096), *[meta(14336, 4096)] * 2, meta(4096, 14336)], 2),
        (int8_linear, [meta(4, 8192), meta(28672, 8192, dtype=torch.int8)], 1),
        (int4_linear, [meta(1, 8192), meta(4096, 4096, dtype=torch.uint8), meta(4096, 64)], 1),
    ],
)
def test_full_sizes_fetch_before_they_wait_and_do_not_spill(function, inputs, kernels):
    sources = [kernel.source for kernel in static(function, inputs).explain(inputs).kernels]
    assert len(sources) == kernels
    for source, fetch in zip(sources, ["prefetch(", "load_once<"]):
        body = source[source.index("__global__") :]
        assert 0 < body.index(fetch) < body.index("grid_dependency_wait(")
        assert compile_source(source, 90).local_bytes == 0
