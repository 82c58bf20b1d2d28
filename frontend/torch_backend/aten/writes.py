"""Ops that give a tensor with some of its elements replaced.

AOTAutograd spells each write to a part of a tensor with these. The passes then find those that can
happen in place. Their destination is not widened to f32, since that would be a pass over all of it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, ZERO, Expr, minimum, product
from fuser.dialects.common.tensor import Shape, Tensor
from fuser.dialects.fusion.values import Operand, Value, where
from fuser.dialects.fusion.writes import InsertSliceOp, ScatterOp
from fuser.frontend.torch_backend.aten.indexing import (
    MASKED,
    Picks,
    counted_from_start,
    is_mask,
    with_dimensions,
)
from fuser.frontend.torch_backend.aten.rules import Result, refuse_if, rule
from fuser.frontend.torch_backend.aten.scalars import refuse_overflow
from fuser.frontend.torch_backend.aten.views import slice_start, slice_step


def insert(x: Value, update: Value, starts: Sequence[Expr], steps: Sequence[int]) -> Value:
    if update.shape == x.shape:
        return update
    return x.body.add(InsertSliceOp.get(x.rounded().ssa, update.rounded().ssa, starts, steps))


def _insert(x: Value, update: Value, dim: int, start: Expr, step: int) -> Value:
    starts, steps = [ZERO] * x.rank, [1] * x.rank
    starts[dim], steps[dim] = start, step
    return insert(x, update, starts, steps)


def without_excess(x: Value, shape: Sequence[Expr]) -> Value:
    """The operands of a scatter may be larger than its index."""
    for dim in range(x.rank):
        x = x.narrow(dim, ZERO, shape[dim])
    return x


@rule("slice_scatter", takes_complex=True)
def _slice_scatter(
    out: Result, x: Value, source: Value, dim: int, start: Expr | None, _: object, step: Expr
) -> Value:
    dim = x.dim(dim)
    first = minimum(slice_start(start, x.shape[dim]), x.shape[dim])
    return _insert(x, out.of(source), dim, first, slice_step(step))


@rule("select_scatter", takes_complex=True)
def _select_scatter(out: Result, x: Value, source: Value, dim: int, index: Expr) -> Value:
    dim = x.dim(dim)
    return _insert(x, out.of(source).unsqueeze(dim), dim, slice_start(index, x.shape[dim]), 1)


@rule("as_strided_scatter", takes_complex=True)
def _as_strided_scatter(
    out: Result, x: Value, source: Value, size: Shape, stride: Shape, offset: Expr | None
) -> Value:
    """The gradient of `as_strided`, which global average pooling uses to change its layout."""
    steps = zip(size, stride, Tensor(x.dtype, tuple(size)).layout, strict=True)
    is_in_order = all(length == 1 or step == dense for length, step, dense in steps)
    is_whole = product(size) == product(x.shape) and offset in (None, 0)
    is_plain = x.rank == 1 and statically_known_true(out.examples[0].stride(0) == 1)
    is_plain = is_plain and statically_known_true(out.examples[0].storage_offset() == 0)
    refuse_if(not (is_in_order and is_whole and is_plain), "no translation for these strides")
    return out.of(source).reshape(x.shape)


def _scatter(x: Value, update: Value, indices: Mapping[int, Value]) -> Value:
    """`indices` has the positions along some dimensions. Each broadcasts to the update's shape."""
    is_ordered = torch.are_deterministic_algorithms_enabled()
    refuse_if(is_ordered, "with repeated indices, its result would not be deterministic")
    positions = [index.expand(update.shape).ssa for index in indices.values()]
    return x.body.add(ScatterOp.get(x.rounded().ssa, update.rounded().ssa, positions, [*indices]))


@rule("scatter.src scatter.value", takes_complex=True)
def _scatter_along(out: Result, x: Value, dim: int, index: Value, source: Operand) -> Value:
    if ZERO in index.shape:  # then its rank may be any
        return x
    refuse_overflow(out.dtype, source)
    index = with_dimensions(index)
    update = without_excess(out.of(source), index.shape)
    scattered = _scatter(with_dimensions(x), update.expand(index.shape), {x.dim(dim): index})
    return scattered.reshape(out.shape)


def _write_slices(x: Value, dim: int, index: Value, update: Value) -> Value:
    shape, x, index = x.shape, with_dimensions(x), with_dimensions(index)
    update = update.expand(x.with_size(dim, index.shape[0]))
    return _scatter(x, update, {dim: index.placed([dim], x.rank)}).reshape(shape)


@rule("index_copy.default", takes_complex=True)
def _index_copy(out: Result, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _write_slices(x, x.dim(dim), index, out.of(source))


@rule("index_fill.int_Scalar index_fill.int_Tensor", takes_complex=True)
def _index_fill(out: Result, x: Value, dim: int, index: Value, fill: Operand) -> Value:
    refuse_overflow(out.dtype, fill)
    size = with_dimensions(x).shape[x.dim(dim)]
    return _write_slices(x, x.dim(dim), counted_from_start(index, size), out.of(fill))


def put(x: Value, given: Mapping[int, Value], values: Value) -> Value:
    """`x[indices] = values`"""
    if any(map(is_mask, given.values())):
        return _fill_masked(x, given, values)
    picks, first = Picks(x, given), min(given)
    update = picks.one_for_each(values)
    # A scatter's update has the destination's rank, so all picks go along the first indexed one.
    update = picks.unmerged(update, [update.shape[picks.place], *[ONE] * (len(given) - 1)])
    positions = {dim: picks.flat(k).placed([first], x.rank) for dim, k in picks.indices.items()}
    return _scatter(x, update, positions)


def _fill_masked(x: Value, masks: Mapping[int, Value], fill: Value) -> Value:
    """`x[mask] = number`"""
    is_one_number = len(masks) == 1 and all(size == 1 for size in fill.shape)
    refuse_if(not is_one_number, MASKED)
    ((first, mask),) = masks.items()
    is_chosen = mask.to(DType.i1).placed(range(first, first + mask.rank), x.rank)
    return where(is_chosen, fill.reshape(()), x)
