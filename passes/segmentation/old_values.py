"""Keeps the readers of a tensor out of the kernels that must wait for a write to it.

In `k = x[0] * 2; x[1] = u; return k + x[2]`, a kernel that computed both `k` and the result would
need the old `x` beside the new one, and so a copy of all of it. Storing `k` costs less.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

from xdsl.ir import Operation, SSAValue

from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.ops import GraphOp
from fuser.dialects.fusion.program import AliasOp
from fuser.dialects.fusion.writes import ScatterOp


class OldValues:
    """Each destination of a scatter or of a mutating call has a bit, and sets of them are ints."""

    def __init__(self, ops: Sequence[Operation], bytes_of: Callable[[SSAValue], int]) -> None:
        self._ops, self._bytes_of = ops, bytes_of
        self._destinations = list(dict.fromkeys(old for op in ops for old in _overwritten_by(op)))
        self._bits = {old: 1 << number for number, old in enumerate(self._destinations)}
        self._awaited: dict[object, int] = {}
        """For each op, the destinations whose writes it has to wait for."""
        self._read: dict[Operation, int] = {}
        """For each root, the destinations that it reads before their writes."""
        done: dict[object, int] = {}
        for op in ops if self._bits else ():
            self._awaited[op] = _union(done.get(value.owner, 0) for value in op.operands)
            done[op] = self._awaited[op] | _union(self._bits[old] for old in _overwritten_by(op))
            if isinstance(op, AliasOp) and op.base in self._bits:
                self._bits.setdefault(op.result, self._bits[op.base])
        self._done = done

    def last_readers(self, roots: Container[Operation]) -> list[Operation]:
        """The ops that have to be roots too, since they read an old value for one that waits."""
        found: dict[Operation, None] = {}
        inlined: dict[object, int] = {}
        for op in self._ops if self._bits else ():
            read = 0
            for value in op.operands:
                own = 0 if value.owner in found else inlined.get(value.owner, 0)
                if own & self._awaited[op] and self._worth_keeping(own & self._awaited[op], value):
                    assert isinstance(value.owner, Operation)
                    found[value.owner], own = None, 0
                read |= own | self._bits.get(value, 0)
            if isinstance(op, GraphOp):
                self._read[op] = read & ~self._done[op]
                inlined[op] = 0 if op in roots else self._read[op]
        return list(found)

    def forbid(self, roots: Sequence[Operation]) -> bool:
        """Whether one of `roots` reads an old value whose write another waits for."""
        awaited = _union(self._awaited.get(op, 0) for op in roots)
        clashes = ((self._read.get(op, 0) & awaited, op) for op in roots if awaited)
        return any(self._worth_keeping(bits, op.results[0]) for bits, op in clashes)

    def _worth_keeping(self, bits: int, value: SSAValue) -> bool:
        """Whether storing `value` moves fewer bytes than copying a destination there and back."""
        numbers = (number for number in range(bits.bit_length()) if bits >> number & 1)
        sizes = (self._bytes_of(self._destinations[number]) for number in numbers)
        return any(self._bytes_of(value) <= 2 * size for size in sizes)


def _overwritten_by(op: Operation) -> list[SSAValue]:
    if isinstance(op, ScatterOp):
        return [op.destination]
    return [op.args[position] for position in op.ties] if isinstance(op, OpaqueOp) else []


def _union(sets: Iterable[int]) -> int:
    found = 0
    for each in sets:
        found |= each
    return found
