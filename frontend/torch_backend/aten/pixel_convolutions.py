"""Writes the input's gradient of a 1x1 convolution in channels-last as a matrix product, so that
the kernel that reads it can take it in. The weight's gradient has no such reader, and stays."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuser.frontend.torch_backend.aten import results

_BACKWARD = torch.ops.aten.convolution_backward.default


def backward_as_product(grad: Tensor, x: Tensor, weight: Tensor, *args: Any) -> Any:
    _, stride, padding, _, is_transposed, _, groups, wanted = args
    is_plain = all(
        statically_known_true(each == 1) for each in (*weight.shape[2:], *stride, groups)
    )
    if not (wanted[0] and is_plain and x.ndim == weight.ndim) or is_transposed or any(padding):
        return NotImplemented
    is_narrow = grad.dtype is x.dtype is weight.dtype and x.dtype in (torch.bfloat16, torch.float16)
    if not (is_narrow and _is_channels_last(x) and _is_channels_last(grad)):
        return NotImplemented
    pixels, others = grad.movedim(1, -1), (None, None, None)
    if any(wanted[1:]):
        others = results.whole(_BACKWARD)(grad, x, weight, *args[:-1], [False, *wanted[1:]])
    if others is NotImplemented:
        return others
    product = pixels.flatten(0, -2) @ weight.flatten(1)
    return product.view(*pixels.shape[:-1], weight.shape[1]).movedim(-1, 1), *others[1:]


def _is_channels_last(image: Tensor) -> bool:
    return statically_known_true(image.stride(1) == 1) and image.movedim(1, -1).is_contiguous()
