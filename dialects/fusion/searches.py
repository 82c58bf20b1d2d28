"""A binary search, written in pointwise ops and gathers."""

from __future__ import annotations

from collections.abc import Callable

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.tensor import Shape
from fuser.dialects.fusion.values import Value, where

# A chunked position is rounded up, which must not overflow.
_LONGEST_32_BIT_ROW = 2**29


def count_leading(
    rows: Value, dim: int, shape: Shape, passes: Callable[[Value], Value], longest: int
) -> Value:
    """For each element of `shape`, how many of a sorted row pass its test. Those that pass come
    first. The steps are the same for each element, and enough for a row of `longest`."""
    dtype = DType.i32 if longest <= _LONGEST_32_BIT_ROW else DType.i64
    passed, left = rows.body.value(0, dtype).expand(shape), rows.shape[dim]
    # The answer lies from `passed` to `passed + left`.
    for _ in range((longest - 1).bit_length()):
        middle = passed + left // 2
        passed = where(passes(rows.gather(dim, middle)), middle, passed)
        left = left.ceil_div(2)
    return passed + passes(rows.gather(dim, passed)).to(dtype)
