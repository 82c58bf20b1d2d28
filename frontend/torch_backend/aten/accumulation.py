"""Scatters that accumulate: `index_add`, `scatter_reduce`, the embedding's gradient, histograms.

Ours give equal bits on every run. One that updates a small part of a tensor in place stays with
ATen, unless torch was asked for deterministic algorithms.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import isfinite, prod
from typing import Any

import torch
from torch.fx import Node

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, ZERO, Expr
from fuser.dialects.fusion.accumulation import ScatterReduceOp
from fuser.dialects.fusion.ops import reduction_identity
from fuser.dialects.fusion.values import Operand, Value, where
from fuser.frontend.torch_backend.aten.indexing import Picks, with_dimensions
from fuser.frontend.torch_backend.aten.nodes import source_of
from fuser.frontend.torch_backend.aten.rules import RULES, Objection, Result, refuse_if, rule
from fuser.frontend.torch_backend.aten.writes import insert, put, without_excess
from fuser.frontend.torch_backend.graphs.nodes import hint, value_of
from fuser.passes.graph.scatter_sizes import SPARSE

_KINDS = {"sum": "sum", "add": "sum", "mean": "sum", "prod": "prod", "multiply": "prod"}
_KINDS |= {"amax": "max", "amin": "min"}
_IN_PLACE = "it updates a small part of a tensor in place"
_LAUNCH_BOUND_ELEMENTS = 2**20
_COPY = torch.ops.aten.copy_.default


def _count(shape: Sequence[int | torch.SymInt]) -> int:
    return prod(hint(size) or 1 for size in shape)


def _unless_in_place(position: int) -> Objection:
    """The op's argument at `position` has as many elements as its update."""

    def objection(node: Node) -> str | None:
        elements = _count(value_of(node.args[position]).shape)  # type: ignore[arg-type]
        may_vary = not torch.are_deterministic_algorithms_enabled()
        return _IN_PLACE if may_vary and _is_sparse_in_place(node, elements) else None

    return objection


def _is_sparse_in_place(node: Node, elements: int) -> bool:
    """Whether ATen would update a small part of a tensor in memory, all of which we would visit."""
    size, source = _count(value_of(node).shape), source_of(node.all_input_nodes[0])
    if source.op == "placeholder":
        is_overwritten = any(
            user.target is _COPY and user.args[0] is source for user in source.users
        )
    else:
        is_stored = source.target not in RULES or source.target is node.target
        is_overwritten = is_stored and size > _LAUNCH_BOUND_ELEMENTS
    return is_overwritten and size > SPARSE * elements


def scatter_reduce(kind: str, x: Value, dim: int, index: Value, update: Value) -> Value:
    """`index` and `update` broadcast to each other, and to `x` in the other dimensions."""
    shape = x.with_size(dim, index.shape[dim] if index.shape[dim] != 1 else update.shape[dim])
    dtype = x.dtype.widened
    x, update, index = x.to(dtype), update.to(dtype).expand(shape), index.expand(shape)
    return x.body.add(ScatterReduceOp.get(kind, x.ssa, update.ssa, index.ssa, dim))


def _reduce(
    x: Value, dim: int, index: Value, update: Value, how: str, includes_self: bool
) -> Value:
    refuse_if(how not in _KINDS, "torch refuses its reduction")
    kind = _KINDS[how]
    if includes_self and how != "mean":
        return scatter_reduce(kind, x, dim, index, update)
    counts = _counts(index, dim, x.shape[dim])
    start = x if includes_self else where(counts > 0, reduction_identity(kind, x.dtype), x)
    total = scatter_reduce(kind, start, dim, index, update)
    if how != "mean":
        return total
    counts = counts + 1 if includes_self else counts.maximum(1)
    if total.dtype.is_float:
        return total / counts
    refuse_if(not x.dtype.is_integer, "no translation for this mean")
    total = total.to(x.dtype).to(DType.i64)
    return (total - total.remainder(counts)) / counts


def _counts(index: Value, dim: int, size: Expr) -> Value:
    """How often each position along `dim` is named. Where `index` is expanded, the size is 1."""
    index = index.unexpanded(keep=dim)
    is_short = (index.shape[dim].constant or 2**31) < 2**31 - 1  # Narrow counts are quicker.
    zero, one = (index.body.value(n, DType.i32 if is_short else DType.i64) for n in (0, 1))
    zeros = zero.expand(index.with_size(dim, size))
    return scatter_reduce("sum", zeros, dim, index, one.expand(index.shape))


@rule("scatter_reduce.two", objection=_unless_in_place(2))
def _scatter_reduce(
    out: Result,
    x: Value,
    dim: int,
    index: Value,
    source: Operand,
    how: str,
    includes_self: bool = True,
) -> Value:
    if ZERO in index.shape:  # then its rank may be any
        return x
    x, dim, index = with_dimensions(x), x.dim(dim), with_dimensions(index)
    part = without_excess(x, index.with_size(dim, x.shape[dim]))
    update = without_excess(out.of(source), index.shape).expand(index.shape)
    part = _reduce(part, dim, index, update, how, includes_self).to(x.dtype)
    return insert(x, part, [ZERO] * x.rank, [1] * x.rank).reshape(out.shape)


