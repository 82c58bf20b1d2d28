"""Writes the softmax of attention in Dynamo's graph as that one op, before it gets a gradient.

softmax(x - x.amax(-1, keepdim=True), -1)
(e := exp(x - x.amax(-1, keepdim=True))) / e.sum(-1, keepdim=True)    ->    softmax(x, -1)
exp(x - x.logsumexp(-1, keepdim=True))
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fuser.frontend.torch_backend.graphs.editing import keep_layout
from fuser.frontend.torch_backend.graphs.nodes import example_of, hint, is_dense, op_name

_PRODUCTS = "baddbmm", "bmm", "einsum", "matmul"
_SUB, _DIV = ("sub", "subtract"), ("truediv", "div", "divide", "true_divide")
# None of these changes a tensor, or the grad mode.
_STEPS = (
    *_SUB,
    *_DIV,
    *["amax", "detach", "exp", "float", "getitem", "log_softmax", "logsumexp", "max", "sum"],
)


def recognize_softmaxes(module: fx.GraphModule) -> None:
    is_changed = False
    for node in list(module.graph.nodes):
        if not (found := _as_softmax(node)) or not _follows_a_product(found[0]):
            continue
        (x, dim), dtype = found, example_of(node).dtype
        steps = _steps_before(node, min(x.users))
        if (
            not all(_is_call(step, _STEPS) for step in steps)
            or not example_of(x).is_floating_point()
        ):
            continue
        with module.graph.inserting_before(node):
            softmax = module.graph.call_function(torch.softmax, (x, dim), {"dtype": dtype})
        softmax.meta = dict(node.meta)
        node.replace_all_uses_with(softmax)
        if not example_of(node).is_contiguous():
            keep_layout(softmax)
        for step in (node, *steps):
            if not step.users:
                module.graph.erase_node(step)
        is_changed = True
    if is_changed:
        module.recompile()


def _as_softmax(node: fx.Node) -> tuple[fx.Node, int] | None:
    """Its operand and its dimension."""
    if along := _along(node, "softmax"):
        shifted = _shifted(along[0], "amax", "max")
        return shifted if shifted and shifted[1] == along[1] else None
    if exponent := _operands(node, "exp"):
        return _along(exponent[0], "log_softmax") or _shifted(exponent[0], "logsumexp")
    terms, total = _operands(node, *_DIV) or (None, None)
    if (exponent := _operands(terms, "exp")) and (found := _shifted(exponent[0], "amax", "max")):
        return found if _reduced(total, "sum") == (terms, found[1]) else None
    return None


def _is_call(node: Any, names: tuple[str, ...]) -> bool:
    if not isinstance(node, fx.Node) or op_name(node) not in names or "out" in node.kwargs:
        return False
    home = str(getattr(node.target, "__module__", None))
    return node.op == "call_method" or home in ("torch", "torch.nn.functional", "_operator")


def _operands(node: Any, *names: str) -> tuple[Any, ...]:
    return node.args if _is_call(node, names) and not node.kwargs else ()


def _along(node: Any, *names: str) -> tuple[fx.Node, int] | None:
    if not _is_call(node, names) or not node.args or not isinstance(x := node.args[0], fx.Node):
        return None
    dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", node.kwargs.get("axis"))
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    is_matrix = is_dense(example_of(x)) and example_of(x).ndim > 1
    return (x, dim % example_of(x).ndim) if is_matrix and isinstance(dim, int) else None


def _reduced(node: Any, *names: str) -> tuple[fx.Node, int] | None:
    """For a reduction that keeps its dimension."""
    item = _operands(node, "getitem")
    is_values = bool(item) and _is_call(item[0], ("max",)) and item[1] == 0
    call = item[0] if is_values and isinstance(example_of(item[0]), tuple) else node
    found = _along(call, *names)
    keeps_dim = (
        found and is_dense(example_of(node)) and example_of(node).ndim == example_of(found[0]).ndim
    )
    return found if keeps_dim else None


def _shifted(node: Any, *names: str) -> tuple[fx.Node, int] | None:
    """The gradient does not depend on the maximum, so that may be detached."""
    x, shift = _operands(node, *_SUB) or (None, None)
    is_free = "logsumexp" not in names
    found = _reduced(_attached(shift) if is_free else shift, *names)
    if found and (_attached(found[0]) if is_free and found[0] is not x else found[0]) is x:
        return x, found[1]
    return None


def _attached(node: Any) -> Any:
    return node.args[0] if _operands(node, "detach") else node


def _steps_before(node: fx.Node, first: fx.Node) -> list[fx.Node]:
    """From the last."""
    steps = []
    while node is not first:
        steps.append(node := node.prev)
    return steps


def _follows_a_product(x: fx.Node) -> bool:
    """A sink makes the rows a little longer than those of the product."""
    seen, pending, least = {x}, [x], (hint(example_of(x).numel()) or 0) // 2
    while least and pending and op_name(pending[-1]) not in _PRODUCTS:
        for each in pending.pop().all_input_nodes:
            value = example_of(each)
            if each not in seen and is_dense(value) and (hint(value.numel()) or 0) > least:
                seen.add(each)
                pending += [] if op_name(each) == "linear" else [each]
    return bool(least and pending)
