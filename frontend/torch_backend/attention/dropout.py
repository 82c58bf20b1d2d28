"""Draws the dropout of attention's weights so that any kernel can cheaply draw it again.

Philox takes some 60 instructions for a weight, and backward walks the weights in both directions.
So it draws one word for each row and one for each column, and a weight hashes its two words.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from fuser.frontend.torch_backend.attention.nodes import operand
from fuser.frontend.torch_backend.attention.writer import Writer
from fuser.frontend.torch_backend.graphs.nodes import op_name

_WORDS = 2**32
# The multipliers of MurmurHash3's last step, as signed words.
_FIRST, _SECOND = 0x85EBCA6B - _WORDS, 0xC2B2AE35 - _WORDS


def kept(key: Tensor, shape: Sequence[int], probability: float) -> Tensor:
    """False with that probability. `key` is two random 64-bit words."""
    *batch, rows, columns = shape
    fractions = torch.ops.fuser.uniform(key, [*batch, rows + columns], torch.float64)
    words = (fractions * _WORDS - _WORDS // 2).floor().int()
    mixed = (words[..., :rows, None] ^ words[..., None, rows:]) * _FIRST
    mixed = (mixed ^ (mixed >> 15)) * _SECOND
    is_kept: Tensor = mixed >= min(round(probability * _WORDS), _WORDS - 1) - _WORDS // 2
    return is_kept


def redrawn(mask: fx.Node) -> fx.Node:
    """Replaces `mask` if it is that of a dropout, and gives the node that stands in its place."""
    if op_name(mask) != "aten.ge" or not isinstance(probability := mask.args[1], float):
        return mask
    draw = operand(mask)
    if op_name(draw) != "fuser.uniform" or len(draw.users) > 1 or not 0 < probability < 1:
        return mask
    inputs = draw.all_input_nodes

    def draw_again(*values: Tensor) -> Tensor:
        key, shape, _ = fx.map_arg(draw.args, dict(zip(inputs, values)).__getitem__)
        return kept(key, shape, probability)  # type: ignore[arg-type]

    new: fx.Node = Writer(draw, is_backward=False).trace(draw_again, *inputs)
    mask.replace_all_uses_with(new)
    for node in (mask, draw):
        node.graph.erase_node(node)
    return new
