"""Joins streamed products that share their rows, as those for queries, keys and values do.

    %q = linear %x, %wq              %w = fusion.cat %wq, %wk, %wv dim 0
    %k = linear %x, %wk      ->      %p = fusion.contract %x, %w
    %v = linear %x, %wv              %q = fusion.slice %p ...

The cat only tells each block which weights to read. So one kernel does the work of three, and can
take in the norm before them.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.expr import ZERO
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.ops import CastOp, CopyOp, PermuteOp, ViewOp
from fuser.dialects.fusion.products import ContractOp
from fuser.dialects.fusion.program import base_of
from fuser.dialects.fusion.values import Body, Value, cat
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.unpin import replace_call, unpinned
from fuser.passes.products.calls import LibraryProduct

_MAX_SIBLINGS = 3  # A thread has registers for the weights of each.


def siblings_among(calls: Sequence[LibraryProduct], block: Block) -> Iterator[list[LibraryProduct]]:
    """Two products of one size stay apart: as a gate and its value, they can share threads."""
    by_op = {call.op: call for call in calls}
    groups: dict[Hashable, list[LibraryProduct]] = {}
    fences = 0
    for op in block.ops:
        fences += isinstance(op, OpaqueOp) and op.fence is not None
        if (call := by_op.get(op)) and _has_stored_rows(call):
            stored = tensor(_source(base_of(call.rhs))).dtype
            groups.setdefault((base_of(call.lhs), tensor(call.lhs), stored, fences), []).append(
                call
            )
    for group in groups.values():
        for first in range(0, len(group), _MAX_SIBLINGS):
            some = group[first : first + _MAX_SIBLINGS]
            if len(some) > 2 or len({tensor(call.result).shape for call in some}) > 1:
                yield some


def _has_stored_rows(call: LibraryProduct) -> bool:
    """Whether the weights are an input or its cast, with each sum's terms next to each other."""
    weights = tensor(call.rhs)
    is_input = not isinstance(_source(base_of(call.rhs)).owner, Operation)
    return is_input and weights.rank == 2 and weights.layout[int(call.is_linear)] == 1


def _source(value: SSAValue, may_cast: bool = True) -> SSAValue:
    """The value before any copies and permutes, and at most one cast."""
    op = value.owner
    if isinstance(op, CopyOp | PermuteOp):
        return _source(op.input, may_cast)
    return _source(op.input, False) if may_cast and isinstance(op, CastOp) else value


def _uncast(value: SSAValue, body: Body) -> Value:
    """The same views of what `value` is cast from."""
    op = value.owner
    if isinstance(op, CopyOp):
        return _uncast(op.input, body)
    if isinstance(op, ViewOp):
        source = _uncast(op.input, body)
        return body.add(op.of([source.ssa], [op.type.logical(source.dtype)], **op.properties))
    value = op.input if isinstance(op, CastOp) else value
    return Value(body, value, tensor(value).dtype)


def _hoist(value: SSAValue, before: Operation) -> None:
    """For a value that follows from the inputs alone."""
    if isinstance(op := value.owner, Operation) and not op.is_before_in_block(before):
        for operand in op.operands:
            _hoist(operand, before)
        place = InsertPoint.before(before)
        Rewriter.insert_op(place.block.detach_op(op), place)


def join(calls: Sequence[LibraryProduct], facts: Facts) -> None:
    first, body = calls[0], Body()
    body.location = first.op.location
    for call in calls[1:]:
        _hoist(call.rhs, first.op)
    weights = [unpinned(call.rhs, body, facts) for call in calls]
    weights = [w if call.is_linear else w.permute([1, 0]) for call, w in zip(calls, weights)]
    stored = [_uncast(w.ssa, body) for w in weights]  # Only a cat of loads costs nothing.
    whole = cat(stored if len({w.dtype for w in stored}) == 1 else weights, 0).held_as(first.dtype)
    rows, columns = (
        unpinned(first.lhs, body, facts),
        Value(body, whole, first.dtype).permute([1, 0]),
    )
    columns = columns.expand([*rows.shape[:-2], *columns.shape])
    sums: SSAValue = body.add(ContractOp.get(rows.ssa, columns.ssa)).ssa
    if not any(call.addend for call in calls):
        sums = Value(body, sums, first.dtype).rounded().ssa
    Rewriter.inline_block(body.block, InsertPoint.before(first.op))
    start = ZERO
    for call in calls:
        body, width = Body(), tensor(call.result).shape[-1]
        body.location = call.op.location
        part = Value(body, sums, call.dtype).narrow(rows.rank - 1, start, width)
        if call.addend:
            part = Value(body, (part + unpinned(call.addend, body, facts)).ssa, call.dtype)
        replace_call(call.op, part)
        start += width
