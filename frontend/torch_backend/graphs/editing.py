"""Adds nodes to a graph, with the example values that later steps read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg

from fuser.frontend.torch_backend.graphs.nodes import (
    example_of,
    inverse,
    memory_order,
    value_of,
)
from fuser.runtime.common.torch_private import tracing_with

# These describe the result of one node, and would be wrong on another.
_OWN_METADATA = "tensor_meta", "unbacked_bindings"


def add_node(origin: Node, op: Callable[..., Any], *args: Any, **options: Any) -> Node:
    """At the graph's insertion point. It does a part of the work of `origin`."""
    values, named = map_arg((args, options), value_of)
    with tracing_with([*map(value_of, (origin, *origin.all_input_nodes))]):
        example = op(*values, **named)
    return describe(origin.graph.call_function(op, args, options), origin, example)


def describe(node: Node, origin: Node, example: Any) -> Node:
    """Gives a new node the line, the stream and the partitioner's marks of `origin`."""
    node.meta = {key: value for key, value in origin.meta.items() if key not in _OWN_METADATA}
    node.meta["val"] = example
    return node


def follow_with(node: Node, op: Callable[..., Any], *args: Any) -> Node:
    """Adds a node that takes over the users and the memory of `node`, which may be among `args`."""
    example, users = value_of(node), list(node.users)
    last = add_node(node, op, *args)
    last.meta["val"] = example
    node.meta["val"] = example.new_empty_strided(example.shape, example.stride())
    for user in users:
        user.replace_input_with(node, last)
    return last


def keep_layout(node: Node) -> None:
    """Gives a changed node of Dynamo's graph its old layout, since the program may `view` it."""
    graph, order, users = node.graph, memory_order(example_of(node)), list(node.users)
    # A method of a node without an example would keep the graph out of AOTAutograd's cache.
    with graph.inserting_before(node.next):
        ordered = graph.call_function(torch.permute, (node, order))
        dense = graph.call_function(torch.ops.aten.contiguous.default, (ordered,))
        result = graph.call_function(torch.permute, (dense, inverse(order)))
    result.meta = dict(node.meta)
    for user in users:
        user.replace_input_with(node, result)
