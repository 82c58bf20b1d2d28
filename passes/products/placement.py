"""Finds the place in the host's order for one call that replaces several, and what it costs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from fuser.dialects.common.tensor import Passing, Tensor, tensor
from fuser.dialects.fusion.library import LibraryOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.program import AliasOp, CallOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.products.outline import Candidate
from fuser.passes.products.problem import Unsuited

# Further apart than this, a product's operands would live much longer.
_MAX_DISTANCE = 64
# Copies of factors last for one call, like a workspace. So many bytes of them count for nothing.
_WORKSPACE = 128 << 20


@dataclass(frozen=True)
class Placement:
    """The other steps from the first product to the reader, on either side of the new call."""

    before: list[Operation]
    after: list[Operation]


def place(candidate: Candidate) -> Placement:
    """As early as can be after the last product. Only aliases change their order. Raises
    `Unsuited`."""
    own = candidate.ops
    span = _span(own)
    others = [op for op in span if op not in own]
    if not all(map(_has_no_effects, others)):
        raise Unsuited("a step with effects lies between the product and its reader")
    later: set[Operation] = set(own)
    for op in others:
        if any(value.owner in later for value in op.operands):
            later.add(op)
    earlier = {value.owner for op in own for value in op.operands}
    for op in reversed(others):
        if op in earlier:
            earlier.update(value.owner for value in op.operands)
    needed = [op for op in span if op in earlier or (op in own and op is not candidate.reader)]
    cut = max(span.index(op) for op in needed if not isinstance(op, AliasOp))
    waiting = (op for op in span[:cut] if op in others and not isinstance(op, AliasOp))
    if not later.isdisjoint((*waiting, *(op for op in others if op in earlier))):
        raise Unsuited("another step needs the product before its reader can run")
    before = [op for op in others if op in earlier or (op in span[:cut] and op not in later)]
    return Placement(before, [op for op in others if op not in before])


def _span(own: Sequence[Operation]) -> list[Operation]:
    """From the first of `own` to the last, which is the last in the block too."""
    span, missing = [own[-1]], set(own[:-1])
    while missing:
        if (op := span[-1].prev_op) is None or len(span) > _MAX_DISTANCE:
            raise Unsuited("the product is too far from its reader")
        missing.discard(op)
        span.append(op)
    return span[::-1]


def _has_no_effects(op: Operation) -> bool:
    if isinstance(op, OpaqueOp):
        return not (op.into or op.fence)
    return isinstance(op, CallOp | AliasOp | LibraryOp)


class Memory:
    """The bytes that are alive during each step of the host, from the lifetimes of its values."""

    def __init__(self, block: Block, facts: Facts) -> None:
        self._facts = facts
        steps = list(block.ops)
        self._position = {op: position for position, op in enumerate(steps)}
        self._last_use = {self._base(v): n for n, op in enumerate(steps) for v in op.operands}
        changes = [0] * (len(steps) + 1)
        for value, last in self._last_use.items():
            first = self._position[value.owner] if isinstance(value.owner, Operation) else 0
            changes[first] += self._bytes(value)
            changes[last + 1] -= self._bytes(value)
        self._alive = list(accumulate(changes))
        self._peak = max(self._alive)

    def raises_peak(
        self, candidate: Candidate, placement: Placement, copies: Iterable[Tensor]
    ) -> bool:
        """The new call also needs `copies`. Steps that earlier fusions made count as the last of
        the steps that they replace."""
        more = max(sum(self._facts.estimate(each.stored_bytes) for each in copies) - _WORKSPACE, 0)
        return any(bytes_ > self._peak for bytes_ in self._alive_with(candidate, placement, more))

    def note(self, call: CallOp, copies: Iterable[CallOp], candidate: Candidate) -> None:
        self._position |= dict.fromkeys((*copies, call), self._position[candidate.ops[-1]])
        for old, new in zip(candidate.results, call.results):
            self._last_use[new] = self._last_use.get(old, 0)

    def _alive_with(self, candidate: Candidate, placement: Placement, more: int) -> Iterator[int]:
        operands = dict.fromkeys(map(self._base, candidate.operands))
        products = [value for value in candidate.inner if not isinstance(value.owner, AliasOp)]
        outputs = candidate.reader.results if candidate.reader else ()
        last = self._position[candidate.ops[-1]]

        def is_alive(value: SSAValue, at: int) -> bool:
            born = self._position[value.owner] if isinstance(value.owner, Operation) else 0
            return born <= at <= self._last_use.get(value, 0)

        def kept_longer(at: int) -> int:
            return sum(self._bytes(v) for v in operands if self._last_use.get(v, 0) < at)

        def gone(values: Sequence[SSAValue], at: int) -> int:
            return sum(self._bytes(value) for value in values if is_alive(value, at))

        unstored = [value for value in products if value not in candidate.results]
        for at in map(self._position.__getitem__, placement.before):
            yield self._alive[at] + kept_longer(at) - gone(products, at)
        yield self._alive[last] + kept_longer(last) - gone(unstored, last) + more
        for at in map(self._position.__getitem__, placement.after):
            yield self._alive[at] + sum(map(self._bytes, outputs)) - gone(unstored, at)

    @staticmethod
    def _base(value: SSAValue) -> SSAValue:
        while isinstance(value.owner, AliasOp):
            value = value.owner.base
        return value

    def _bytes(self, value: SSAValue) -> int:
        """The caller holds the inputs, so their last use frees nothing that we can count on."""
        type_ = tensor(value)
        if isinstance(value, BlockArgument) or type_.passing is not Passing.MEMORY:
            return 0
        return self._facts.estimate(type_.stored_bytes)
