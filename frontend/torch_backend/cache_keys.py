"""What we add to the key of AOTAutograd's cache.

torch's own key holds Dynamo's graph, the layouts of the inputs, and its version and settings. It
lacks some things that tracing depends on, and a stale hit could give a wrong gradient. So each of
those is added here, or else keeps the graph out of the cache.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fuser.dialects import IMPORTED_AT
from fuser.frontend.graph.locations import from_stack_trace
from fuser.frontend.torch_backend.aten.rules import REGISTERED
from fuser.frontend.torch_backend.graphs.nodes import SYMBOLIC, attribute_of, hint, is_dense
from fuser.frontend.torch_backend.options import Options
from fuser.runtime.common import torch_caches, torch_private
from fuser.runtime.common.torch_private import (
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
)
from fuser.runtime.compile.identity import COMPILER_ID, digest

_PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter, FakeTensor
# torch's version stands for the code of these.
_OPS_OF_TORCH = frozenset(("aten", "prims", "_c10d_functional"))
_MODULES_OF_TORCH = frozenset(("torch", "builtins", "math", "operator", "_operator"))
# These only run their bodies. Others, as for Triton, hold numbers that are valid in one process.
_WRAPPERS = "flex_attention", "invoke_subgraph", "tag_activation_checkpoint"


def objection(module: fx.GraphModule, inputs: Sequence[Any]) -> str | None:
    """Why no key could say all that tracing this graph depends on, if that is so."""
    tensors = [x for x in inputs if not isinstance(x, (int, float, *SYMBOLIC))]
    if odd := [x for x in tensors if type(x) not in _PLAIN_TENSORS or not is_dense(x)]:
        return f"an input is a {type(odd[0]).__name__}, and no plain dense tensor"
    if len({*map(torch_private.storage_key, tensors)}) < len(tensors):
        return "some inputs share a storage"
    for owner, node in _nodes(module):
        if node.op in ("get_attr", "call_module"):
            if not isinstance(attribute_of(owner, node), fx.GraphModule):
                return f"it holds the constant {node.target}"
        elif node.op == "call_function" and not _is_torchs(node.target):
            return f"it calls {node.target}, whose code or gradient may have changed"
    return next(filter(None, map(torch_caches.uncacheable_call, _graphs(module))), None)


def key(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str:
    parts = [
        (release(), options, sorted(map(str, REGISTERED))),
        _settings_of_torch(),
        [*map(_describe, inputs)],
        [(node.meta.get("custom"), _line(node.stack_trace)) for _, node in _nodes(module)],
        # Autotuning is for the traced sizes, so those must be the ones of this process.
        [hint(x) for x in inputs if options.autotune and isinstance(x, SYMBOLIC)],
    ]
    return digest(repr(parts))


@cache
def release() -> str:
    """`COMPILER_ID` leaves out the backend, which decomposes and partitions. Like that one, this
    is unique to the process if the files cannot be read, or are newer than the running code."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    if not paths or any(path.stat().st_ctime >= IMPORTED_AT for path in paths):
        return secrets.token_hex(32)
    return digest(COMPILER_ID, *(path.read_bytes() for path in paths))


def _graphs(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    return (each for each in module.modules() if isinstance(each, fx.GraphModule))


def _nodes(module: fx.GraphModule) -> Iterator[tuple[fx.GraphModule, fx.Node]]:
    return ((owner, node) for owner in _graphs(module) for node in owner.graph.nodes)


def _is_torchs(function: object) -> bool:
    if isinstance(function, OpOverload | OpOverloadPacket):
        return str(function).partition(".")[0] in _OPS_OF_TORCH
    if isinstance(function, HigherOrderOperator):
        return function.__name__ in _WRAPPERS
    return str(getattr(function, "__module__", None)).partition(".")[0] in _MODULES_OF_TORCH


def _settings_of_torch() -> list[Any]:
    """These choose the ops that attention, norms, sums and autocast are traced as."""
    cuda: Any = torch.backends.cuda
    return [
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
        [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")],
        (torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        torch_caches.attention_priorities(),
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
    ]


def _describe(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return None
    is_view = torch_private.view_base(x) is not x
    return type(x).__name__, x.storage_offset(), x.is_leaf, is_view, x.is_inference()


@lru_cache(maxsize=4096)
def _line(trace: str | None) -> str:
    """Errors name it. The folder is left out, since it differs between machines."""
    return re.sub(r".*/", "", str(from_stack_trace(trace)))
