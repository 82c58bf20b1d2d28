"""Ops that make a tensor from scalars."""

from __future__ import annotations

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr
from fuser.dialects.fusion.values import Operand, Value
from fuser.frontend.torch_backend.aten.rules import Result, rule
from fuser.frontend.torch_backend.aten.scalars import refuse_overflow


@rule("full.default full_like new_full fill", takes_complex=True)
def _full(out: Result, *args: Operand) -> Value:
    refuse_overflow(out.dtype, args[-1])
    return out.of(args[-1])


rule("scalar_tensor prims::scalar_tensor", takes_complex=True)(lambda out, value: out.of(value))
rule("zeros.default zeros_like new_zeros zero", takes_complex=True)(lambda out, *_: out.of(0))
rule("ones.default ones_like new_ones", takes_complex=True)(lambda out, *_: out.of(1))


@rule("arange.start arange.start_step")
def _arange(out: Result, start: Operand, end: Operand, step: Operand = 1) -> Value:
    """torch computes narrow floats in 32 bits, and all other dtypes in 64."""
    positions = out.body.iota(out.shape[0])
    if out.dtype.is_float and not all(isinstance(x, int | Expr) for x in (start, step)):
        positions = positions.to(DType.f32 if out.dtype.is_narrow_float else DType.f64)
    return out.of(positions * step if start == 0 else positions * step + start)


rule("arange.default")(lambda out, end: _arange(out, 0, end))
rule("prims::iota")(lambda out, length, start, step, _: _arange(out, start, length, step))


@rule("eye", takes_complex=True)
def _eye(out: Result, *_: Expr) -> Value:
    rows, columns = (out.body.iota(size, dim, 2) for dim, size in enumerate(out.shape))
    return rows.eq(columns)
