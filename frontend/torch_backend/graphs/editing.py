"""Adds nodes to an ATen graph, with the example values that later steps read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Node, map_arg

from fuser.frontend.torch_backend.graphs.nodes import value_of


def add_node(origin: Node, op: Callable[..., Any], *args: Any, **options: Any) -> Node:
    """At the graph's insertion point. It does a part of the work of `origin`, and so gets its line,
    its stream and its marks for the partitioner."""
    node = origin.graph.call_function(op, args, options)
    node.meta = origin.meta | {"val": op(*map_arg(args, value_of), **options)}
    node.meta.pop("tensor_meta", None)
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
