"""Lets written-out attention skip the tiles that a mask hides, where no index shows which they are.

    scores.masked_fill(hidden, -inf)    ->    where(block_mask(~hidden, ...), scores, -inf)
    scores + mask                       ->    where(block_mask(True, ...), scores + mask, -inf)

One small pass over the mask lists its partial and its full blocks, as `create_block_mask` does.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fuser.frontend.torch_backend.attention.masks import Masks
from fuser.frontend.torch_backend.attention.nodes import shape_of
from fuser.frontend.torch_backend.attention.writer import Writer

_BLOCK = 128
# With fewer blocks to a side there is little to skip, and with fewer scores little time to save.
MIN_SIDE, MIN_SCORES = 4 * _BLOCK, 2**25
# The pass over a mask is cheap if at least this many heads or batches share it.
MIN_SHARING = 4


def is_worth_listing(masks: Masks) -> bool:
    *batch, rows, columns = masks.shape
    own = torch.broadcast_shapes(*(shape_of(each)[:-2] for each in masks.operands))  # type: ignore[no-untyped-call]
    is_large = min(rows, columns) >= MIN_SIDE and math.prod(masks.shape) >= MIN_SCORES
    return is_large and MIN_SHARING * math.prod(own) <= math.prod(batch)


class BlockLists(NamedTuple):
    """The counts and indices of `block_mask`, for a walk along the keys and along the queries."""

    by_queries: list[fx.Node]
    by_keys: list[fx.Node]

    @staticmethod
    def of(masks: Masks, scores: fx.Node, writer: Writer) -> BlockLists:
        return BlockLists(*writer.trace(partial(_lists, masks), scores, *masks.operands))


def listed(masks: Masks, by_keys: bool, scores: Tensor, *tensors: Tensor) -> Tensor:
    """True for each score that may count. It takes the lists, and then the masks' operands."""
    lists, operands = tensors[:4], tensors[4:]
    seen = masks.seen(*operands) if masks.hidings else lists[0].new_ones((), dtype=torch.bool)
    seen = seen.expand(*lists[0].shape[:-1], *scores.shape[-2:])
    result: Tensor = torch.ops.fuser.block_mask(seen, lists, [_BLOCK, _BLOCK], by_keys)
    return result.expand(scores.shape)


def _lists(masks: Masks, scores: Tensor, *operands: Tensor) -> list[list[Tensor]]:
    seen = masks.seen(*operands)
    *batch, rows, columns = *seen.shape[:-2], *scores.shape[-2:]
    down, across = ((size + _BLOCK - 1) // _BLOCK for size in (rows, columns))
    padding = 0, across * _BLOCK - columns, 0, down * _BLOCK - rows
    padded = F.pad(seen.expand(*batch, rows, columns), padding)
    blocks = padded.reshape(*batch, down, _BLOCK, across, _BLOCK)
    counts = blocks.sum((-3, -1), dtype=torch.int32)
    # Masks that stay with the scores need no partial blocks.
    full = _BLOCK**2 if masks.hidings else 1
    return [
        [*_list((each > 0) & (each < full)), *_list(each >= full)] for each in (counts, counts.mT)
    ]


def _list(is_listed: Tensor) -> tuple[Tensor, Tensor]:
    order = is_listed.int().sort(dim=-1, descending=True, stable=True).indices
    return is_listed.sum(-1, dtype=torch.int32), order.int()
