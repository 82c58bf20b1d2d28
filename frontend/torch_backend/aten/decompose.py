"""The ops that are broken up while tracing.

Ops with a rule stay whole, since tracing a decomposition takes longer than applying a rule. So do
those with a good library kernel. Losses are broken up so that the partitioner can save a model's
logits, and compute their log-softmax again, where torch would save that too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fuser.frontend.torch_backend.aten.random import RANDOM_DECOMPOSITIONS
from fuser.frontend.torch_backend.aten.rules import overloads
from fuser.runtime.common.torch_private import OpOverload, decompositions_of_torch

_BY_TORCH = """
    _log_softmax _log_softmax_backward_data _prelu_kernel _prelu_kernel_backward
    _weight_norm_interface addr binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits celu channel_shuffle count_nonzero deg2rad elu_backward glu
    glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish hardswish_backward
    hardtanh_backward heaviside huber_loss huber_loss_backward leaky_relu_backward linalg_cross
    log_sigmoid_backward log_sigmoid_forward logaddexp logaddexp2 logit logit_backward logsumexp
    mish mish_backward.default mse_loss mse_loss_backward nan_to_num nansum nll_loss2d_forward
    nll_loss_forward pixel_shuffle pixel_unshuffle rad2deg reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d roll rot90 sinc
    smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward softplus
    softplus_backward softshrink special_entr special_xlog1py trace xlogy
"""
_NAMESAKES = """
    abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp
    lgamma log log10 log1p log2 mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub
    tan tanh trunc
"""
_PER_TENSOR: dict[str, Callable[..., Tensor]] = {
    **{f"_foreach_{name}": getattr(torch, name) for name in _NAMESAKES.split()},
    "_foreach_addcmul.Scalar _foreach_addcmul.ScalarList": (
        lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value)
    ),
    "_foreach_addcdiv.Scalar _foreach_addcdiv.ScalarList": (
        lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value)
    ),
    "_foreach_maximum": torch.clamp_min,  # which takes scalars too
    "_foreach_minimum": torch.clamp_max,
    "_foreach_norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "_foreach_copy": torch.ops.aten.copy,
    "_foreach_zero": torch.zeros_like,
}
_MEAN = 1  # of torch's enum of reductions


@cache
def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """The table for AOTAutograd."""
    table = {
        op: decompositions_of_torch()[op]
        for op in overloads(_BY_TORCH)
        if op in decompositions_of_torch()
    }
    ours: dict[str, Callable[..., Any]] = {
        **RANDOM_DECOMPOSITIONS,
        "nll_loss_backward nll_loss2d_backward": _nll_loss_backward,
        **{names: partial(_for_each, function) for names, function in _PER_TENSOR.items()},
    }
    return table | {op: function for names, function in ours.items() for op in overloads(names)}


def _nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """Compares each class with the target, where torch scatters into zeros."""
    dim = min(x.ndim - 1, 1)
    target = target.reshape(()) if x.ndim == 1 else target
    is_counted = target != ignore_index
    if reduction == _MEAN:
        grad = grad / total_weight
    if weight is not None:
        grad = grad * weight.take(torch.where(is_counted, target, 0).long())
    grad = torch.where(is_counted, -grad, 0).reshape(target.shape)
    classes = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - dim - 1))
    return torch.where(classes == target.unsqueeze(dim), grad.unsqueeze(dim), 0)


def _for_each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    """A list gives each call one item, and any other argument goes to all."""
    count = next(len(arg) for arg in args if isinstance(arg, Sequence))
    columns = [arg if isinstance(arg, Sequence) else [arg] * count for arg in args]
    return [function(*row, **kwargs) for row in zip(*columns)]
