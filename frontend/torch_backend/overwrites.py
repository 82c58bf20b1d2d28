"""Keeps gradients right when an input or a result of forward is overwritten before backward.

The partitioner likes to save these tensors, since they are in memory anyway, and to recompute from
them what eager saves. In eager a program may overwrite whatever eager did not save:

    y = x * b.flip(0)    # eager saves the flipped copy; the partitioner would save b
    b.add_(1)

A tensor that we save where eager does not is *borrowed*. It is *protected* by saving a copy, or by
banning the recomputation of its readers if their results are smaller. An input that forward itself
overwrites is always protected. The others are protected within a small budget, since borrowing the
logits of a language model saves gigabytes. Overwriting one of the rest raises in backward.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import cast

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from fuser.dialects.common.integers import span
from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.graphs.nodes import (
    bytes_of,
    hint,
    is_dense,
    mutated_by,
    op_name,
    storages_of,
    tensors_of,
    value_of,
)
from fuser.frontend.torch_backend.unused_outputs import gradient_inputs
from fuser.frontend.torch_backend.version_checks import VersionCheck
from fuser.runtime.common import torch_private
from fuser.runtime.common.torch_private import Port

# The budget of one graph. Each protection adds to the peak memory, and a copy may cost a launch.
_MAX_COPIES = 16
_MIN_BUDGET_BYTES = 2**20
_BUDGET_SHARE = 0.005  # of the bytes that eager saves

_RECOMPUTED = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE
_Gradients = frozenset[str]
"""The names of some of the gradients that backward is given."""


@dataclass(eq=False)
class _Exposed:
    """A storage that the caller can reach through the inputs or the results of forward."""

    node: fx.Node
    ports: list[Port] = field(default_factory=list)
    state: str | None = None
    """Whether it is among a module's "trained" parameters, or its "other" state."""
    is_updated: bool = False
    """Forward overwrites it."""
    is_saved_by_eager: bool = False
    checked_for: _Gradients = frozenset()
    """Eager checks its version if backward is given one of these."""


