"""Adds nodes to a graph that has been traced already."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.graphs.editing import add_node, describe
from fuser.frontend.torch_backend.graphs.nodes import attribute_of, inverse, op_name, value_of
from fuser.runtime.common import torch_private


class Writer:
    """Its nodes come before `origin`, whose line they get. If it `is_backward`, the partitioner
    cannot compute them ahead and save them."""

    def __init__(self, origin: fx.Node, is_backward: bool) -> None:
        self.origin, self.is_backward = origin, is_backward
        self.written: list[fx.Node] = []

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        with self.origin.graph.inserting_before(self.origin):
            return self._assign(add_node(self.origin, op, *args, **kwargs))

    def trace(self, function: Callable[..., Any], *args: fx.Node) -> Any:
        """Adds the ops that `function` runs, and gives nodes for the tensors that it returns."""
        traced = torch_private.trace_again(function, [*map(value_of, args)], aten.decompositions())
        traced.graph.eliminate_dead_code()
        copies = dict(zip(traced.graph.find_nodes(op="placeholder"), args))
        graph, device = self.origin.graph, aten.device_of(args[0])
        for node in traced.graph.nodes:
            if (number := _number_in(traced, node)) is not None:
                options = {"dtype": value_of(node).dtype, "device": device}
                copies[node] = self.call(torch.ops.aten.full.default, [], number, **options)
            elif node.op == "call_function":
                with graph.inserting_before(self.origin):
                    copy = graph.node_copy(node, copies.__getitem__)
                copies[node] = self._assign(describe(copy, self.origin, value_of(node)))
        return fx.map_arg(traced.graph.output_node().args[0], copies.__getitem__)

    def _assign(self, node: fx.Node) -> fx.Node:
        torch_private.assign_to_pass(node, self.is_backward)
        self.written.append(node)
        return node


def replace_call(
    module: fx.GraphModule, node: fx.Node, function: Callable[..., Any], is_backward: bool
) -> None:
    """Puts the ops of `function` in the place of a call with the same arguments and results."""
    constants = (each for each in node.all_input_nodes if each.op == "get_attr")
    bodies = {c: g for c in constants if isinstance(g := attribute_of(module, c), fx.GraphModule)}
    inputs = [each for each in node.all_input_nodes if each not in bodies]

    def on_values(*values: Any) -> Any:
        known: dict[fx.Node, Any] = bodies | dict(zip(inputs, values))
        args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
        return function(*args, **kwargs)

    writer = Writer(node, is_backward)
    try:
        _hand_over(node, writer.trace(on_values, *inputs))
    finally:
        for each in (*reversed(writer.written), *bodies):
            if not each.users:
                module.graph.erase_node(each)


def _hand_over(node: fx.Node, results: Any) -> None:
    if isinstance(results, Sequence):
        for item in list(node.users):
            _hand_over(item, results[item.args[1]])  # type: ignore[index]
    else:
        node.replace_all_uses_with(results)
    node.graph.erase_node(node)


def _number_in(module: fx.GraphModule, node: fx.Node) -> Any:
    """`vmap` casts Python's numbers as if they were tensors, and `torch.tensor` makes constants."""
    if node.op == "get_attr":
        constant = attribute_of(module, node)
        if constant.ndim:
            raise NotImplementedError("it makes a tensor from a list of numbers")
        with torch_private.unset_fake_temporarily():
            return constant.item()
    is_cast = op_name(node) == "aten._to_copy"
    return node.args[0] if is_cast and isinstance(node.args[0], int | float) else None


def laid_out_as(x: Tensor, model: Tensor) -> Tensor:
    """With the dtype of `model`, and its order of dimensions in memory."""
    order = list(model.dim_order())
    dense = x.to(model.dtype).permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute(inverse(order))
