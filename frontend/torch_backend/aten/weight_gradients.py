"""Computes the gradient of a linear layer's weight before that of its input.

    dx = grad @ w          dw = grad.T @ x
    dw = grad.T @ x   ->   dx = grad @ w

The saved `x` is then freed before `dx` is allocated, and the next kernel finds `dx` in L2.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from fuser.frontend.torch_backend.aten.nodes import is_view
from fuser.frontend.torch_backend.graphs.nodes import bytes_of, is_item, stream_of

_MM, _T = torch.ops.aten.mm.default, torch.ops.aten.t.default


def compute_weight_gradients_first(graph: Graph) -> None:
    for of_weight in graph.find_nodes(op="call_function", target=_MM):
        turned, x = of_weight.args
        of_input = _step_before(of_weight)
        if (
            turned.target is _T
            and of_input.target is _MM
            and of_input.args[0] is turned.args[0]
            and bytes_of(of_input) == bytes_of(x)
            and stream_of(of_input) == stream_of(of_weight)
            and all(user > of_weight for user in of_input.users)
        ):
            of_weight.append(of_input)


def _step_before(node: Node) -> Node:
    node = node.prev
    while is_view(node) and not is_item(node):
        node = node.prev
    return node