class Overwrites:
    """For one joint graph. The public methods are the steps before and after partitioning."""

    def __init__(self, joint: fx.Graph, result_count: int, static_inputs: Collection[int]) -> None:
        self._joint, self._result_count = joint, result_count
        self._backward = torch_private.backward_nodes(joint)
        self._exposed: dict[int, _Exposed] = {}
        self._new_values: dict[int, _Exposed] = {}
        """The inputs that forward updates, by the storages of their new values."""
        self._find_exposed(static_inputs)
        eager_bytes = self._find_eager_saves()
        self._bytes_left = max(_MIN_BUDGET_BYTES, eager_bytes * _BUDGET_SHARE)

    def ban_recomputation(self, is_cheap: Callable[[fx.Node], bool]) -> set[fx.Node]:
        """The readers whose results are smaller than a copy, such as the rows of a codebook."""
        costs = _cut_costs(self._joint, self._backward, is_cheap)
        readers: dict[_Exposed, list[fx.Node]] = defaultdict(list)
        for node in filter(costs.get, self._joint.nodes):
            if not aten.is_view(node):
                for exposed in self._needing_protection(node.all_input_nodes):
                    readers[exposed].append(node)
        prices = {exposed: sum(map(costs.__getitem__, nodes)) for exposed, nodes in readers.items()}
        cheaper = {each: price for each, price in prices.items() if price < _span_bytes(each.node)}
        return {node for exposed in self._afford(cheaper, inf) for node in readers[exposed]}

    def copy_saved_tensors(self, forward: fx.GraphModule, backward: fx.GraphModule) -> None:
        """Makes `forward` save copies in place of the tensors that are protected."""
        end = forward.graph.output_node()
        outputs = _outputs(forward.graph)
        updated_later = {
            storage
            for node in backward.graph.nodes
            for target in mutated_by(node)
            for storage in storages_of(target)
        }
        saved: dict[_Exposed, list[fx.Node]] = defaultdict(list)
        for node in self._saved(forward):
            if updated_later.isdisjoint(storages_of(node)):  # a copy would swallow that update
                for exposed in self._needing_protection([node]):
                    saved[exposed].append(node)
        prices = {exposed: sum(map(_span_bytes, nodes)) for exposed, nodes in saved.items()}
        protected = self._afford(prices, _MAX_COPIES)
        copies = {node: _insert_copy(node) for each in protected for node in saved[each]}
        if copies:
            results, rest = outputs[: self._result_count], outputs[self._result_count :]
            end.args = ((*results, *(copies.get(node, node) for node in rest)),)
            forward.recompile()

    def version_checks(self, forward: fx.GraphModule) -> list[VersionCheck]:
        """The checks to add to those that autograd makes of the saved tensors."""
        saved = {exposed for node in self._saved(forward) for exposed in self._exposed_by(node)}
        checks = []
        for exposed in self._exposed.values():
            if exposed in saved and not exposed.is_saved_by_eager and not exposed.is_updated:
                checks += [VersionCheck(port, is_borrowed=True) for port in exposed.ports]
            elif exposed in saved and exposed.checked_for:
                # AOTAutograd may give a result a version counter that the saved tensor lacks.
                checks += [VersionCheck(port) for port in exposed.ports if not port.is_input]
            elif exposed.checked_for:
                checks += [VersionCheck(port, exposed.checked_for) for port in exposed.ports]
        return checks

    def _find_exposed(self, static_inputs: Collection[int]) -> None:
        inputs = torch_private.joint_inputs(self._joint)
        trained = torch_private.differentiated_inputs(self._joint)
        for position, (node, port) in enumerate(inputs.items()):
            for exposed in self._expose(node, port):
                if position in static_inputs:
                    exposed.state = "trained" if port in trained else "other"
        updates = [
            (target, node.args[1] if node.target is torch.ops.aten.copy_.default else None)
            for node in self._joint.nodes
            for target in mutated_by(node)
            if node not in self._backward
        ]
        for node, port in torch_private.joint_results(self._joint):
            if port.is_input:
                updates += [(target, node) for target in inputs if inputs[target] == port]
            else:
                self._expose(node, port)
        for target, value in updates:
            for exposed in self._exposed_by(target):
                exposed.is_updated = True
                if isinstance(value, fx.Node) and not self._exposed_by(value):
                    self._new_values.update(dict.fromkeys(storages_of(value), exposed))

    def _expose(self, node: fx.Node, port: Port | None) -> list[_Exposed]:
        for storage in storages_of(node):
            exposed = self._exposed.setdefault(storage, _Exposed(node))
            if port is not None and port not in exposed.ports:
                exposed.ports.append(port)
        return self._exposed_by(node)

    def _find_eager_saves(self) -> int:
        """Marks the storages that eager saves, and returns the bytes of all that it saves."""
        sizes: dict[int, int] = {}
        gradients = _gradients_served(self._joint, self._backward)
        for reader in filter(tensors_of, self._joint.nodes):
            if reader not in gradients and not _is_checkpointed(reader):
                continue
            for node in reader.all_input_nodes:
                if node in gradients or _is_checkpointed(node):
                    continue
                for storage in storages_of(node):
                    sizes[storage] = bytes_of(node)
                    if exposed := self._exposed.get(storage) or self._new_values.get(storage):
                        exposed.is_saved_by_eager = True
                        if _checks_version(reader, node, exposed):
                            exposed.checked_for |= gradients.get(reader, frozenset())
        return sum(sizes.values())

    def _exposed_by(self, node: fx.Node) -> list[_Exposed]:
        return [self._exposed[storage] for storage in storages_of(node) & self._exposed.keys()]

    def _needing_protection(self, nodes: Iterable[fx.Node]) -> list[_Exposed]:
        found = dict.fromkeys(exposed for node in nodes for exposed in self._exposed_by(node))
        return [each for each in found if each.is_updated or not each.is_saved_by_eager]

    def _saved(self, forward: fx.GraphModule) -> list[fx.Node]:
        return [node for node in _outputs(forward.graph)[self._result_count :] if node]

    def _afford(self, prices: dict[_Exposed, float], count: float) -> list[_Exposed]:
        """Spends the budget, on the cheapest first. An optimizer or a load overwrites all of a
        module's tensors, so protecting only some of them would be in vain."""
        chosen = [each for each in prices if each.is_updated]
        optional = sorted((each for each in prices if not each.is_updated), key=prices.__getitem__)
        groups = [[each] for each in optional if each.state is None]
        for state in "other", "trained":
            groups.append([each for each in optional if each.state == state])
        for group in groups:
            price = sum(prices[each] for each in group)
            if len(group) <= count and price <= self._bytes_left:
                chosen += group
                count -= len(group)
                self._bytes_left -= price
        return chosen


