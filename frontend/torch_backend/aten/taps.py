"""The parts that pooling, resampling and convolution are made of.

A filter is written out tap by tap, one dimension at a time. Each tap is a `fusion.window`, so the
filter is pointwise work that fuses with its neighbours. Its gradient has taps too: an element
gathers from the windows that cover it, and nothing is scattered.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import gcd
from typing import NamedTuple

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, Expr, ExprLike, as_expr, at_most, common_factor
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.fusion.ops import WindowOp
from fuser.dialects.fusion.values import Value, where
from fuser.frontend.torch_backend.aten.rules import Untranslatable, refuse_if

# Taps are unrolled, so each makes the kernel longer. torch's kernels loop over them.
MAX_TAPS = 20


@dataclass(frozen=True)
class Walk:
    """Goes from `i` to the position `(start + i*step) / divisor`, rounded down."""

    start: Expr
    step: Expr
    divisor: Expr

    @staticmethod
    def of(start: ExprLike, step: ExprLike, divisor: ExprLike = 1) -> Walk:
        """In lowest terms."""
        first, stride, parts = map(as_expr, (start, step, divisor))
        shared = common_factor(first, stride, parts)
        first, stride, parts = first // shared, stride // shared, parts // shared
        factor = gcd(stride.content, parts.content)
        return Walk(first // factor, stride // factor, parts // factor)

    def __call__(self, i: ExprLike) -> Expr:
        return (self.start + self.step * i) // self.divisor

    def __add__(self, shift: ExprLike) -> Walk:
        return replace(self, start=self.start + self.divisor * shift)

    def at(self, i: Value) -> Value:
        """The positions of numbers that are not negative, or of any if `divisor` is 1."""
        scaled = i * self.step + self.start
        return scaled if self.divisor == 1 else scaled / self.divisor

    def first_beyond(self) -> Walk:
        """Goes from a position to the first `i` whose position is greater."""
        return Walk(self.divisor + self.step - 1 - self.start, self.divisor, self.step)

    def read(self, x: Value, dim: int, count: Expr) -> Value:
        """The elements at the first `count` positions. One outside `x` gives the nearest."""
        return window(x, dim, [count], self.start, [self.step], self.divisor)

    def positions(self, x: Value, dim: int, count: Expr) -> Value:
        """The first `count` positions, along `dim` of a tensor like `x`. They are read from an
        iota, so that the kernel divides as it does for its addresses."""
        if self.divisor == 1:
            return self.at(x.body.iota(count, dim, x.rank))
        from_zero = replace(self, start=self.start % self.divisor)
        numbers = x.body.iota(from_zero(count - 1) + 1)
        return (from_zero.read(numbers, 0, count) + self(0)).placed([dim], x.rank)

    def stays_within(self, size: Expr, count: Expr) -> bool:
        """Whether the first `count` positions are known to lie in `[0, size)`."""
        return is_at_most(0, self.start) and is_at_most(self(count - 1) + 1, size)

    def is_inside(self, x: Value, dim: int, count: Expr) -> Value | None:
        """For each of the first `count` positions, whether `x` has it. None if it has all."""
        numbers, beyond, size = x.body.iota(count, dim, x.rank), self.first_beyond(), x.shape[dim]
        after_start = None if is_at_most(0, self.start) else numbers >= beyond(-1)
        before_end = None if is_at_most(self(count - 1) + 1, size) else numbers < beyond(size - 1)
        return all_of([after_start, before_end])


@dataclass(frozen=True)
class Windows:
    """Window `i` covers the positions from `first(i)` up to `end(i)`, which take equal steps."""

    first: Walk
    end: Walk

    @staticmethod
    def of(first: Walk, length: ExprLike) -> Windows:
        return Windows(first, first + length)

    @staticmethod
    def adaptive(size: Expr, count: Expr) -> Windows:
        """The `count` windows that adaptive pooling lays over `size` positions."""
        refuse_if(not size.constant or not count.constant, "the size of its windows is symbolic")
        return Windows(Walk.of(0, size, count), Walk.of(size + count - 1, size, count))

    def transposed(self) -> Windows:
        """For each position, the windows that cover it."""
        return Windows(self.end.first_beyond(), self.first.first_beyond())

    def taps(self) -> list[Walk]:
        """As many as the longest window needs."""
        length = (self.end.start - self.first.start).ceil_div(self.first.divisor).constant
        if length is None:
            raise Untranslatable("the size of its windows is symbolic")
        refuse_if(length > MAX_TAPS, "its windows are too large to unroll")
        return [self.first + tap for tap in range(length)]

    def include(self, tap: Walk, x: Value, dim: int, count: Expr) -> Value | None:
        """For each of `count` windows, whether it is long enough for the tap. None if all are."""
        if is_at_most((tap + 1).start, self.end.start):
            return None
        return tap.positions(x, dim, count) < self.end.positions(x, dim, count)

    def counts(self, tap: Walk, x: Value, dim: int, count: Expr) -> Value | None:
        """For each of `count` windows, whether the tap lies in it and in `x`. None if all do."""
        return all_of([tap.is_inside(x, dim, count), self.include(tap, x, dim, count)])

    def sum(self, x: Value, dim: int, count: Expr) -> Value:
        return sum_where(
            (self.counts(tap, x, dim, count), tap.read(x, dim, count).wide()) for tap in self.taps()
        )


class Slide(NamedTuple):
    """How a window of a fixed length moves along one dimension, in torch's terms."""

    length: int
    stride: int
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.length - 1) * self.dilation + 1

    def windows(self, size: Expr) -> Expr:
        return (size + 2 * self.padding - self.span) // self.stride + 1


