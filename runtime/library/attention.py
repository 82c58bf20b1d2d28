"""Scaled dot-product attention: torch's flash kernels where they apply, and else matmuls."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fuser.runtime.library.philox import philox, take_state

Scalar = Tensor | float
_MAX_FLASH_HEAD = 256


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    dropout_p: Scalar = 0.0,
    is_causal: Scalar = False,
    scale: Scalar | None = None,
    draw: int = 0,
) -> list[Tensor]:
    """`draw` only tells equal calls apart."""
    dropout, causal, factor = _options(query, dropout_p, is_causal, scale)
    if bias is None and mask is None and _suits_flash(query, key, value, causal):
        results = torch.ops.aten._scaled_dot_product_flash_attention(
            *map(_four_dims, (query, key, value)), dropout, causal, scale=factor
        )
        output, logsumexp, seed, offset = (results[i] for i in (0, 1, 6, 7))
        return [output.reshape(query.shape), logsumexp.reshape(query.shape[:-1]), seed, offset]
    scores = _scores(query, key, causal, factor)
    if bias is not None:
        scores += bias
    if mask is not None:
        scores.masked_fill_(~mask, -math.inf)
    logsumexp = scores.logsumexp(-1)
    state = take_state(query.device) if dropout else query.new_zeros(2, dtype=torch.int64)
    weights = _drop(_weights(scores, logsumexp), dropout, state)
    output = (weights @ value.to(weights.dtype)).to(query.dtype)
    offset = state.new_zeros(())
    return [output, logsumexp.float(), state.view(torch.uint64), offset.view(torch.uint64)]


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: Scalar = 0.0,
    is_causal: Scalar = False,
    scale: Scalar | None = None,
) -> list[Tensor]:
    dropout, causal, factor = _options(query, dropout_p, is_causal, scale)
    if _suits_flash(query, key, value, causal):
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_backward(
            *map(_four_dims, (grad, query, key, value, output)),
            logsumexp.flatten(0, -3).contiguous(),
            *(None, None, query.shape[-2], key.shape[-2], dropout, causal, seed, offset),
            scale=factor,
        )
        return [each.reshape(x.shape) for each, x in zip(gradients, (query, key, value))]
    scores = _scores(query, key, causal, factor)
    weights, state = _weights(scores, scores.logsumexp(-1)), seed.view(torch.int64)
    q, k, v, g = (x.to(scores.dtype) for x in (query, key, value, grad))
    of_weights = _drop(g @ v.mT, dropout, state)
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * factor
    gradients = of_scores @ k, of_scores.mT @ q, _drop(weights, dropout, state).mT @ g
    return [each.to(query.dtype) for each in gradients]


def _options(
    query: Tensor, dropout_p: Scalar, is_causal: Scalar, scale: Scalar | None
) -> tuple[float, bool, float]:
    if not 0 <= (dropout := float(dropout_p)) < 1:
        raise RuntimeError(f"attention: dropout_p must be at least 0 and below 1, got {dropout}")
    factor = max(query.shape[-1], 1) ** -0.5 if scale is None else float(scale)
    return dropout, bool(is_causal), factor


def _suits_flash(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> bool:
    head = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype in (torch.float16, torch.bfloat16)
        and query.numel() * key.numel() > 0
        and head == value.shape[-1] <= _MAX_FLASH_HEAD
        and head % 8 == 0
        # Flash aligns an oblong causal mask with the last row, and torch with the first.
        and (not is_causal or query.shape[-2] == key.shape[-2])
    )


def _four_dims(x: Tensor) -> Tensor:
    """With rows that are dense and aligned, as the flash kernels read them."""
    x = x.flatten(0, -4)
    is_aligned = x.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in x.stride()[:-1])
    return x if is_aligned and x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _scores(query: Tensor, key: Tensor, is_causal: bool, scale: float) -> Tensor:
    dtype = torch.float64 if query.dtype is torch.float64 else torch.float32
    scores = query.to(dtype) @ key.to(dtype).mT * scale
    if is_causal:
        future = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores.masked_fill_(future, -math.inf)
    return scores


def _weights(scores: Tensor, logsumexp: Tensor) -> Tensor:
    """A row that attends to nothing gives zeros, as in torch."""
    return (scores - logsumexp.masked_fill(logsumexp.isneginf(), 0)[..., None]).exp()


def _drop(x: Tensor, dropout: float, state: Tensor) -> Tensor:
    if not dropout:
        return x
    words = philox(state[0], state[1], torch.arange(x.numel(), device=x.device)).view(x.shape)
    return x * (words >= int(dropout * 2**32)) / (1 - dropout)