def _outputs(graph: fx.Graph) -> list[fx.Node]:
    return list(cast(Sequence[fx.Node], graph.output_node().args[0]))


def _is_checkpointed(node: fx.Node) -> bool:
    return node.meta.get("recompute") in _RECOMPUTED


def _checks_version(reader: fx.Node, saved: fx.Node, exposed: _Exposed) -> bool:
    """Eager's batch norm updates its running statistics without raising their version."""
    is_statistic = exposed.is_updated and "batch_norm" in op_name(reader)
    return not is_statistic and not torch_private.is_saved_without_version(saved)


def _gradients_served(joint: fx.Graph, backward: set[fx.Node]) -> dict[fx.Node, _Gradients]:
    """For each node of backward, the incoming gradients that make eager run it."""
    given = set(gradient_inputs(joint).values())
    served: dict[fx.Node, _Gradients] = {}
    for node in joint.nodes:
        if node in given:
            served[node] = frozenset([node.name])
        elif node in backward:
            served[node] = _union(served.get(operand) for operand in node.all_input_nodes)
    for node in reversed(served):
        if not served[node]:  # it is a factor, such as the cosine in the gradient of a sine
            served[node] = _union(served.get(user) for user in node.users)
    return served


def _union(sets: Iterable[_Gradients | None]) -> _Gradients:
    return frozenset[str]().union(*filter(None, sets))


def _cut_costs(
    joint: fx.Graph, backward: set[fx.Node], is_cheap: Callable[[fx.Node], bool]
) -> dict[fx.Node, float]:
    """For each node that backward might recompute, a bound on the bytes to save instead."""
    costs: dict[fx.Node, float] = {}
    for node in reversed(joint.nodes):
        if node.op != "call_function" or node in backward:
            continue
        later = sum(
            inf if user in backward else costs.get(user, 0)
            for user in filter(tensors_of, node.users)
        )
        if later and aten.is_view(node):
            costs[node] = later
        elif later and is_cheap(node):
            costs[node] = min(later, bytes_of(node))
    return costs


def _span_bytes(node: fx.Node) -> float:
    example = value_of(node)
    if not is_dense(example):
        return bytes_of(node)
    sizes, strides = [*map(hint, example.shape)], [*map(hint, example.stride())]
    return inf if None in sizes + strides else span(sizes, strides) * example.itemsize


def _insert_copy(node: fx.Node) -> fx.Node:
    """Backward was traced for the strides of `node`, so the copy has them too."""
    example, op = value_of(node), torch.ops.aten.clone.default
    with example.fake_mode:
        copied = op(example)
        if not all(
            statically_known_true(a == b) for a, b in zip(copied.stride(), example.stride())
        ):
            op = torch.ops.fuser.clone_strided.default
            copied = op(example)
    inputs = node.graph.find_nodes(op="placeholder")
    with node.graph.inserting_after(inputs[-1] if node.op == "placeholder" else node):
        copy = node.graph.call_function(op, (node,))
    copy.meta = node.meta | {"val": copied}
    return copy


def _clone_strided(x: Tensor) -> Tensor:
    """Unlike `clone`, it keeps the strides of a tensor that has gaps or overlaps."""
    memory = x.as_strided([span(x.shape, x.stride())], [1])
    return memory.clone().as_strided(x.shape, x.stride())


aten.define_op(
    "clone_strided(Tensor x) -> Tensor",
    _clone_strided,
    fake=lambda x: x.new_empty_strided(x.shape, x.stride()),
)
