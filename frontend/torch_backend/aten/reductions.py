"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ZERO
from fuser.dialects.fusion.ops import MaxOp, MinOp, ProdOp, ReductionOp
from fuser.dialects.fusion.values import Operand, Value, compute_type
from fuser.frontend.torch_backend.aten.rules import Result, Untranslatable, rule

Dims = int | Sequence[int] | None


def reduced_dims(x: Value, dims: Dims) -> list[int]:
    """None and an empty list stand for all dimensions."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(map(x.dim, listed)) if x.rank else []


@rule("sum.default sum.dim_IntList", takes_complex=True)
def _sum(out: Result, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return out.of(x).sum(reduced_dims(x, dims), keepdim)


@rule("mean.default mean.dim", takes_complex=True)
def _mean(out: Result, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return x.to(compute_type(out.dtype)).mean(reduced_dims(x, dims), keepdim)


@rule("prod.default prod.dim_int", takes_complex=True)
def _prod(out: Result, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return out.of(x).wide().reduce(ProdOp, reduced_dims(x, dims), keepdim)


def _extreme(
    reduction: type[ReductionOp], out: Result, x: Value, dims: Dims = None, keepdim: bool = False
) -> Value:
    return x.reduce(reduction, reduced_dims(x, dims), keepdim)


def _quantify(
    reduction: type[ReductionOp], out: Result, x: Value, dims: Dims = None, keepdim: bool = False
) -> Value:
    """`any` and `all`, for which an empty list stands for no dimension."""
    return x.to(DType.i1).reduce(reduction, [] if dims == [] else reduced_dims(x, dims), keepdim)


rule("amax max.default")(partial(_extreme, MaxOp))
rule("amin min.default")(partial(_extreme, MinOp))
rule("any.default any.dim any.dims", takes_complex=True)(partial(_quantify, MaxOp))
rule("all.default all.dim all.dims", takes_complex=True)(partial(_quantify, MinOp))
rule("aminmax")(lambda *args: [_extreme(MinOp, *args), _extreme(MaxOp, *args)])


@rule("var_mean.correction")
def _var_mean(
    out: Result, x: Value, dims: Dims, correction: Operand | None, keepdim: bool
) -> list[Value]:
    reduced = reduced_dims(x, dims)
    if x.count(reduced) == ZERO:
        return [out.of(math.nan)] * 2
    mean, squares = x.moments(reduced, keepdim)
    count = out.body.value(x.count(reduced), mean.dtype)
    degrees_of_freedom = count - (1 if correction is None else correction)
    return [squares / degrees_of_freedom.maximum(0), mean]


@rule("std_mean.correction")
def _std_mean(out: Result, x: Value, dims: Dims, correction: Operand, keepdim: bool) -> list[Value]:
    variance, mean = _var_mean(out, x, dims, correction, keepdim)
    return [variance.sqrt(), mean]


rule("var.correction")(lambda *args: _var_mean(*args)[0])
rule("std.correction")(lambda *args: _std_mean(*args)[0])


@rule("linalg_vector_norm")
def _vector_norm(out: Result, x: Value, order: Operand, dims: Dims, keepdim: bool) -> Value:
    if not isinstance(order, int | float):
        raise Untranslatable("ord is symbolic")
    x, reduced = x.to(compute_type(out.dtype)), reduced_dims(x, dims)
    if order == 0:
        return x.ne(0).to(x.dtype).sum(reduced, keepdim)
    if order == 2 and x.count(reduced) != 1:
        return (x * x).sum(reduced, keepdim).sqrt()
    if order in (math.inf, -math.inf):
        return x.abs().reduce(MaxOp if order == math.inf else MinOp, reduced, keepdim)
    if order == 1 or x.count(reduced) == 1:
        return x.abs().sum(reduced, keepdim)
    return x.abs().pow(order).sum(reduced, keepdim).pow(1 / order)
