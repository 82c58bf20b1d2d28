"""Rewrites a joint graph so that pooling saves little for the backward pass."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.fx import Graph, Node, map_arg

from fuser.frontend.torch_backend.aten.max_pooling import NOWHERE
from fuser.frontend.torch_backend.aten.nodes import before_aliases
from fuser.frontend.torch_backend.aten.objections import objection
from fuser.frontend.torch_backend.aten.rules import overloads
from fuser.frontend.torch_backend.graphs.nodes import inverse, is_item, value_of
from fuser.runtime.common.torch_private import OpOverload, schema_of

_aten = torch.ops.aten
_MAX_POOLS: dict[OpOverload, tuple[int, OpOverload]] = {
    _aten.max_pool2d_with_indices.default: (2, _aten.max_pool2d_with_indices_backward.default),
    _aten.max_pool3d_with_indices.default: (3, _aten.max_pool3d_with_indices_backward.default),
}
_READING_ONLY_A_SHAPE = overloads("""
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward adaptive_max_pool2d_backward
    adaptive_max_pool3d_backward avg_pool2d_backward avg_pool3d_backward
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
""")
"""These take the input of forward as their second operand."""


def save_less_for_pooling(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target in _READING_ONLY_A_SHAPE and not objection(node):
            _forget_input(node)
    for node in list(graph.nodes):
        if node.target in _MAX_POOLS:
            _save_places(node)


def _forget_input(node: Node) -> None:
    """Zeros of the same layout take its place. The rule does not read them, so none are made."""
    grad, x = node.args[:2]
    example = value_of(node)
    order = list(example.dim_order())
    with node.graph.inserting_before(node):
        sizes = [
            size
            if type(size := example.shape[dim]) is int
            else _add(node, _aten.sym_size.int, x, dim)
            for dim in order
        ]
        zeros = _add(node, _aten.new_zeros.default, grad, sizes)
        dims = inverse(order)
        node.update_arg(1, _add(node, _aten.permute.default, zeros, dims))


def _add(user: Node, op: Callable[..., Any], *args: Any) -> Node:
    node = user.graph.call_function(op, args)
    node.meta["val"] = op(*map_arg(args, value_of))
    return node


def _save_places(pool: Node) -> None:
    """Replaces the indices by places, if only gradients that are fused read them."""
    op = cast(OpOverload, pool.target)
    rank, gradient_op = _MAX_POOLS[op]
    items = [user for user in pool.users if is_item(user) and user.args[1] == 1]
    gradients = [user for item in items for user in item.users]
    if not gradients or any(user.target is not gradient_op for user in gradients):
        return
    defaults = (each.default_value for each in schema_of(op).arguments[len(pool.args) :])
    settings = *pool.args[1:], *defaults
    if any(gradient.args[2:-1] != settings for gradient in gradients):
        return
    nodes = [pool, *items, *gradients]
    before = [(node.target, node.args, node.meta["val"]) for node in nodes]
    pooled, indices = value_of(pool)
    places = torch.empty_like(indices, dtype=torch.uint8)
    pool.target, pool.args = torch.ops.fuser.max_pool.default, (pool.args[0], rank, *settings)
    pool.meta["val"] = pooled, places
    for item in items:
        item.meta["val"] = places
    for gradient in gradients:
        gradient.target = torch.ops.fuser.max_pool_backward.default
        gradient.insert_arg(2, rank)
    if any(map(objection, (pool, *gradients))):
        for node, (target, args, example) in zip(nodes, before):
            node.target, node.args, node.meta["val"] = target, args, example
    elif "recompute" not in pool.meta:
        for gradient in gradients:
            _absorb_threshold(pool, gradient)


def _absorb_threshold(pool: Node, gradient: Node) -> None:
    """The gradient of a ReLU before the pool would read the whole input again. But only maxima get
    a gradient, so the forward pass can mark the windows whose maximum the ReLU stops."""
    (user, *others), places = gradient.users or [None], gradient.args[-1]
    if others or not user or user.target is not _aten.threshold_backward.default:
        return
    grad, x, threshold = user.args
    x = before_aliases(x)
    is_alike = repr(value_of(user).stride()) == repr(value_of(gradient).stride())
    if grad is gradient and x is pool.args[0] and threshold == 0 and is_alike:
        assert isinstance(places, Node)
        with pool.graph.inserting_before(places.next):
            pooled = _add(pool, operator.getitem, pool, 0)
            is_stopped = _add(pool, _aten.le.Scalar, pooled, 0)
            marked = _add(pool, _aten.masked_fill.Scalar, places, is_stopped, NOWHERE)
        marked.meta["val"] = torch.empty_like(value_of(places))  # and not contiguous
        gradient.update_arg(len(gradient.args) - 1, marked)
        user.replace_all_uses_with(gradient)
        pool.graph.erase_node(user)
