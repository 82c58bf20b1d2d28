"""Merges equal nodes of an ATen graph. torch's own pass imports Inductor, which takes a second."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import fx

from fuser.frontend.torch_backend.graphs.nodes import (
    is_fence,
    is_item,
    op_name,
    storages_of,
    stream_of,
)
from fuser.runtime.common.torch_private import OpOverload

_UNREPEATABLE = {
    torch.Tag.nondeterministic_seeded,
    torch.Tag.data_dependent_output,  # each call binds symbols of its own
    torch.Tag.dynamic_output_shape,
}


def merge_equal_nodes(graph: fx.Graph) -> None:
    """Results of the graph keep memory of their own, and nothing merges across a fence."""
    returned = {s for node in graph.output_node().all_input_nodes for s in storages_of(node)}
    known: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if is_fence(node) or op_name(node) == "control_deps":
            known.clear()
        elif _is_pure(node) and returned.isdisjoint(storages_of(node)):
            arguments = repr((node.args, node.kwargs))
            key = node.target, arguments, node.meta.get("recompute"), stream_of(node)
            if (first := known.setdefault(key, node)) is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _is_pure(node: fx.Node) -> bool:
    if not isinstance(op := node.target, OpOverload):
        return is_item(node)
    is_repeatable = _UNREPEATABLE.isdisjoint(op.tags) and "empty" not in op_name(node)
    return op.namespace in ("aten", "prims") and is_repeatable and bool(node.users)
