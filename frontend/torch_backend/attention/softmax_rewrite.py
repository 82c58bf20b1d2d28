"""Rewrites attention with a softmax, together with the gradient that autograd gave it.

p = softmax(f(q @ k.mT))            out, top, total = attend(f(scores(q, k)), v)
out = p @ v
dp = grad @ v.mT              ->    p = exp(f(scores(q, k)) - top) / total
ds = softmax_backward(dp, p)        ds = p * (scores(grad, v) - sum(grad * out))
dq = f'(ds) @ k                     dq = chain(f'(ds), k)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from fuser.frontend.torch_backend.attention import ops
from fuser.frontend.torch_backend.attention.block_lists import BlockLists, is_worth_listing, listed
from fuser.frontend.torch_backend.attention.dropout import redrawn
from fuser.frontend.torch_backend.attention.masks import Band, Masks
from fuser.frontend.torch_backend.attention.nodes import (
    Hiding,
    operand,
)
from fuser.frontend.torch_backend.attention.patterns import WrittenOut
from fuser.frontend.torch_backend.attention.rewrite import Pass, Rewrite
from fuser.frontend.torch_backend.attention.writer import Writer
from fuser.frontend.torch_backend.graphs.nodes import inverse, value_of

_fuser = torch.ops.fuser
KnownMasks = dict[Hashable, Band | BlockLists | None]
"""What stands for each mask, since layers share them."""


class SoftmaxRewrite(Rewrite):
    def __init__(
        self, found: WrittenOut, is_fusible: Callable[[fx.Node], bool], known: KnownMasks
    ) -> None:
        super().__init__(found, is_fusible)
        assert found.softmax is not None
        self._softmax, end = found.softmax, found.path.nodes[-1]
        self._groups = found.groups_in(end)
        order = found.order_at(end) or []
        self._order = [*(dim for dim in order if dim != found.key_dim), found.key_dim]
        """Turns the scores so that a reshape gives the left factor of the result."""
        self._masks = masks = Masks.of(found, self._is_moderate_at)
        if masks and masks.key not in known:
            known[masks.key] = self._stand_in_for(masks)
        self._stand_in = known[masks.key] if masks else None
        self._listed = cache(self._listed_scores)

    # Layouts

    def _as_factor(self, x: Tensor, values: Tensor) -> Tensor:
        """From the layout of the softmax."""
        return x.permute(self._order).reshape(*values.shape[:-2], -1, x.shape[self._softmax.dim])

    def _for_each_row(self, x: Tensor, scores: Tensor) -> Tensor:
        """From one number for each row of the result, to a tensor that broadcasts to `scores`."""
        rows = scores.permute(self._order).shape[:-1]
        return x.reshape(*rows, 1).permute(inverse(self._order))

    def _turned(self, x: Tensor) -> Tensor:
        return x.mT if self._found.is_turned else x

    # Masks

    def _is_moderate_at(self, node: fx.Node) -> bool:
        self._forward.copy(node)
        return self._forward.is_moderate

    def _stand_in_for(self, masks: Masks) -> Band | BlockLists | None:
        """What lets the kernels skip tiles, unless the indices in the masks do."""
        if all(map(self._is_constant, masks.operands)):
            if masks.hidings:
                return None
            if band := masks.band():
                return band
        writer = Writer(self._found.result, is_backward=False)
        scores = self._forward.copy(masks.source)
        return BlockLists.of(masks, scores, writer) if is_worth_listing(masks) else None

    def _replace_masks(self, own: Pass, is_for_chains: bool = True) -> None:
        """Lists stand for boolean masks and their gradients, but only where a chain reads them."""
        masks, band = self._masks, self._stand_in
        if masks and isinstance(band, Band):
            own.formulas[max(masks.steps)] = lambda: own.writer.trace(
                band.applied_to, own.copy(masks.source)
            )
        elif masks and self._stand_in and is_for_chains:
            kinds = {each[1:] for each in masks.hidings.values()}
            for node in self._found.wide:
                is_gradient = node > self._found.result
                mask = Hiding.of(node, 0) if is_gradient else masks.hidings.get(node)
                if mask and mask.source in self._found.wide and mask[1:] in kinds:
                    own.formulas[node] = partial(own.copy, mask.source)

    def _listed_scores(self, own: Pass, by_keys: bool) -> Any:
        assert self._masks and isinstance(self._stand_in, BlockLists)
        conditions = map(own.copy, self._masks.operands if self._masks.hidings else ())
        lists = self._stand_in.by_keys if by_keys else self._stand_in.by_queries
        return own.writer.trace(
            partial(listed, self._masks, by_keys), own.copy(self._masks.source), *lists, *conditions
        )

    def _masked(self, own: Pass, wide: fx.Node, fill: float, by_keys: bool = False) -> fx.Node:
        order = self._found.order_at(wide)
        if not isinstance(self._stand_in, BlockLists) or not order:
            return own.copy(wide)

        def masked(weights: Tensor, is_seen: Tensor) -> Tensor:
            return torch.where(is_seen.permute(order).reshape(weights.shape), weights, fill)

        return own.writer.trace(masked, own.copy(wide), self._listed(own, by_keys))  # type: ignore[no-any-return]

    def _weights_for(self, own: Pass, factor: fx.Node, by_keys: bool) -> fx.Node:
        return self._masked(own, factor, 0, by_keys)

    # Forward

    def _write_forward(self) -> fx.Node:
        own, found, softmax, groups = self._forward, self._found, self._softmax, self._groups
        self._replace_masks(own)
        self._is_moderate = self._is_moderate_at(softmax.scores) and softmax.sink is None
        scores = self._masked(own, softmax.scores, -math.inf)
        values, scale = own.factor(found.values)
        masks = [each for each in found.path.multipliers if isinstance(each.factor, fx.Node)]
        scale *= math.prod(each.factor for each in found.path.multipliers if each not in masks)
        clears_rows = any(each.hides is not None for each in masks)
        is_safe = softmax.is_safe or clears_rows or softmax.sink is not None

        def attend(scores: Tensor, values: Tensor, *factors: Tensor) -> tuple[Tensor, ...]:
            flat = self._as_factor(scores, values := self._turned(values))
            dropout: Any = torch.full_like(flat, scale) if factors or scale != 1 else None
            for (node, _, hides), factor in zip(masks, factors):
                factor = ~factor if hides else factor
                if found.are_alike(node, found.weights):
                    dropout = self._as_factor(factor.expand(scores.shape), values) * dropout
                else:
                    dropout = self._turned(factor.expand(self._turned(flat).shape)) * dropout
            if not groups:
                return _fuser.attend(flat, values, dropout, is_safe)  # type: ignore[no-any-return]
            dropout = None if dropout is None else groups.apart(dropout)
            out, *rows = _fuser.attend(
                groups.apart(flat), groups.repeated(values), dropout, is_safe
            )
            return groups.together(out), *(groups.together(x[..., None])[..., 0] for x in rows)

        def finish(out: Tensor, top: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
            log_total = total.log2().masked_fill(total == 0, 0) if is_safe else total.log2()
            if self._is_moderate:
                log_total = log_total + top * ops.LOG2_E
            return self._turned(out).to(value_of(found.result).dtype), log_total

        factors = (own.copy(redrawn(each.factor)) for each in masks)
        attended = own.writer.trace(attend, scores, values, *factors)
        if softmax.sink is not None:
            sinks = [softmax.sink] if isinstance(softmax.sink, fx.Node) else []
            *attended, self._sunk = own.writer.trace(self._with_sink, *attended, *sinks)
        self._out, self._top, _ = attended
        result, self._log_total = own.writer.trace(finish, *attended)
        return result  # type: ignore[no-any-return]

    def _with_sink(self, out: Tensor, top: Tensor, total: Tensor, *given: Tensor) -> Any:
        """Gives the three with the sink among the scores, and then its weight."""
        if given:
            sink = given[0].float().permute(self._order).reshape(top.shape)
        else:
            sink = torch.full_like(top, self._softmax.sink)  # type: ignore[arg-type]
        top = torch.where(total == 0, sink, top)
        new_top = torch.maximum(top, sink)
        kept, sunk = total * (top - new_top).exp(), (sink - new_top).exp()
        total = kept + sunk
        return (out * (kept / total)[..., None]).to(out.dtype), new_top, total, sunk / total

    # Backward

    def _write_backward(self) -> None:
        own, found, softmax = self._backward, self._found, self._softmax
        own.formulas[softmax.weights] = self._weights
        if softmax.scores_gradient:
            own.formulas[softmax.scores_gradient] = self._scores_gradient
        factors = (x for each in self._readers for x in each.all_input_nodes if x in found.wide)
        are_chains = all(
            self._is_chain(each) or found.side_summed_by(each) for each in self._readers
        ) and all(map(found.order_at, factors))
        self._replace_masks(own, are_chains)
        super()._write_backward()
        if softmax.sink_gradient:
            self._write_sink_gradient(softmax.sink_gradient)

    def _weights(self) -> Any:
        """The maximum stays apart if it may be so huge that it would swallow the total."""

        def weights(scores: Tensor, log_total: Tensor, top: Tensor) -> Tensor:
            shifted = scores if self._is_moderate else scores - self._for_each_row(top, scores)
            return (shifted * ops.LOG2_E - self._for_each_row(log_total, scores)).exp2()

        scores = self._backward.copy(self._softmax.scores)
        return self._backward.writer.trace(weights, scores, self._log_total, self._top)

    def _offset(self) -> Any:
        """For each row, the sum of the weights times their gradients."""

        found = self._found
        out, order = found.saved or (self._out, None)

        def offset(grad: Tensor, out: Tensor) -> Tensor:
            out = self._turned(out.permute(order).reshape(grad.shape)) if order else out
            return (self._turned(grad).float() * out.float()).sum(-1)

        return self._backward.writer.trace(
            offset, operand(found.gradients[0], found.is_turned), out
        )

    def _scores_gradient(self) -> Any:
        own, softmax = self._backward, self._softmax
        assert softmax.weights_gradient

        def gradient(weights: Tensor, weights_grad: Tensor, offset: Tensor) -> Tensor:
            return weights * (weights_grad - self._for_each_row(offset, weights))

        weights, weights_grad = own.copy(softmax.weights), own.copy(softmax.weights_gradient)
        return own.writer.trace(gradient, weights, weights_grad, self._offset())

    def _write_sink_gradient(self, node: fx.Node) -> None:
        def gradient(weight: Tensor, offset: Tensor, sink: Tensor) -> Tensor:
            return self._for_each_row(-weight * offset, sink).to(value_of(node).dtype).contiguous()

        own, sink = self._backward, self._softmax.sink
        assert isinstance(sink, fx.Node)
        own.writer.origin = node
        node.replace_all_uses_with(own.writer.trace(gradient, self._sunk, self._offset(), sink))
        self._replaced.append(node)
