"""Finds attention that is written out: products, pointwise ops, a softmax and a product."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import fx

from fuser.frontend.torch_backend.aten.rules import overloads
from fuser.frontend.torch_backend.attention.ops import NARROW
from fuser.frontend.torch_backend.graphs.nodes import hint, is_dense, op_name, value_of

SOFTMAX, SAFE_SOFTMAX, SOFTMAX_GRADIENT, CAST, BADDBMM = overloads("""
    _softmax.default _safe_softmax.default _softmax_backward_data.default _to_copy.default
    baddbmm.default
""")
PRODUCTS = overloads("bmm.default mm.default")
COPIES = overloads("_to_copy alias clone detach")
_RESHAPES = overloads("_unsafe_view expand squeeze unsqueeze view.default")
PERMUTATIONS = overloads("permute t transpose.int")
_ALSO_POINTWISE = overloads("masked_fill tril triu where.self")


def numel(node: fx.Node) -> int:
    return prod(hint(size) or 0 for size in value_of(node).shape)


def operand(node: fx.Node, position: int = 0) -> fx.Node:
    found = node.args[position]
    assert isinstance(found, fx.Node)
    return found


def is_pointwise(node: fx.Node) -> bool:
    """Or a view that neither drops nor repeats elements."""
    if node.op != "call_function" or not is_dense(value_of(node)):
        return False
    if node.target in (*_RESHAPES, *PERMUTATIONS):
        return numel(node) == numel(operand(node))
    tags = getattr(node.target, "tags", ())
    return node.target in (*COPIES, *_ALSO_POINTWISE) or torch.Tag.pointwise in tags


def _only_moves(node: fx.Node) -> bool:
    is_move = node.target in (*COPIES, *_RESHAPES, *PERMUTATIONS)
    return is_move and value_of(node).is_floating_point() and numel(node) == numel(operand(node))


def shape_of(node: fx.Node) -> list[int]:
    return [*map(hint, value_of(node).shape)]


def past_copies(node: Any) -> Any:
    while isinstance(node, fx.Node) and op_name(node) in ("aten.alias", "aten.detach"):
        node = node.args[0]
    return node


class Factor(NamedTuple):
    """A tensor that is `scale` times some views of the 16-bit `source`."""

    source: fx.Node
    views: tuple[fx.Node, ...] = ()
    scale: float = 1

    @staticmethod
    def of(node: fx.Node) -> Factor | None:
        """Copies are looked through too, so that backward does not make forward store them."""
        dtype, scale = value_of(node).dtype, node.args[1] if op_name(node) == "aten.mul" else None
        is_view = node.target in (*COPIES, *_RESHAPES, *PERMUTATIONS)
        if dtype in NARROW and (not is_view or node.target is CAST):
            return Factor(node)
        is_passed = dtype in (*NARROW, torch.float32) and (is_view or isinstance(scale, float))
        inner = Factor.of(operand(node)) if is_passed else None
        if inner is None or node.target is CAST:
            return inner
        if isinstance(scale, float):
            return inner._replace(scale=inner.scale * scale)
        return inner._replace(views=(*inner.views, node))


class Path(NamedTuple):
    """Nodes that only move a tensor's elements, and multiply it by what does not depend on it."""

    nodes: list[fx.Node]
    multipliers: list[tuple[fx.Node, Any]]
    """Each with the node that it is applied at."""

    @property
    def is_reshape(self) -> bool:
        """Whether the elements end in their order, and are in it wherever they are multiplied."""
        ends = shape_of(self.nodes[0]), shape_of(self.nodes[-1])
        probe = torch.empty(ends[0], device="meta")
        for node in self.nodes[1:]:
            is_multiplied_between = op_name(node) == "aten.mul" and shape_of(node) not in ends
            if node.target in PERMUTATIONS:
                probe = node.target(probe, *node.args[1:])
            elif probe.is_contiguous() and not is_multiplied_between:
                probe = probe.view(shape_of(node))
            else:
                return False
        return probe.is_contiguous() and ends[0][-1] == ends[1][-1]

    @staticmethod
    def to(end: fx.Node, is_start: Callable[[fx.Node], bool]) -> Path | None:
        if is_start(end):
            return Path([end], [])
        if op_name(end) == "aten.mul":
            for source in filter(_is_tensor, end.all_input_nodes):
                other = past_copies(end.args[source is end.args[0]])
                if numel(source) == numel(end) and (path := Path.to(source, is_start)):
                    return Path([*path.nodes, end], [*path.multipliers, (end, other)])
        elif _only_moves(end) and (path := Path.to(operand(end), is_start)):
            return path._replace(nodes=[*path.nodes, end])
        return None


