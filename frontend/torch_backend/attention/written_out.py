"""Rewrites attention that is written out, together with the gradient that autograd gave it.

    p = softmax(f(q @ k.mT))            out, top, total = attend(f(scores(q, k)), v)
    out = p @ v
    dp = grad @ v.mT              ->    p = exp(f(scores(q, k)) - top) / total
    ds = softmax_backward(dp, p)        ds = p * (scores(grad, v) - sum(grad * out))
    dq = f'(ds) @ k                     dq = chain(f'(ds), k)

Backward gets copies of the pointwise nodes, so that nothing of their size is saved for it. Both
sets compute in float32, since the weights of backward must add up to the total of forward.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.aten.nodes import readers_of
from fuser.frontend.torch_backend.attention import ops
from fuser.frontend.torch_backend.attention.block_lists import Hiding, listed, masks_to_list
from fuser.frontend.torch_backend.attention.dropout import redrawn
from fuser.frontend.torch_backend.attention.patterns import (
    CAST,
    COPIES,
    PERMUTATIONS,
    PRODUCTS,
    SAFE_SOFTMAX,
    SOFTMAX,
    Factor,
    WrittenOut,
    is_pointwise,
    numel,
    operand,
    shape_of,
)
from fuser.frontend.torch_backend.attention.writer import Writer
from fuser.frontend.torch_backend.graphs.nodes import hint, is_dense, op_name, value_of
from fuser.passes.chains import worth
from fuser.runtime.common import torch_private
from fuser.runtime.common.devices import device_spec_for

_aten, _fuser = torch.ops.aten, torch.ops.fuser


def fuse_written_out(graph: fx.Graph, is_fusible: Callable[[fx.Node], bool], matmul: str) -> None:
    softmaxes = [node for node in graph.nodes if node.target in (SOFTMAX, SAFE_SOFTMAX)]
    is_joint = any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))
    backward = torch_private.backward_nodes(graph) if softmaxes and is_joint else set()
    for softmax in softmaxes:
        found = WrittenOut.around(softmax, backward, is_fusible)
        if found and _can_fuse(found, matmul) and (matmul == "generated" or _is_worth_it(found)):
            backward.update(_Rewrite(found, is_fusible).run())


def _factors_of(product: fx.Node) -> Sequence[fx.Node]:
    return operand(product, -2), operand(product, -1)


def _can_fuse(found: WrittenOut, matmul: str) -> bool:
    inner = [*found.products, *filter(None, [found.weights_gradient])]
    values = operand(found.result, 1)
    factors = [
        Factor.of(node) for node in (values, *(x for each in inner for x in _factors_of(each)))
    ]
    if not all(factors):
        return False
    if value_of(values).dtype not in ops.NARROW and not _is_from_sdpa(found):
        return False
    depths = (value_of(operand(each, -1)).shape[-2] for each in found.products)
    sizes = [*depths, value_of(values).shape[-1]]
    if ops.objection([value_of(each.source) for each in factors if each], sizes, matmul):
        return False
    rows, length = map(hint, value_of(operand(found.result)).shape[-2:])
    same_sides = ([*map(hint, value_of(each).shape[-2:])] == [rows, length] for each in inner)
    return (
        min(rows, length) > 1 and all(same_sides) and value_of(found.softmax).ndim <= worth.MAX_RANK
    )


def _is_from_sdpa(found: WrittenOut) -> bool:
    """Its slow path widens 16-bit operands, and rounds the result as its quick ones would. Any
    other product in float32 keeps its precision."""
    readers = (each for each in readers_of(found.result) if is_dense(value_of(each)))
    is_rounded = all(value_of(each).dtype in ops.NARROW for each in readers)
    return is_rounded and found.softmax.target is SAFE_SOFTMAX


def _is_worth_it(found: WrittenOut) -> bool:
    weights = value_of(operand(found.result))
    *batch, rows, length = map(hint, weights.shape)
    return worth.is_worth_it(math.prod(batch), rows, length, device_spec_for(weights.device))


class _Pass:
    """The copies of the wide nodes for forward, or for backward."""

    def __init__(
        self, found: WrittenOut, writer: Writer, is_cheap: Callable[[fx.Node], bool]
    ) -> None:
        self._found, self.writer, self._is_cheap = found, writer, is_cheap
        self.formulas: dict[fx.Node, Callable[[], fx.Node]] = {}
        """For the nodes that are not just copied."""
        self.is_moderate = True
        """Whether the copies so far can hold no mask of huge numbers."""
        self._copies: dict[fx.Node, fx.Node] = {}

    def copy(self, node: fx.Node) -> fx.Node:
        if node not in self._copies:
            self._copies[node] = self._copy(node)
        return self._copies[node]

    def _copy(self, node: fx.Node) -> fx.Node:
        found, example = self._found, value_of(node)
        is_float = is_dense(example) and example.is_floating_point()
        if node in self.formulas:
            return self.formulas[node]()
        if node in (*found.products, found.weights_gradient):
            return self._scores(node)
        if node not in found.wide and not self._is_cheap(node):
            self.is_moderate &= not is_float
            return node
        if node in found.wide and node.target in COPIES and is_float:
            source = self.copy(operand(node))
            if value_of(source).dtype is torch.float32 and node.target is not _aten.clone.default:
                return source
        numbers = (x for x in (*node.args, *node.kwargs.values()) if isinstance(x, int | float))
        is_sized = aten.is_view(node) or not is_float
        self.is_moderate &= is_sized or all(
            abs(x) <= worth.MODERATE or x == -math.inf for x in numbers
        )
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.copy)
        if op_name(node) in ("aten.view", "aten._unsafe_view"):  # the strides may have changed
            args = (
                self.writer.call(
                    _aten.clone.default, args[0], memory_format=torch.contiguous_format
                ),
                *args[1:],
            )
        return self.writer.call(node.target, *args, **kwargs)  # type: ignore[arg-type]

    def factor(self, node: fx.Node) -> tuple[fx.Node, float]:
        """In 16 bits, and what that must be multiplied by."""
        factor = Factor.of(node)
        assert factor is not None
        narrow = factor.source
        for view in factor.views:
            narrow = self.writer.call(view.target, narrow, *view.args[1:], **view.kwargs)  # type: ignore[arg-type]
        return narrow, factor.scale

    def _scores(self, product: fx.Node) -> fx.Node:
        (lhs, a), (rhs, b) = map(self.factor, _factors_of(product))
        call, options = self.writer.call, product.kwargs
        scores = call(_fuser.scores.default, lhs, call(_aten.transpose.int, rhs, -2, -1))
        if (scale := a * b * options.get("alpha", 1)) != 1:  # type: ignore[operator]
            scores = call(_aten.mul.Tensor, scores, scale)
        if product.target in PRODUCTS or options.get("beta", 1) == 0:
            return scores
        return call(
            _aten.add.Tensor, scores, self.copy(operand(product)), alpha=options.get("beta", 1)
        )


class _Rewrite:
    def __init__(self, found: WrittenOut, is_fusible: Callable[[fx.Node], bool]) -> None:
        self._found, self._is_fusible = found, is_fusible
        self._size = math.prod(map(hint, value_of(found.softmax).shape[-2:]))
        self._is_cheap = cache(self._is_cheap_to_copy)
        self._is_constant = cache(self._reads_no_tensor)
        masks = masks_to_list(found)
        is_from_memory = not all(self._is_constant(each.condition) for each in masks.values())
        self._listed = masks if is_from_memory else {}
        """The masks that are applied to the ends of the chains, with lists of their blocks."""
        self._shape = shape_of(found.softmax)
        self._lists: dict[tuple[_Pass, bool], fx.Node] = {}

    def run(self) -> list[fx.Node]:
        """Gives the new nodes of backward."""
        found = self._found
        readers = [node for node in found.readers if node is not found.result]
        forward = _Pass(found, Writer(found.result, is_backward=False), self._is_cheap)
        self._leave_out_masks(forward)
        self._write_forward(forward)
        backward = _Pass(found, Writer(found.result, is_backward=True), self._is_cheap)
        backward.formulas[found.softmax] = lambda: self._weights(backward)
        if found.gradient:
            backward.formulas[found.gradient] = lambda: self._scores_gradient(backward)
        if all(each.target in PRODUCTS and self._is_chain(each) for each in readers):
            self._leave_out_masks(backward)
        for reader in readers:
            is_size = isinstance(value_of(reader), int | torch.SymInt)
            own = forward if is_size and reader < found.result else backward
            own.writer.origin = reader
            if reader.target in PRODUCTS and self._is_chain(reader):
                self._write_chain(reader, own)
            else:
                self._redirect(reader, own)
        found.result.replace_all_uses_with(self._result)
        self._erase_unused([found.result, *readers, *forward.writer.written])
        return backward.writer.written

    # What lies beside the scores

    def _is_cheap_to_copy(self, node: fx.Node) -> bool:
        """Masks and biases are computed again too, but random numbers are too dear for that."""
        if node.op != "call_function" or not is_dense(value_of(node)) or not self._is_fusible(node):
            return False
        if self._is_constant(node):
            return True
        if aten.is_view(node):
            return aten.producer_of(node) is node and self._is_cheap(operand(node))
        sides = math.prod(hint(size) or 0 for size in value_of(node).shape[-2:])
        return is_pointwise(node) and sides == self._size and not _is_drawn(node)

    def _reads_no_tensor(self, node: fx.Node) -> bool:
        sources = [
            each for each in node.all_input_nodes if not isinstance(value_of(each), torch.SymInt)
        ]
        is_plain = (
            node.op == "call_function" and is_dense(value_of(node)) and self._is_fusible(node)
        )
        is_light = is_plain and (not sources or is_pointwise(node) or aten.is_view(node))
        return is_light and all(map(self._is_constant, sources))

    def _leave_out_masks(self, own: _Pass) -> None:
        """The listed ones, and their gradients."""
        for node in self._found.wide:
            mask = self._listed.get(node) or Hiding.of(node, 0)
            if (
                mask
                and mask.source in self._found.wide
                and (node in self._listed or node > self._found.result)
            ):
                kinds = {(each.condition, each.hides) for each in self._listed.values()}
                if (mask.condition, mask.hides) in kinds:
                    own.formulas[node] = partial(own.copy, mask.source)

    def _masked(self, own: _Pass, weights: fx.Node, fill: float, by_keys: bool = False) -> fx.Node:
        """`weights` have their keys last. If `by_keys`, the lists are for a walk along queries."""
        if not self._listed:
            return weights
        masks = list(self._listed.values())

        def seen(*conditions: Tensor) -> Tensor:
            return listed([*zip(conditions, (each.hides for each in masks))], self._shape, by_keys)

        def masked(weights: Tensor, is_seen: Tensor) -> Tensor:
            return torch.where(is_seen.reshape(weights.shape), weights, fill)

        if (own, by_keys) not in self._lists:
            conditions = (own.copy(each.condition) for each in masks)
            self._lists[own, by_keys] = own.writer.trace(seen, *conditions)
        return own.writer.trace(masked, weights, self._lists[own, by_keys])  # type: ignore[no-any-return]

    # Forward

    def _write_forward(self, own: _Pass) -> None:
        found, multipliers = self._found, self._found.path.multipliers
        scores = own.copy(operand(found.softmax))
        is_safe, self._is_moderate = found.softmax.target is SAFE_SOFTMAX, own.is_moderate
        scores = self._masked(own, scores, -math.inf)
        values, scale = own.factor(operand(found.result, 1))
        scale *= math.prod(each for _, each in multipliers if not isinstance(each, fx.Node))
        masks = [(node, redrawn(each)) for node, each in multipliers if isinstance(each, fx.Node)]

        def attend(scores: Tensor, values: Tensor, *factors: Tensor) -> tuple[Tensor, ...]:
            flat = scores.reshape(*values.shape[:-2], -1, scores.shape[-1])
            dropout = torch.full_like(flat, scale) if factors or scale != 1 else None
            for (node, _), factor in zip(masks, factors):
                assert dropout is not None
                shape = scores.shape if shape_of(node) == shape_of(found.softmax) else flat.shape
                dropout = factor.expand(shape).reshape(flat.shape) * dropout
            out, top, total = _fuser.attend(flat, values, dropout, is_safe)
            log_total = total.log2().masked_fill(total == 0, 0) if is_safe else total.log2()
            if self._is_moderate:
                log_total = log_total + top * ops.LOG2_E
            return out, out.to(value_of(found.result).dtype), top, log_total

        written = own.writer.trace(attend, scores, values, *(own.copy(each) for _, each in masks))
        self._out, self._result, self._top, self._log_total = written

    # Backward

    def _weights(self, own: _Pass) -> Any:
        """The maximum stays apart if it may be so huge that it would swallow the total."""

        def weights(scores: Tensor, log_total: Tensor, top: Tensor) -> Tensor:
            shape = *scores.shape[:-1], 1
            shifted = scores if self._is_moderate else scores - top.reshape(shape)
            return (shifted * ops.LOG2_E - log_total.reshape(shape)).exp2()

        scores = own.copy(operand(self._found.softmax))
        return own.writer.trace(weights, scores, self._log_total, self._top)

    def _scores_gradient(self, own: _Pass) -> Any:
        found = self._found
        assert found.gradient and found.weights_gradient

        def gradient(weights: Tensor, weights_grad: Tensor, grad: Tensor, out: Tensor) -> Tensor:
            offset = (grad.float() * out.float()).sum(-1).reshape(*weights.shape[:-1], 1)
            return weights * (weights_grad - offset)

        weights, weights_grad = own.copy(found.softmax), own.copy(operand(found.gradient))
        grad = operand(found.weights_gradient)
        return own.writer.trace(gradient, weights, weights_grad, grad, self._out)

    def _is_chain(self, product: fx.Node) -> bool:
        lhs, rhs = _factors_of(product)
        other, dim = (lhs, -2) if rhs in self._found.wide else (rhs, -1)
        if other in self._found.wide or not (factor := Factor.of(other)):
            return False
        return not ops.objection([value_of(factor.source)], [value_of(other).shape[dim]], "auto")

    def _write_chain(self, product: fx.Node, own: _Pass) -> None:
        lhs, rhs = _factors_of(product)
        is_transposed = rhs in self._found.wide
        wide, other = (rhs, lhs) if is_transposed else (lhs, rhs)
        if self._listed and wide.target in PERMUTATIONS:
            masked = self._masked(own, own.copy(operand(wide)), 0, by_keys=not is_transposed)
            weights = own.writer.call(_aten.transpose.int, masked, -2, -1)
        else:
            weights = self._masked(own, own.copy(wide), 0, by_keys=is_transposed)
        (values, scale), dtype = own.factor(other), value_of(product).dtype

        def chain(weights: Tensor, values: Tensor) -> Any:
            weights = weights.float() if scale == 1 else weights * scale
            if is_transposed:
                return _fuser.chain(weights.mT, values.mT).mT.to(dtype)
            return _fuser.chain(weights, values).to(dtype)

        result = own.writer.trace(chain, weights, values)
        if is_transposed and not self._can_take_layout(product, value_of(result)):
            result = own.writer.call(
                _aten.clone.default, result, memory_format=torch.contiguous_format
            )
        product.replace_all_uses_with(result)

    def _can_take_layout(self, node: fx.Node, example: Tensor) -> bool:
        """If the views after `node` work on this layout, and no call gets them, they take it."""
        examples, pending = {node: example}, [node]
        while pending:
            for user in pending.pop().users:
                if user.op != "output" and not self._is_fusible(user):
                    return False
                if user.op != "output" and aten.is_view(user):
                    args = fx.map_arg(user.args, lambda each: examples.get(each, value_of(each)))
                    try:
                        examples[user] = user.target(*args)  # type: ignore[operator]
                    except (RuntimeError, ValueError):
                        return False
                    pending.append(user)
        for each, value in examples.items():
            each.meta["val"] = value
        return True

    def _redirect(self, reader: fx.Node, own: _Pass) -> None:
        """Any other reader gets a whole tensor, as for the gradient of a bias."""
        for node in [each for each in reader.all_input_nodes if each in self._found.wide]:
            dtype = value_of(node).dtype
            reader.replace_input_with(node, own.writer.call(CAST, own.copy(node), dtype=dtype))

    def _erase_unused(self, nodes: Sequence[fx.Node]) -> None:
        pending, erased = list(nodes), set[fx.Node]()
        while pending:
            node = pending.pop()
            if node in erased or node.users or node.op != "call_function":
                continue
            if node.target in PRODUCTS or node in self._found.wide or self._is_fusible(node):
                pending += node.all_input_nodes
                erased.add(node)
                node.graph.erase_node(node)


def _is_drawn(node: fx.Node) -> bool:
    sources = node.all_input_nodes if is_pointwise(node) and numel(node) > 1 else []
    return node.target is _fuser.uniform.default or any(
        _is_drawn(each)
        for each in sources
        if is_dense(value_of(each)) and numel(each) == numel(node)
    )
