"""Writes SDPA's memory-efficient kernels as chains, on a GPU with `wgmma`.

torch takes them where cuDNN and flash attention cannot go, as for a bias that needs a gradient.
They are written for Ampere, and take twice as long as a chain does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fuser.frontend.torch_backend.aten.rules import overloads
from fuser.frontend.torch_backend.attention import ops
from fuser.frontend.torch_backend.attention.writer import laid_out_as, replace_call
from fuser.frontend.torch_backend.graphs.nodes import hint, value_of
from fuser.passes.chains import worth
from fuser.runtime.common.devices import device_spec_for
from fuser.runtime.common.torch_private import schema_of

_fuser = torch.ops.fuser
_FORWARD, _BACKWARD = overloads("""
    _scaled_dot_product_efficient_attention.default
    _scaled_dot_product_efficient_attention_backward.default
""")


def fuse_efficient_attention(module: fx.GraphModule, matmul: str) -> None:
    for node in list(module.graph.nodes):
        if node.target in (_FORWARD, _BACKWARD) and _suits(node, matmul):
            write = _forward if node.target is _FORWARD else _backward
            replace_call(module, node, partial(write, value_of(node)), node.target is _BACKWARD)


def _suits(node: fx.Node, matmul: str) -> bool:
    """The answer is the same for a call and for its gradient."""
    names = (each.name for each in schema_of(node.target).arguments)  # type: ignore[arg-type]
    given: dict[str, Any] = dict(zip(names, node.args))
    q, k, v = (value_of(given[name]) for name in ("query", "key", "value"))
    if given.get("dropout_p") or ops.objection([q, k, v], [q.shape[-1], v.shape[-1]], matmul):
        return False
    (batch, heads, rows, _), device = map(hint, q.shape), device_spec_for(q.device)
    return device.has_wgmma and worth.is_worth_it(batch * heads, rows, hint(k.shape[-2]), device)


def _scores(q: Tensor, k: Tensor, bias: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    scores: Tensor = _fuser.scores(q, k) * scale
    if bias is not None:
        scores = scores + bias
    if not is_causal:
        return scores
    rows, columns = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
    return scores.masked_fill(rows[:, None] < columns, -math.inf)


def _forward(
    examples: Sequence[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    needs_log_total: bool,
    dropout: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
) -> list[Tensor]:
    """The log-sum-exp is padded, and is 0 for a row that sees no key. The last two results are the
    state of a generator that was not used."""
    scores = _scores(q, k, bias, is_causal, q.shape[-1] ** -0.5 if scale is None else scale)
    out, top, total = _fuser.attend(scores, v, None, True)
    log_total = top + total.log().masked_fill(total == 0, 0)
    padded = F.pad(log_total, (0, examples[1].shape[-1] - q.shape[-2]))
    unused = (torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in examples[2:])
    return [laid_out_as(out, examples[0]), padded, *unused]


def _backward(
    examples: Sequence[Tensor | None],
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    log_total: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout: float,
    wanted: Sequence[bool],
    is_causal: bool = False,
    scale: float | None = None,
) -> list[Tensor | None]:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    shifted = _scores(q, k, bias, is_causal, scale) - log_total[..., : q.shape[-2], None]
    weights = (shifted * ops.LOG2_E).exp2()
    mean = (grad.float() * out.float()).sum(-1, keepdim=True)
    scores_grad = weights * (_fuser.scores(grad, v) - mean)
    scaled = scores_grad * scale
    grads = _fuser.chain(scaled, k), _fuser.chain(scaled.mT, q), _fuser.chain(weights.mT, grad)
    pairs = zip((*grads, scores_grad), examples)
    return [None if like is None else laid_out_as(x, like) for x, like in pairs]