@dataclass
class WrittenOut:
    softmax: fx.Node
    products: list[fx.Node]
    """Those that the scores come from."""
    result: fx.Node
    """The product of the weights and the values."""
    path: Path
    """From the softmax to `result`."""
    gradient: fx.Node | None
    """That of the softmax."""
    weights_gradient: fx.Node | None
    """The product that `gradient` starts from."""
    wide: set[fx.Node]
    """The pointwise nodes that lead from product to product, and those that they start from."""

    @property
    def readers(self) -> list[fx.Node]:
        """The nodes that use wide ones, and are not wide."""
        return sorted({user for node in self.wide for user in node.users} - self.wide)

    @staticmethod
    def around(
        softmax: fx.Node, backward: set[fx.Node], is_fusible: Callable[[fx.Node], bool]
    ) -> WrittenOut | None:
        example = value_of(softmax)
        if example.ndim < 2 or softmax.args[1] not in (-1, example.ndim - 1):
            return None
        products = list(dict.fromkeys(_products_before(operand(softmax), numel(softmax), set())))
        wide = _following(products, softmax, is_fusible)
        users = (user for node in wide - backward for user in node.users)
        ends = set(filter(_reads_elements, users)) - wide - backward
        if softmax not in wide or len(ends) != 1:
            return None
        (result,) = ends
        if result.target not in PRODUCTS or result.args[1] in wide:
            return None
        path = Path.to(operand(result), lambda node: node is softmax)
        if not path or not path.is_reshape or any(factor in wide for _, factor in path.multipliers):
            return None
        gradients = [node for node in wide if node.target is SOFTMAX_GRADIENT]
        gradient, start = next(iter(gradients), None), None
        if gradient:
            back = Path.to(operand(gradient), lambda node: node.target in PRODUCTS)
            if len(gradients) > 1 or not back or not _undoes(back, path, result):
                return None
            start = back.nodes[0]
            wide |= _following([start], softmax, is_fusible)
        for node in sorted(wide & backward, reverse=True):
            is_needed = any(user in wide or user.target in PRODUCTS for user in node.users)
            if not is_needed and node is not gradient:  # it may add the gradients of other layers
                wide.remove(node)
        return WrittenOut(softmax, products, result, path, gradient, start, wide)


def _is_tensor(node: fx.Node) -> bool:
    return is_dense(value_of(node))


def _reads_elements(node: fx.Node) -> bool:
    return not isinstance(value_of(node), int | torch.SymInt)


def _products_before(node: fx.Node, size: int, seen: set[fx.Node]) -> Iterator[fx.Node]:
    if node not in seen and is_dense(value_of(node)) and numel(node) == size:
        seen.add(node)
        if node.target in (*PRODUCTS, BADDBMM):
            yield node
        elif is_pointwise(node):
            for source in node.all_input_nodes:
                yield from _products_before(source, size, seen)


def _following(
    products: list[fx.Node], softmax: fx.Node, is_fusible: Callable[[fx.Node], bool]
) -> set[fx.Node]:
    found, pending = set(products), list(products)
    while pending:
        for user in pending.pop().users:
            is_gradient = user.target is SOFTMAX_GRADIENT and past_copies(user.args[1]) is softmax
            is_part = is_pointwise(user) and numel(user) == numel(softmax) and is_fusible(user)
            is_narrow = is_dense(value_of(user)) and value_of(user).dtype is not torch.float64
            if user not in found and is_narrow and (user is softmax or is_gradient or is_part):
                found.add(user)
                pending.append(user)
    return found


def _undoes(back: Path, path: Path, result: fx.Node) -> bool:
    """Whether `back` is the gradient of `path` and `result`, as autograd writes it."""
    transposed = operand(back.nodes[0], 1)
    if transposed.target not in PERMUTATIONS:
        return False
    ours, theirs = (sorted(str(factor) for _, factor in each.multipliers) for each in (back, path))
    return past_copies(transposed.args[0]) is past_copies(result.args[1]) and ours == theirs
