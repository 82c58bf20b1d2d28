"""Gives a kernel the value behind an operand that was laid out for a call.

    %t = fusion.alias %w : bf16[k, n] strides [1, k]     ->     fusion.permute %w dims [1, 0]

An alias needs its base in memory, and a view does not. So once a call has become ops of the graph,
whatever computed its operands can fuse into them.
"""

from __future__ import annotations

from dataclasses import replace

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.batch import memory_order
from fuser.dialects.common.expr import ONE, at_most
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion.ops import CopyOp
from fuser.dialects.fusion.program import base_of
from fuser.dialects.fusion.values import Body, Value
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.index_maps import with_other_dims


def unpinned(operand: SSAValue, body: Body, facts: Facts) -> Value:
    """`operand` as views of its base, which are added to `body`. One with gaps stays an alias."""
    base = base_of(operand)
    whole, part = tensor(base), _without_repeats(tensor(operand))
    outer, inner = _dense_order(whole), _dense_order(part)
    start = facts.known.simplify(part.offset - whole.offset)
    is_inside = all(
        map(facts.known.proves, (at_most(0, start), at_most(start + part.numel, whole.numel)))
    )
    if operand is base or outer is None or inner is None or not is_inside:
        return Value(body, operand, part.dtype)
    value = Value(body, base, whole.dtype).permute(outer)
    if part.numel != whole.numel:
        value = value.reshape([whole.numel]).narrow(0, start, part.numel)
    value = value.reshape([part.shape[dim] for dim in inner])
    return value.permute([*map(inner.index, range(part.rank))]).expand(tensor(operand).shape)


def replace_call(call: Operation, result: Value) -> None:
    """Puts the ops of `result`'s body in the place of a call, of which only the first result is
    used. Where the host needs that, it keeps the call's layout."""
    old, body = call.results[0], result.body
    layout = replace(tensor(old), strides=tensor(old).layout)
    new = body.add(CopyOp.of([result.rounded().ssa], [layout])).ssa
    new.name_hint = old.name_hint
    Rewriter.inline_block(body.block, InsertPoint.before(call))
    old.replace_all_uses_with(new)
    Rewriter.erase_op(call)


def _without_repeats(type_: Tensor) -> Tensor:
    sizes = (ONE if step == 0 else size for size, step in zip(type_.stored_shape, type_.layout))
    return Tensor(type_.dtype, tuple(sizes), strides=type_.layout or None, offset=type_.offset)


def _dense_order(type_: Tensor) -> list[int] | None:
    """All the dimensions in the order of memory, if that has neither gaps nor overlaps."""
    order = memory_order(type_)
    return None if order is None else with_other_dims(order, type_.rank)
