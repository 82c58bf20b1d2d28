"""Max pooling and its gradients.

torch saves the input for the backward pass, and an int64 index for each window. Only the *place* of
the maximum within its window is needed, which fits a byte:

    y, indices = max_pool2d_with_indices(x)       ->   y, places = fuser.max_pool(x)
    max_pool2d_with_indices_backward(g, x, indices)    fuser.max_pool_backward(g, zeros, places)
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ExprLike
from fuser.dialects.fusion.ops import MaxOp
from fuser.dialects.fusion.rows import LocateOp
from fuser.dialects.fusion.values import Value, where
from fuser.frontend.torch_backend.aten.pooled_axes import (
    Axis,
    adaptive_axes,
    as_tiles,
    fixed_axes,
    tile_lengths,
)
from fuser.frontend.torch_backend.aten.random import define_op
from fuser.frontend.torch_backend.aten.rules import Result, refuse_if, rule
from fuser.frontend.torch_backend.aten.taps import (
    Tap,
    read,
    rounded_to,
    sum_of,
    sum_where,
)

# Those of all dimensions together, as in 3 x 3 x 3.
_MAX_TAPS = 27
NOWHERE = 255
"""The place of a window whose gradient goes to no element."""


class _Labels:
    """Numbers the elements of windows, by a term for each axis: as torch's indices in the whole
    input, or else as places within their window."""

    def __init__(self, axes: Sequence[Axis], are_places: bool) -> None:
        self._are_places = are_places
        self._dtype = DType.i32 if are_places else DType.i64
        self._weights: dict[int, ExprLike] = {}
        total: ExprLike = 1
        for axis in reversed(axes):
            self._weights[axis.dim] = total
            total *= len(axis.windows.taps()) if are_places else axis.size
        is_too_large = isinstance(total, int) and total > NOWHERE
        refuse_if(is_too_large, "a place would not fit a byte")

    def term(self, axis: Axis, positions: Value, firsts: Value) -> Value:
        """For the elements at `positions`, in windows that begin at `firsts`."""
        offsets = positions - firsts if self._are_places else positions
        return offsets.to(self._dtype) * self._weights[axis.dim]

    def term_if(self, condition: Value | None, term: Value) -> Value:
        """Otherwise one that makes the label negative, even if every axis gives one."""
        far_below = int(self._dtype.limits[0].real) // 4
        return term if condition is None else where(condition, term, far_below)


class _Choice(NamedTuple):
    """A tap along one axis."""

    tap: Tap
    term: Value
    """Its part of the label."""
    counts: Value | None = None


def _each_tap(by_axis: Iterable[Iterable[_Choice]]) -> list[tuple[_Choice, ...]]:
    """In row-major order."""
    choices = [list(each) for each in by_axis]
    refuse_if(prod(map(len, choices)) > _MAX_TAPS, "its windows are too large to unroll")
    return list(product(*choices))


def _pool(x: Value, axes: Sequence[Axis], are_places: bool = False) -> list[Value]:
    """The maximum of each window, and its label. As in torch, that is the first of equal elements,
    or the last NaN. A tap past an edge reads the element at the edge again, and changes nothing."""
    refuse_if(not x.dtype.is_float, "no translation for integers")
    labels, x = _Labels(axes, are_places), x.rounded()
    if prod(lengths := tile_lengths(axes)) > _MAX_TAPS:
        return _pool_tiles(x, axes, lengths, labels)

    def choices(axis: Axis) -> Iterator[_Choice]:
        dim, size, count, windows, dilation, _ = axis
        for walk in windows.taps()[::dilation]:
            positions = walk.positions(x, dim, count)
            if not walk.stays_within(size, count):
                refuse_if(dilation > 1, "its dilated windows reach past an edge")
                positions = positions.maximum(0).minimum(size - 1)
            term = labels.term(axis, positions, windows.first.positions(x, dim, count))
            yield _Choice(Tap(walk, dim, count), term, windows.include(walk, x, dim, count))

    found: list[Value] = []
    for each in _each_tap(map(choices, axes)):
        taps, terms, conditions = zip(*each)
        value, label = read(x, taps).wide(), sum_of(terms)
        if found:
            wins = (value > found[0]) | value.isnan()
            wins = reduce(operator.and_, (c for c in conditions if c is not None), wins)
            value, label = where(wins, value, found[0]), where(wins, label, found[1])
        found = [value, label]
    return found


def _pool_tiles(
    x: Value, axes: Sequence[Axis], lengths: Sequence[int], labels: _Labels
) -> list[Value]:
    """Windows that are too large to unroll, and do not overlap, are the rows of a reduction."""
    tiles, last = as_tiles(x, axes, lengths), x.rank
    found = tiles.along_rows(LocateOp.get("argmax", tiles.ssa, last))
    value, first = (each.reshape(tiles.shape[:last]) for each in found)
    nans = where(tiles.isnan(), tiles.positions(last).to(DType.i32), -1)
    place = first.to(DType.i32).maximum(nans.reduce(MaxOp, [last], keepdim=False))
    terms = []
    for axis, length in reversed([*zip(axes, lengths)]):
        firsts = value.positions(axis.dim) * length
        terms.append(labels.term(axis, firsts + place.fmod(length), firsts))
        place /= length
    return [value, sum_of(terms)]


def _unpool(grad: Value, saved: Value, axes: Sequence[Axis], are_places: bool = False) -> Value:
    """Each element sums the gradients of the windows that saved its label."""
    refuse_if(saved.shape != grad.shape, "its indices have another shape than its gradient")
    labels, grad = _Labels(axes, are_places), grad.rounded()

    def choices(axis: Axis) -> Iterator[_Choice]:
        dim, size, covering = axis.dim, axis.size, axis.windows.transposed()
        positions = grad.body.iota(size, dim, grad.rank)
        for walk in covering.taps():
            firsts = axis.windows.first.at(walk.positions(grad, dim, size))
            term = labels.term(axis, positions, firsts)
            is_window = covering.counts(walk, grad, dim, size)
            yield _Choice(Tap(walk, dim, size), labels.term_if(is_window, term))

    def contribution(choices: Sequence[_Choice]) -> tuple[Value, Value]:
        taps, terms, _ = zip(*choices)
        label = sum_of(terms)
        return read(saved, taps).to(label.dtype).eq(label), read(grad, taps).wide()

    return rounded_to(grad.dtype, sum_where(map(contribution, _each_tap(map(choices, axes)))))


def _max_pool(are_places: bool, out: Result, x: Value, rank: int, *settings: Any) -> list[Value]:
    return _pool(x, fixed_axes(rank, x.shape, out.shape, *settings[:4]), are_places)


def _max_pool_backward(
    are_places: bool, out: Result, grad: Value, _: object, rank: int, *args: Any
) -> Value:
    *settings, saved = args
    return _unpool(grad, saved, fixed_axes(rank, out.shape, grad.shape, *settings[:4]), are_places)


def _rules(rank: int) -> None:
    @rule(f"max_pool{rank}d_with_indices")
    def with_indices(out: Result, x: Value, *settings: Any) -> list[Value]:
        return _max_pool(False, out, x, rank, *settings)

    @rule(f"max_pool{rank}d_with_indices_backward")
    def from_indices(out: Result, grad: Value, x: Value, *args: Any) -> Value:
        return _max_pool_backward(False, out, grad, x, rank, *args)

    @rule(f"adaptive_max_pool{rank}d")
    def adaptive(out: Result, x: Value, _: object) -> list[Value]:
        return _pool(x, adaptive_axes(rank, x.shape, out.shape))

    @rule(f"adaptive_max_pool{rank}d_backward")
    def adaptive_backward(out: Result, grad: Value, _: object, indices: Value) -> Value:
        return _unpool(grad, indices, adaptive_axes(rank, out.shape, grad.shape))


# torch pools one dimension as two.
_rules(2)
_rules(3)


# The ops with places, as ATen runs them if the compiler fails.


def _geometry(
    x: Tensor, pooled: Tensor, rank: int, *settings: Any
) -> Iterator[tuple[int, int, Tensor]]:
    """From the last axis on: its size, the length of its windows, and where they begin."""
    for axis in reversed(fixed_axes(rank, x.shape, pooled.shape, *settings[:4])):  # type: ignore[arg-type]
        first, count = axis.windows.first, pooled.shape[axis.dim]
        firsts = torch.arange(count, device=x.device) * first.step.evaluate({})
        firsts += first.start.evaluate({})
        trailing = [1] * (x.ndim - 1 - axis.dim)
        yield x.shape[axis.dim], len(axis.windows.taps()), firsts.view(count, *trailing)


def _max_pool_in_torch(x: Tensor, rank: int, *settings: Any) -> tuple[Tensor, Tensor]:
    pooled, indices = getattr(torch.ops.aten, f"max_pool{rank}d_with_indices")(x, *settings)
    places, weight = torch.zeros_like(indices), 1
    for size, length, firsts in _geometry(x, pooled, rank, *settings):
        places += (indices % size - firsts) * weight
        indices, weight = indices // size, weight * length
    return pooled, places.byte()


def _max_pool_backward_in_torch(grad: Tensor, x: Tensor, rank: int, *args: Any) -> Tensor:
    *settings, places = args
    grad = grad.masked_fill(places == NOWHERE, 0)
    indices, places, weight = torch.zeros_like(places, dtype=torch.int64), places.long(), 1
    for size, length, firsts in _geometry(x, grad, rank, *settings):
        indices += (places % length + firsts).clamp(0, size - 1) * weight
        places, weight = places // length, weight * size
    backward = getattr(torch.ops.aten, f"max_pool{rank}d_with_indices_backward")
    result: Tensor = backward(grad, x, *settings, indices)
    return result


_SETTINGS = "int rank, int[] kernel, int[] stride, int[] padding, int[] dilation, bool ceil_mode"
define_op(f"max_pool(Tensor x, {_SETTINGS}) -> (Tensor, Tensor)", *[_max_pool_in_torch] * 2)
define_op(
    f"max_pool_backward(Tensor grad, Tensor x, {_SETTINGS}, Tensor places) -> Tensor",
    *[_max_pool_backward_in_torch] * 2,
)
rule("fuser::max_pool")(partial(_max_pool, True))
rule("fuser::max_pool_backward")(partial(_max_pool_backward, True))
