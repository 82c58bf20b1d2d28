"""Pads the rows of a temporary that a large product reads, so that each starts on 16 bytes.

    %g = fusion.call @segment0 %x : bf16[4096, 30522] strides [30522, 1]
    ->
    %g = fusion.call @segment0 %x : bf16[4096, 30522] strides [30528, 1]

TMA cannot load other rows, and without it a product takes several times as long. Nobody sees the
layout of a value that only kernels and products read, and nothing touches the padding.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.common.base import retype
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, as_expr
from fuser.dialects.common.integers import round_up
from fuser.dialects.common.tensor import ALIGNMENT, Tensor, tensor
from fuser.dialects.fusion.program import AliasOp, CallOp, base_of, entry_of
from fuser.dialects.sched.tensor_cores import FACTOR_DTYPES
from fuser.passes.analysis.facts import Facts
from fuser.passes.buffers.callees import Callees
from fuser.passes.products.calls import as_product
from fuser.passes.products.cost import LEAST_FLOPS
from fuser.passes.products.outline import aliases_of

# Rows of so many bytes start on a cache line too, which takes at most 8% more memory. Otherwise
# each row of a tile would lie in two lines.
_LONG_ROW, _LINE = 1536, 128


def pitch_step(length: int, dtype: DType) -> int:
    """Rows of this length are padded to a multiple of so many elements."""
    return (_LINE if length * dtype.itemsize >= _LONG_ROW else ALIGNMENT) // dtype.itemsize


@dataclass(frozen=True)
class PadPitchesPass(ModulePass):
    """Align the rows of the temporaries that large matrix products read."""

    name = "pad-pitches"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        host = entry_of(op).block
        products = [each for each in map(as_product, host.ops) if each and not each.is_convolution]
        factors = [(base_of(v), each.flops) for each in products for v in (each.lhs, each.rhs)]
        if not (odd := [pair for pair in factors if _row_length(tensor(pair[0]))]):
            return
        facts = Facts(op)
        callees = Callees(facts)
        large = dict.fromkeys(value for value, flops in odd if facts.estimate(flops) >= LEAST_FLOPS)
        if [value for value in large if _pad(value, callees)]:
            callees.specialize([each for each in host.ops if isinstance(each, CallOp)])


def _row_length(type_: Tensor) -> int | None:
    """That of a tensor of factors, if it is constant and leaves the rows out of alignment."""
    rows = [size.constant for size, stride in zip(type_.shape, type_.layout) if stride == 1]
    length = max(filter(None, rows), default=0)
    is_narrow = type_.dtype in FACTOR_DTYPES and type_.dtype.is_narrow_float
    is_odd = is_narrow and length * type_.dtype.itemsize % ALIGNMENT
    return length if is_odd and length > 1 else None


def _pad(value: SSAValue, callees: Callees) -> bool:
    length, views = _row_length(tensor(value)), list(aliases_of(value))
    users = {value.owner, *(use.operation for view in views for use in view.uses)}
    for op in users:
        is_plain_call = isinstance(op, CallOp) and not callees.destinations(op)
        is_reader = op is not value.owner and (isinstance(op, AliasOp) or as_product(op))  # type: ignore[arg-type]
        if not (is_plain_call or is_reader):
            return False
    assert length is not None
    step = pitch_step(length, tensor(value).dtype)
    types = [_repitched(tensor(view), length, round_up(length, step)) for view in views]
    if None in types:
        return False
    for view, type_ in zip(views, filter(None, types)):
        retype(view, type_)
    return True


def _repitched(type_: Tensor, length: int, pitch: int) -> Tensor | None:
    """None unless each dimension steps through whole rows, but for one that is a row."""
    strides: list[Expr] = []
    for size, stride in zip(type_.shape, type_.layout):
        rows, rest = stride.split(as_expr(length))
        is_row = stride == 1 and size == length and stride not in strides
        if rest != 0 and size != 1 and not is_row:
            return None
        strides.append(stride if rest != 0 else rows * pitch)
    return replace(type_, strides=tuple(strides)) if type_.offset == 0 else None
