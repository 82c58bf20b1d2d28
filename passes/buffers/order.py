"""The order of the host's steps, in which a reader can be moved ahead of a writer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

from xdsl.ir import Block, Operation

from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.program import AliasOp, AllocOp, CallOp, ReturnOp

# This bounds each search, which keeps the pass linear. A write that needs more gets a copy.
_MAX_MOVED = 256


class StepOrder:
    def __init__(self, block: Block) -> None:
        self._block = block
        self._rank: dict[Operation, Fraction] = {}
        self._follows: dict[Operation, list[Operation]] = {}
        """What a step must follow, apart from the steps that define its operands."""
        self._epoch: dict[Operation, int] = {}
        """Numbers the fences and the stretches between them. A step moves only within its own."""
        epoch, last_effect = 0, None
        for rank, op in enumerate(block.ops):
            is_fence = isinstance(op, OpaqueOp) and op.fence is not None
            self._rank[op], self._epoch[op] = Fraction(rank), epoch + is_fence
            epoch += 2 * is_fence
            if not isinstance(op, CallOp | AliasOp | AllocOp):
                self._follows[op] = [last_effect] if last_effect else []
                last_effect = op

    def precedes(self, first: Operation, second: Operation) -> bool:
        return self._rank[first] < self._rank[second]

    def are_between_same_fences(self, first: Operation, second: Operation) -> bool:
        return self._epoch[first] == self._epoch[second]

    def insert_before(self, ops: Sequence[Operation], step: Operation) -> None:
        high = self._rank[step]
        low = self._rank[step.prev_op] if step.prev_op else high - 1
        for number, op in enumerate(ops, 1):
            self._rank[op] = low + (high - low) * number / (len(ops) + 1)
            self._epoch[op] = self._epoch[step]
        self._block.insert_ops_before(ops, step)

    def move_ahead(self, readers: Iterable[Operation], writer: Operation) -> bool:
        """Makes `readers` run before `writer` from now on, unless one of them cannot."""
        readers = list(readers)
        late: set[Operation] = set()
        pending = list(readers)
        while pending:
            op = pending.pop()
            if op in late or self.precedes(op, writer):
                continue
            is_fixed = isinstance(op, ReturnOp | UpdateOp) or self._epoch[op] != self._epoch[writer]
            if op is writer or is_fixed or len(late) == _MAX_MOVED:
                return False
            late.add(op)
            pending += self._predecessors(op)
        moved = sorted(late, key=self._rank.__getitem__)
        self.insert_before([self._block.detach_op(op) for op in moved], writer)
        self._follows.setdefault(writer, []).extend(readers)
        return True

    def _predecessors(self, op: Operation) -> Iterator[Operation]:
        yield from (value.owner for value in op.operands if isinstance(value.owner, Operation))
        yield from self._follows.get(op, ())