def slides(rank: int, *settings: Sequence[Expr | int]) -> list[Slide]:
    """From an op's kernel, stride, padding and dilation."""
    columns = (constants(numbers, rank, least) for numbers, least in zip(settings, (1, 1, 0, 1)))
    return [Slide(*row) for row in zip(*columns)]


class Tap(NamedTuple):
    """Along one dimension."""

    walk: Walk
    dim: int
    length: Expr


def read(x: Value, taps: Iterable[Tap]) -> Value:
    """For a filter that does not separate, and so takes one tap along each dimension at once."""
    for walk, dim, count in taps:
        x = walk.read(x, dim, count)
    return x


def window(
    x: Value,
    dim: int,
    sizes: Sequence[Expr],
    start: Expr,
    steps: Sequence[Expr],
    divisor: Expr = ONE,
) -> Value:
    return replace(
        x.body.add(WindowOp.get(x.ssa, dim, sizes, start, steps, divisor)), dtype=x.dtype
    )


def is_at_most(a: ExprLike, b: ExprLike) -> bool:
    """For all sizes."""
    return Simplifier().proves(at_most(a, b))


def all_of(conditions: Iterable[Value | None]) -> Value | None:
    """None stands for a condition that always holds."""
    given = [condition for condition in conditions if condition is not None]
    return reduce(operator.and_, given) if given else None


def zero_unless(condition: Value | None, x: Value) -> Value:
    """A product with zero would let an infinity through, as NaN."""
    return x if condition is None else where(condition, x, 0)


def sum_of(terms: Iterable[Value]) -> Value:
    return reduce(operator.add, terms)


def sum_where(terms: Iterable[tuple[Value | None, Value]]) -> Value:
    """Adds each term where its condition holds, which takes one predicated instruction."""
    first, *others = terms
    total = zero_unless(*first)
    for condition, term in others:
        total = total + term if condition is None else where(condition, total + term, total)
    return total


def rounded_to(dtype: DType, gradient: Value) -> Value:
    """The gradient of a norm stores what it is given, if that takes many taps. Unrounded, that
    would be twice the bytes."""
    return gradient.to(dtype).rounded()


def constants(given: Sequence[Expr | int], count: int, least: int) -> list[int]:
    """An op's setting for each of `count` dimensions. One number serves for all."""
    numbers = [number for each in given if (number := as_expr(each).constant) is not None]
    refuse_if(len(numbers) < len(given), "the shape of its windows is symbolic")
    is_valid = len(numbers) in (1, count) and min(numbers) >= least
    refuse_if(not is_valid, "torch refuses the shape of its windows")
    return numbers * (count // len(numbers))
