"""Spares the backward pass the gradients of outputs that the loss does not depend on.

Autograd fills those with zeros. For a language model that returns its logits beside its loss, that
is the largest tensor of the step, written and read for nothing. So forward asks autograd to pass
None, and backward is compiled for the gradients that it is really given.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx

from fuser.frontend.torch_backend.graphs.nodes import is_dense, value_of
from fuser.frontend.torch_backend.runner import Boxed
from fuser.runtime.common import torch_private
from fuser.runtime.library.layouts import with_plain_memory

Variants = Callable[[tuple[int, ...]], Boxed]
"""Gives the backward graph that does without the gradients at some positions."""


def gradient_inputs(backward: fx.Graph) -> dict[int, fx.Node]:
    """By their positions."""
    inputs = enumerate(backward.find_nodes(op="placeholder"))
    return {position: node for position, node in inputs if node.name.startswith("tangents")}


def can_omit_gradients(backward: fx.Graph) -> bool:
    gradients, sizes = [*map(value_of, gradient_inputs(backward).values())], _sizes(backward)
    return (
        len(gradients) > 1
        and all(map(is_dense, gradients))
        and all(type(n) is int or str(n) in sizes for each in gradients for n in each.shape)
    )


def likely_omitted(backward: fx.Graph) -> list[int]:
    """A graph that returns a scalar has most likely computed the loss itself."""
    gradients = gradient_inputs(backward)
    others = [position for position, node in gradients.items() if value_of(node).ndim]
    return others if len(others) < len(gradients) else []


def omit_gradients(node: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    if not torch_private.is_autograd_compiled():  # it traces all of backward
        node.set_materialize_grads(False)


def variants(
    backward: fx.GraphModule, compile_graph: Callable[[fx.GraphModule], Boxed]
) -> Variants:
    return cache(lambda missing: compile_graph(with_zero_gradients(backward, missing)))


def for_given_gradients(backward: fx.GraphModule, variant: Variants) -> Boxed:
    positions = list(gradient_inputs(backward.graph))

    def run(args: list[Any]) -> Sequence[Any]:
        for position in positions:
            if isinstance(gradient := args[position], torch.Tensor):
                args[position] = with_plain_memory(gradient)
        return variant(tuple([position for position in positions if args[position] is None]))(args)

    return run


def with_zero_gradients(backward: fx.GraphModule, positions: Sequence[int]) -> fx.GraphModule:
    """A copy of the graph that ignores the inputs at `positions`."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(backward.graph, {}))
    inputs, sizes = graph.find_nodes(op="placeholder"), _sizes(graph)
    for node in (inputs[position] for position in positions):
        value = node.meta.pop("val")
        shape = [size if type(size) is int else sizes[str(size)] for size in value.shape]
        with graph.inserting_after(inputs[-1]):
            settings = {"dtype": value.dtype, "device": value.device}
            zeros = graph.call_function(torch.ops.aten.zeros.default, (shape,), settings)
        zeros.meta["val"] = value
        node.replace_all_uses_with(zeros)
    return torch_private.module_without_code(backward, graph)


def _sizes(graph: fx.Graph) -> dict[str, fx.Node]:
    values = ((node, value_of(node)) for node in graph.find_nodes(op="placeholder"))
    return {str(value): node for node, value in values if isinstance(value, torch.SymInt)}
