"""Cuts the joint graph into a forward and a backward graph, with torch's min-cut partitioner."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import fx

from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.graphs.nodes import is_item, op_name, value_of
from fuser.runtime.common.torch_private import min_cut_partition

# Drawing a random number again costs about as much as storing a mask and reading it.
_DEAR_OPS = frozenset({"fuser.uniform"})


class _OpTypes:
    """Stands in for the partitioner's lists of ops, which describe Inductor."""

    def __init__(self, usual: Any, is_fusible: Callable[[fx.Node], bool]) -> None:
        self._usual, self._is_ours = usual, cache(is_fusible)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def is_view(self, node: fx.Node) -> bool:
        return bool(self._usual.is_view(node)) or (aten.is_view(node) and not is_item(node))

    def is_fusible(self, node: fx.Node) -> bool:
        if not isinstance(value_of(node), torch.Tensor | tuple | list):
            return bool(self._usual.is_fusible(node))
        return self._is_ours(node)

    def is_recomputable(self, node: fx.Node) -> bool:
        """Ops with several results, such as norms, return the statistics that backward needs."""
        is_single = not isinstance(value_of(node), tuple | list)
        is_cheap = self.is_fusible(node) and is_single and op_name(node) not in _DEAR_OPS
        return is_cheap and not aten.is_matched_exactly(node)


def partition(
    joint: fx.GraphModule, inputs: Any, is_fusible: Callable[[fx.Node], bool], **settings: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    return min_cut_partition(joint, inputs, lambda usual: _OpTypes(usual, is_fusible), **settings)
