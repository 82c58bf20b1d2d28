"""Depthwise convolutions with few taps, in one and two dimensions, and their gradients.

Each channel has a filter of its own, so there is no product for tensor cores, and memory is the
limit. Both gradients read the same taps of the result's gradient, so one kernel gives both.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product, starmap
from math import prod
from typing import Any

from torch import Tensor
from torch.fx import Node

from fuser.dialects.common.expr import ONE, ZERO, Expr, as_expr
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import BoundaryOp, PadOp
from fuser.dialects.fusion.values import Value, cat
from fuser.frontend.torch_backend.aten import results
from fuser.frontend.torch_backend.aten.nodes import readers_of, source_of
from fuser.frontend.torch_backend.aten.rules import RULES, Result, overloads, refuse_if, rule
from fuser.frontend.torch_backend.aten.taps import (
    Slide,
    Tap,
    Walk,
    all_of,
    is_at_most,
    read,
    rounded_to,
    slides,
    sum_where,
    zero_unless,
)
from fuser.frontend.torch_backend.graphs.nodes import hint, value_of
from fuser.passes.graph.fold_casts import before_casts
from fuser.passes.graph.move_pad import is_zero

# Those of 3 x 3. With more, the arithmetic takes longer than the memory.
_MAX_TAPS = 9
_CHANNELS = 1
_CONVOLUTION, _BACKWARD = overloads("convolution.default convolution_backward.default")


def _memory_order(x: Tensor) -> list[int]:
    """From the outermost dimension on, of those that have several elements."""
    dims = (dim for dim in range(x.ndim) if hint(x.shape[dim]) != 1)
    return sorted(dims, key=lambda dim: -(hint(x.stride(dim)) or 0))


def _why_not(x: Tensor, weight: Tensor, is_transposed: bool, groups: object) -> str | None:
    channels, inputs_each, *kernel = map(hint, weight.shape)
    if is_transposed or inputs_each != 1 or channels != groups or len(kernel) > 2:
        return "it is no depthwise convolution in one or two dimensions"
    if x.ndim != weight.ndim or not x.is_floating_point() or x.dtype is not weight.dtype:
        return "no translation for these operands"
    if not all(kernel) or prod(filter(None, kernel)) > _MAX_TAPS:
        return "its filter has too many taps"
    if len(kernel) == 2 and _memory_order(x)[-1:] == [_CHANNELS]:
        return "cuDNN has kernels of its own for channels-last images"
    return None


def _objection(node: Node) -> str | None:
    first = int(node.target is _BACKWARD)
    x, weight, *_, is_transposed, _, groups = node.args[first : first + 9]
    if reason := _why_not(value_of(x), value_of(weight), bool(is_transposed), groups):  # type: ignore[arg-type]
        return reason
    neighbours = (*map(source_of, node.all_input_nodes[: first + 1]), *readers_of(node))
    if not any(each.target in RULES.keys() - {_CONVOLUTION, _BACKWARD} for each in neighbours):
        return "it has no neighbour to fuse with"
    return None


def _each_tap(
    taps: Callable[[int, Slide], Iterator[tuple[Tap, Value | None]]], weight: Value, *settings: Any
) -> Iterator[Iterator[Any]]:
    """For each element of the filter, its taps along all dimensions, and their conditions."""
    each = enumerate(slides(weight.rank - 2, weight.shape[2:], *settings), 2)
    return (zip(*chosen) for chosen in product(*starmap(taps, each)))


def _stored_in(x: Value, order: Sequence[int]) -> Value:
    """`order` may leave out dimensions, which then go outside."""
    x = x.rounded()
    logical = tensor(x.ssa).logical()
    dims = [*(dim for dim in range(x.rank) if dim not in order), *order]
    stored = replace(logical, expanded=frozenset())
    return x.body.add(BoundaryOp.of([x.ssa], [replace(stored, strides=stored.dense_strides(dims))]))


def _weights(weight: Value, order: Sequence[int]) -> list[Value]:
    """For each tap, the weight of each channel. Where a thread takes a vector of channels, a small
    kernel first puts their weights side by side."""
    channels, taps = weight.shape[0], weight.count(range(2, weight.rank))
    table = weight.reshape([channels, taps])
    table = _stored_in(table, [1, 0]) if list(order[-1:]) == [_CHANNELS] else table
    columns = (table.narrow(1, as_expr(tap), ONE) for tap in range(taps.evaluate({})))
    return [each.reshape([channels]).placed([_CHANNELS], weight.rank) for each in columns]


@rule("convolution.default", objection=_objection)
def _convolution(out: Result, x: Value, weight: Value, bias: Value | None, *args: Any) -> Value:
    refuse_if(bias is not None and bias.dtype is not x.dtype, "its bias has another dtype")
    x = x.rounded()

    def taps(dim: int, slide: Slide) -> Iterator[tuple[Tap, Value | None]]:
        for n in range(slide.length):
            walk = Walk.of(n * slide.dilation - slide.padding, slide.stride)
            count = out.shape[dim]
            yield Tap(walk, dim, count), walk.is_inside(x, dim, count)

    each_tap = _each_tap(taps, weight, *args[:3])
    weights = _weights(weight.rounded(), _memory_order(out.examples[0]))
    total = sum_where(
        (all_of(inside), read(x, where) * factor)
        for (where, inside), factor in zip(each_tap, weights)
    )
    return total if bias is None else total + bias.placed([_CHANNELS], x.rank)


@rule("convolution_backward.default", objection=_objection)
def _convolution_backward(
    out: Result, grad: Value, x: Value, weight: Value, _: object, *args: Any
) -> list[Value | None]:
    grad_order, order = map(_memory_order, out.examples[:2])
    grad, skipped = _without_zeros(grad)
    # A kernel that reduces cannot also transpose.
    grad = grad.rounded() if grad_order[-1:] == order[-1:] else _stored_in(grad, order)

    def taps(dim: int, slide: Slide) -> Iterator[tuple[Tap, Value | None]]:
        """The window that reads an element with tap `n`, if there is one."""
        size = x.shape[dim]
        for n in range(slide.length):
            shift = slide.padding - n * slide.dilation - skipped[dim] * slide.stride
            walk = Walk.of(shift, 1, slide.stride)
            conditions = [walk.is_inside(grad, dim, size)]
            if slide.stride > 1:
                starts = walk.positions(x, dim, size) * slide.stride
                conditions.append(starts.eq(x.positions(dim) + shift))
            yield Tap(walk, dim, size), all_of(conditions)

    each_tap = _each_tap(taps, weight, *args[:3])
    tapped = [(all_of(conditions), read(grad, where)) for where, conditions in each_tap]
    weights = _weights(weight.rounded(), order)
    of_input = sum_where((counts, each * w) for (counts, each), w in zip(tapped, weights))
    others = [dim for dim in range(x.rank) if dim != _CHANNELS]
    sums = [zero_unless(counts, each * x).sum(others, keepdim=False) for counts, each in tapped]
    of_weight = cat([each.unsqueeze(1) for each in sums], 1).reshape(weight.shape)
    return [rounded_to(x.dtype, of_input), of_weight, grad.sum(others, keepdim=False)]


def _without_zeros(grad: Value) -> tuple[Value, Sequence[Expr]]:
    """A causal convolution drops its last results, so its gradient is padded with zeros, to a
    length that suits no vector. This gives what was padded, and how many zeros came before it."""
    if isinstance(pad := grad.ssa.owner, PadOp) and is_zero(before_casts(pad.fill)[0]):
        inner, lows = replace(grad, ssa=pad.input), pad.low.data
        bounds = zip(lows, inner.shape, grad.shape)
        is_whole = all(is_at_most(0, low) and is_at_most(low + n, end) for low, n, end in bounds)
        if is_whole and inner.shape[:2] == grad.shape[:2] and ZERO not in inner.shape:
            return inner, lows
    return grad, [ZERO] * grad.rank


def backward_in_input_layout(grad: Tensor, x: Tensor, weight: Tensor, *args: Any) -> Any:
    """torch makes the input's gradient contiguous, which our kernel could do only at the price of
    scattered stores. Autograd takes a gradient in any layout."""
    *_, is_transposed, _, groups, wanted = args
    if not wanted[0] or _why_not(x, weight, is_transposed, groups):
        return NotImplemented
    if (gradients := results.whole(_BACKWARD)(grad, x, weight, *args)) is NotImplemented:
        return gradients
    like_input = results.conforming(lambda _: gradients[0], results.like_input, dtype_of=None)
    return like_input(x), *gradients[1:]
