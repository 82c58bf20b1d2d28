"""Ops that make a tensor from scalars."""

from __future__ import annotations

from torch.fx import Node

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, maximum
from fuser.dialects.fusion.values import Operand, Value, where
from fuser.frontend.torch_backend.aten.nodes import readers_of
from fuser.frontend.torch_backend.aten.rules import Result, overloads, refuse_if, rule
from fuser.frontend.torch_backend.aten.scalars import refuse_overflow

_EMPTY = "empty.memory_format empty_like empty_permuted empty_strided new_empty new_empty_strided"
_FILLING = overloads(
    "copy.default fill full_like ones_like select_scatter slice_scatter zero zeros_like"
)
"""These overwrite their first operand, or a part of it, within a kernel."""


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


@rule("linspace.default")
def _linspace(out: Result, start: Operand, end: Operand, count: Operand) -> Value:
    """As in torch, the second half counts back from the end, so that both ends are exact."""
    refuse_if(not out.dtype.is_float, "no translation for integers")
    refuse_if(isinstance(start, complex) or isinstance(end, complex), "torch refuses its ends")
    refuse_overflow(out.dtype, start, end)
    first, last = (out.of(each).wide() for each in (start, end))
    positions, steps = out.body.iota(out.shape[0]), maximum(out.shape[0] - 1, 1)
    step = (last - first) / steps
    is_early = positions < maximum(out.shape[0] // 2, 1)
    return where(is_early, first + step * positions, last - step * (-positions + steps))


def _is_left_unwritten(node: Node) -> str | None:
    if all(reader.target in _FILLING for reader in readers_of(node)):
        return None
    return "it only allocates memory"


@rule(_EMPTY, takes_complex=True, objection=_is_left_unwritten)
def _empty(out: Result, *_: object) -> Value:
    """Zeros serve, since they are not stored."""
    return out.of(0)


@rule("eye", takes_complex=True)
def _eye(out: Result, *_: Expr) -> Value:
    rows, columns = (out.body.iota(size, dim, 2) for dim, size in enumerate(out.shape))
    return rows.eq(columns)
