"""Rewrites the products that read wide nodes as chains, in forward and in backward.

    out = f(q @ k.mT) @ v               out = chain(f(scores(q, k)), v)
    dq = (f' * (grad @ v.mT)) @ k  ->   dq = chain(f' * scores(grad, v), k)

Backward gets copies of the pointwise nodes, so that nothing of their size is saved for it. Both
sets compute in float32, since the weights of backward must be those of forward.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.aten.nodes import source_of
from fuser.frontend.torch_backend.attention import ops
from fuser.frontend.torch_backend.attention.axes import axes_of
from fuser.frontend.torch_backend.attention.nodes import (
    CAST,
    COPIES,
    PRODUCTS,
    Factor,
    factors_of,
    is_pointwise,
    numel,
    operand,
    shape_of,
    summed_dims,
)
from fuser.frontend.torch_backend.attention.patterns import WrittenOut
from fuser.frontend.torch_backend.attention.writer import Writer
from fuser.frontend.torch_backend.graphs.nodes import STORED, hint, is_dense, op_name, value_of
from fuser.passes.chains import worth

_aten, _fuser = torch.ops.aten, torch.ops.fuser


class Pass:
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
        if node in (*found.products, *found.gradients):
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
        source_of(narrow).meta[STORED] = True  # Tensor cores read it from memory.
        for view in factor.views:
            narrow = self.writer.call(view.target, narrow, *view.args[1:], **view.kwargs)  # type: ignore[arg-type]
        return narrow, factor.scale

    def _scores(self, product: fx.Node) -> fx.Node:
        (lhs, a), (rhs, b) = map(self.factor, factors_of(product))
        call, options = self.writer.call, product.kwargs
        scores = call(_fuser.scores.default, lhs, call(_aten.transpose.int, rhs, -2, -1))
        if (scale := a * b * options.get("alpha", 1)) != 1:  # type: ignore[operator]
            scores = call(_aten.mul.Tensor, scores, scale)
        if product.target in PRODUCTS or options.get("beta", 1) == 0:
            return scores
        return call(
            _aten.add.Tensor, scores, self.copy(operand(product)), alpha=options.get("beta", 1)
        )


class Rewrite:
    """By itself, for weights that are a pointwise function of the scores."""

    def __init__(self, found: WrittenOut, is_fusible: Callable[[fx.Node], bool]) -> None:
        self._found, self._is_fusible = found, is_fusible
        self._size = math.prod(shape_of(found.weights)[d] for d in (found.query_dim, found.key_dim))
        self._is_cheap = cache(self._is_cheap_to_copy)
        self._is_constant = cache(self._reads_no_tensor)
        self._readers = [node for node in found.readers if node is not found.result]
        self._forward, self._backward = (
            Pass(found, Writer(found.result, is_backward), self._is_cheap)
            for is_backward in (False, True)
        )
        self._replaced = [found.result, *self._readers]

    def run(self) -> list[fx.Node]:
        """Gives the new nodes of backward."""
        result = self._write_forward()
        self._write_backward()
        self._hand_over(self._found.result, result, self._forward)
        self._erase_unused([*self._replaced, *self._forward.writer.written])
        return self._backward.writer.written

    def _write_forward(self) -> fx.Node:
        return self._chain(self._found.result, self._forward)

    def _write_backward(self) -> None:
        own = self._backward
        for reader in self._readers:
            own.writer.origin = reader
            if self._is_chain(reader):
                self._hand_over(reader, self._chain(reader, own), own)
            elif side := self._found.side_summed_by(reader):
                self._hand_over(reader, self._sum(reader, side, own), own)
            else:
                self._redirect(reader, own)

    def _weights_for(self, own: Pass, factor: fx.Node, by_keys: bool) -> fx.Node:
        """If `by_keys`, they are for a walk along the queries."""
        return own.copy(factor)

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

    # The products that read wide nodes

    def _is_chain(self, product: fx.Node) -> bool:
        if product.target not in PRODUCTS:
            return False
        lhs, rhs = factors_of(product)
        other, dim = (lhs, -2) if rhs in self._found.wide else (rhs, -1)
        if other in self._found.wide or not (factor := Factor.of(other)):
            return False
        return not ops.objection([value_of(factor.source)], [value_of(other).shape[dim]], "auto")

    def _chain(self, product: fx.Node, own: Pass) -> fx.Node:
        found, (lhs, rhs) = self._found, factors_of(product)
        is_turned = rhs in found.wide
        wide, other = (rhs, lhs) if is_turned else (lhs, rhs)
        by_keys = found.queries_of(wide) == axes_of(shape_of(wide))[-2 if is_turned else -1]
        (values, scale), groups = own.factor(other), found.groups_in(wide)

        def chain(weights: Tensor, values: Tensor) -> Any:
            weights = weights.float() if scale == 1 else weights * scale
            weights, values = (weights.mT, values.mT) if is_turned else (weights, values)
            if not groups:
                out = _fuser.chain(weights, values)
            elif by_keys:
                out = _fuser.chain(groups.apart(weights.mT).mT, groups.apart(values)).sum(-3)
            else:
                out = groups.together(_fuser.chain(groups.apart(weights), groups.repeated(values)))
            return (out.mT if is_turned else out).to(value_of(product).dtype)

        return own.writer.trace(chain, self._weights_for(own, wide, by_keys), values)  # type: ignore[no-any-return]

    def _sum(self, node: fx.Node, side: int, own: Pass) -> fx.Node:
        found, wide = self._found, operand(node)
        by_keys = found.queries_of(wide) == axes_of(shape_of(wide))[side]
        keeps_dims = len(shape_of(node)) == len(shape_of(wide))
        width = shape_of(operand(found.products[0], -1))[-2]

        def total(terms: Tensor) -> Tensor:
            rows = terms.float().transpose(side, -1)
            sums = ops.row_sums(rows.reshape(-1, *rows.shape[-2:]), width)
            sums = sums.reshape(*rows.shape[:-1], 1).transpose(side, -1)
            return sums.sum(summed_dims(node), keeps_dims).to(value_of(node).dtype)

        return own.writer.trace(total, self._weights_for(own, wide, by_keys))  # type: ignore[no-any-return]

    def _hand_over(self, product: fx.Node, result: fx.Node, own: Pass) -> None:
        own.writer.origin = product
        if not value_of(result).is_contiguous() and not self._can_take_layout(
            product, value_of(result)
        ):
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

    def _redirect(self, reader: fx.Node, own: Pass) -> None:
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
