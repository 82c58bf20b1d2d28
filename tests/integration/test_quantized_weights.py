"""Quantised weights in plain torch are decoded in registers, and multiplied on tensor cores."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE
from support.backend import compiled, fresh_dynamo  # noqa: F401

import fuser

N, K, GROUP = 280, 512, 64


def bytes_(*shape):
    return torch.randint(256, shape, device=DEVICE).to(torch.uint8)


def interleaved(*parts):
    return torch.stack(parts, -1).view(N, -1, GROUP)


def int8(packed, scales, offsets):
    return packed.view(N, -1, GROUP).to(scales.dtype)


def uint8_with_scales(packed, scales, offsets):
    return (packed.view(N, -1, GROUP).to(scales.dtype) - 128) * scales


def nibbles(packed, scales, offsets):
    return (interleaved(packed & 15, packed >> 4).to(scales.dtype) - 8) * scales


def signed_nibbles(packed, scales, offsets):
    return interleaved(packed << 4 >> 4, packed >> 4).to(scales.dtype) * scales


def nibbles_with_offsets(packed, scales, offsets):
    return interleaved(packed >> 4, packed & 15).to(scales.dtype) * scales + offsets


def nibbles_of_words(packed, scales, offsets):
    shifts = torch.arange(0, 32, 4, device=packed.device, dtype=torch.int32)
    return ((packed[..., None] >> shifts & 15) - 7).view(N, -1, GROUP).to(scales.dtype) * scales


def crumbs(packed, scales, offsets):
    return interleaved(*(packed >> shift & 3 for shift in (0, 2, 4, 6))).to(scales.dtype) * scales


def wrapping_nibbles(packed, scales, offsets):
    """In uint8, the levels below 8 wrap around."""
    return (interleaved(packed & 15, packed >> 4) - 8).to(scales.dtype) * scales


def zero_points(offsets):
    return (offsets + 8).to(torch.uint8)


def uint8_with_zero_points(packed, scales, offsets):
    levels = packed.view(N, -1, GROUP)
    return (levels.to(scales.dtype) - zero_points(offsets).to(scales.dtype)) * scales


def nibbles_with_zero_points(packed, scales, offsets):
    levels = interleaved(packed & 15, packed >> 4)
    return (levels.short() - zero_points(offsets)).to(scales.dtype) * scales


def wrapping_zero_points(packed, scales, offsets):
    return (packed.view(N, -1, GROUP) - zero_points(offsets)).to(scales.dtype) * scales


def float8(packed, scales, offsets):
    return packed.view(N, -1, GROUP).to(scales.dtype) * scales


FORMATS = {
    int8: lambda: bytes_(N, K).view(torch.int8),
    uint8_with_scales: lambda: bytes_(N, K),
    nibbles: lambda: bytes_(N, K // 2),
    signed_nibbles: lambda: bytes_(N, K // 2).view(torch.int8),
    nibbles_with_offsets: lambda: bytes_(N, K // 2),
    nibbles_of_words: lambda: bytes_(N, K // 2).view(torch.int32),
    crumbs: lambda: bytes_(N, K // 4),
    wrapping_nibbles: lambda: bytes_(N, K // 2),
    uint8_with_zero_points: lambda: bytes_(N, K),
    nibbles_with_zero_points: lambda: bytes_(N, K // 2),
    wrapping_zero_points: lambda: bytes_(N, K),
    float8: lambda: (bytes_(N, K) % 17).to(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("dtype, rows", [(torch.bfloat16, 9), (torch.float16, 1)])
@pytest.mark.parametrize("decode", FORMATS)
def test_a_format(decode, dtype, rows):
    def layer(x, *weights):
        return F.linear(x, decode(*weights).flatten(1))

    # With these small values, every sum is exact in any order.
    x = torch.randint(-1, 2, (rows, K), device=DEVICE).to(dtype)
    scales = 2.0 ** torch.randint(-2, 1, (N, K // GROUP, 1), device=DEVICE)
    weights = FORMATS[decode](), scales.to(dtype), torch.randint_like(scales, -4, 4).to(dtype)
    expected = F.linear(x.double(), decode(*weights).flatten(1).double()).to(dtype)
    assert torch.equal(compiled(layer)(x, *weights), expected)
    (graph,) = fuser.report(layer, x, *weights).graphs
    (kernel,) = graph.explanation.kernels
    assert "sched.mma" in kernel.schedule and not graph.left_to_aten
    body = kernel.source.partition('extern "C"')[2]
    assert ("masked_pair" in body) == (decode is not float8)


def divided(x, levels, zeros, divisors):
    weights = (levels.view(*zeros.shape[:2], -1).to(x.dtype) - zeros) / divisors
    return F.linear(x, weights.flatten(1))


@pytest.mark.parametrize("rows", [1, 9])
def test_what_is_decoded_beyond_the_end_of_the_sum_adds_nothing(rows):
    """There the divisors are zeros."""
    x = torch.randint(-1, 2, (rows, 11 * GROUP), device=DEVICE).bfloat16()
    zeros = torch.randint(128, (N, 11, 1), device=DEVICE).bfloat16()
    inputs = x, bytes_(N, 11 * GROUP), zeros, 2.0 ** (zeros % 3)
    expected = divided(x.double(), *inputs[1:]).bfloat16()
    assert torch.equal(compiled(divided)(*inputs), expected)


@pytest.mark.parametrize("depth", [2880, 3584, 11008])
def test_weights_that_are_decoded_in_float32_do_not_spill(depth):
    def layer(x, levels, zeros, scales):
        return F.linear(x, (levels.to(x.dtype) - zeros) * scales)

    x, zeros, scales = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta")
        for shape in [(1, depth), (4096, 1), (4096, 1)]
    )
    levels = torch.empty(4096, depth, dtype=torch.uint8, device="meta")
    (graph,) = fuser.report(layer, x, levels, zeros, scales).graphs
    (kernel,) = graph.explanation.kernels
    assert "sched.mma" in kernel.schedule and kernel.local_bytes == 0


@pytest.mark.parametrize("rows, depth", [(1, 11008), (8, 3584)])
def test_packed_weights_do_not_spill_if_the_last_trip_is_partial(rows, depth):
    def layer(x, packed, scales):
        levels = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), -1, 128)
        return F.linear(x, ((levels.to(x.dtype) - 8) * scales).flatten(1))

    x, scales = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta")
        for shape in [(rows, depth), (14336, depth // 128, 1)]
    )
    packed = torch.empty(14336, depth // 2, dtype=torch.uint8, device="meta")
    (graph,) = fuser.report(layer, x, packed, scales).graphs
    (kernel,) = graph.explanation.kernels
    assert "sched.mma" in kernel.schedule and kernel.local_bytes == 0


def test_a_norm_does_not_keep_packed_weights_from_tensor_cores():
    def layer(x, gain, packed, scales):
        levels = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), -1, 128)
        return F.linear(
            F.rms_norm(x, gain.shape, gain), ((levels.to(x.dtype) - 8) * scales).flatten(1)
        )

    x, gain, scales = (
        torch.empty(s, dtype=torch.bfloat16, device="meta")
        for s in [(1, 2048), 2048, (4096, 16, 1)]
    )
    packed = torch.empty(4096, 1024, dtype=torch.uint8, device="meta")
    (graph,) = fuser.report(layer, x, gain, packed, scales).graphs
    assert "sched.mma" in graph.explanation.kernels[-1].schedule
