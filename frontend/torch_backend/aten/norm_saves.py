"""Rewrites a joint graph so that backward can compute the result of a norm again.

    y, mean, rstd = batch_norm(x, weight, bias)     _, mean, rstd = batch_norm(x, weight, bias)
    z = silu(y)                                 ->  z = silu(normalize(x, mean, rstd, weight, bias))

The norm's gradient reads `x` and the statistics anyway. So the gradient of the activation gets `y`
from registers, where it would have to be saved and then read by both of the norm's kernels.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fuser.frontend.torch_backend.aten.nodes import before_aliases, readers_of
from fuser.frontend.torch_backend.aten.norms import normalize_channels, normalize_rows
from fuser.frontend.torch_backend.aten.objections import objection
from fuser.frontend.torch_backend.aten.random import define_op
from fuser.frontend.torch_backend.aten.rules import overloads, rule
from fuser.frontend.torch_backend.graphs.editing import follow_with
from fuser.frontend.torch_backend.graphs.nodes import is_item, value_of
from fuser.runtime.common.torch_private import backward_nodes

_aten, _ours = torch.ops.aten, torch.ops.fuser
_BATCH_NORMS = overloads("_native_batch_norm_legit_functional _native_batch_norm_legit.no_stats")


def save_less_for_norms(graph: Graph) -> None:
    in_backward = cache(partial(backward_nodes, graph))

    def feeds_a_gradient(y: Node) -> bool:
        """As where each sample scales the result. A product would need it in memory anyway."""
        return any(user in in_backward() and not objection(user) for user in readers_of(y))

    for node in list(graph.nodes):
        match node.target, node.args:
            case op, (x, weight, bias, *_, True, _, _) if op in _BATCH_NORMS:
                _separate_result(node, _ours.normalize_channels.default, x, weight, bias)
            case _aten.native_group_norm.default, (x, weight, bias, *_):
                _separate_result(node, _ours.normalize_channels.default, x, weight, bias)
            case _aten.native_layer_norm.default, (x, _, weight, bias, _):
                if any(map(feeds_a_gradient, _items(node)[:1])):
                    _separate_result(node, _ours.normalize_rows.default, x, weight, bias)
            case _aten.native_batch_norm_backward.default, (grad, x, weight, _, _, *rest):
                if rest[2]:  # In training it does not read the running statistics.
                    node.args = grad, x, weight, None, None, *rest
            case _aten.threshold_backward.default, _:
                _look_before_relu(node)


def _items(norm: Node) -> list[Node]:
    """The result, the mean and rstd, if all of them are used."""
    items = {user.args[1]: user for user in norm.users if is_item(user) and user.users}
    return [items[n] for n in range(3)] if items.keys() >= set(range(3)) else []


def _separate_result(norm: Node, op: Any, x: Any, weight: Any, bias: Any) -> None:
    if not (items := _items(norm)) or objection(norm):
        return
    y, mean, rstd = items
    if value_of(mean).dtype.itemsize >= 4:  # Rounded statistics would give another result.
        with norm.graph.inserting_before(max(items).next):
            follow_with(y, op, x, mean, rstd, weight, bias)


def _look_before_relu(gradient: Node) -> None:
    """Autograd tests the result of a ReLU. Its operand has the same sign."""
    result = before_aliases(gradient.args[1])
    is_relu = result.target is _aten.relu.default and gradient.args[2] == 0
    if is_relu and result.args[0].target is _ours.normalize_channels.default:
        gradient.update_arg(1, result.args[0])


def _rows_in_torch(
    x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    y = (x - mean) * rstd
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype).contiguous()


def _channels_in_torch(x: Tensor, *operands: Tensor | None) -> Tensor:
    def spread(values: Tensor | None) -> Any:
        if values is None:
            return None
        channels = values.repeat_interleave(x.shape[1] // values.shape[-1], dim=-1)
        return channels.view(*channels.shape, *[1] * (x.ndim - 2))

    return torch.empty_like(x).copy_(_rows_in_torch(x, *map(spread, operands)))


_OPERANDS = "(Tensor x, Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias) -> Tensor"
define_op(f"normalize_rows{_OPERANDS}", _rows_in_torch, lambda x, *_: x.new_empty(x.shape))
define_op(f"normalize_channels{_OPERANDS}", _channels_in_torch, lambda x, *_: torch.empty_like(x))
rule("fuser::normalize_rows")(normalize_rows)
rule("fuser::normalize_channels")(normalize_channels)
