"""Stands fake CPU tensors in for meta tensors.

torch traces meta tensors otherwise than a GPU's: it writes attention out, and loses the gradients
of some ops. Fake tensors need no memory either.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fuser.frontend.torch_backend.attention import prepare_attention
from fuser.frontend.torch_backend.graphs.nodes import example_of
from fuser.runtime.common.torch_private import (
    cudnn_attention,
    efficient_attention,
    fake_mode_of_tracing,
)


def without_meta(module: fx.GraphModule, inputs: Sequence[Any]) -> tuple[fx.GraphModule, list[Any]]:
    """For a graph from Dynamo, which can still be run afterwards."""
    examples = map(example_of, module.graph.nodes)
    if not any(isinstance(each, Tensor) and each.is_meta for each in examples):
        prepare_attention(module, "auto", eager_random=False)
        return module, list(inputs)
    module = copy.deepcopy(module)
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    for node in (node for part in parts for node in part.graph.nodes):
        _move_to_cpu(node)
    prepare_attention(module, "auto", eager_random=False)
    for part in parts:
        for node in part.graph.nodes:
            _run_as_on_a_gpu(node)
        part.recompile()
    return module, [_fake(each) if isinstance(each, Tensor) else each for each in inputs]


def _move_to_cpu(node: fx.Node) -> None:
    def moved(arg: Any) -> Any:
        is_meta = isinstance(arg, str | torch.device) and str(arg) == "meta"
        return torch.device("cpu") if is_meta else arg

    node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)


def _run_as_on_a_gpu(node: fx.Node) -> None:
    if node.target is torch.histc:
        node.target = _histogram
    elif node.target is scaled_dot_product_attention:
        result = node.meta["example_value"]
        if result.ndim == 4 and result.dtype is not torch.float64:
            node.target = _attention


def _fake(x: Tensor) -> Tensor:
    if not x.is_meta:
        return x
    with fake_mode_of_tracing():
        fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
        fake.requires_grad_(x.requires_grad)
        return fake if x.is_leaf else fake.clone()


def _histogram(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Only the GPU counts integers, as the routers of mixtures of experts do."""
    return torch.histc(x if x.is_floating_point() else x.double(), *args, **kwargs).to(x.dtype)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """By the kernel that torch takes on an H100."""
    if attn_mask is not None:
        if attn_mask.dtype is torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
        attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    learns_bias = attn_mask is not None and attn_mask.requires_grad
    if query.dtype is not torch.float32 and not learns_bias:
        return cudnn_attention(*arguments, scale)
    if query.shape[1] == key.shape[1]:
        return efficient_attention(*arguments, scale)
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=enable_gqa)
