"""Which shardings a mesh allows, and what a change of placement takes."""

from __future__ import annotations

from itertools import combinations
from math import prod

from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.expr import ONE, Expr, equal
from fuser.dialects.common.sharding import (
    REPLICATED,
    Partial,
    Placement,
    Sharding,
    Split,
    shard_count,
    splits_of,
)
from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.program import mesh_of
from fuser.passes.analysis.facts import Facts

# The fixed cost of a collective, in bytes: about 10 us on a link of 100 GB/s.
LATENCY = 1 << 20
_POWERS_OF_TWO = [1 << exponent for exponent in range(63)]


class Mesh:
    def __init__(self, facts: Facts) -> None:
        op = mesh_of(facts.module)
        if op is None or op.is_partitioned:
            raise PassFailedException("expected a module with a fusion.mesh without `at`")
        self.facts, self.shape = facts, op.shape.data
        self.axes = range(len(self.shape))
        self.replicated: Sharding = (REPLICATED,) * len(self.shape)

    def sharding(self, type_: Tensor) -> Sharding:
        return type_.sharding or self.replicated

    def quotient(self, a: Expr, b: Expr) -> Expr | None:
        """`a / b`, if that leaves no remainder. A guard keeps the answer true."""
        facts = self.facts
        if b == 1:
            return a
        if facts.estimate(b) == 0 or not facts.holds(equal(a % b, 0)):
            return None
        return ONE if facts.estimate(a // b) == 1 and facts.holds(equal(a, b)) else a // b

    def is_even(self, size: Expr, split: Split, axis: int) -> bool:
        return self.quotient(size, split.blocks * self.shape[axis]) is not None

    def encloses(self, axis: int, outer: Split, inner: Split) -> bool:
        """Whether `inner` divides further what `outer`, the split along `axis`, leaves a rank."""
        parts = outer.blocks * self.shape[axis]
        return outer.dim == inner.dim and self.quotient(inner.blocks, parts) is not None

    def allows(self, sharding: Sharding) -> bool:
        """Splits of one dimension must nest, and partial results be of one kind to commute."""
        return len({each for each in sharding if isinstance(each, Partial)}) < 2 and all(
            a.dim != b.dim or self.encloses(i, a, b) or self.encloses(j, b, a)
            for (i, a), (j, b) in combinations(splits_of(sharding), 2)
        )

    def parts(self, sharding: Sharding, dim: int) -> int:
        return shard_count(sharding, dim, self.shape)

    def local_blocks(self, split: Split, others: Sharding) -> Expr:
        """How many of the blocks of `split` a rank holds under the other axes' placements."""
        outer = (axis for axis, other in splits_of(others) if self.encloses(axis, other, split))
        return split.blocks // prod(self.shape[axis] for axis in outer)

    def price(self, type_: Tensor, have: Placement, want: Placement, axis: int) -> float:
        """The bytes that a rank sends, latency included. It is 0 if no collective is needed."""
        have, want = as_stored(type_, have), as_stored(type_, want)
        if have in (want, REPLICATED) or type_.is_empty:
            return 0
        size = self._rough(type_.stored_bytes)
        if isinstance(have, Partial):
            return LATENCY + size * (1 if isinstance(want, Split) else 2)
        return LATENCY + (size / self.shape[axis] if is_transposition(have, want) else size)

    def _rough(self, size: Expr) -> int:
        """A guarded power of two, so that a choice depends on a call and not on those before it."""
        if size.constant is not None:
            return size.constant
        return self.facts.bucket(size, _POWERS_OF_TWO) or _POWERS_OF_TWO[-1]


def as_stored(type_: Tensor, placement: Placement) -> Placement:
    """All shards of an expanded dimension are alike."""
    is_idle = isinstance(placement, Split) and placement.dim in type_.expanded
    return REPLICATED if is_idle else placement


def is_transposition(have: Placement, want: Placement) -> bool:
    """Whether an all-to-all makes the change."""
    return isinstance(have, Split) and isinstance(want, Split) and have.dim != want.dim


def placed(sharding: Sharding, axis: int, placement: Placement) -> Sharding:
    return (*sharding[:axis], placement, *sharding[axis + 1 :])
