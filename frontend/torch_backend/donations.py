"""Lets backward write a result over a large tensor that forward saved.

The gradient of a loss then takes the place of the logits, which halves the step's peak. It is safe
only if nothing else holds the tensor. The graphs show that for most calls, and each call checks it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable
from typing import Any

from torch import fx

from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.graphs.nodes import bytes_of
from fuser.runtime.common import torch_private

# A tensor that is a smaller share of what backward is given hardly changes the peak.
_LEAST_SHARE = 1 / 8


def private_results(forward: fx.Graph) -> set[str]:
    """The names of the results that share their memory with no input and no other result."""
    results = [each for each in forward.output_node().args[0] if isinstance(each, fx.Node)]  # type: ignore[union-attr]
    holders = Counter(map(_base_of, (*forward.find_nodes(op="placeholder"), *results)))
    return {node.name for node in results if holders[_base_of(node)] == 1}


def _base_of(node: fx.Node) -> fx.Node:
    while aten.is_view(node):
        node = node.all_input_nodes[0]
    return node


def overwritable_inputs(backward: fx.Graph, private: Container[str]) -> list[int]:
    inputs = backward.find_nodes(op="placeholder")
    least = max(_LEAST_SHARE * sum(map(bytes_of, inputs)), 1)
    return [n for n, node in enumerate(inputs) if node.name in private and bytes_of(node) >= least]


def make_private(args: list[Any], positions: Iterable[int]) -> None:
    """Copies those that something else holds, as autograd does if it retains its graph."""
    for position in positions:
        if not torch_private.is_only_holder(args, position):
            old = args[position].detach()
            args[position] = old.new_empty_strided(old.shape, old.stride()).copy_(old)
