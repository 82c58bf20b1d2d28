"""The ops that are decomposed while tracing.

An op with a rule or a good library kernel stays whole, since tracing a decomposition takes longer
than applying a rule. Losses are decomposed so that the partitioner can save a model's logits and
recompute their log-softmax, which eager saves as a second tensor of that size.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from fuser.frontend.torch_backend.aten import results
from fuser.frontend.torch_backend.aten.depthwise import backward_in_input_layout
from fuser.frontend.torch_backend.aten.distributions import DISTRIBUTIONS
from fuser.frontend.torch_backend.aten.foreach import FOREACH_DECOMPOSITIONS
from fuser.frontend.torch_backend.aten.pixel_convolutions import backward_as_product
from fuser.frontend.torch_backend.aten.random import RANDOM_DECOMPOSITIONS
from fuser.frontend.torch_backend.aten.results import Decomposition
from fuser.frontend.torch_backend.aten.rules import REGISTERED, overloads
from fuser.runtime.common.torch_private import OpOverload, decompositions_of_torch

_LAYOUTS: dict[results.Layout, str] = {
    results.elementwise: """
        _prelu_kernel celu deg2rad glu hardshrink hardsigmoid hardswish heaviside huber_loss
        logaddexp logaddexp2 logit mish mse_loss rad2deg sinc smooth_l1_loss soft_margin_loss
        softplus softshrink special_entr special_xlog1py xlogy
    """,
    results.like_input: """
        bernoulli.Tensor binary_cross_entropy exponential.default nan_to_num native_dropout.default
        normal_functional.default uniform.default
    """,
    results.like_input_if_in_place: "bernoulli.p",
    results.by_device(cpu=results.contiguous, gpu=results.like_input): "log_sigmoid_forward",
    results.contiguous: """
        _log_softmax _weight_norm_interface bernoulli.default linalg_cross nll_loss2d_forward
        nll_loss_forward rand.default randint.default randint.low randn.default trace
    """,
    results.by_device(cpu=results.memory_format, gpu=results.contiguous): """
        channel_shuffle pixel_shuffle pixel_unshuffle
    """,
    # These call the ops that eager calls, or choose a layout by their arguments.
    results.any_layout: """
        addr binary_cross_entropy_with_logits count_nonzero logsumexp nansum rand_like.default
        randn_like.default roll rot90
    """,
}
"""The ops that are decomposed, by the layout of eager's results."""
_GRADIENTS = """
    _log_softmax_backward_data _prelu_kernel_backward binary_cross_entropy_backward elu_backward
    glu_backward hardsigmoid_backward hardswish_backward hardtanh_backward huber_loss_backward
    leaky_relu_backward log_sigmoid_backward logit_backward mish_backward.default mse_loss_backward
    native_dropout_backward.default nll_loss2d_backward nll_loss_backward smooth_l1_loss_backward
    soft_margin_loss_backward softplus_backward
"""
"""These are decomposed too. Autograd takes a gradient in any layout, so none is transposed."""
_LAYOUTS_OF_RULES: dict[results.Layout, str] = {
    results.elementwise: "copysign div.Scalar_mode div.Tensor_mode floor_divide",
    results.like_input: "zero",
    results.like_input_if_in_place: "masked_fill tril triu",
    results.contiguous: "bucketize.Tensor pow.Scalar reflection_pad1d replication_pad1d",
    results.by_device(cpu=results.memory_format, gpu=results.contiguous): """
        reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d
    """,
    results.by_device(cpu=results.memory_format, gpu=results.like_input): """
        _native_batch_norm_legit _native_batch_norm_legit_functional
        _native_batch_norm_legit_no_training
    """,
}
"""The ops with a rule for which torch infers another layout than eager's."""
_KEEPING_STRIDES = "copy.default diagonal_scatter select_scatter slice_scatter"
"""The ops whose result has the strides of their first operand, unless that is expanded."""
_DTYPE_OF_ARGUMENT = {
    "huber_loss soft_margin_loss": 0,
    """binary_cross_entropy_with_logits huber_loss_backward mish_backward.default mse_loss_backward
    smooth_l1_loss_backward soft_margin_loss_backward""": 1,
}
"""The ops whose result has the dtype of one argument, and not the promoted one."""
_MEAN = 1  # in torch's enum of reductions
_Entry = TypeVar("_Entry")


@cache
def decompositions() -> dict[OpOverload, Decomposition]:
    """The table for AOTAutograd."""
    ours: dict[OpOverload, Decomposition] = _by_op(
        {
            **RANDOM_DECOMPOSITIONS,
            **DISTRIBUTIONS,
            "addr": _addr,
            "binary_cross_entropy": _binary_cross_entropy,
            "logsumexp.default": _logsumexp,
            "nan_to_num": _nan_to_num,
            "nll_loss_backward nll_loss2d_backward": _nll_loss_backward,
        }
    )
    dtypes = _by_op(_DTYPE_OF_ARGUMENT)
    foreach: dict[OpOverload, Decomposition] = _by_op(FOREACH_DECOMPOSITIONS)
    table = {op: each for op, each in foreach.items() if op not in REGISTERED}
    for layout, names in [*_LAYOUTS.items(), (results.any_layout, _GRADIENTS)]:
        for op in overloads(names):
            if op in REGISTERED:
                table[op] = results.conforming(results.whole(op), layout, dtypes.get(op))
            elif decomposition := ours.get(op) or decompositions_of_torch().get(op):
                table[op] = results.conforming(decomposition, layout, dtypes.get(op))
    for layout, names in _LAYOUTS_OF_RULES.items():
        for op in overloads(names):
            table[op] = results.conforming(results.whole(op), layout, dtype_of=None)
    table |= _by_op({"convolution_backward.default": _convolution_backward})
    return table | {op: results.unexpanded(op) for op in overloads(_KEEPING_STRIDES)}


def _by_op(by_names: Mapping[str, _Entry]) -> dict[OpOverload, _Entry]:
    return {op: entry for names, entry in by_names.items() for op in overloads(names)}


def _addr(x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Any:
    """Eager broadcasts `x` before it promotes, so the dtype of a 0-dim tensor counts too."""
    x = x.expand(a.shape[0], b.shape[0])
    return decompositions_of_torch()[torch.ops.aten.addr.default](x, a, b, **factors)


def _binary_cross_entropy(x: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_valid = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    message = "all elements of input and target should be between 0 and 1"
    torch.ops.aten._assert_async.msg(is_valid.all(), message)
    op = torch.ops.aten.binary_cross_entropy.default
    return decompositions_of_torch()[op](x, target, *args, **kwargs)


def _convolution_backward(*args: Any) -> Any:
    gradients = backward_as_product(*args)
    return backward_in_input_layout(*args) if gradients is NotImplemented else gradients


def _logsumexp(x: Tensor, dims: list[int], keepdim: bool = False) -> Any:
    """torch's decomposition edits the maximum before it subtracts it, which takes a second walk."""
    if not x.is_floating_point() or x.numel() == 0:
        return decompositions_of_torch()[torch.ops.aten.logsumexp.default](x, dims, keepdim)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    top = wide.amax(dims, keepdim=True)
    total = (wide - top).exp().sum(dims, keepdim)
    top = top.reshape(total.shape)
    return torch.where(top.isinf(), top, total.log() + top).to(x.dtype)


def _nan_to_num(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch's decomposition takes no complex numbers."""
    if x.is_complex():
        return NotImplemented
    return decompositions_of_torch()[torch.ops.aten.nan_to_num.default](x, *args, **kwargs)


def _nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """Compares each class with the target. torch's scatter into zeros would not fuse."""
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
