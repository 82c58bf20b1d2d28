"""Makes a graph of meta tensors like the one that a GPU would get."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import scaled_dot_product_attention

from fuser.runtime.common.torch_private import cudnn_attention


def as_on_a_gpu(module: fx.GraphModule) -> None:
    """Changes the calls in Dynamo's graph that go otherwise on meta tensors."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                example = node.meta.get("example_value")
                if isinstance(example, Tensor) and example.is_meta:
                    node.target = _stand_in(node.target, example)
            part.recompile()


def _stand_in(target: Any, result: Tensor) -> Any:
    if target is scaled_dot_product_attention:
        return _attention if result.ndim == 4 and result.dtype is not torch.float64 else target
    return _constant if target is torch.tensor else target


def _constant(data: Any, *, device: Any = None, **settings: Any) -> Tensor:
    """`torch.tensor` makes a meta tensor behind the back of tracing."""
    example = torch.tensor(data, device="cpu", **settings)
    return torch.empty(example.shape, dtype=example.dtype, device="meta")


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
    """On meta tensors torch writes attention out, where a GPU calls one library kernel."""
    if attn_mask is not None:
        if attn_mask.dtype is torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
        attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
    return cudnn_attention(query, key, value, attn_mask, dropout_p, is_causal, scale)
