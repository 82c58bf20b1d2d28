"""Writes out a call of `scaled_dot_product_attention` that has a mask, in Dynamo's graph.

The library reads the whole mask as a bias, and computes every tile. A chain computes the mask from
what it is made of, such as a row of padding, and skips the tiles that it hides.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import scaled_dot_product_attention

from fuser.frontend.torch_backend.attention import ops
from fuser.frontend.torch_backend.attention.softmaxes import SAFE_SOFTMAX
from fuser.frontend.torch_backend.graphs.attention_calls import (
    arguments_of,
    chooses_kernels,
    restore_layout,
)
from fuser.frontend.torch_backend.graphs.constants import Constants
from fuser.frontend.torch_backend.graphs.nodes import example_of, hint, is_dense
from fuser.passes.chains import worth
from fuser.runtime.common.devices import device_spec_for
from fuser.runtime.common.torch_private import fake_mode_of_tracing, trace_again

_aten = torch.ops.aten
_TENSORS = "query", "key", "value", "attn_mask"


def write_out_masked_calls(module: fx.GraphModule, matmul: str, eager_random: bool) -> None:
    graph = module.graph
    calls = graph.find_nodes(op="call_function", target=scaled_dot_product_attention)
    calls = [call for call in calls if _is_plain(call) and _suits_a_chain(call, matmul)]
    if eager_random:  # Only the library draws eager's dropout.
        calls = [call for call in calls if not arguments_of(call).get("dropout_p")]
    if not calls or chooses_kernels(graph):
        return
    constants = Constants(graph)
    for call in calls:
        restore_layout(call, constants)
        with graph.inserting_before(call):
            call.replace_all_uses_with(_written_out(call))
        graph.erase_node(call)
    module.recompile()


def _is_plain(call: fx.Node) -> bool:
    given, result = arguments_of(call), example_of(call)
    if given.get("attn_mask") is None or given.get("is_causal") or not is_dense(result):
        return False
    if any(isinstance(given.get(name), fx.Node) for name in ("dropout_p", "scale", "enable_gqa")):
        return False
    q, k, v, mask = operands = [example_of(given[name]) for name in _TENSORS]
    is_cast = torch.is_autocast_enabled("cuda" if result.is_cuda else "cpu")
    return (
        all(is_dense(x) and type(x) is type(result) for x in operands)
        and all(hint(n) is not None for x in operands for n in (*x.shape, *x.stride()))
        and q.ndim == k.ndim == v.ndim == 4
        and type(q.shape[-1]) is int
        and (is_cast or mask.dtype in (torch.bool, result.dtype))
    )


def _suits_a_chain(call: fx.Node, matmul: str) -> bool:
    result, keys = example_of(call), example_of(arguments_of(call)["key"])
    (batch, heads, rows, width), (*_, length, depth) = (map(hint, x.shape) for x in (result, keys))
    if not length or ops.objection([result], [depth, width], matmul):
        return False
    device = device_spec_for(result.device)
    return device.has_wgmma and worth.is_worth_it(batch * heads, rows, length, device)


def _leaves_empty_rows_open(call: fx.Node) -> bool:
    """For cuDNN, some versions of torch turn a boolean mask into finite numbers. A query that may
    see no key then sees them all, where other kernels give it zeros."""
    given, dtype = arguments_of(call), example_of(call).dtype
    options = {name: value for name, value in given.items() if name not in _TENSORS}

    def stand_in(x: Tensor) -> Tensor:
        """Dynamo's examples belong to another fake mode."""
        sizes, strides = ([*map(hint, each)] for each in (x.shape, x.stride()))
        kind = dtype if x.is_floating_point() else x.dtype
        return torch.empty_strided(sizes, strides, dtype=kind, device=x.device)

    with fake_mode_of_tracing():
        operands = [stand_in(example_of(given[name])) for name in _TENSORS]
    graph = trace_again(partial(scaled_dot_product_attention, **options), operands, {}).graph
    numbers = graph.find_nodes(op="call_function", target=_aten.scalar_tensor.default)
    return any(-math.inf < node.args[0] < 0 for node in numbers)


def _written_out(call: fx.Node) -> fx.Node:
    """The casts are those of autocast."""
    given, dtype = arguments_of(call), example_of(call).dtype
    _, heads, _, depth = example_of(given["query"]).shape

    def add(op: Any, *args: Any) -> fx.Node:
        node = call.graph.call_function(op, args)
        node.meta = {key: value for key, value in call.meta.items() if key != "example_value"}
        return node

    def for_each_head(x: fx.Node) -> fx.Node:
        groups, x = heads // example_of(x).shape[1], add(_aten.to.dtype, x, dtype)
        return add(torch.repeat_interleave, x, int(groups), 1) if given.get("enable_gqa") else x

    q, mask = add(_aten.to.dtype, given["query"], dtype), given["attn_mask"]
    k, v = for_each_head(given["key"]), for_each_head(given["value"])
    scale = depth**-0.5 if given.get("scale") is None else given["scale"]
    scores = add(torch.mul, add(torch.matmul, q, add(torch.transpose, k, -2, -1)), scale)
    if example_of(mask).dtype is not torch.bool:
        scores = add(torch.add, scores, add(_aten.to.dtype, mask, dtype))
    else:
        if _leaves_empty_rows_open(call):
            is_empty = add(torch.bitwise_not, add(torch.any, mask, -1, True))
            mask = add(torch.bitwise_or, mask, is_empty)
        scores = add(torch.where, mask, scores, -math.inf)
    weights = add(SAFE_SOFTMAX, scores, -1)
    if probability := given.get("dropout_p"):
        weights = add(torch.dropout, weights, probability, True)
    result = add(torch.matmul, weights, v)
    result.meta = dict(call.meta)  # Without an example, its methods could not be cached.
    return result
