"""What the ops of a chain compute, in torch. Floats keep the width that they come in."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def scores(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _wide(lhs) @ _wide(rhs).mT


def chain(weights: Tensor, values: Tensor) -> Tensor:
    return (_wide(weights.to(values.dtype)) @ _wide(values)).to(values.dtype)


def attend(
    scores: Tensor, values: Tensor, dropout: Tensor | None, is_safe: bool
) -> tuple[Tensor, Tensor, Tensor]:
    top = scores.amax(-1, keepdim=True)
    top = top.masked_fill(top == -math.inf, 0)
    terms = (scores - top).exp()
    total = terms.sum(-1, keepdim=True)
    weights = (terms / total).masked_fill((total == 0) & is_safe, 0)
    result = chain(weights if dropout is None else weights * dropout, values)
    return result, top[..., 0].contiguous(), total[..., 0].contiguous()


def block_mask(
    mask: Tensor, lists: Sequence[Tensor], block: Sequence[int], is_transposed: bool
) -> Tensor:
    """`lists` are the counts and the indices of the partial blocks, and those of the full ones."""
    rows, columns = (
        torch.arange(size, device=mask.device) // side for size, side in zip(mask.shape[-2:], block)
    )
    own, other = (columns, rows) if is_transposed else (rows, columns)

    def listed(count: Tensor, indices: Tensor) -> Tensor:
        is_counted = torch.arange(indices.shape[-1], device=mask.device) < count[..., None]
        found = ((indices[..., None] == other) & is_counted[..., None]).any(-2)[..., own, :]
        return found.mT if is_transposed else found

    return (listed(*lists[2:]) | (listed(*lists[:2]) & mask)).contiguous()
