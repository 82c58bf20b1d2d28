"""On meta tensors torch writes attention out, where on a GPU it calls one library kernel."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import scaled_dot_product_attention

from fuser.runtime.common.torch_private import cudnn_attention


def use_library_attention(module: fx.GraphModule) -> None:
    """Changes Dynamo's graph, so that a preview shows what the GPU would run."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            calls = part.graph.find_nodes(op="call_function", target=scaled_dot_product_attention)
            for node in calls:
                example = node.meta["example_value"]
                if example.is_meta and example.ndim == 4 and example.dtype is not torch.float64:
                    node.target = _attention
            part.recompile()


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if attn_mask is not None:
        if attn_mask.dtype is torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
        attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
    return cudnn_attention(query, key, value, attn_mask, dropout_p, is_causal, scale)
