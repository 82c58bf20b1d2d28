"""Says what each node of an ATen graph becomes in the IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from itertools import dropwhile

import torch
from torch import fx

from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.aten.rules import Untranslatable
from fuser.frontend.torch_backend.aten.sizes import Sizes
from fuser.frontend.torch_backend.aten.types import Types
from fuser.frontend.torch_backend.graphs.nodes import (
    is_fence,
    is_item,
    op_name,
    overlaps_itself,
    storages_of,
    tensors_of,
    value_of,
)

_COPY = torch.ops.aten.copy_.default
_FUNCTIONAL_COPY = torch.ops.aten.copy.default


class Role(Enum):
    GIVEN = auto()
    """An input or a constant: an argument of the function."""
    SIZE = auto()
    """Arithmetic on sizes: an expression."""
    VIEW = auto()
    """View ops for the kernels that read it, and an alias for the calls."""
    ALIAS = auto()
    """A view that has no rule, and so is an alias for the kernels too."""
    FUSED = auto()
    """The ops that its rule writes."""
    UPDATE = auto()
    """A copy over an input that nothing reads afterwards."""
    CALL = auto()
    """An opaque call."""


class Roles:
    def __init__(
        self, graph: fx.Graph, sizes: Sizes, types: Types, is_fusible: Callable[[fx.Node], bool]
    ) -> None:
        self._sizes, self._types, self._is_fusible = sizes, types, is_fusible
        self.of: dict[fx.Node, Role] = {}
        self.unreliable: set[fx.Node] = set()
        """Those whose traced layout cannot be real, as their elements would overlap."""
        *nodes, end = graph.nodes
        for node in nodes:
            self.of[node] = self._role(node)
        self._find_updates(nodes)
        self.awaiting_fence = self._copies_after_a_fence(nodes)
        """In `y = x * 2; event.wait(); x.copy_(y)`, the kernel of `y` must not write to `x`."""
        on_host = (node for node in nodes if self.of[node] in (Role.CALL, Role.ALIAS))
        self.stored = {self.base(each) for node in (*on_host, end) for each in node.all_input_nodes}
        """What calls, aliases and the graph's caller need in memory, itself or through views."""

    def base(self, node: fx.Node) -> fx.Node:
        while self.of[node] in (Role.VIEW, Role.ALIAS):
            node = node.all_input_nodes[0]
        return node

    def _role(self, node: fx.Node) -> Role:
        if node.op in ("placeholder", "get_attr"):
            return Role.GIVEN
        if isinstance(value := value_of(node), torch.SymInt) and self._sizes.can_express(value):
            return Role.SIZE
        operands, is_view = node.all_input_nodes, aten.is_view(node)
        if is_view and operands[0] in self.unreliable:
            self.unreliable.add(node)
            return Role.CALL
        if not is_view and not aten.is_view(aten.producer_of(node)) and overlaps_itself(value):
            self.unreliable.add(node)
        if is_item(node):
            return Role.CALL if self.of[operands[0]] is Role.GIVEN else self.of[operands[0]]
        is_fused = self._has_types(node) and all(map(self._is_readable, operands))
        is_fused = is_fused and self._is_fusible(node)
        if not is_view:
            return Role.FUSED if is_fused else Role.CALL
        if not self._can_alias(node):
            return Role.CALL
        return Role.VIEW if is_fused else Role.ALIAS

    def _has_types(self, node: fx.Node) -> bool:
        return all(self._types.is_in_memory(example) for example in tensors_of(node))

    def _is_readable(self, node: fx.Node) -> bool:
        """Whether a rule can take it. A call's integer is none of the function's sizes."""
        if isinstance(value_of(node), torch.SymInt):
            return self._sizes.can_express(value_of(node))
        return self._types.is_known(value_of(node))

    def _can_alias(self, node: fx.Node) -> bool:
        base = self.base(node.all_input_nodes[0])
        whole = value_of(base)
        if not self._types.is_in_memory(whole) or not self._has_types(node):
            return False
        # That offset counts from the start of the storage, and no guard fixes an input's own.
        if op_name(node) == "aten.as_strided" and self.of[base] is Role.GIVEN:
            return False
        try:
            for view in tensors_of(node):
                self._sizes(view.storage_offset() - whole.storage_offset())
        except Untranslatable:
            return False
        return all(view.dtype is whole.dtype for view in tensors_of(node))

    def _find_updates(self, nodes: Iterable[fx.Node]) -> None:
        copies = [node for node in nodes if node.target is _COPY]
        if not copies:
            return
        read_later: set[int] = set()
        for node in reversed(list(nodes)):
            if node.target is _COPY and self._can_update(node, read_later):
                self.of[node] = Role.UPDATE
            if self.of[node] in (Role.FUSED, Role.CALL, Role.UPDATE):
                read_later.update(*map(storages_of, node.all_input_nodes))

    def _copies_after_a_fence(self, nodes: Sequence[fx.Node]) -> set[fx.Node]:
        updates = (node for node in nodes if self.of[node] is Role.UPDATE)
        new_values = {self.base(node.all_input_nodes[-1]) for node in updates}
        later = dropwhile(lambda node: self.of[node] is not Role.CALL or not is_fence(node), nodes)
        return {node for node in later if node in new_values and node.target is _FUNCTIONAL_COPY}

    def _can_update(self, copy: fx.Node, read_later: set[int]) -> bool:
        target, source = copy.args[:2]
        if not isinstance(target, fx.Node) or not isinstance(source, fx.Node):
            return False
        old, new = value_of(target), value_of(source)
        return (
            target.op == "placeholder"
            and self._types.is_in_memory(old)
            and self._types.is_in_memory(new)
            and not overlaps_itself(old)
            and old.is_complex() >= new.is_complex()
            and read_later.isdisjoint(storages_of(target))
        )
