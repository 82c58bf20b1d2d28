"""Accumulating scatters that are built from atomics, and still give equal bits on every run.

The order of the atomics changes no extreme, and no sum of integers. So floats are added as
fixed-point numbers. A first scatter finds the greatest exponent that goes to each place, which is
the scale of that place. A small total therefore keeps its precision beside a large one.
"""

from __future__ import annotations

from math import inf

from xdsl.ir import BlockArgument

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.ops import CastOp, ConstantOp, ViewOp
from fuser.dialects.fusion.program import AllocOp
from fuser.dialects.fusion.values import Value, where
from fuser.dialects.fusion.writes import ScatterOp

MAX_TERMS = 2**31 - 1
"""With this many, a term still has six bits more than an f32."""
_LEAST_EXPONENT = -150
# In a place with this exponent, the integer counts instead: its low half the terms that are +inf or
# NaN, and its high half those that are -inf or NaN.
_NOT_FINITE = 129
_HALF = 32


def scatter(target: Value, update: Value, index: Value, dim: int, by: str | None = None) -> Value:
    places = index.expand(update.shape).ssa
    return target.body.add(ScatterOp.get(target.ssa, update.ssa, [places], [dim], by))


def fixed_point_sum(update: Value, index: Value, dim: int, size: Expr, terms: int) -> Value:
    """For each of `size` places along `dim`, the total of up to `terms` elements of f32."""
    body, update, shape = update.body, _settled(update), update.with_size(dim, size)
    # Even with a logarithm that is off by one, each term is below 2 ** (exponent + 2).
    own = update.abs().log2().floor().maximum(_LEAST_EXPONENT)
    own = where(update.isfinite(), own, _NOT_FINITE).to(DType.i32)
    least = body.value(_LEAST_EXPONENT, DType.i32).expand(shape)
    exponents = scatter(least, own, index, dim, "max")
    bits = 60 - (terms - 1).bit_length()

    exponent = exponents.gather(dim, index.expand(update.shape))
    fixed = _scaled(where(update.isfinite(), update, 0), bits - exponent).round().to(DType.i64)
    low, high = ((~update.isfinite() & update.ne(other)).to(DType.i64) for other in (-inf, inf))
    fixed = where(exponent.eq(_NOT_FINITE), low + high * 2**_HALF, fixed)
    totals = scatter(body.value(0, DType.i64).expand(shape), fixed, index, dim, "sum")

    counts = totals & (2**_HALF - 1), totals.bitwise_right_shift(_HALF)
    above, below = (where(n.ne(0), body.value(inf, DType.f32), 0) for n in counts)
    finite = _scaled(totals.to(DType.f32), exponents - bits)
    return where(exponents.eq(_NOT_FINITE), above - below, finite)


def last_with_same_index(index: Value, dim: int, size: Expr) -> Value:
    """For each index, the position of the last that equals it. The table that this takes is
    written only where an index points, so its size costs no time."""
    body, positions = index.body, index.positions(dim).to(DType.i32).expand(index.shape)
    body.block.add_op(memory := AllocOp.of((), [Tensor(DType.i32, index.with_size(dim, size))]))
    zeros = body.value(0, DType.i32).expand(index.shape)
    table = scatter(Value(body, memory.result, DType.i32), zeros, index, dim)
    return scatter(table, positions, index, dim, "max").gather(dim, index)


def _scaled(x: Value, exponent: Value) -> Value:
    """Takes two steps, since 2 ** exponent may be no f32."""
    half = exponent.bitwise_right_shift(1)
    return x * half.to(x.dtype).exp2() * (exponent - half).to(x.dtype).exp2()


def _settled(x: Value) -> Value:
    """Two kernels could round a formula differently, and then disagree about its exponent."""
    source = x.ssa
    while isinstance(source.owner, ViewOp | CastOp):
        source = source.owner.operands[0]
    is_exact = isinstance(source, BlockArgument) or isinstance(source.owner, ConstantOp)
    return x if is_exact else x.stored()
