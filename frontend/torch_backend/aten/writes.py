"""Ops that give a tensor with some of its elements replaced.

AOTAutograd spells each write to a part of a tensor with these. The passes then find those that can
happen in place. Their destination is not widened to f32, since that would be a pass over all of it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, ZERO, Expr, minimum, product
from fuser.dialects.fusion.values import Operand, Value, common_shape, where
from fuser.dialects.fusion.writes import InsertSliceOp, ScatterOp
from fuser.frontend.torch_backend.aten.indexing import counted_from_start, with_dimensions
from fuser.frontend.torch_backend.aten.rules import Result, refuse_if, rule
from fuser.frontend.torch_backend.aten.scalars import refuse_overflow
from fuser.frontend.torch_backend.aten.views import slice_start, slice_step


def _insert(x: Value, update: Value, dim: int, start: Expr, step: int) -> Value:
    if update.shape == x.shape:
        return update
    starts, steps = [ZERO] * x.rank, [1] * x.rank
    starts[dim], steps[dim] = start, step
    return x.body.add(InsertSliceOp.get(x.rounded().ssa, update.rounded().ssa, starts, steps))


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
    index, update = with_dimensions(index), out.of(source)
    for each in range(update.rank):  # the source may be larger than the index
        update = update.narrow(each, ZERO, index.shape[each])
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


@rule("index_put.default _unsafe_index_put", takes_complex=True)
def _index_put(
    out: Result, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    refuse_if(accumulate, "it accumulates")
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    refuse_if(not given, "it has no index")
    if any(index.dtype in (DType.i1, DType.u8) for index in given.values()):
        return _fill_masked(x, given, out.of(values))
    dims, picked = [*given], common_shape([index.shape for index in given.values()])
    others = [dim for dim in range(x.rank) if dim not in given]
    # In `values`, the indices' dimensions come first unless the indexed dimensions are adjacent.
    place = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    sizes, count = [x.shape[dim] for dim in others], product(picked)
    shape = *sizes[:place], *picked, *sizes[place:]
    update = out.of(values).reshape(values.shape[max(values.rank - len(shape), 0) :]).expand(shape)
    # A scatter's update has the destination's rank, so all picks go along the first indexed one.
    update = update.reshape([*sizes[:place], count, *[ONE] * (len(dims) - 1), *sizes[place:]])
    order = [*others[:place], *dims, *others[place:]]
    update = update.permute([order.index(dim) for dim in range(x.rank)])
    positions = {
        dim: counted_from_start(index, x.shape[dim])
        .expand(picked)
        .reshape([count])
        .placed(dims[:1], x.rank)
        for dim, index in given.items()
    }
    return _scatter(x, update, positions)


def _fill_masked(x: Value, masks: Mapping[int, Value], fill: Value) -> Value:
    """`x[mask] = number`"""
    is_one_number = len(masks) == 1 and all(size == 1 for size in fill.shape)
    refuse_if(not is_one_number, "the size of a masked selection depends on the data")
    ((first, mask),) = masks.items()
    is_chosen = mask.to(DType.i1).placed(range(first, first + mask.rank), x.rank)
    return where(is_chosen, fill.reshape(()), x)
