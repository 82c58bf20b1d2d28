"""Finds the tensors of Dynamo's graph that follow from no input, and computes them."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import fx

from fuser.frontend.torch_backend.graphs.nodes import example_of, is_dense, is_static, op_name
from fuser.runtime.common.torch_private import storage_key, version

# What masks are made of. None of these draws random numbers, or changes under autocast.
_PURE_OPS = (
    "arange full ones tensor zeros full_like ones_like zeros_like new_full new_ones new_zeros",
    "clone contiguous expand getitem permute repeat reshape squeeze transpose unsqueeze view",
    "bool float int long to cat cumsum diff masked_fill tril triu where",
    "abs add floordiv mod mul neg sub eq ge gt le lt ne",
    "and invert or logical_and logical_not logical_or",
)
_PURE_NAMES = frozenset(name for names in _PURE_OPS for name in names.split())


class Constants:
    def __init__(self, graph: fx.Graph) -> None:
        dense = [node for node in graph.nodes if is_dense(example_of(node))]
        self._written = {storage_key(example_of(node)) for node in dense if _may_be_written(node)}
        self._constants: set[fx.Node] = set()
        for node in dense:
            is_fixed = _is_pure(node) and is_static(example_of(node)) and not self.is_written(node)
            if is_fixed and self._constants.issuperset(node.all_input_nodes):
                self._constants.add(node)

    def is_written(self, node: fx.Node) -> bool:
        """Whether the graph may change the node's memory, at any time and through any view."""
        return storage_key(example_of(node)) in self._written

    def value_of(self, node: fx.Node) -> torch.Tensor | None:
        """None unless it is a constant."""
        return computed([node])[0] if node in self._constants else None


def computed(constants: Iterable[fx.Node]) -> tuple[torch.Tensor, ...]:
    """Runs the nodes that they follow from, in Dynamo's graph or in an ATen graph."""

    @cache
    def compute(node: fx.Node) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), compute)
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    try:
        return tuple(map(compute, constants))
    finally:
        compute.cache_clear()  # It refers to itself, and would hold the memory until collected.


def _is_pure(node: fx.Node) -> bool:
    name = op_name(node)
    functions = getattr(torch, name, None), getattr(operator, name, None)
    is_standard = node.op == "call_method" or node.target in functions
    plain = re.sub(r"^__(\w+)__$|^(and|or)_$", r"\1\2", name)  # an operator has two spellings
    return is_standard and plain in _PURE_NAMES


def _may_be_written(node: fx.Node) -> bool:
    """Tracing counts no version for `x[i] = y` or for a Triton kernel, which give no result."""
    value = example_of(node)
    effects = (user for user in node.users if user.op != "output" and example_of(user) is None)
    return value.is_inference() or version(value) > 0 or any(effects)
