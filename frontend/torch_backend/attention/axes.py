"""Follows the dimensions of attention's weights through views, as `einsum` writes them."""

from __future__ import annotations

from collections.abc import Container, Sequence
from fractions import Fraction
from math import prod
from typing import Any, NamedTuple

from torch import Tensor, fx

from fuser.frontend.torch_backend.attention.nodes import BADDBMM, PERMUTATIONS, PRODUCTS, shape_of
from fuser.frontend.torch_backend.graphs.nodes import inverse, op_name


class Axis(NamedTuple):
    """Some digits of an element's place in row-major order. So no reshape changes it."""

    stride: int
    size: int

    def lies_within(self, other: Axis) -> bool:
        return self.stride % other.stride == 0 and other.end % self.end == 0

    @property
    def end(self) -> int:
        return self.stride * self.size

    def permuted(self, shape: Sequence[int], order: Sequence[int]) -> Axis | None:
        """None if that tears it apart."""
        if self.size == 1:
            return self
        old, new = axes_of(shape), dict(zip(order, axes_of([shape[dim] for dim in order])))
        dims = [
            dim
            for dim, each in enumerate(old)
            if each.size > 1 and each.stride < self.end and self.stride < each.end
        ]
        ratio, *others = {Fraction(new[dim].stride, old[dim].stride) for dim in dims}
        first = old[dims[-1]].stride
        if others or not self.lies_within(Axis(first, old[dims[0]].end // first)):
            return None
        return Axis(int(self.stride * ratio), self.size)


Axes = list[Axis | None]


def axes_of(shape: Sequence[int]) -> list[Axis]:
    return [Axis(prod(shape[dim + 1 :]), size) for dim, size in enumerate(shape)]


def follow_axes(known: dict[fx.Node, Axes], nodes: Container[fx.Node]) -> dict[fx.Node, Axes]:
    """Adds those of `nodes` that the known ones lead to."""
    found, pending = dict(known), list(known)
    while pending:
        node = pending.pop()
        sources = () if node.target in (*PRODUCTS, BADDBMM) else node.all_input_nodes
        for other in (*node.users, *sources):
            if other in nodes and other not in found:
                found[other] = _moved(found[node], node, other)
                pending.append(other)
    return found


def _moved(axes: Axes, node: fx.Node, neighbour: fx.Node) -> Axes:
    if neighbour.target in PERMUTATIONS and neighbour.args[0] is node:
        order = _order_of(neighbour)
    elif node.target in PERMUTATIONS and node.args[0] is neighbour:
        order = inverse(_order_of(node))
    else:
        return axes
    return [axis and axis.permuted(shape_of(node), order) for axis in axes]


def _order_of(permutation: fx.Node) -> list[int]:
    order = list(range(len(shape_of(permutation))))
    dims: Any = permutation.args[1:]
    if op_name(permutation) == "aten.permute":
        return [order[dim] for dim in dims[0]]
    a, b = dims or (0, -1)
    order[a], order[b] = order[b], order[a]
    return order


def order_in(axes: Axes) -> list[int] | None:
    """The permutation after which a reshape puts the dimensions at these places."""
    known = [axis for axis in axes if axis]
    if len(known) < len(axes):
        return None
    moving = iter(
        sorted((d for d, a in enumerate(known) if a.size > 1), key=known.__getitem__)[::-1]
    )
    return [next(moving) if axis.size > 1 else dim for dim, axis in enumerate(known)]


class Groups(NamedTuple):
    """The heads whose queries a product takes as one long side, since they share their keys. The
    side is `[outer, queries, inner]`."""

    outer: int
    inner: int

    def apart(self, x: Tensor) -> Tensor:
        """From `[..., side, columns]` to `[..., heads, queries, columns]`."""
        return x.unflatten(-2, (self.outer, -1, self.inner)).transpose(-2, -3).flatten(-4, -3)  # type: ignore[no-untyped-call, no-any-return]

    def together(self, x: Tensor) -> Tensor:
        return x.unflatten(-3, self).transpose(-2, -3).flatten(-4, -2)  # type: ignore[no-untyped-call, no-any-return]

    def repeated(self, x: Tensor) -> Tensor:
        return x.unsqueeze(-3).expand(*x.shape[:-2], self.outer * self.inner, -1, -1)