rule("scatter.reduce scatter.value_reduce", objection=_unless_in_place(2))(_scatter_reduce)


@rule("scatter_add.default", takes_complex=True, objection=_unless_in_place(2))
def _scatter_add(out: Result, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter_reduce(out, x, dim, index, source, "sum")


@rule("index_reduce.default", objection=_unless_in_place(3))
def _index_reduce(
    out: Result, x: Value, dim: int, index: Value, source: Value, how: str, includes_self: bool
) -> Value:
    return _reduce_slices(x, dim, index, source, how, includes_self)


def _reduce_slices(x: Value, dim: int, index: Value, source: Value, *how: Any) -> Value:
    shape, dim = x.shape, x.dim(dim)
    x, index, source = map(with_dimensions, (x, index, source))
    fits = index.rank == 1 and source.shape == x.with_size(dim, index.shape[0])
    refuse_if(
        not fits or index.dtype not in (DType.i32, DType.i64), "torch may refuse its operands"
    )
    return _reduce(x, dim, index.placed([dim], x.rank), source, *how).reshape(shape)


@rule("index_add.default", takes_complex=True, objection=_unless_in_place(3))
def _index_add(
    out: Result, x: Value, dim: int, index: Value, source: Value, alpha: Operand
) -> Value:
    refuse_if(x.dtype is DType.i1 and alpha != 1, "no translation for a boolean factor")
    refuse_if(source.dtype is not x.dtype, "torch refuses its operands")
    scaled = source if x.dtype is DType.i1 else source * alpha
    return _reduce_slices(x, dim, index, scaled, "sum", True)


def _put_objection(node: Node) -> str | None:
    """ATen sorts these indices too, so only an update in place can be cheaper there."""
    accumulates = node.args[3] if len(node.args) > 3 else node.kwargs.get("accumulate")
    elements = _count(value_of(node.args[2]).shape)  # type: ignore[arg-type]
    return _IN_PLACE if accumulates and _is_sparse_in_place(node, elements) else None


@rule("index_put.default _unsafe_index_put", takes_complex=True, objection=_put_objection)
def _index_put(
    out: Result, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    refuse_if(not given, "it has no index")
    if not accumulate:
        return put(x, given, out.of(values))
    picks = Picks(x, given)
    merged, update = picks.merged(), picks.one_for_each(out.of(values))
    index = picks.flat(picks.position()).placed([picks.place], merged.rank)
    return picks.unmerged(scatter_reduce("sum", merged, picks.place, index, update))


@rule("put.default", takes_complex=True, objection=_put_objection)
def _put_flat(out: Result, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    x, index, source = (each.reshape([each.count(range(each.rank))]) for each in (x, index, source))
    fits = index.shape == source.shape and (index.dtype, source.dtype) == (DType.i64, x.dtype)
    refuse_if(not fits, "torch may refuse its operands")
    return _index_put(out, x, [index], source, accumulate).reshape(out.shape)


@rule("embedding_dense_backward.default")
def _embedding_backward(
    out: Result, grad: Value, index: Value, rows: Expr, padding: Expr, by_frequency: bool
) -> Value:
    count = index.count(range(index.rank))
    index, grad = index.reshape([count, ONE]), grad.reshape([count, out.shape[1]])
    total = scatter_reduce("sum", out.of(0).expand(out.shape), 0, index, grad)
    if by_frequency:
        total /= _counts(index, 0, rows).maximum(1)
    return total if padding == -1 else where(total.positions(0).eq(padding), 0, total)


@rule("histc.default")
def _histc(out: Result, x: Value, bins: int, low: float, high: float) -> Value:
    """Each element outside the range adds nothing to the first bin."""
    is_fixed = isinstance(low, int | float) and isinstance(high, int | float) and low < high
    refuse_if(not is_fixed or not isfinite(high - low), "its range depends on the data")
    refuse_if(x.dtype.is_narrow_float or bins < 1, "no translation for these arguments")
    x = x.reshape([x.count(range(x.rank))])
    if not x.dtype.is_float:
        refuse_if(int(low) != low or int(high) != high, "torch rounds its range")
        x = x.to(DType.i64)
    is_inside = (x >= low) & (x <= high)
    lowest, highest = (x.body.value(each, x.dtype) for each in (low, high))
    place = where(is_inside, (x - lowest) * bins / (highest - lowest), 0).to(DType.i64)
    zeros = x.body.value(0, DType.i32).expand(out.shape)
    return scatter_reduce("sum", zeros, 0, place.minimum(bins - 1), is_inside)
