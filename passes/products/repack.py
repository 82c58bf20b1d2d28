"""Copies a factor that TMA cannot feed to tensor cores, to a layout that it can.

    %y = fusion.call @product0 %x, %w      ->      %v = fusion.call @repack0 %w
                                                   %y = fusion.call @product0 %x, %v

Rows must start on 16-byte boundaries, and only elements of 16 bits may be summed across rows. A
product does far more work than a copy of its factor, so the cost model often finds this worth it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from xdsl.ir import Block, SSAValue

from fuser.dialects.common.expr import ONE
from fuser.dialects.common.tensor import ALIGNMENT, Tensor, TensorType, tensor
from fuser.dialects.fusion.ops import CopyOp
from fuser.dialects.fusion.program import FuncOp, ReturnOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.products.calls import LibraryProduct
from fuser.passes.products.pitches import pitch_step


def repacked_factors(product: LibraryProduct, facts: Facts) -> Iterator[tuple[SSAValue, Tensor]]:
    """Each factor that needs a copy, with the type of that."""
    if product.ends or product.scales or product.is_convolution or product.lhs is product.rhs:
        return
    for factor, summed in ((product.lhs, 1), (product.rhs, 1 if product.is_linear else 2)):
        type_ = tensor(factor)
        sides = [type_.rank - summed, type_.rank - 3 + summed]
        allowed = sides if type_.dtype.itemsize == 2 else sides[:1]
        inner = next((dim for dim in allowed if facts.known.same(type_.layout[dim], ONE)), sides[0])
        if not _is_aligned(type_, inner, facts) and 0 not in type_.layout:
            yield factor, _packed(type_, inner, facts)


def _is_aligned(type_: Tensor, inner: int, facts: Facts) -> bool:
    """Whether its rows run along `inner`, and each starts a vector."""
    vector, dims = ALIGNMENT // type_.dtype.itemsize, enumerate(zip(type_.shape, type_.layout))
    pitches = (stride for dim, (size, stride) in dims if dim != inner and size != 1)
    is_along = facts.known.same(type_.layout[inner], ONE)
    return is_along and all(facts.divides(vector, each) for each in (type_.offset, *pitches))


def _packed(type_: Tensor, inner: int, facts: Facts) -> Tensor:
    step, room = pitch_step(facts.estimate(type_.shape[inner]), type_.dtype), list(type_.shape)
    room[inner] = facts.known.simplify(room[inner].ceil_div(step) * step)
    order = [*(dim for dim in range(type_.rank) if dim != inner), inner]
    strides = Tensor(type_.dtype, tuple(room)).dense_strides(order)
    return replace(type_.logical(), strides=strides)


def copying_function(source: Tensor, target: Tensor) -> FuncOp:
    block = Block(arg_types=[TensorType(source)])
    block.add_op(copy := CopyOp.of(block.args, [target]))
    block.add_op(ReturnOp.of(copy.results))
    return FuncOp.get("repack", block, [target])
