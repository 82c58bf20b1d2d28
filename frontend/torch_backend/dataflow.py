"""Gives each node of an ATen graph a role, and finds what each must read from memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cache

import torch
from torch import fx
from torch._ops import OpOverload

from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.nodes import (
    SYMBOLIC,
    bytes_of,
    is_item,
    mutated_by,
    op_name,
    storages_of,
    value_of,
)

# Ops of an instruction or two. Anything dearer is computed once, since a reader may broadcast it.
_PLAIN_OPS = frozenset(
    f"aten.{name}"
    for name in """_to_copy add arange bitwise_and bitwise_not bitwise_or constant_pad_nd eq full
    full_like ge gt le logical_and logical_not logical_or lt masked_fill mul ne neg new_full
    new_ones new_zeros ones ones_like relu rsub scalar_tensor sub tril triu where zeros
    zeros_like""".split()  # noqa: SIM905
) | {"prims.convert_element_type", "prims.iota"}
_MAX_REPEATED_OPS = 16


class Role(Enum):
    GIVEN = auto()
    """An input or a constant."""
    CALL = auto()
    """Runs in ATen, in the order of the graph."""
    VIEW = auto()
    """Made anew by each region that reads it, and by the host for calls."""
    SCALAR = auto()
    """Arithmetic on sizes, which the host does when it is needed."""
    FUSED = auto()


class Dataflow:
    def __init__(self, graph: fx.Graph, is_fusible: Callable[[fx.Node], bool]) -> None:
        self.output = graph.output_node()
        self.nodes = [node for node in graph.nodes if node is not self.output]
        self.mutated = {s for n in self.nodes for t in mutated_by(n) for s in storages_of(t)}
        self.bytes_of = cache(bytes_of)
        self.roles: dict[fx.Node, Role] = {}
        for node in self.nodes:
            self.roles[node] = self._role(node, is_fusible)
        on_host = (*self.having(Role.CALL), self.output)
        self.stored = {base for node in on_host for base in self.bases(node.all_input_nodes)}
        """What calls and the graph's caller read, themselves or through views."""
        self.repeated: dict[fx.Node, int] = {}
        """Cheap nodes that each region computes for itself, and the ops that this takes."""
        self.reads: dict[fx.Node, list[fx.Node]] = {}
        """For a fused node, what it reads once views and repeated nodes are looked through."""
        for node in self.having(Role.FUSED):
            self._look_through(node)

    def having(self, role: Role) -> list[fx.Node]:
        return [node for node in self.nodes if self.roles[node] is role]

    def bases(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        """`nodes`, with views and scalars replaced by what they are made from."""
        seen: dict[fx.Node, bool] = {}
        pending = list(nodes)
        while pending:
            if (node := pending.pop()) not in seen:
                seen[node] = is_derived = self.roles[node] in (Role.VIEW, Role.SCALAR)
                pending += node.all_input_nodes if is_derived else ()
        return [node for node, is_derived in seen.items() if not is_derived]

    def is_mutated(self, node: fx.Node) -> bool:
        return bool(self.mutated) and not self.mutated.isdisjoint(storages_of(node))

    def _role(self, node: fx.Node, is_fusible: Callable[[fx.Node], bool]) -> Role:
        if node.op in ("placeholder", "get_attr"):
            return Role.GIVEN
        if is_item(node) and (role := self.roles[node.all_input_nodes[0]]) is not Role.GIVEN:
            return role
        if isinstance(value_of(node), SYMBOLIC) and not isinstance(node.target, OpOverload):
            operands = map(value_of, node.all_input_nodes)
            return Role.SCALAR if all(isinstance(v, SYMBOLIC) for v in operands) else Role.CALL
        if not is_fusible(node):
            return Role.CALL
        if aten.is_view(node):
            return Role.CALL if self.is_mutated(node) else Role.VIEW
        return Role.FUSED

    def _look_through(self, node: fx.Node) -> None:
        operands = self.bases(node.all_input_nodes)
        reads = (self.reads[each] if each in self.repeated else [each] for each in operands)
        self.reads[node] = list(dict.fromkeys(value for some in reads for value in some))
        ops = 1 + sum(self.repeated.get(each, 0) for each in operands)
        if ops <= _MAX_REPEATED_OPS and self._is_cheap(node):
            self.repeated[node] = ops

    def _is_cheap(self, node: fx.Node) -> bool:
        """Whether reading a node's operands again moves fewer bytes than storing the node."""
        reads = self.reads[node]
        if op_name(node) not in _PLAIN_OPS or any(map(self.is_mutated, reads)):
            return False
        read, written = sum(map(self.bytes_of, reads)), self.bytes_of(node)
        roles = {self.roles[v] for v in reads if isinstance(value_of(v), torch.Tensor)}
        if node in self.stored:
            return 8 * read <= written and Role.FUSED not in roles
        if Role.FUSED in roles:  # an operand would be stored in its place
            return 2 * read <= written
        # Inputs are in memory for long anyway. This is how a backward graph recomputes.
        turns = 2 if roles <= {Role.GIVEN} else 1
        return 8 * read <= 9 * turns * written  # a bias or a row's mean may ride along
