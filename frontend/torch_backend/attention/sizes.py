"""Frees the scores from the nodes that want only their sizes, since the scores will not exist.

ones_like(scores)    ->    full(scores.shape, 1)
scores.size(2)       ->    q.size(2)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuser.frontend.torch_backend.attention.nodes import is_size, is_tensor, numel, operand
from fuser.frontend.torch_backend.graphs.editing import add_node
from fuser.frontend.torch_backend.graphs.nodes import op_name, value_of

_aten = torch.ops.aten
_FILLS = {"ones": 1, "zeros": 0, "full": None}
_LIKE = {f"aten.{name}_like": fill for name, fill in _FILLS.items()}
_NEW = {f"aten.new_{name}": fill for name, fill in _FILLS.items()}
_FACTORIES = _LIKE | _NEW


def detach_factories(graph: fx.Graph) -> None:
    for node in [node for node in graph.nodes if op_name(node) in _FACTORIES]:
        example, fill = value_of(node), _FACTORIES[op_name(node)]
        if not is_tensor(node) or not numel(node) or not example.is_contiguous():
            continue
        if node.kwargs.get("pin_memory"):
            continue
        with graph.inserting_before(node):
            sizes = node.args[1] if op_name(node) in _NEW else _sizes_of(operand(node))
            number = node.args[-1] if fill is None else fill
            options = {"dtype": example.dtype, "device": example.device}
            node.replace_all_uses_with(add_node(node, _aten.full.default, sizes, number, **options))
        graph.erase_node(node)


def detach_sizes(wide: set[fx.Node]) -> None:
    """Leaves a size that no earlier tensor has."""
    for reader in sorted({user for node in wide for user in node.users if is_size(user)}):
        _detach_size(reader, wide)


def _detach_size(reader: fx.Node, wide: set[fx.Node]) -> None:
    wanted, node = value_of(reader), reader
    while (node := node.prev).op != "root":
        sizes = value_of(node).shape if is_tensor(node) and node not in wide else ()
        for dim in (d for d, size in enumerate(sizes) if statically_known_true(size == wanted)):
            reader.target, reader.args = _aten.sym_size.int, (node, dim)
            return


def _sizes_of(node: fx.Node) -> list[Any]:
    sizes = enumerate(value_of(node).shape)
    return [n if type(n) is int else add_node(node, _aten.sym_size.int, node, d) for d, n in sizes]
