"""Takes the bias out of a convolution that stays with ATen, and its gradient too.

cuDNN's kernels have no bias, so ATen adds it in a kernel of its own, and sums its gradient in
another. Written as ops of the graph, both fuse with their neighbours.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from fuser.frontend.torch_backend.aten.nodes import readers_of
from fuser.frontend.torch_backend.aten.objections import objection
from fuser.frontend.torch_backend.graphs.editing import add_node, follow_with
from fuser.frontend.torch_backend.graphs.nodes import is_dense, is_item, value_of

_aten = torch.ops.aten
_BIAS = 2  # among the operands of forward, and among the results of backward


def split_convolution_biases(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=_aten.convolution.default):
        if node.args[_BIAS] is not None and _gains_from_split(node):
            _add_bias_after(node)
    for node in graph.find_nodes(op="call_function", target=_aten.convolution_backward.default):
        for item in [user for user in node.users if is_item(user) and user.args[1] == _BIAS]:
            if is_dense(value_of(item)) and objection(node):
                _sum_bias_gradient_before(node, item)


def _gains_from_split(node: Node) -> bool:
    """ATen's own kernel for depthwise filters does take a bias."""
    *_, groups = node.args
    bias: Any = node.args[_BIAS]
    has_neighbour = any(not objection(reader) for reader in readers_of(node) if reader.users)
    is_alike = value_of(bias).dtype is value_of(node).dtype
    return is_alike and (groups == 1 or has_neighbour) and objection(node) is not None


def _add_bias_after(node: Node) -> None:
    bias = node.args[_BIAS]
    node.update_arg(_BIAS, None)
    with node.graph.inserting_before(node.next):
        shaped = add_node(node, _aten.view.default, bias, [-1] + [1] * (value_of(node).ndim - 2))
        follow_with(node, _aten.add.Tensor, node, shaped)


def _sum_bias_gradient_before(node: Node, item: Node) -> None:
    grad: Any = node.args[0]
    mask: Any = node.args[-1]
    with node.graph.inserting_before(node):
        total = add_node(item, _aten.sum.dim_IntList, grad, [0, *range(2, value_of(grad).ndim)])
    item.replace_all_uses_with(total)
    node.graph.erase_node(item)
    node.update_arg(len(node.args) - 1, [*mask[:_BIAS], False])
    node.meta["val"] = (*value_of(node)[:_BIAS], None)
