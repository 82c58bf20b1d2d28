"""The common type of an op's operands, by nvFuser's rules."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from fuser.dialects.common.dtypes import DType
from fuser.dialects.fusion.elementwise import Promotion
from fuser.frontend.graph.handles import Val, type_of
from fuser.frontend.scheduling.handles import TensorView
from fuser.runtime.common.facade import state_of


def promote(operands: Sequence[Val], promotion: Promotion) -> DType:
    dtype = _common_type(operands)
    if promotion is Promotion.FLOAT and dtype.category < DType.f32.category:
        return DType.f32
    return DType.f32 if dtype.is_narrow_float and promotion is not Promotion.KEEP else dtype


def _common_type(operands: Sequence[Val]) -> DType:
    """Scalars yield to 0-dim tensors and those to other tensors, unless of a higher category."""
    if len(dtypes := {type_of(operand).dtype for operand in operands}) == 1:
        return dtypes.pop()
    tiers: list[list[DType]] = [[], [], []]
    for operand in operands:
        dtype = type_of(operand).dtype
        if isinstance(operand, TensorView):
            tiers[2 if operand.ndim or state_of(operand).was_reduced else 1].append(dtype)
        else:
            tiers[0].append(DType.f32 if dtype.is_narrow_float else dtype)
    return reduce(_across_tiers, (reduce(_within_tier, tier) for tier in tiers if tier))


def _across_tiers(lower: DType, higher: DType) -> DType:
    if lower.is_complex and higher.is_float:
        return higher.as_complex
    return lower if lower.category > higher.category else higher


def _within_tier(a: DType, b: DType) -> DType:
    if a.is_complex or b.is_complex:
        return DType.c128 if DType.f64 in (a.component, b.component) else DType.c64
    if a is b or a.category is not b.category:
        return max(a, b, key=lambda dtype: dtype.category)
    if a.is_float:
        return DType.f64 if DType.f64 in (a, b) else DType.f32
    if {a, b} == {DType.u8, DType.i8}:
        return DType.i16
    return max(a, b, key=lambda dtype: (dtype.itemsize, dtype.is_unsigned))
