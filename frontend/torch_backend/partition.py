"""Cuts the joint graph into a forward and a backward graph, with torch's min-cut partitioner."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx

from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.graphs.nodes import STORED, is_item, op_name, value_of
from fuser.frontend.torch_backend.overwrites import Overwrites
from fuser.frontend.torch_backend.version_checks import VersionCheck
from fuser.runtime.common import torch_private

# Drawing a random number again costs about as much as storing a mask and reading it. A scatter
# takes a kernel of its own, and may choose differently among repeated indices the second time.
_SCATTERS = (
    *("_unsafe_index_put", "index_copy", "index_fill", "index_put", "scatter"),
    *("histc", "index_add", "index_reduce", "scatter_add", "scatter_reduce"),
)
_SCANS = "cumprod", "cumsum", "logcumsumexp"  # One could seldom share a kernel with its gradient.
_EXPENSIVE_OPS = frozenset({"fuser.uniform", *(f"aten.{name}" for name in _SCATTERS + _SCANS)})


class Partition(NamedTuple):
    forward: fx.GraphModule
    backward: fx.GraphModule
    version_checks: list[VersionCheck]


def partition(
    joint: fx.GraphModule,
    inputs: Any,
    simplify: Callable[[fx.GraphModule], None],
    is_fusible: Callable[[fx.Node], bool],
    **settings: Any,
) -> Partition:
    """`settings` are those that AOTAutograd gives a partitioner."""
    static_inputs = settings.get("static_lifetime_input_indices") or ()
    # Only the graph as it was traced shows what eager saves.
    overwrites = Overwrites(joint.graph, settings["num_fwd_outputs"], static_inputs)
    simplify(joint)
    is_fusible = cache(is_fusible)

    def is_cheap(node: fx.Node) -> bool:
        """Ops with several results, such as norms, return the statistics that backward needs."""
        return (
            isinstance(value_of(node), torch.Tensor)
            and is_fusible(node)
            and op_name(node) not in _EXPENSIVE_OPS
            and not aten.is_matched_exactly(node)
            and STORED not in node.meta
        )

    banned = overwrites.ban_recomputation(is_cheap)
    forward, backward = torch_private.min_cut_partition(
        joint,
        inputs,
        lambda usual: _OpTypes(usual, is_fusible, lambda n: n not in banned and is_cheap(n)),
        **settings,
    )
    overwrites.copy_saved_tensors(forward, backward)
    return Partition(forward, backward, overwrites.version_checks(forward))


class _OpTypes:
    """Stands in for the partitioner's lists of ops, which describe Inductor."""

    def __init__(
        self,
        usual: Any,
        is_fusible: Callable[[fx.Node], bool],
        is_recomputable: Callable[[fx.Node], bool],
    ) -> None:
        self._usual, self._is_fusible, self._is_recomputable = usual, is_fusible, is_recomputable

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def is_view(self, node: fx.Node) -> bool:
        return bool(self._usual.is_view(node)) or (aten.is_view(node) and not is_item(node))

    def is_fusible(self, node: fx.Node) -> bool:
        if isinstance(value_of(node), torch.Tensor | tuple | list):
            return self._is_fusible(node)
        return bool(self._usual.is_fusible(node))

    def is_recomputable(self, node: fx.Node) -> bool:
        if isinstance(value_of(node), torch.Tensor | tuple | list):
            return self._is_recomputable(node)
        return bool(self._usual.is_fusible(node))  # arithmetic on sizes
