"""What the backend must know about a node, apart from whether it can be translated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from fuser.frontend.torch_backend.aten.rules import overloads
from fuser.frontend.torch_backend.graphs.nodes import is_item, tensors_of
from fuser.runtime.common.torch_private import OpOverload

_ALIASES = overloads("alias detach")
UNDECLARED_VIEWS = overloads("_unsafe_view unsafe_split unsafe_split_with_sizes")


def is_view(node: Node) -> bool:
    target = producer_of(node).target
    return isinstance(target, OpOverload) and (target.is_view or target in UNDECLARED_VIEWS)


def is_matched_exactly(node: Node) -> bool:
    """Whether `node` must be saved rather than computed again. The gradient of a maximum finds
    it with `==`, and another kernel may round it differently."""
    return any(
        is_matched_exactly(user) if is_view(user) else user.target is torch.ops.aten.eq.Tensor
        for user in node.users
    ) and any(example.is_floating_point() for example in tensors_of(node))


def device_of(node: Node) -> torch.device:
    """The device of the results. The node must have at least one tensor among them."""
    return tensors_of(producer_of(node))[0].device


def producer_of(node: Node) -> Node:
    while is_item(node) and isinstance(node.args[0], Node):
        node = node.args[0]
    return node


def source_of(node: Node) -> Node:
    """The node that computes what `node` is a view or an item of."""
    while is_view(node := producer_of(node)):
        node = node.all_input_nodes[0]
    return node


def before_aliases(node: Any) -> Any:
    """Autograd saves a tensor through these."""
    while isinstance(node, Node) and node.target in _ALIASES:
        node = node.args[0]
    return node


def readers_of(node: Node) -> Iterator[Node]:
    """The nodes that use `node`, or its views or items."""
    for user in node.users:
        yield from readers_of(user) if is_item(user) or is_view(user) else [user]


def examples_of(node: Node) -> Sequence[Any]:
    example = node.meta.get("val")
    return example if isinstance(example, list | tuple) else [example]
