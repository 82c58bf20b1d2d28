"""Turns a convolution of patches that do not overlap into the matrix product that it is.

    conv2d(images, weight, stride=kernel)    ->    patches(images) @ weight.flatten(1).T

Vision transformers start so. cuDNN first pads their few channels in memory, and then multiplies
mostly zeros.
"""

from __future__ import annotations

from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node

from fuser.frontend.torch_backend.aten.nodes import before_aliases
from fuser.frontend.torch_backend.graphs.editing import add_node
from fuser.frontend.torch_backend.graphs.nodes import (
    hint,
    inverse,
    is_dense,
    memory_order,
    value_of,
)

_aten = torch.ops.aten
_VECTOR = 8  # Tensor cores want rows of a multiple of this many elements.
_WEIGHT = 1  # among the results of backward


def multiply_patches(graph: Graph) -> None:
    """The biases have been taken out."""
    patches_of = cache(_Patches)
    for node in graph.find_nodes(op="call_function", target=_aten.convolution.default):
        x, weight, bias, *options = map(before_aliases, node.args)
        if bias is None and _takes_patches(x, weight, *options):
            patches_of(x, weight).replace_forward(node)
    for node in graph.find_nodes(op="call_function", target=_aten.convolution_backward.default):
        _, x, weight, _, *options, mask = map(before_aliases, node.args)
        if mask[_WEIGHT] and _takes_patches(x, weight, *options):
            patches_of(x, weight).replace_weight_gradient(node)


def _takes_patches(x: Node, weight: Node, *options: Any) -> bool:
    stride, padding, dilation, is_transposed, _, groups = options
    images, (_, channels, *kernel) = value_of(x), value_of(weight).shape
    if not is_dense(images) or images.dtype not in (torch.bfloat16, torch.float16):
        return False
    is_static = all(type(n) is int for n in (*images.shape[1:], *value_of(weight).shape))
    is_plain = not (is_transposed or any(padding)) and groups == 1 and set(dilation) == {1}
    has_patches = is_static and is_plain and list(stride) == kernel and prod(kernel) > 1
    return has_patches and channels % _VECTOR != 0 and bool(hint(images.numel()))


class _Patches:
    def __init__(self, x: Node, weight: Node) -> None:
        self._x, self._weight, example = x, weight, value_of(weight)
        self._order = [0, *(dim for dim in memory_order(example) if dim)]
        """The elements of a patch lie as those of a filter do."""
        self._kernel, self._length = example.shape[2:], prod(example.shape[1:])
        self._grid = [size // side for size, side in zip(value_of(x).shape[2:], self._kernel)]
        self._rows: Node | None = None

    def replace_forward(self, node: Node) -> None:
        add = partial(add_node, node)
        with node.graph.inserting_before(node):
            filters = self._padded(node, _matrix(node, self._weight, self._order, self._length))
            rows = add(_aten.mm.default, self._as_rows(node), add(_aten.t.default, filters))
            shaped = add(_aten.view.default, rows, [-1, *self._grid, value_of(rows).shape[1]])
            _replace(node, shaped, _channels_last(node))

    def replace_weight_gradient(self, node: Node) -> None:
        add, shape = partial(add_node, node), value_of(self._weight).shape
        (grad, *_), mask = node.all_input_nodes, list(node.args[-1])  # type: ignore[arg-type]
        with node.graph.inserting_before(node):
            columns = add(_aten.t.default, _matrix(node, grad, _channels_last(grad), shape[0]))
            padded = add(_aten.mm.default, columns, self._as_rows(node))
            filters = add(_aten.slice.Tensor, padded, 1, 0, self._length)
            shaped = add(_aten.view.default, filters, [shape[dim] for dim in self._order])
            for item in [user for user in node.users if user.args[1] == _WEIGHT]:
                _replace(item, shaped, self._order)
        mask[_WEIGHT] = False
        node.update_arg(len(node.args) - 1, mask)
        node.meta["val"] = value_of(node)[0], None, value_of(node)[2]
        for each in (*node.users, node):
            if not each.users:
                node.graph.erase_node(each)

    def _as_rows(self, origin: Node) -> Node:
        if self._rows is None:
            x, shape = self._x, [-1, value_of(self._x).shape[1]]
            for dim, (count, side) in enumerate(zip(self._grid, self._kernel), 2):
                x = add_node(origin, _aten.slice.Tensor, x, dim, 0, count * side)
                shape += count, side
            within = (2 * dim - 1 for dim in self._order[1:])
            order = [0, *range(2, len(shape), 2), *within]
            x = add_node(origin, _aten.view.default, x, shape)
            self._rows = self._padded(origin, _matrix(origin, x, order, self._length))
        return self._rows

    def _padded(self, origin: Node, matrix: Node) -> Node:
        extra = -self._length % _VECTOR
        return (
            add_node(origin, _aten.constant_pad_nd.default, matrix, [0, extra]) if extra else matrix
        )


def _channels_last(images: Node) -> list[int]:
    return [0, *range(2, value_of(images).ndim), 1]


def _dense(origin: Node, x: Node, order: list[int]) -> Node:
    turned = add_node(origin, _aten.permute.default, x, order)
    return add_node(origin, _aten.clone.default, turned, memory_format=torch.contiguous_format)


def _matrix(origin: Node, x: Node, order: list[int], columns: int) -> Node:
    return add_node(origin, _aten.view.default, _dense(origin, x, order), [-1, columns])


def _replace(old: Node, new: Node, dims: list[int]) -> None:
    """`new` has these dimensions of `old`, and takes its layout."""
    order = memory_order(value_of(old))
    dense = _dense(old, new, [*map(dims.index, order)])
    back = add_node(old, _aten.permute.default, dense, inverse(order))
    old.replace_all_uses_with(back)
    old.graph.erase_node(old)
