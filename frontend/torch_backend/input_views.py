"""Takes the results that are views of an input with gaps or shared memory out of Dynamo's graph.

    x.clamp_(-2, 2)     # x is every other column of a matrix
    return x.view(-1)

Tracing takes the view of a dense new value of `x`. With symbolic sizes, AOTAutograd then applies
that view's strides to `x` itself, and silently returns other elements. It does the same to a view
of inputs that share their memory. So we make such views after the call, with the program's own ops.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import fx

from fuser.frontend.torch_backend.graphs.nodes import example_of, hint, is_dense, is_static, op_name
from fuser.runtime.common.torch_private import storage_key

Compiled = Callable[..., Any]


@dataclass(frozen=True)
class InputViews:
    positions: tuple[int, ...] = ()
    """Among the results."""
    make: fx.GraphModule | None = None

    @staticmethod
    def taken_from(module: fx.GraphModule) -> InputViews:
        """Leaves None in the place of each such result."""
        return _Finder(module).take()

    def added_to(self, run: Compiled) -> Compiled:
        if (make := self.make) is None:
            return run

        def with_views(*args: Any) -> Any:
            results, views = run(*args), dict(zip(self.positions, make(*args)))
            return [views.get(position, result) for position, result in enumerate(results)]

        return with_views


class _Finder:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._graph = module, fx.Graph()
        inputs = module.graph.find_nodes(op="placeholder")
        self._copies: dict[fx.Node, Any] = {n: self._graph.placeholder(n.name) for n in inputs}
        tensors = [x for x in map(example_of, inputs) if is_dense(x) and not x.requires_grad]
        holders = Counter(map(storage_key, tensors))
        self._storages = {
            storage_key(x) for x in tensors if _has_gaps(x) or holders[storage_key(x)] > 1
        }

    def take(self) -> InputViews:
        module, end = self._module, self._module.graph.output_node()
        applies = self._storages and not any(map(_reshapes_in_place, module.graph.nodes))
        results = end.args[0] if applies and isinstance(end.args[0], tuple | list) else ()
        views = {
            position: view
            for position, node in enumerate(results)
            if isinstance(node, fx.Node) and self._is_view(example_of(node))
            if (view := self._copy(node))
        }
        if not views:
            return InputViews()
        end.args = (tuple(None if n in views else x for n, x in enumerate(results)),)
        module.recompile()
        self._graph.output(list(views.values()))
        return InputViews(tuple(views), fx.GraphModule({}, self._graph))

    def _is_view(self, x: Any) -> bool:
        if isinstance(x, tuple | list):
            return bool(x) and all(map(self._is_view, x))
        return is_dense(x) and not x.requires_grad and storage_key(x) in self._storages

    def _copy(self, node: fx.Node) -> fx.Node | None:
        """None unless the node follows from the inputs by views and arithmetic on sizes alone."""
        if node not in self._copies:
            self._copies[node] = self._new_copy(node)
        copy: fx.Node | None = self._copies[node]
        return copy

    def _new_copy(self, node: fx.Node) -> fx.Node | None:
        value, operands = example_of(node), node.all_input_nodes
        if same := next((each for each in operands if example_of(each) is value), None):
            return self._copy(same)  # An op in place gives its operand back.
        sizes = value if isinstance(value, torch.Size) else [value]
        is_size = all(type(hint(size)) is int for size in sizes)  # Data gives no hint.
        is_call = node.op in ("call_function", "call_method")
        if is_call and (is_size or self._is_view(value)) and all(map(self._copy, operands)):
            return self._graph.node_copy(node, self._copies.__getitem__)
        return None


def _has_gaps(x: torch.Tensor) -> bool:
    if is_static(x):
        return False
    sizes, strides = [*map(hint, x.shape)], [*map(hint, x.stride())]
    if None in (*sizes, *strides):
        return False
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))
    return bool(hint(x.storage_offset()) or span != prod(sizes))


def _reshapes_in_place(node: fx.Node) -> bool:
    """As `t_` does. A view would then need more than the op that made it."""
    name = op_name(node).removeprefix("aten.")
    packet = getattr(torch.ops.aten, name, None) if re.fullmatch(r"[a-z]\w*_", name) else None
    overloads = (getattr(packet, each) for each in (packet.overloads() if packet else ()))
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)
