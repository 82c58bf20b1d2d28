"""Pooling, resampling and their kin under `torch.compile`. OpInfo's samples check each op alone."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from support.backend import (  # noqa: F401
    assert_like_eager,
    compiled,
    fresh_dynamo,
)

import fuser
from fuser.frontend.torch_backend.aten.max_pooling import NOWHERE
from fuser.runtime.compile.nvrtc import compile_source


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def meta(*shape, dtype=torch.bfloat16, layout=torch.contiguous_format):
    x = torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)
    return x.requires_grad_()


def kernels_of(graph):
    assert not graph.left_to_aten
    return graph.explanation.kernels


def saved_for_backward(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        compiled(function)(*inputs)
    return [(x.dtype, list(x.shape)) for x in saved]


def pyramid(x):
    small = F.avg_pool2d(F.max_pool2d(x.relu(), 3, 2, 1), 3, 1, 1, count_include_pad=False)
    return F.interpolate(small.tanh(), scale_factor=2, mode="bilinear"), F.interpolate(x, (9, 20))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_pyramid_at_odd_sizes(is_dynamic):
    run = compiled(pyramid, dynamic=is_dynamic)
    x = randn(2, 16, 7, 10)

    def on_a_cpu(x):
        """On a GPU, torch 2.11 has a wrong gradient for a padded average of NHWC images."""
        return [y.to(x.device) for y in pyramid(x.cpu())]

    assert_like_eager(on_a_cpu, [x if is_dynamic else channels_last(x)], run)


def test_global_pooling_of_channels_last_images_leaves_nothing_to_aten():
    def excite(x):
        return x * F.adaptive_avg_pool2d(x, 1).sigmoid()

    assert_like_eager(excite, [channels_last(randn(2, 8, 3, 5))])
    report = fuser.report(excite, meta(8, 64, 28, 28, layout=torch.channels_last))
    assert all(map(kernels_of, report.graphs))


def test_max_pooling_has_torchs_ties_and_nan():
    x = torch.randint(-1, 2, (2, 3, 9, 8), device=DEVICE).float()
    x[0, 0], x[1, :, ::2, ::3] = -math.inf, math.nan

    def pool(x):
        return F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x.relu(), 2)

    assert_like_eager(pool, [x], equal_nan=True)


def test_large_windows_that_do_not_overlap_are_reduced():
    x = torch.randint(-9, 9, (2, 3, 23, 44), device=DEVICE).float()
    x[0, 0], x[1, 0, ::5, ::3] = -math.inf, math.nan

    def pool(x):
        maxima = F.max_pool2d(x, (7, 5)), *F.adaptive_max_pool2d(x, (1, 2), return_indices=True)
        return *maxima, F.max_pool1d(x[0], 44), F.avg_pool2d(x, (3, 22))

    assert_like_eager(pool, [x], equal_nan=True)
    assert not any(graph.left_to_aten for graph in fuser.report(pool, x.requires_grad_()).graphs)


def test_an_infinite_gradient_reaches_only_its_own_elements():
    def enlarge(x):
        return F.interpolate(x, (9, 9), mode="bilinear")

    x, grad = randn(1, 1, 5, 5).requires_grad_(), randn(1, 1, 9, 9)
    grad[0, 0, -1, 3] = math.inf
    ours, theirs = (torch.autograd.grad(f(x), x, grad)[0] for f in (compiled(enlarge), enlarge))
    assert torch.equal(ours.isfinite(), theirs.isfinite())


def test_nearest_picks_what_torchs_rounding_picks():
    x = torch.arange(2.0, device=DEVICE).view(1, 1, 2)
    assert F.interpolate(x, 82)[0, 0, 41] == 0, "exact arithmetic gives 1"
    assert torch.equal(compiled(lambda x: F.interpolate(x, 82))(x), F.interpolate(x, 82))


def test_indices_keep_their_meaning_for_a_gradient_with_other_settings():
    def mixed(x):
        y, indices = F.max_pool2d(x, 2, 3, return_indices=True)
        settings = [3, 3], [3, 3], [0, 0], [1, 1], False
        return y, torch.ops.aten.max_pool2d_with_indices_backward(y, x, *settings, indices)

    x = randn(1, 2, 6, 6)
    torch.testing.assert_close(compiled(mixed)(x), mixed(x))


def test_pooling_saves_a_byte_for_each_window_or_nothing():
    x = randn(2, 3, 8, 8).requires_grad_()
    places = [(torch.uint8, [2, 3, 4, 4])]
    assert saved_for_backward(lambda x: F.max_pool2d(x, 2), x) == places
    assert saved_for_backward(lambda x: F.max_pool2d(x.relu(), 2), x) == places
    assert saved_for_backward(lambda x: F.avg_pool2d(x, 2), x) == []


@pytest.mark.parametrize("settings", [([3], [2], [1], [1], True), ([2, 3], [], [0], [2], False)])
def test_the_ops_with_places_also_run_in_aten(settings):
    x = randn(2, 3, 9, 11).requires_grad_()
    expected = torch.ops.aten.max_pool2d(x, *settings)
    pooled, places = torch.ops.fuser.max_pool(x.detach(), 2, *settings)
    grad = torch.ops.fuser.max_pool_backward(pooled, x.detach(), 2, *settings, places)
    assert torch.equal(pooled, expected)
    assert torch.equal(grad, torch.autograd.grad(expected, x, pooled)[0])
    nowhere = torch.full_like(places, NOWHERE)
    assert not torch.ops.fuser.max_pool_backward(pooled, x.detach(), 2, *settings, nowhere).any()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x, scale_factor=32, mode="bicubic"),
        lambda x: F.multi_margin_loss(x[0, 0], torch.ones(8, dtype=torch.long, device=x.device)),
    ],
    ids=["large_windows", "margin_loss"],
)
def test_an_op_that_is_not_fused_keeps_its_own_gradient(function):
    backward = fuser.report(function, meta(2, 3, 8, 8, dtype=torch.float32)).graphs[1]
    (call,) = backward.left_to_aten
    assert call.op.endswith("_backward")


def test_a_resnets_stem_moves_whole_vectors_and_stores_no_float32_image():
    def stem(x):
        return F.max_pool2d(F.batch_norm(x, None, None, training=True).relu(), 3, 2, 1)

    x = meta(128, 64, 112, 112, layout=torch.channels_last)
    kernels = [k for graph in fuser.report(stem, x).graphs for k in kernels_of(graph)]
    large = [access for k in kernels for access in k.accesses if access.bytes_moved > 2**20]
    assert min(min(access.widths) for access in large) >= 8
    assert sum(access.bytes_moved for access in large) < 8 * x.nbytes
    for kernel in (k for k in kernels if any("u8" in access.type for access in k.accesses)):
        binary = compile_source(kernel.source, 90)
        assert binary.local_bytes == 0 and binary.registers <= 128


def test_an_enlargement_walks_along_rows_and_moves_each_tensor_once():
    def merge(coarse, fine):
        return F.interpolate(coarse, scale_factor=2, mode="bilinear") + fine

    coarse, fine = (meta(16, 256, n, n, dtype=torch.float32) for n in (64, 128))
    forward, backward = map(kernels_of, fuser.report(merge, coarse, fine).graphs)
    assert [access.widths for access in forward[0].accesses] == [(4,), (16,), (16,)]
    moved = sum(kernel.bytes_moved for kernel in (*forward, *backward))
    assert moved < 1.01 * (2 * coarse.nbytes + 3 * fine.nbytes)
    # The gradient's taps are two elements apart, so a longer vector would spread a warp's loads.
    assert "vector" not in [loop.binding for loop in backward[-1].loops]


def causal(x, taps, bias=None):
    padded = F.conv1d(x.transpose(1, 2), taps, bias, padding=3, groups=x.shape[2])
    return F.silu(padded[..., : x.shape[1]]).transpose(1, 2)


def strided(x, taps, bias):
    return F.conv2d(x.tanh(), taps, bias, (2, 1), (1, 2), (1, 2), groups=x.shape[1])


@pytest.mark.parametrize(
    ("function", "shape", "taps"), [(causal, (2, 11, 8), (4,)), (strided, (2, 8, 7, 6), (3, 2))]
)
def test_a_depthwise_convolution_and_its_gradients_are_fused(function, shape, taps):
    inputs = [randn(*shape), randn(8, 1, *taps), randn(8)]
    assert_like_eager(function, inputs)
    graphs = fuser.report(function, *(x.requires_grad_() for x in inputs)).graphs
    assert [graph.left_to_aten for graph in graphs] == [(), ()]


def test_a_causal_convolution_moves_whole_vectors_in_three_passes():
    x = meta(8, 4096, 2048)
    graphs = fuser.report(causal, x, meta(2048, 1, 4)).graphs
    large = [k for graph in graphs for k in kernels_of(graph) if k.bytes_moved > x.nbytes]
    assert len(large) == 3
    # The last also sums the filter's gradient, for which narrower vectors are quicker.
    widths = [
        {access.widths for access in kernel.accesses if access.bytes_moved >= x.nbytes}
        for kernel in large
    ]
    assert widths == [{(16,)}, {(16,)}, {(8,)}]


@pytest.mark.parametrize(
    ("after", "layout", "taps"),
    [
        (lambda y: y, torch.contiguous_format, 3),
        (torch.relu, torch.channels_last, 3),
        (torch.relu, torch.contiguous_format, 5),
    ],
    ids=["alone", "channels_last", "many_taps"],
)
def test_other_depthwise_convolutions_keep_the_library(after, layout, taps):
    inputs = meta(2, 8, 9, 9, layout=layout).detach(), meta(8, 1, taps, taps).detach()
    (graph,) = fuser.report(lambda x, w: after(F.conv2d(x, w, groups=8)), *inputs).graphs
    assert [call.op for call in graph.left_to_aten] == ["aten.convolution"]


def test_an_empty_tensor_is_fused_only_if_a_kernel_fills_it():
    def fill(x):
        y = torch.empty_like(x)
        y[:2], y[2:] = x[2:] * 2, x[:2]
        return y, x.new_empty(5)

    x = randn(4, 3)
    assert torch.equal(compiled(fill)(x)[0], fill(x)[0])
    assert [call.op for call in fuser.report(fill, x).graphs[0].left_to_aten] == ["aten.new_empty"]


def test_integers_and_waiting_times_have_their_distributions():
    def draw(x):
        return torch.randint(-2, 3, x.shape, device=x.device), torch.empty_like(x).exponential_(4)

    integers, times = compiled(draw)(randn(20_000))
    shares = (integers + 2).bincount() / len(integers)
    torch.testing.assert_close(
        shares, torch.full_like(shares[:1], 0.2).expand(5), rtol=0, atol=0.02
    )
    assert times.min() > 0
    assert abs(times.mean() - 0.25) < 0.01 and abs(times.median() - math.log(2) / 4) < 0.01
