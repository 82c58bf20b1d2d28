"""Turns the plain lookups of a `score_mod` into views.

    bias[h, q, k]    ->    bias[None].expand(scores.shape), at the same point as the score

A kernel then loads tiles of it, and its gradient is a sum and no scatter.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fuser.frontend.torch_backend.graphs.nodes import op_name

RANK = 4


class Lookup(NamedTuple):
    axes: tuple[int, ...]
    """The dimension of the scores that each of the buffer's is indexed by."""

    def view_of(self, buffer: Tensor, shape: Sequence[int]) -> Tensor:
        """It broadcasts to the scores."""
        for dim, axis in enumerate(self.axes):
            buffer = buffer.narrow(dim, 0, shape[axis])
        buffer = buffer.permute(sorted(range(buffer.ndim), key=self.axes.__getitem__))
        return buffer[tuple(slice(None) if axis in self.axes else None for axis in range(RANK))]


def without_lookups(
    score_mod: Any, buffers: Sequence[Any], shape: Sequence[int]
) -> tuple[Any, dict[int, Lookup]]:
    """The new function takes one element in the place of each buffer that has a lookup."""
    if not isinstance(score_mod, fx.GraphModule) or not buffers:
        return score_mod, {}
    graph, lookups = copy.deepcopy(score_mod.graph), dict[int, Lookup]()
    _, *parameters = graph.find_nodes(op="placeholder")
    indices = parameters[:RANK]
    for position, (parameter, buffer) in enumerate(zip(parameters[RANK:], buffers)):
        if not isinstance(buffer, Tensor) or not buffer.is_floating_point():
            continue
        steps, axes = _steps_from(parameter, indices)
        fits = (guard_or_false(size >= shape[axis]) for size, axis in zip(buffer.shape, axes))
        if len(axes) == len(set(axes)) == buffer.ndim and all(fits):
            lookups[position] = Lookup(axes)
            for step in steps:
                step.replace_all_uses_with(parameter)
                graph.erase_node(step)
    return (fx.GraphModule(score_mod, graph) if lookups else score_mod), lookups


def _steps_from(node: fx.Node, indices: list[fx.Node]) -> tuple[list[fx.Node], tuple[int, ...]]:
    """`x[h][q]` takes two."""
    steps, axes = [], list[int]()
    while len(node.users) == 1 and op_name(step := next(iter(node.users))) == "aten.index":
        places: Any = step.args[1]
        if step.args[0] is not node or not all(place in indices for place in places):
            break
        steps.append(node := step)
        axes += map(indices.index, places)
    return steps, tuple(axes)
