"""Rewrites attention as chains, before the partitioner can choose to save its weights."""

from __future__ import annotations

from collections.abc import Callable

from torch import fx

from fuser.frontend.torch_backend.attention.efficient import fuse_efficient_attention
from fuser.frontend.torch_backend.attention.flex import fuse_flex_attention
from fuser.frontend.torch_backend.attention.written_out import fuse_written_out


def fuse_attention(
    module: fx.GraphModule, is_fusible: Callable[[fx.Node], bool], matmul: str
) -> None:
    """`module` holds a joint graph, or one for inference."""
    fuse_flex_attention(module, matmul)
    fuse_efficient_attention(module, matmul)
    fuse_written_out(module.graph, is_fusible, matmul)
