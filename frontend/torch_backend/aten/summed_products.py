"""Turns a sum of products of two broadcast tensors into the matrix product that it is.

    (a[:, None, :] * b[None, :, :]).sum(-1)    ->    bmm(a, b.T)

State-space models are written so. A reduction loads two elements for each product, where the
library's kernel keeps whole tiles of both factors on the chip.
"""

from __future__ import annotations

from itertools import chain
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node

from fuser.frontend.torch_backend.graphs.editing import add_node
from fuser.frontend.torch_backend.graphs.nodes import is_static, value_of
from fuser.runtime.common.devices import allows_tf32

_aten = torch.ops.aten
# With fewer rows, columns or terms, the copies that lay the factors out cost more than is saved.
_MIN_SIDE = 16
_MIN_PRODUCTS = 2**24  # A reduction takes about ten microseconds for these.
_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


def find_matrix_products(graph: Graph) -> None:
    for total in graph.find_nodes(op="call_function", target=_aten.sum.dim_IntList):
        terms: Any = total.args[0]
        if terms.target is _aten.mul.Tensor and len(terms.users) == 1 and _are_suited(terms, total):
            _replace(total, terms)


def _are_suited(terms: Node, total: Node) -> bool:
    nodes = *terms.args, terms, total
    if not all(isinstance(node, Node) and is_static(value_of(node)) for node in nodes):
        return False
    dtype, *others = {value_of(node).dtype for node in nodes}  # type: ignore[arg-type]
    # The program has asked for no matrix product, and so for no rounding to tf32.
    is_narrowed = dtype is torch.float32 and allows_tf32()
    is_large = value_of(terms).numel() >= _MIN_PRODUCTS
    return not others and dtype in _DTYPES and is_large and not is_narrowed


def _replace(total: Node, terms: Node) -> None:
    shape, (left, right) = value_of(terms).shape, terms.args
    assert isinstance(left, Node) and isinstance(right, Node)
    given: Any = total.args[1]
    summed = sorted({dim % len(shape) for dim in given or range(len(shape))})
    in_left, in_right = _varying(left, len(shape)), _varying(right, len(shape))
    kept = [dim for dim in range(len(shape)) if dim not in summed]
    rows = [dim for dim in kept if dim in in_left - in_right]
    columns = [dim for dim in kept if dim in in_right - in_left]
    batch = [dim for dim in kept if dim not in (*rows, *columns)]
    if min(prod(shape[dim] for dim in dims) for dims in (rows, columns, summed)) < _MIN_SIDE:
        return

    def add(op: Any, *args: Any) -> Node:
        return add_node(total, op, *args)

    def copied(x: Node) -> Node:
        return add_node(total, _aten.clone.default, x, memory_format=torch.contiguous_format)

    def as_matrices(x: Node, side: list[int], absent: list[int]) -> Node:
        x = add(_aten.expand.default, x, list(shape))
        for dim in absent:
            x = add(_aten.slice.Tensor, x, dim, 0, 1)
        # The library takes either order, so the copy need not transpose.
        is_turned = value_of(x).stride(side[-1]) < value_of(x).stride(summed[-1])
        groups = (batch, summed, side) if is_turned else (batch, side, summed)
        x = add(_aten.permute.default, x, [*absent, *chain(*groups)])
        x = x if value_of(x).is_contiguous() else copied(x)
        x = add(_aten.view.default, x, [prod(shape[dim] for dim in dims) for dims in groups])
        return add(_aten.permute.default, x, [0, 2, 1]) if is_turned else x

    example, order = value_of(total), [*batch, *rows, *columns]
    with total.graph.inserting_before(total):
        a, b = as_matrices(left, rows, columns), as_matrices(right, columns, rows)
        product = add(_aten.bmm.default, a, add(_aten.permute.default, b, [0, 2, 1]))
        product = add(_aten.view.default, product, [shape[dim] for dim in order])
        product = add(_aten.permute.default, product, [*map(order.index, kept)])
        if example.ndim == len(shape):
            for dim in summed:
                product = add(_aten.unsqueeze.default, product, dim)
        in_memory = list(example.dim_order())
        stored = copied(add(_aten.permute.default, product, in_memory))
        result = add(_aten.permute.default, stored, [*map(in_memory.index, range(example.ndim))])
    stored.meta["val"], result.meta["val"] = example.permute(in_memory), example
    total.replace_all_uses_with(result)
    for node in (total, terms):
        node.graph.erase_node(node)


def _varying(factor: Node, rank: int) -> set[int]:
    """The dimensions of the terms along which the factor's elements differ."""
    x = value_of(factor)
    return {rank - x.ndim + dim for dim in range(x.ndim) if x.shape[dim] > 1 and x.stride(dim)}
