"""Which of the host's values share memory, and which steps read that memory."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.ir import Operation, SSAValue, Use

from fuser.dialects.fusion.distributed import CollectiveOp
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.program import AliasOp, AllocOp, CallOp, base_of


def has_own_memory(op: Operation) -> bool:
    """Whether the op's untied results are new tensors that nothing else holds."""
    return isinstance(op, CallOp | AllocOp) or (isinstance(op, OpaqueOp) and op.shares is None)


def is_lent(use: Use) -> bool:
    """Whether the memory stays in use after the op, through its results or elsewhere."""
    op = use.operation
    if isinstance(op, OpaqueOp):
        return use.index in op.lent
    return isinstance(op, CollectiveOp)


def reads_of(value: SSAValue, writer: Operation | None = None) -> Iterator[Use]:
    """The uses of the memory that holds `value`, through any alias. What `writer` makes of the
    memory is a new value, whose uses do not count."""
    seen = {base_of(value)}
    pending = list(seen)
    while pending:
        for use in pending.pop().uses:
            op = use.operation
            if isinstance(op, AliasOp) or (is_lent(use) and op is not writer):
                pending += (result for result in op.results if result not in seen)
                seen.update(op.results)
            is_target = isinstance(op, UpdateOp) and use.index == 0
            if not (is_target or isinstance(op, AliasOp)):
                yield use
