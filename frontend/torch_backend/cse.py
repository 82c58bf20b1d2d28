"""Merges equal nodes of an ATen graph. torch's own pass imports Inductor, which takes a second."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import fx
from torch._ops import OpOverload

from fuser.frontend.torch_backend.nodes import is_item, is_mutation, op_name, storages_of

_UNREPEATABLE = {
    torch.Tag.nondeterministic_seeded,
    torch.Tag.data_dependent_output,  # each call binds symbols of its own
    torch.Tag.dynamic_output_shape,
}


def merge_equal_nodes(graph: fx.Graph) -> None:
    """Results of the graph keep memory of their own, and nothing merges across a mutation."""
    returned = {s for node in graph.output_node().all_input_nodes for s in storages_of(node)}
    known: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if is_mutation(node):
            known.clear()
        elif _is_pure(node) and returned.isdisjoint(storages_of(node)):
            key = node.target, repr((node.args, node.kwargs)), node.meta.get("recompute")
            if (first := known.setdefault(key, node)) is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _is_pure(node: fx.Node) -> bool:
    if not isinstance(op := node.target, OpOverload):
        return is_item(node)
    is_repeatable = _UNREPEATABLE.isdisjoint(op.tags) and "empty" not in op_name(node)
    return op.namespace in ("aten", "prims") and is_repeatable and bool(node.users)
