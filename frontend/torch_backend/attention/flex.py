"""Writes `flex_attention` and its gradient as chains.

    flex_attention(q, k, v, score_mod, block_mask)
        ->    attend(where(block_mask(mask_mod(...)), score_mod(scores(q, k), ...), -inf), v)

The two functions become ordinary ops on whole tensors, by `vmap`. The gradient differentiates
`score_mod` again, in float32, since torch's own is traced in the dtype of the queries.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx

from fuser.dialects.sched.chain_ops import STEP_UNIT
from fuser.frontend.torch_backend.attention import ops
from fuser.frontend.torch_backend.attention.lookups import RANK, without_lookups
from fuser.frontend.torch_backend.attention.writer import laid_out_as, replace_call
from fuser.frontend.torch_backend.graphs.nodes import (
    hint,
    op_name,
    value_of,
)
from fuser.runtime.library import chains


def fuse_flex_attention(module: fx.GraphModule, matmul: str) -> None:
    """Where no chain can take it, ATen's own ops stand in for those of a chain."""
    for node in list(module.graph.nodes):
        if op_name(node) in ("flex_attention", "flex_attention_backward"):
            is_backward = op_name(node) == "flex_attention_backward"
            write: Callable[..., Any] = _backward if is_backward else _forward
            q, k, v = (value_of(each) for each in node.args[:3] if isinstance(each, fx.Node))
            reason = ops.objection([q, k, v], [q.shape[-1], v.shape[-1]], matmul)
            if not is_backward and all(item.args[1] for item in node.users):
                reason = reason or "only its statistics are used"
            is_vector = 1 in (hint(q.shape[-2]), hint(k.shape[-2]))  # its scores are few
            products = chains if reason or is_vector else torch.ops.fuser
            try:
                replace_call(module, node, partial(write, products, value_of(node)), is_backward)
            except NotImplementedError as error:
                reason = str(error)
            if reason and not is_vector:
                message = f"fuser: flex_attention stores its scores, since {reason}."
                warnings.warn(message, RuntimeWarning, stacklevel=1)


def _at_each_point(
    function: Callable[..., Tensor], takes_scores: bool, spread: Sequence[bool]
) -> Any:
    """`spread` says of each buffer whether it has the shape of the scores."""
    for axis in reversed(range(RANK)):
        indices = (0 if each == axis else None for each in range(RANK))
        dims = *[0] * takes_scores, *indices, *(0 if each else None for each in spread)
        function = torch.vmap(function, in_dims=dims)
    return function


