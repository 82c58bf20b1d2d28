"""Finds the stretches of the host in which the steps may run in any order at no cost in memory.

No step moves past a library call here, since that would keep large values alive and take others out
of the L2 cache. A *window* is a run of steps between two such calls that stays under the function's
peak of memory even if it makes all its allocations before it frees anything.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from xdsl.ir import Block, Operation

from fuser.dialects.fusion.program import AliasOp, AllocOp, CallOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.batching.footprint import Footprint

# A window may also hold statistics of the tensors that it reads, up to this part of their bytes.
_STATISTICS = 1 / 256


class Windows:
    def __init__(self, host: Block, facts: Facts) -> None:
        self._host, self._footprint = host, Footprint(host, facts)

    def __iter__(self) -> Iterator[list[Operation]]:
        runs = groupby(self._host.ops, lambda op: isinstance(op, CallOp | AliasOp | AllocOp))
        for steps in [list(run) for may_move, run in runs if may_move]:
            yield from self._cut(steps)

    def _cut(self, steps: list[Operation]) -> Iterator[list[Operation]]:
        footprint, inside = self._footprint, set(steps)
        read = {footprint.owner(operand) for op in steps for operand in op.operands}
        held = sum(footprint.bytes_of(value) for value in read if value.owner not in inside)
        limit = footprint.peak + _STATISTICS * held
        start, most = 0, footprint.live[steps[0]]
        for position, op in enumerate(steps[1:], 1):
            most += footprint.allocated(op)
            if most > limit:
                yield steps[start:position]
                start, most = position, footprint.live[op]
        yield steps[start:]
