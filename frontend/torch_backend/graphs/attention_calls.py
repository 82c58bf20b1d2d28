"""Spares the calls of `scaled_dot_product_attention` in Dynamo's graph their needless operands.

    sdpa(q, repeat(k), repeat(v), mask=keys <= queries)
    ->  sdpa(q, k, v, is_causal=True, enable_gqa=True)

A model cannot look at its mask while it is traced, so transformers then passes one even if it is
causal or allows everything. torch picks its kernel by the operands. Without a mask it has quicker
ones, which also skip the tiles above the diagonal.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, sym_eq
from torch.nn.functional import scaled_dot_product_attention

from fuser.frontend.torch_backend.graphs.constants import Constants
from fuser.frontend.torch_backend.graphs.editing import keep_layout
from fuser.frontend.torch_backend.graphs.nodes import example_of, hint, is_dense, op_name
from fuser.runtime.common.torch_private import unset_fake_temporarily

_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_ANY_LAYOUT = "contiguous", "flatten", "permute", "reshape", "transpose"
_MAX_GROUPED_HEAD = 192  # On some cards, FlashAttention cannot train wider heads.

Arguments = dict[str, Any]


def simplify_attention(module: fx.GraphModule) -> None:
    graph = module.graph
    if not (calls := graph.find_nodes(op="call_function", target=scaled_dot_product_attention)):
        return
    constants = Constants(graph)
    pattern_of = cache(lambda mask: _pattern(constants.value_of(mask)))
    # A program that chooses the kernel may have chosen one that cannot share heads.
    has_flash = torch.backends.cuda.flash_sdp_enabled()  # type: ignore[no-untyped-call]
    may_group = has_flash and not chooses_kernels(graph)
    for call in calls:
        if not _has_strides(call) or constants.is_written(call):
            continue
        before = arguments_of(call)
        arguments = dict(before)
        if before.get("attn_mask") is not None and not before.get("is_causal"):
            with unset_fake_temporarily():
                pattern = pattern_of(before["attn_mask"])
            if pattern:
                arguments.update(attn_mask=None, is_causal=pattern == "causal")
        if may_group:
            _share_heads(call, arguments, constants)
        if arguments != before:
            call.args, call.kwargs = (), arguments
            restore_layout(call, constants)
    module.recompile()


def arguments_of(call: fx.Node) -> Arguments:
    return dict(zip(_PARAMETERS, call.args)) | dict(call.kwargs)


def chooses_kernels(graph: fx.Graph) -> bool:
    return any("sdpa_kernel" in op_name(node) for node in graph.nodes)


def restore_layout(call: fx.Node, constants: Constants) -> None:
    """Each kernel lays its result out in its own way."""
    keep_layout(call if constants.is_written(call) else _end_of_views(call, constants))


def _pattern(mask: torch.Tensor | None) -> Literal["full", "causal"] | None:
    if mask is None or mask.is_meta or mask.ndim < 2:
        return None
    if mask.is_floating_point():  # it is added to the scores
        allows, forbids = mask == 0, mask <= torch.finfo(mask.dtype).min
    else:
        allows, forbids = mask, ~mask
    if allows.all():
        return "full"
    triangle = allows.new_ones(mask.shape[-2:]).tril()
    is_square = mask.shape[-2] == mask.shape[-1]
    return "causal" if is_square and torch.where(triangle, allows, forbids).all() else None


def _suits_flash_attention(call: fx.Node, arguments: Arguments) -> bool:
    """The other kernels would repeat shared heads themselves, or store the scores."""
    q, k, v = operands = [example_of(arguments[name]) for name in _PARAMETERS[:3]]
    return (
        arguments.get("attn_mask") is None
        and example_of(call).dtype in (torch.float16, torch.bfloat16)
        and all(x.ndim == 4 and guard_or_false(x.stride(3) == 1) for x in operands)
        and _are_equal(k.shape, v.shape)
        and _are_equal(q.shape[:2], k.shape[:2])
        and guard_or_false(q.shape[3] <= _MAX_GROUPED_HEAD)
        and (not arguments.get("is_causal") or guard_or_false(q.shape[2] == k.shape[2]))
    )


def _share_heads(call: fx.Node, arguments: Arguments, constants: Constants) -> None:
    repeats = [arguments["key"], arguments["value"]]
    key, value = map(_before_repeat, repeats)
    if not key or not value or any(map(constants.is_written, (*repeats, key, value))):
        return
    k, v = example_of(key), example_of(value)
    are_alike = _are_equal(k.shape, v.shape) and _are_equal((k.stride(-1), v.stride(-1)), (1, 1))
    if are_alike and _suits_flash_attention(call, arguments):
        arguments.update(key=_as_heads(key), value=_as_heads(value), enable_gqa=True)


def _before_repeat(node: fx.Node) -> fx.Node | None:
    """The tensor whose heads `node` repeats, as [batch, head, key, width] or with a dimension of 1
    after the heads."""
    operands = node.all_input_nodes
    match op_name(node):
        case "repeat_interleave":
            given = dict(zip(("input", "repeats", "dim"), node.args)) | dict(node.kwargs)
            return operands[0] if len(operands) == 1 and given.get("dim") in (1, -3) else None
        case "reshape" | "flatten" if op_name(operands[0]) == "expand":
            source = operands[0].all_input_nodes[0]
            few, many, merged = (example_of(each).shape for each in (source, operands[0], node))
            if len(few) == len(many) == 5 and _are_equal(few, (*many[:2], 1, *many[3:])):
                return (
                    source if _are_equal(merged, (many[0], many[1] * many[2], *many[3:])) else None
                )
    return None


def _as_heads(node: fx.Node) -> fx.Node:
    if example_of(node).ndim == 4:
        return node
    with node.graph.inserting_after(node):
        return node.graph.call_method("squeeze", (node, 2))


def _end_of_views(node: fx.Node, constants: Constants) -> fx.Node:
    """Skips the ops that work in any layout. There the layout is most often right already."""
    while len(node.users) == 1:
        (user,) = node.users
        if op_name(user) not in _ANY_LAYOUT or not _has_strides(user) or constants.is_written(user):
            break
        node = user
    return node


def _has_strides(node: fx.Node) -> bool:
    return is_dense(x := example_of(node)) and None not in map(hint, x.stride())


def _are_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return guard_or_false(sym_eq(tuple(a), tuple(b)))
