"""Makes the streams of a graph explicit. Dynamo only marks each node with the stream it runs on."""

from __future__ import annotations

from typing import Any

from torch import fx

from fuser.frontend.torch_backend.graphs.nodes import (
    attribute_of,
    is_item,
    op_name,
    stream_of,
    tensors_of,
)
from fuser.runtime.library.operators import FUNCTIONS


def unwrap_synchronization(module: fx.GraphModule) -> None:
    """torch threads values through each wait to keep them in order, which a fence does for us."""
    graph = module.graph
    for node in [node for node in graph.nodes if op_name(node) == "control_deps"]:
        _, holder, *operands = node.args
        inner = attribute_of(module, holder).graph
        given = dict(zip(inner.find_nodes(op="placeholder"), operands, strict=True))
        with graph.inserting_before(node):
            results: Any = graph.graph_copy(inner, given)
        if isinstance(results, tuple | list):
            for item in [user for user in node.users if is_item(user)]:
                item.replace_all_uses_with(results[item.args[1]])
                graph.erase_node(item)
            results = results[0]
        node.replace_all_uses_with(results)
        graph.erase_node(node)


def switch_streams(graph: fx.Graph) -> bool:
    """Enters and leaves streams where the marks change, and says whether any does."""
    entered: tuple[int, fx.Node] | None = None
    crossing: dict[fx.Node, None] = {}
    has_switches = False
    for node in list(graph.nodes):
        if node.op != "output" and not (node.op == "call_function" and _does_work(node)):
            continue
        wanted = stream_of(node)
        with graph.inserting_before(node):
            if entered and entered[0] != wanted:
                graph.call_function(FUNCTIONS["stream.leave"], (entered[1],))
                entered = None
            if not entered and wanted is not None:
                entered = wanted, graph.call_function(FUNCTIONS["stream.enter"], (wanted,))
                has_switches = True
        read = (each for each in node.all_input_nodes if tensors_of(each))
        crossing.update((each, None) for each in read if stream_of(each) != wanted)
    if has_switches:
        # The allocator hands freed memory on at once, without waiting for another stream's reads.
        with graph.inserting_before(graph.output_node()):
            graph.call_function(FUNCTIONS["identity"], (list(crossing),))
    return has_switches


def _does_work(node: fx.Node) -> bool:
    return not is_item(node) and bool(tensors_of(node) or not node.users)
