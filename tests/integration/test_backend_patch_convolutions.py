"""A convolution of few channels whose windows do not overlap is a matrix product."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE
from support.backend import assert_like_eager, compiled, fresh_dynamo  # noqa: F401

import fuser


def embed(x, weight, bias):
    convolve = F.conv2d if x.ndim == 4 else F.conv3d
    return convolve(x, weight, bias, stride=weight.shape[2:])


@pytest.mark.parametrize(
    ("shape", "kernel", "layout"),
    [
        ((2, 3, 8, 12), (4, 4), torch.channels_last),
        ((3, 3, 7, 11), (2, 3), torch.contiguous_format),
        ((2, 3, 2, 4, 4), (2, 2, 2), torch.contiguous_format),
    ],
)
def test_values_gradients_and_layouts(shape, kernel, layout):
    x, weight = (
        torch.randint(-2, 3, each, device=DEVICE).half().contiguous(memory_format=layout)
        for each in (shape, (5, 3, *kernel))
    )
    assert_like_eager(embed, [x, weight, weight.flatten()[:5]], atol=5e-2, rtol=1e-2)


@pytest.mark.parametrize(("stride", "is_product"), [(16, True), (8, False)])
def test_only_patches_leave_cudnn(stride, is_product):
    x, weight = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta")
        for shape in ((8, 3, 64, 64), (96, 3, 16, 16))
    )
    report = fuser.report(F.conv2d, x, weight.requires_grad_(), stride=stride)
    assert ("convolution" not in str(report)) == is_product
