"""Finds the stretches of the host in which the steps may run in any order at no cost in memory.

No step moves past a library call, since that would keep large values alive and take others out of
the L2 cache. The steps between two such calls have some peak of memory. A *window* is a run of
them that stays under that peak even if it makes all its allocations before it frees anything.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects.common.tensor import Passing, tensor
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.program import AliasOp, AllocOp, CallOp, DonatedOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.buffers.sharing import has_own_memory, is_lent

# A window may also hold statistics of the tensors that it reads, up to this part of their bytes.
_STATISTICS = 1 / 256


class Windows:
    def __init__(self, host: Block, facts: Facts) -> None:
        self._host, self._facts = host, facts
        self._owners: dict[SSAValue, SSAValue] = {}
        """For a value without memory of its own, the value that was allocated."""
        last_reader: dict[SSAValue, Operation] = {}
        lent: set[SSAValue] = set()
        for op in host.ops:
            if isinstance(op, AliasOp):
                self._owners[op.result] = self._owner(op.base)
            elif isinstance(op, CallOp | OpaqueOp):
                self._owners |= {new: self._owner(op.args[p]) for p, new in op.ties.items()}
            last_reader |= dict.fromkeys(map(self._owner, (*op.operands, *op.results)), op)
            lent.update(self._owner(v) for v in op.results if any(map(is_lent, v.uses)))
        owns_inputs = any(isinstance(op, DonatedOp) for op in facts.module.ops)
        self._freed: Counter[Operation] = Counter()
        for value, op in last_reader.items():
            is_ours = owns_inputs if value.owner is host else has_own_memory(value.owner)  # type: ignore[arg-type]
            if is_ours and value not in lent:
                self._freed[op] += self._bytes_of(value)

    def __iter__(self) -> Iterator[list[Operation]]:
        runs = groupby(self._host.ops, lambda op: isinstance(op, CallOp | AliasOp | AllocOp))
        for steps in [list(run) for may_move, run in runs if may_move]:
            yield from self._cut(steps)

    def _cut(self, steps: list[Operation]) -> Iterator[list[Operation]]:
        """Bytes count from those that are live before the first step."""
        before, after, live = [], [], 0
        for op in steps:
            before.append(live)
            live += sum(self._bytes_of(new) for new in op.results if new not in self._owners)
            after.append(live)
            live -= self._freed[op]
        inside = set(steps)
        read = {self._owner(operand) for op in steps for operand in op.operands}
        held = sum(self._bytes_of(value) for value in read if value.owner not in inside)
        limit = max(after) + _STATISTICS * held
        start = most = 0
        for position in range(len(steps)):
            most += after[position] - before[position]
            if most > limit:
                yield steps[start:position]
                start, most = position, after[position]
        yield steps[start:]

    def _owner(self, value: SSAValue) -> SSAValue:
        return self._owners.get(value, value)

    def _bytes_of(self, value: SSAValue) -> int:
        """Single numbers are not worth counting."""
        type_ = tensor(value)
        if type_.passing is not Passing.MEMORY or type_.numel == 1:
            return 0
        return self._facts.estimate(type_.stored_bytes)