@dataclass
class _Scores:
    products: Any
    q: Tensor
    k: Tensor
    score_mod: Callable[..., Tensor]
    block_mask: Sequence[Any]
    """Two lengths, four lists along the keys and four along the queries; last the size of a block
    and `mask_mod`."""
    scale: float
    buffers: Sequence[Any]
    mask_buffers: Sequence[Any]

    def __post_init__(self) -> None:
        self.k = self.for_each_head(self.k)
        self.raw = self.products.scores(self.q, self.k) * self.scale
        self.score_mod, self.lookups = without_lookups(self.score_mod, self.buffers, self.raw.shape)
        self._indices = [
            torch.arange(size, dtype=torch.int32, device=self.q.device) for size in self.raw.shape
        ]
        mask_mod = _at_each_point(self.block_mask[-1], False, [False] * len(self.mask_buffers))
        self.mask: Tensor = (
            mask_mod(*self._indices, *self.mask_buffers).bool().expand(self.raw.shape)
        )

    def for_each_head(self, x: Tensor) -> Tensor:
        (batch, heads, *_), (_, groups, *rest) = self.q.shape, x.shape
        return x[:, :, None].expand(batch, groups, heads // groups, *rest).flatten(1, 2)

    def operand(self, position: int, dtype: torch.dtype | None = None) -> Any:
        """A buffer, as `score_mod` takes it."""
        buffer = self.buffers[position].to(dtype) if dtype else self.buffers[position]
        lookup = self.lookups.get(position)
        return lookup.view_of(buffer, self.raw.shape).expand_as(self.raw) if lookup else buffer

    def modified(self, raw: Tensor, given: Mapping[int, Tensor]) -> Tensor:
        """`given` replaces some of the operands."""
        positions = range(len(self.buffers))
        score_mod = _at_each_point(self.score_mod, True, [n in self.lookups for n in positions])
        operands = (given[n] if n in given else self.operand(n) for n in positions)
        result: Tensor = score_mod(raw, *self._indices, *operands).to(raw.dtype)
        return result

    def gradient_of_buffer(self, position: int, grad: Tensor) -> Tensor:
        """From that of its operand."""
        if not (lookup := self.lookups.get(position)):
            return grad
        if self.products is not chains and self.q.dtype is torch.bfloat16:
            if 3 not in lookup.axes:
                grad = ops.row_sums(torch.where(self.allowed(False), grad, 0), self.q.shape[-1])
            elif 2 not in lookup.axes:
                turned = torch.where(self.allowed(True), grad, 0).mT
                grad = ops.row_sums(turned, self.q.shape[-1]).mT
        view = partial(lookup.view_of, shape=self.raw.shape)
        small, pull_back = cast(Any, torch.func.vjp)(view, self.buffers[position].to(grad.dtype))
        return pull_back(grad.sum_to_size(small.shape))[0]  # type: ignore[no-any-return]

    def allowed(self, by_keys: bool) -> Tensor:
        """The mask, with the lists for a walk along the queries if it is `by_keys`."""
        count, indices, full_count, full_indices = (
            self.block_mask[6:10] if by_keys else self.block_mask[2:6]
        )
        block = [int(size) for size in self.block_mask[-3:-1]]
        if min(block) >= 2**30 or count is None:  # as without a block mask
            return self.mask
        if full_count is None:
            full_count, full_indices = torch.zeros_like(count), indices
        lists = (
            x.expand(*self.q.shape[:2], *x.shape[2:]).int()
            for x in (count, indices, full_count, full_indices)
        )
        # A kernel cannot walk smaller blocks, so then it gets the whole mask.
        products = chains if any(size % STEP_UNIT for size in block) else self.products
        mask: Tensor = products.block_mask(self.mask, [*lists], block, by_keys)
        return mask


def _forward(
    products: Any,
    examples: Sequence[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    _: object,
    buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> list[Tensor]:
    """The log-sum-exp and the maximum are to the base 2."""
    scores = _Scores(products, q, k, score_mod, block_mask, scale, buffers, mask_buffers)
    masked = torch.where(scores.allowed(False), scores.modified(scores.raw, {}), -math.inf)
    out, top, total = products.attend(masked, scores.for_each_head(v), None, True)
    top = top * ops.LOG2_E
    return [
        laid_out_as(out, examples[0]),
        top + total.log2(),
        top.masked_fill(total == 0, -math.inf),
    ]


def _backward(
    products: Any,
    examples: Sequence[Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_total: Tensor,
    grad: Tensor | None,
    grad_log_total: Tensor | None,
    score_mod: Callable[..., Tensor],
    _: object,
    block_mask: Sequence[Any],
    scale: float,
    __: object,
    buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> list[Any]:
    scores = _Scores(products, q, k, score_mod, block_mask, scale, buffers, mask_buffers)
    learned = [n for n, example in enumerate(examples[3]) if example is not None]

    def modified(raw: Tensor, *own: Tensor) -> Tensor:
        return scores.modified(raw, dict(zip(learned, own)))

    changed, pull_back = cast(Any, torch.func.vjp)(
        modified, scores.raw, *(scores.operand(n, scores.raw.dtype) for n in learned)
    )
    grad = torch.zeros_like(out) if grad is None else grad
    offset = (grad.to(changed.dtype) * out.to(changed.dtype)).sum(-1)
    if grad_log_total is not None:
        offset = offset - grad_log_total * ops.LOG2_E
    weights = (changed * ops.LOG2_E - log_total[..., None]).exp2()
    weights_grad = products.scores(grad, scores.for_each_head(v))
    changed_grad = weights * (weights_grad - offset[..., None])
    raw_grad = pull_back(changed_grad)[0] * scale
    by_queries, by_keys = scores.allowed(False), scores.allowed(True)
    q_grad = products.chain(torch.where(by_queries, raw_grad, 0), scores.k)
    k_grad = products.chain(torch.where(by_keys, raw_grad, 0).mT, q)
    v_grad = products.chain(torch.where(by_keys, weights, 0).mT, grad)
    found = dict(zip(learned, pull_back(torch.where(scores.mask, changed_grad, 0))[1:]))
    return [
        *(
            laid_out_as(_summed(x, like), like)
            for x, like in zip((q_grad, k_grad, v_grad), examples)
        ),
        [
            None if like is None else laid_out_as(scores.gradient_of_buffer(n, found[n]), like)
            for n, like in enumerate(examples[3])
        ],
    ]


def _summed(grad: Tensor, like: Tensor) -> Tensor:
    """Over the heads and the batch that share keys."""
    if grad.shape[1] != like.shape[1]:
        grad = grad.reshape(grad.shape[0], like.shape[1], -1, *grad.shape[2:]).sum(2)
    return grad if grad.shape[0] == like.shape[0] else grad.sum(0, keepdim=True)
