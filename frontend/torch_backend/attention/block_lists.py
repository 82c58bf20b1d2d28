"""Lets written-out attention skip the tiles that a mask from memory hides, as for documents.

    scores.masked_fill(hidden, -inf)    ->    where(block_mask(~hidden, ...), scores, -inf)

One small pass over the mask lists its partial and its full blocks, as `create_block_mask` does.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fuser.frontend.torch_backend.attention.patterns import (
    COPIES,
    PERMUTATIONS,
    PRODUCTS,
    WrittenOut,
    numel,
    operand,
    shape_of,
)
from fuser.frontend.torch_backend.graphs.nodes import is_static, op_name, value_of

_BLOCK = 128
# With fewer blocks to a side there is little to skip, and with fewer scores little time to save.
MIN_SIDE, MIN_SCORES = 4 * _BLOCK, 2**25
# The pass over a mask is cheap if at least this many heads or batches share it.
MIN_SHARING = 4


@dataclass(frozen=True)
class Hiding:
    """A node that gives `source`, except where `condition` has the value `hides`."""

    source: fx.Node
    condition: fx.Node
    hides: bool

    @staticmethod
    def of(node: fx.Node, fill: float) -> Hiding | None:
        name, args = op_name(node), node.args
        if name == "aten.masked_fill" and _number_of(args[2]) == fill:
            return Hiding(operand(node), operand(node, 1), hides=True)
        if name == "aten.where" and fill in (numbers := [*map(_number_of, args[1:])]):
            hides = numbers[0] == fill
            return Hiding(operand(node, 1 + hides), operand(node), hides)
        if name == "aten.add" and isinstance(args[1], fx.Node) and not node.kwargs:
            added = Hiding.of(args[1], fill)
            if added and _number_of(added.source) == 0:
                return Hiding(operand(node), added.condition, added.hides)
        return None


def _number_of(arg: Any) -> Any:
    if not isinstance(arg, fx.Node):
        return arg
    position = {"aten.scalar_tensor": 0, "aten.full": 1}.get(op_name(arg))
    return None if position is None else arg.args[position]


def masks_to_list(found: WrittenOut) -> dict[fx.Node, Hiding]:
    """The masks just before the softmax, if listing their blocks is possible and worth it."""
    is_large = min(shape_of(found.softmax)[-2:]) >= MIN_SIDE and numel(found.softmax) >= MIN_SCORES
    turned = (node for node in found.wide if node.target in PERMUTATIONS)
    is_in_order = all(map(_is_turned_for_a_product, turned))
    masks: dict[fx.Node, Hiding] = {}
    node = operand(found.softmax)
    while is_large and is_in_order and is_static(value_of(found.softmax)):
        if node.target in COPIES:
            node = operand(node)
            continue
        mask = Hiding.of(node, -math.inf)
        if not mask or mask.condition in found.wide or mask.source not in found.wide:
            break
        masks[node], node = mask, mask.source
    batches = torch.broadcast_shapes(*(shape_of(each.condition)[:-2] for each in masks.values()))  # type: ignore[no-untyped-call]
    return (
        masks if MIN_SHARING * math.prod(batches) <= math.prod(shape_of(found.softmax)[:-2]) else {}
    )


def _is_turned_for_a_product(node: fx.Node) -> bool:
    is_transpose = op_name(node) == "aten.t" or node.args[1:] in ((1, 2), (-2, -1))
    return is_transpose and all(user.target in PRODUCTS for user in node.users)


def listed(masks: list[tuple[Tensor, bool]], shape: list[int], by_keys: bool) -> Tensor:
    """Where none of `masks` hides a score. Each comes with the value at which it does."""
    seen = reduce(torch.bitwise_and, (~mask if hides else mask for mask, hides in masks))
    seen = seen.expand(*seen.shape[:-2], *shape[-2:])
    padded = F.pad(seen, (0, -shape[-1] % _BLOCK, 0, -shape[-2] % _BLOCK))
    blocks = padded.reshape(*seen.shape[:-2], -1, _BLOCK, padded.shape[-1] // _BLOCK, _BLOCK)
    counts = blocks.sum((-3, -1), dtype=torch.int32)
    counts = counts.mT if by_keys else counts
    lists: list[Tensor] = []
    for kind in ((counts > 0) & (counts < _BLOCK**2), counts == _BLOCK**2):
        order = kind.int().sort(dim=-1, descending=True, stable=True).indices
        lists += kind.sum(-1, dtype=torch.int32), order.int()
    result: Tensor = torch.ops.fuser.block_mask(seen, lists, [_BLOCK, _BLOCK], by_keys)
    return result.expand(shape)
