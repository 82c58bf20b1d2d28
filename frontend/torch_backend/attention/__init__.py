"""Rewrites attention as chains, before the partitioner can choose to save its weights."""

from __future__ import annotations

from collections.abc import Callable

from torch import fx

from fuser.frontend.torch_backend.attention.efficient import fuse_efficient_attention
from fuser.frontend.torch_backend.attention.flex import fuse_flex_attention
from fuser.frontend.torch_backend.attention.masked_calls import write_out_masked_calls
from fuser.frontend.torch_backend.attention.written_out import fuse_written_out
from fuser.frontend.torch_backend.graphs.attention_calls import simplify_attention
from fuser.frontend.torch_backend.graphs.softmaxes import recognize_softmaxes


def prepare_attention(module: fx.GraphModule, matmul: str, eager_random: bool) -> None:
    """`module` comes from Dynamo, and has no gradient yet."""
    simplify_attention(module)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            recognize_softmaxes(part)
            write_out_masked_calls(part, matmul, eager_random)


def fuse_attention(
    module: fx.GraphModule, is_fusible: Callable[[fx.Node], bool], matmul: str
) -> None:
    """`module` holds a joint graph, or one for inference."""
    fuse_flex_attention(module, matmul)
    fuse_efficient_attention(module, matmul)
    fuse_written_out(module.graph, is_fusible, matmul)
