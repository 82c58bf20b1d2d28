"""The kinds of node that lie between the products of attention."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import torch
from torch import fx

from fuser.frontend.torch_backend.aten.nodes import before_aliases
from fuser.frontend.torch_backend.aten.rules import overloads
from fuser.frontend.torch_backend.attention.ops import NARROW
from fuser.frontend.torch_backend.graphs.nodes import hint, is_dense, op_name, value_of

CAST, BADDBMM, BMM, MM = overloads("_to_copy.default baddbmm.default bmm.default mm.default")
PRODUCTS = BMM, MM
COPIES = overloads("_to_copy alias clone detach")
PERMUTATIONS = overloads("permute t transpose.int")
_RESHAPES = overloads("_unsafe_view expand squeeze unsqueeze view.default")
_ALSO_POINTWISE = overloads("masked_fill tril triu where.self")


def shape_of(node: fx.Node) -> list[int]:
    return [*map(hint, value_of(node).shape)]


def numel(node: fx.Node) -> int:
    return prod(size or 0 for size in shape_of(node))


def operand(node: fx.Node, position: int = 0) -> fx.Node:
    found = node.args[position]
    assert isinstance(found, fx.Node)
    return found


def factors_of(product: fx.Node) -> tuple[fx.Node, fx.Node]:
    return operand(product, -2), operand(product, -1)


def is_tensor(node: fx.Node) -> bool:
    return is_dense(value_of(node))


def is_size(node: fx.Node) -> bool:
    return isinstance(value_of(node), int | torch.SymInt)


def is_pointwise(node: fx.Node) -> bool:
    """Or a view that neither drops nor repeats elements."""
    if node.op != "call_function" or not is_tensor(node):
        return False
    if node.target in (*_RESHAPES, *PERMUTATIONS):
        return numel(node) == numel(operand(node))
    tags = getattr(node.target, "tags", ())
    return node.target in (*COPIES, *_ALSO_POINTWISE) or torch.Tag.pointwise in tags


def only_moves(node: fx.Node) -> bool:
    is_move = node.target in (*COPIES, *_RESHAPES, *PERMUTATIONS)
    return is_move and value_of(node).is_floating_point() and numel(node) == numel(operand(node))


def summed_dims(node: fx.Node) -> list[int]:
    every = list(range(len(shape_of(operand(node)))))
    dims: Any = node.args[1] if len(node.args) > 1 else None
    return [every[dim] for dim in dims] if dims and every else every


def number_of(arg: Any) -> Any:
    """None for a tensor that may hold several numbers."""
    if not isinstance(arg, fx.Node):
        return arg
    position = {"aten.scalar_tensor": 0, "aten.full": 1}.get(op_name(arg))
    return (
        None if position is None or isinstance(arg.args[position], fx.Node) else arg.args[position]
    )


def _scale_of(node: fx.Node) -> float | None:
    """The number that a node multiplies a tensor of its own dtype by."""
    if op_name(node) not in ("aten.mul", "aten.div") or node.kwargs:
        return None
    x, number = node.args
    if not isinstance(x, fx.Node) or not isinstance(number, int | float) or not number:
        return None
    if value_of(x).dtype is not value_of(node).dtype:
        return None
    return number if op_name(node) == "aten.mul" else 1 / number


class Factor(NamedTuple):
    """A tensor that is `scale` times some views of the 16-bit `source`."""

    source: fx.Node
    views: tuple[fx.Node, ...] = ()
    scale: float = 1

    @staticmethod
    def of(node: fx.Node) -> Factor | None:
        """Copies are looked through too, so that backward does not make forward store them."""
        dtype, scale = value_of(node).dtype, _scale_of(node)
        is_view = node.target in (*COPIES, *_RESHAPES, *PERMUTATIONS)
        if dtype is torch.float16:  # Its range may need the scale where the program has it.
            scale = None
        if dtype in NARROW and node.target is CAST:
            earlier = Factor.of(operand(node))
            is_same = earlier and earlier.scale == 1 and value_of(earlier.source).dtype is dtype
            is_here = earlier and value_of(earlier.source).device == value_of(node).device
            return earlier if is_same and is_here else Factor(node)
        if dtype in NARROW and not (is_view or scale):
            return Factor(node)
        is_passed = dtype in (*NARROW, torch.float32) and (is_view or scale)
        inner = Factor.of(operand(node)) if is_passed else None
        if inner is None or node.target is CAST:
            return inner
        if scale:
            return inner._replace(scale=inner.scale * scale)
        return inner._replace(views=(*inner.views, node))


class Hiding(NamedTuple):
    """A node that gives `source`, except where `condition` has the value `hides`."""

    source: fx.Node
    condition: fx.Node
    hides: bool

    @staticmethod
    def of(node: fx.Node, fill: float) -> Hiding | None:
        name, args = op_name(node), node.args
        if name == "aten.masked_fill" and number_of(args[2]) == fill:
            return Hiding(operand(node), before_aliases(args[1]), hides=True)
        if name == "aten.where" and fill in (numbers := [*map(number_of, args[1:])]):
            hides = numbers[0] == fill
            return Hiding(operand(node, 1 + hides), before_aliases(args[0]), hides)
        if name == "aten.add" and fill and isinstance(args[1], fx.Node) and not node.kwargs:
            added = Hiding.of(args[1], fill)
            if added and number_of(added.source) == 0:
                return added._replace(source=operand(node))
        return None
