"""Ops that have effects. torch keeps them in order with tokens, and we do with fences."""

from __future__ import annotations

import torch
from torch import fx

from fuser.frontend.torch_backend.graphs.nodes import FENCE, is_item, op_name, value_of
from fuser.runtime.common.torch_private import HigherOrderOperator, OpOverload


def untype_tokens(graph: fx.Graph) -> None:
    """A token is traced as an empty tensor, but may be None when the graph runs."""
    for node in graph.nodes:
        if op_name(node) == "with_effects":
            node.meta["val"] = (None, *value_of(node)[1:])
            results = (user for user in node.users if is_item(user) and user.args[1] == 0)
            for token in (node.args[0], *results):
                token.meta["val"] = None


def keep_draws_in_order(graph: fx.Graph) -> None:
    """Makes a fence of each op that may draw from torch's generator."""
    for node in graph.nodes:
        if _may_draw(node.target):
            node.meta[FENCE] = True


def _may_draw(op: object) -> bool:
    if isinstance(op, OpOverload):  # Only ATen's ops are sure to have the tag.
        return op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags
    return isinstance(op, HigherOrderOperator)
