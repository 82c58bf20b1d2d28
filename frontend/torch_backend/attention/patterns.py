"""Finds attention that is written out: products, pointwise ops, mostly a softmax, and a product."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch
from torch import fx

from fuser.dialects.sched.tensor_cores import SLAB
from fuser.frontend.torch_backend.aten.nodes import before_aliases, readers_of
from fuser.frontend.torch_backend.attention.axes import (
    Axes,
    Axis,
    Groups,
    axes_of,
    follow_axes,
    order_in,
)
from fuser.frontend.torch_backend.attention.nodes import (
    BADDBMM,
    PERMUTATIONS,
    PRODUCTS,
    Hiding,
    is_pointwise,
    is_size,
    is_tensor,
    numel,
    only_moves,
    operand,
    shape_of,
    summed_dims,
)
from fuser.frontend.torch_backend.attention.softmaxes import Softmax
from fuser.frontend.torch_backend.graphs.nodes import op_name, value_of
from fuser.passes.chains.worth import MAX_RANK

Predicate = Callable[[fx.Node], bool]


class Multiplier(NamedTuple):
    """A number or a tensor that `node` multiplies by, or a mask under which it gives zeros."""

    node: fx.Node
    factor: Any
    hides: bool | None = None


class Path(NamedTuple):
    """Nodes that only move a tensor's elements, and multiply it by what does not depend on it."""

    nodes: list[fx.Node]
    multipliers: list[Multiplier]

    @staticmethod
    def to(end: fx.Node, is_start: Predicate) -> Path | None:
        if is_start(end):
            return Path([end], [])
        steps: list[tuple[fx.Node, list[Multiplier]]] = []
        if op_name(end) == "aten.mul":
            for source in filter(is_tensor, end.all_input_nodes):
                other = before_aliases(end.args[source is end.args[0]])
                steps.append((source, [Multiplier(end, other)]))
        elif mask := Hiding.of(end, 0):
            steps.append((mask.source, [Multiplier(end, mask.condition, mask.hides)]))
        elif only_moves(end):
            steps.append((operand(end), []))
        for source, multipliers in steps:
            if numel(source) == numel(end) and (path := Path.to(source, is_start)):
                return Path([*path.nodes, end], [*path.multipliers, *multipliers])
        return None


