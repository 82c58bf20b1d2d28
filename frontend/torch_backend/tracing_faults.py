"""Keeps updates in place away from AOTAutograd where its tracing would silently get them wrong.

Dynamo's graph still has the program's own ops, and its example values show what was written.
"""

from __future__ import annotations

import re

import torch
from torch import fx

from fuser.frontend.torch_backend.graphs.nodes import example_of, hint, is_dense, op_name
from fuser.runtime.common.torch_private import SET_GRAD_ENABLED, tree_leaves, version

# Out of place, these give a contiguous result whatever the layout of their destination.
_INDEXED_UPDATES = "index_add_", "index_copy_"


def untraceable_update(graph: fx.Graph) -> str | None:
    """Why the graph has to run in eager, if it has to."""
    records_gradients = torch.is_grad_enabled()
    for node in graph.nodes:
        name, value = op_name(node).removeprefix("aten."), example_of(node)
        is_written = is_dense(value) and not value.is_inference() and version(value) > 0
        if node.target is SET_GRAD_ENABLED:
            records_gradients = bool(node.args[0])
        elif node.op == "placeholder" and is_written and _stands_for_a_float(value):
            return "it updates a float64 scalar on the CPU, and torch's tracing would drop that"
        elif name == "detach" and is_written and value.requires_grad:
            return "it writes through detach(), and torch's tracing would lose the gradient"
        elif records_gradients and re.fullmatch(r"_foreach_\w+_", name):
            operands = tree_leaves([*map(example_of, node.all_input_nodes)])
            if any(is_dense(each) and each.requires_grad for each in operands):
                return f"it differentiates {name}, and torch's tracing gets such gradients wrong"
    return None


def _stands_for_a_float(x: torch.Tensor) -> bool:
    return x.is_cpu and x.ndim == 0 and x.dtype is torch.float64


def keep_layouts_of_updates(module: fx.GraphModule) -> None:
    """Lets `x.index_copy_(...)` update a view of `x` in the order of memory, or else the values
    that are computed from `x` afterwards would be contiguous, unlike eager's."""
    graph = module.graph
    calls = (node for node in graph.nodes if node.target in _INDEXED_UPDATES)
    updates = {node: order for node in calls if (order := _permuted_order(node))}
    for node, order in updates.items():
        x, dim, index, source = node.args[:4]
        with graph.inserting_before(node):
            view, rows = (graph.call_method("permute", (each, order)) for each in (x, source))
        node.replace_all_uses_with(x)
        node.args = view, order.index(dim % len(order)), index, rows, *node.args[4:]
    if updates:
        module.recompile()


def _permuted_order(node: fx.Node) -> list[int] | None:
    """The destination's dimensions in the order of memory, if that is not the usual one."""
    match node.args:
        case fx.Node() as destination, int(), _, fx.Node() as source, *_:
            x, rows = example_of(destination), example_of(source)
        case _:
            return None
    if not is_dense(x) or not is_dense(rows) or rows.ndim != x.ndim:
        return None
    sizes, strides = [*map(hint, x.shape)], [*map(hint, x.stride())]
    if None in strides:
        return None
    order = sorted(range(x.ndim), key=lambda dim: -strides[dim])
    long = [dim for dim in order if sizes[dim] != 1]
    return order if long != sorted(long) else None
