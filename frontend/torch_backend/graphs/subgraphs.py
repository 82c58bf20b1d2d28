"""Parts of a graph that are compiled as graphs of their own, and called as functions.

A plan is for one device, and knows all its sizes when it starts. So the ops on a size that depends
on data are planned once that size is known, and those on another GPU for that GPU. The bodies of
control flow are graphs of their own already.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from fuser.frontend.torch_backend.graphs.nodes import (
    attribute_of,
    is_item,
    is_mutation,
    op_name,
    symbols_of,
    tensors_of,
    value_of,
)
from fuser.runtime.common.torch_private import HigherOrderOperator, module_without_code

Compile = Callable[[fx.GraphModule], Callable[..., Any]]

# These only ever call their bodies. Others, such as `flex_attention`, look into them.
_CONTROL_FLOW = frozenset(
    ("cond", "invoke_subgraph", "map_impl", "scan", "while_loop", "while_loop_stack_output")
)


def compile_bodies(module: fx.GraphModule, compile_body: Compile) -> None:
    for node in module.graph.nodes:
        if isinstance(node.target, HigherOrderOperator) and op_name(node) in _CONTROL_FLOW:
            for position, arg in enumerate(node.args):
                is_constant = isinstance(arg, fx.Node) and arg.op == "get_attr"
                if is_constant and isinstance(body := attribute_of(module, arg), fx.GraphModule):
                    node.update_arg(position, compile_body(body))


def outline_spans(
    module: fx.GraphModule,
    device: torch.device,
    is_fusible: Callable[[fx.Node], bool],
    compile_span: Compile,
) -> None:
    """Replaces each run of ops that a plan for `device` could not fuse by one call."""
    graph = module.graph
    given = {each for node in graph.find_nodes(op="placeholder") for each in symbols_of(node)}
    for span in list(_spans(graph, given, device, is_fusible)):
        members = set(span)
        inputs = _inputs_of(span, _binders(graph, before=span[0]))
        outputs = [node for node in span if not members.issuperset(node.users)]
        function = compile_span(module_without_code(module, extract(inputs, span, outputs)))
        with graph.inserting_before(span[0]):
            call = graph.call_function(operator.call, (function, *inputs))  # type: ignore[arg-type]
            call.meta["val"] = [value_of(node) for node in outputs]
            for position, node in enumerate(outputs):
                item = graph.call_function(operator.getitem, (call, position))
                item.meta["val"] = value_of(node)
                node.replace_all_uses_with(item)
        for node in reversed(span):
            graph.erase_node(node)


def extract(
    inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> fx.Graph:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, copy in copies.items():
        copy.meta["val"] = value_of(node)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return graph


def _spans(
    graph: fx.Graph,
    given: set[sympy.Symbol],
    device: torch.device,
    is_fusible: Callable[[fx.Node], bool],
) -> Iterator[list[fx.Node]]:
    """Each starts and ends with such an op, and holds none that brings a new symbol or writes."""
    known, span, waiting = set(given), list[fx.Node](), list[fx.Node]()
    place: torch.device | None = None
    for node in graph.nodes:
        if node.op not in ("call_function", "output"):
            continue
        symbols, tensors = symbols_of(node), tensors_of(node)
        own = tensors[0].device if tensors and tensors[0].device.type == device.type else None
        read = (symbols_of(operand) for operand in node.all_input_nodes)
        is_foreign = own is not None and (own != device or not symbols.union(*read) <= given)
        is_foreign = is_foreign and is_fusible(node)
        must_stay = node.op == "output" or not symbols <= known or is_mutation(node)
        known |= symbols
        if span and (must_stay or (own is not None and own != place)):
            yield span
            span = []
        if is_foreign and not must_stay:
            span += [*waiting, node] if span else [node]
            place, waiting = own, []
        elif span and is_item(node) and node.args[0] in span:
            span.append(node)
        else:
            waiting.append(node)


def _binders(graph: fx.Graph, before: fx.Node) -> dict[sympy.Symbol, fx.Node]:
    """For each symbol, a node whose value it is."""
    found: dict[sympy.Symbol, fx.Node] = {}
    for node in graph.nodes:
        if node is before:
            break
        if isinstance(value := value_of(node), torch.SymInt) and value.node.expr.is_Symbol:
            found.setdefault(value.node.expr, node)
    return found


def _inputs_of(span: Sequence[fx.Node], binders: dict[sympy.Symbol, fx.Node]) -> list[fx.Node]:
    members = set(span)
    read = [each for node in span for each in node.all_input_nodes if each not in members]
    symbols = sorted({each for node in (*read, *span) for each in symbols_of(node)}, key=str)
    return list(dict.fromkeys((*read, *(binders[each] for each in symbols if each in binders))))