@dataclass
class WrittenOut:
    softmax: Softmax | None
    products: list[fx.Node]
    """Those that the scores come from."""
    result: fx.Node
    """The product of the weights and the values."""
    path: Path
    """From the weights, as the program first shapes them, to `result`."""
    wide: set[fx.Node]
    """The pointwise nodes that lead from product to product, and those that they start from."""
    gradients: list[fx.Node]
    """The products that give the gradient of the weights."""
    saved: tuple[fx.Node, list[int]] | None = None
    """A copy of `result` that backward reads anyway, as that of a projection does. After this
    permutation, a reshape gives `result`."""

    @staticmethod
    def around(
        softmax: Softmax, backward: set[fx.Node], is_fusible: Predicate
    ) -> WrittenOut | None:
        products = _products_before(softmax.scores)
        wide = _following(products, is_fusible)
        if softmax.scores not in wide or value_of(softmax.weights).dtype is torch.float64:
            return None
        wide |= _following([softmax.weights], is_fusible)
        if not (result := _only_product_after(wide, backward | softmax.inside)):
            return None
        path = Path.to(operand(result, result.args[1] in wide), lambda n: n is softmax.weights)
        if not path or any(each.factor in wide for each in path.multipliers):
            return None
        found = WrittenOut(softmax, products, result, path, wide, [], _saved_copy(result, backward))
        if softmax.weights_gradient and softmax.scores_gradient:
            back = Path.to(softmax.weights_gradient, lambda node: node.target in PRODUCTS)
            if not back or not found._is_undone_by(back):
                return None
            found.gradients.append(back.nodes[0])
            wide |= _following([back.nodes[0], softmax.scores_gradient], is_fusible)
        return found._checked(backward)

    @staticmethod
    def before(result: fx.Node, backward: set[fx.Node], is_fusible: Predicate) -> WrittenOut | None:
        """Without a softmax, as in linear attention."""
        weights = max(operand(result), operand(result, 1), key=numel)
        products = _products_before(weights)
        wide = _following(products, is_fusible)
        if weights not in wide or _only_product_after(wide, backward) is not result:
            return None
        moves = [weights]
        while only_moves(moves[0]):
            moves.insert(0, operand(moves[0]))
        found = WrittenOut(None, products, result, Path(moves, []), wide, [])
        others = (user for each in _transposes(found.values) for user in each.users)
        found.gradients += filter(found._gives_gradient, backward.intersection(others))
        wide |= _following(found.gradients, is_fusible)
        return found._checked(backward)

    def _gives_gradient(self, product: fx.Node) -> bool:
        if product.target not in PRODUCTS or shape_of(product) != shape_of(self.path.nodes[-1]):
            return False
        turned = operand(product, not self.is_turned)
        is_turned = turned.target in PERMUTATIONS
        return is_turned and before_aliases(turned.args[0]) is before_aliases(self.values)

    def _is_undone_by(self, back: Path) -> bool:
        """Whether `back` is the gradient of the path and the result, as autograd writes it."""
        ours, theirs = (sorted(str(m[1:]) for m in each.multipliers) for each in (back, self.path))
        return self._gives_gradient(back.nodes[0]) and ours == theirs

    def _checked(self, backward: set[fx.Node]) -> WrittenOut | None:
        if not self._has_its_sides():
            return None
        ends = {self.softmax.scores_gradient, self.softmax.weights_gradient} if self.softmax else ()
        for node in sorted(self.wide & backward, reverse=True):
            is_needed = any(
                user in self.wide or user.target in PRODUCTS or self.side_summed_by(user)
                for user in node.users
            )
            if not is_needed and node not in ends:  # it may add the gradients of other layers
                self.wide.remove(node)
        self.gradients = [each for each in self.gradients if each in self.wide]
        return self

    def side_summed_by(self, node: fx.Node) -> int | None:
        """-1 or -2 for a sum that a chain can take, as for the gradient of a learned scale."""
        if op_name(node) != "aten.sum" or value_of(self.values).dtype is not torch.bfloat16:
            return None
        rank, dims = len(shape_of(operand(node))), summed_dims(node)
        sides = [side for side in (-1, -2) if rank + side in dims]
        has_sides = sides and 2 <= rank <= MAX_RANK and self.queries_of(operand(node))
        return sides[0] if has_sides else None

    @property
    def weights(self) -> fx.Node:
        return self.path.nodes[0]

    @property
    def is_turned(self) -> bool:
        """Whether the weights are the right factor of the result."""
        return self.result.args[1] is self.path.nodes[-1]

    @property
    def values(self) -> fx.Node:
        return operand(self.result, not self.is_turned)

    @property
    def readers(self) -> list[fx.Node]:
        """The nodes that use wide ones, and are not wide."""
        users = {user for node in self.wide for user in node.users} - self.wide
        return sorted(users - self.softmax.inside if self.softmax else users)

    # The dimensions of `weights`

    @cached_property
    def axes(self) -> dict[fx.Node, Axes]:
        """Where each wide node has them."""
        found: dict[fx.Node, Axes] = {self.weights: [*axes_of(shape_of(self.weights))]}
        if own := self.softmax:
            alike = own.scores, own.weights_gradient, own.scores_gradient
            found |= dict.fromkeys(filter(None, alike), found[self.weights])
        found = follow_axes(found, self.wide)
        starts = dict.fromkeys(self.gradients, found[self.path.nodes[-1]])
        return follow_axes(starts | found, self.wide)

    @cached_property
    def _sides(self) -> list[Axis]:
        """Those of the queries and of the keys, where the result reads the weights."""
        sides = axes_of(shape_of(self.path.nodes[-1]))[-2:]
        return sides[::-1] if self.is_turned else sides

    @cached_property
    def key_dim(self) -> int:
        return self.axes[self.path.nodes[-1]].index(self._sides[1])

    @cached_property
    def query_dim(self) -> int:
        """The longest of those that share the keys."""
        sizes = self._sizes_within(self.path.nodes[-1], self._sides[0])
        return max(sizes, key=lambda dim: sizes[dim], default=-2)

    def _sizes_within(self, node: fx.Node, side: Axis) -> dict[int, int]:
        """By dimension of the weights, from the innermost."""
        axes = [(axis, dim) for dim, axis in enumerate(self.axes[node]) if axis and axis.size > 1]
        return {dim: axis.size for axis, dim in sorted(axes) if axis.lies_within(side)}

    def are_alike(self, a: fx.Node, b: fx.Node) -> bool:
        return shape_of(a) == shape_of(b) and self.axes[a] == self.axes[b]

    def order_at(self, node: fx.Node) -> list[int] | None:
        """The weights have the layout of `node` after this permutation and a reshape."""
        return order_in(self.axes[node]) if node in self.axes else None

    def queries_of(self, factor: fx.Node) -> Axis | None:
        """Its other side, if one side of a wide matrix is that of the keys."""
        keys = self.axes[factor][self.key_dim] if factor in self.axes else None
        rows, columns = axes_of(shape_of(factor))[-2:]
        return rows if keys == columns else columns if keys == rows else None

    def groups_in(self, factor: fx.Node) -> Groups | None:
        """If a wide matrix has the queries of several heads, and a tile needs only one."""
        if not (side := self.queries_of(factor)):
            return None
        sizes, shape = self._sizes_within(factor, side), value_of(self.weights).shape
        queries = self.axes[factor][self.query_dim]
        if not queries or sizes.pop(self.query_dim, 0) < SLAB or not sizes:
            return None
        is_static = all(type(shape[dim]) is int for dim in sizes)
        if not is_static or prod(sizes.values()) * queries.size != side.size:
            return None
        return Groups(side.end // queries.end, queries.stride // side.stride)

    def _has_its_sides(self) -> bool:
        """Whether all the products agree on what the queries and the keys are."""
        end, (queries, keys) = self.path.nodes[-1], self._sides
        if not numel(end) or keys not in self.axes[end] or min(queries.size, keys.size) < 2:
            return False
        if self.softmax and (self.key_dim != self.softmax.dim or not self.order_at(end)):
            return False
        masks = (each.node for each in self.path.multipliers if isinstance(each.factor, fx.Node))
        if not all(
            self.are_alike(each, self.weights) or self.are_alike(each, end) for each in masks
        ):
            return False

        def agrees(product: fx.Node) -> bool:
            if not (side := self.queries_of(product)):
                return False
            own, wanted = self._sizes_within(product, side), self._sizes_within(end, queries)
            if self.groups_in(end):
                return self.query_dim in own
            return side.size == queries.size and [*own] == [*wanted]

        return all(map(agrees, self.products))


def _products_before(scores: fx.Node) -> list[fx.Node]:
    found, seen, pending = [], set[fx.Node](), [scores]
    while pending:
        node = pending.pop()
        if node not in seen and is_tensor(node) and numel(node) == numel(scores):
            seen.add(node)
            if node.target in (*PRODUCTS, BADDBMM):
                found.append(node)
            elif is_pointwise(node):
                pending += reversed(node.all_input_nodes)
    return found


def _following(starts: Iterable[fx.Node], is_fusible: Predicate) -> set[fx.Node]:
    found = set(pending := list(starts))
    while pending:
        for user in (node := pending.pop()).users:
            is_new = user not in found and is_pointwise(user) and numel(user) == numel(node)
            if is_new and is_fusible(user) and value_of(user).dtype is not torch.float64:
                found.add(user)
                pending.append(user)
    return found


def _only_product_after(wide: set[fx.Node], ignored: set[fx.Node]) -> fx.Node | None:
    users = {user for node in wide - ignored for user in node.users if not is_size(user)}
    match list(users - wide - ignored):
        case [end] if end.target in PRODUCTS and sum(each in wide for each in end.args) == 1:
            return end
    return None


def _saved_copy(result: fx.Node, backward: set[fx.Node]) -> tuple[fx.Node, list[int]] | None:
    moves, node = [result], result
    while len(users := [user for user in node.users if not is_size(user)]) == 1:
        if not only_moves(node := users[0]) or value_of(node).dtype is not value_of(result).dtype:
            break
        if op_name(node) == "aten.clone" and not backward.isdisjoint(readers_of(node)):
            order = order_in(follow_axes({node: [*axes_of(shape_of(node))]}, moves)[result])
            return (node, order) if order else None
        moves.append(node)
    return None


def _transposes(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        if user.target in PERMUTATIONS:
            yield user
        elif before_aliases(user) is before_aliases(node):
            yield from _transposes(user)
