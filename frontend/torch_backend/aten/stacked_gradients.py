"""Turns the sum of the gradients of all of a tensor's slices into a stack.

    q, k, v = qkv    # backward: select_backward(dq) + select_backward(dk) + select_backward(dv)

Each term is zero outside its own slice. The sum loads all the terms for each element, and a stack
loads one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from fuser.frontend.torch_backend.graphs.editing import add_node
from fuser.frontend.torch_backend.graphs.nodes import value_of

_aten = torch.ops.aten
_SELECT = _aten.select_backward.default


def stack_gradients(graph: Graph) -> None:
    for term in graph.find_nodes(op="call_function", target=_SELECT):
        _, sizes, dim, index = term.args
        if index == 0 and type(count := sizes[dim]) is int and count > 1:
            total = term
            while len(total.users) == 1 and _is_sum(user := next(iter(total.users))):
                total = user
                if _stack(total, sizes, dim):
                    break


def _stack(total: Node, sizes: Any, dim: int) -> bool:
    terms = list(_terms(total))
    if not all(each.target is _SELECT and each.args[1:3] == (sizes, dim) for each in terms):
        return False
    parts = {each.args[3]: each.args[0] for each in terms}
    if len(terms) != sizes[dim] or parts.keys() != set(range(len(terms))):
        return False
    with total.graph.inserting_before(total):
        stack = add_node(total, _aten.stack.default, [parts[n] for n in range(len(terms))], dim)
    stack.meta["val"] = value_of(total)
    total.replace_all_uses_with(stack)
    return True


def _terms(node: Node) -> Iterator[Node]:
    for operand in node.args:
        assert isinstance(operand, Node)
        yield from _terms(operand) if _is_sum(operand) and len(operand.users) == 1 else [operand]


def _is_sum(node: Node) -> bool:
    is_plain = not node.kwargs and all(isinstance(operand, Node) for operand in node.args)
    return node.target is _aten.add.Tensor and is_plain
