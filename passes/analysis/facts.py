"""What is known about a module's symbols, and the one way to learn more."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from itertools import count

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.base import exprs_of
from fuser.dialects.common.batch import Batches
from fuser.dialects.common.expr import (
    ZERO,
    Condition,
    Expr,
    ExprLike,
    as_expr,
    at_most,
    equal,
    less,
    symbol,
)
from fuser.dialects.common.integers import round_up
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.simplify import Simplifier, is_intricate
from fuser.dialects.fusion.ops import GraphOp
from fuser.dialects.fusion.program import (
    CheckOp,
    FuncOp,
    GuardOp,
    HintOp,
    functions_of,
    with_named_sizes,
)
from fuser.dialects.sched.device import device_spec_of
from fuser.passes.analysis.ranges import Range, range_around, range_of


@dataclass
class _Trial:
    """What it takes to undo a trial."""

    asked: list[Condition] = field(default_factory=list)
    ops: list[Operation] = field(default_factory=list)
    restore_known: Callable[[], None] | None = None


class Facts:
    """Answers questions from the module's guards and checks, or else from its hints. An answer
    from the hints becomes a guard, so that the module is never used where it would be wrong.

    `holds` and `divides` are exact. `reaches`, `keeps_dividing`, `bucket` and `bound` are for
    choices that only affect speed: they give one answer for the whole range of a varying size.
    """

    def __init__(self, module: ModuleOp) -> None:
        self.module = module
        self.device = device_spec_of(module)
        self.hints: dict[str, int] = {}
        self.steps: dict[str, int] = {}
        """The symbols that keep changing, each with a number that divides all its values."""
        for op in module.ops:
            if isinstance(op, HintOp):
                self.hints |= op.examples
                self.steps |= op.steps
        self.hints = with_named_sizes(module, self.hints)
        self.batches = Batches(module)
        self.hints |= self._largest_entries()
        inputs = [source for func in functions_of(module)[:1] for source in func.inputs]
        sizes = {size.name for source in inputs for size in source.shape}
        scalars = {name for source in inputs if source.binds for name in source.binds.names}
        self.signed = frozenset(scalars - sizes)
        """The symbols that may be negative."""
        self.known = Simplifier(self._stated(), signed=self.signed)
        self._symbols = {name for source in inputs for name in source.names}
        self._symbols.update(self.batches.by_symbol)
        # Facts stand before the first function.
        self._first_function = next((op for op in module.ops if op.regions), None)
        self._trial: _Trial | None = None

    def _largest_entries(self) -> dict[str, int]:
        """A symbol that the entries of a batch bind has the largest of their values as its hint."""
        return {
            name: max(self.estimate(entry.substitute(symbol(name))) for entry in entries)
            for name, entries in self.batches.by_symbol.items()
        }

    @property
    def symbols(self) -> set[str]:
        return self._symbols | self.hints.keys()

    @property
    def has_symbols(self) -> bool:
        return bool(self._symbols or self.hints)

    @contextmanager
    def trial(self) -> Iterator[list[Condition]]:
        """Answers questions as usual, and afterwards leaves the module and `known` as they were.

        Yields the conditions that the answers relied on, of which `guard` can keep some.
        """
        outer, trial = self._trial, _Trial()
        self._trial = trial
        try:
            yield trial.asked
        finally:
            self._trial = outer
            for op in trial.ops:
                self.module.body.block.detach_op(op)
            if trial.restore_known:
                trial.restore_known()

    def _stated(self) -> list[Condition]:
        return [op.condition.data for op in self.module.ops if isinstance(op, GuardOp | CheckOp)]

    def history(self) -> Iterator[Facts]:
        """These facts, and then as they were before each guard or check, the latest first."""
        yield self
        stated = self._stated()
        for length in reversed(range(len(stated))):
            earlier = copy(self)
            earlier.known = Simplifier(stated[:length], signed=self.signed)
            yield earlier

    def holds(self, condition: Condition) -> bool:
        if self.known.proves(condition):
            return True
        if self.known.refutes(condition):
            return False
        if self.batches.varies(condition.expr):
            return self._holds_for_each_entry(condition)
        value = self.estimate(condition.expr)
        if value == 0 or (value > 0 and not condition.is_equality):
            self.guard(condition)
            return True
        self.guard(less(condition.expr, 0) if value < 0 else less(0, condition.expr))
        return False

    def _holds_for_each_entry(self, condition: Condition) -> bool:
        """A no leaves no guard, since the condition may still hold for some of the entries."""
        cases = self.batches.for_each_entry(condition)
        if holds := all(case.map(lambda e: as_expr(self.estimate(e))).truth for case in cases):
            self.guard(condition)
        return holds

    def divides(self, factor: int, expr: Expr) -> bool:
        """Whether `factor` divides each term of `expr`."""
        terms = self.known.simplify(expr).terms.items()
        remainders = [Expr({monomial: coefficient}) % factor for monomial, coefficient in terms]
        remainders.sort(key=lambda remainder: self.estimate(remainder) == 0)  # one "no" is enough
        return all(
            self.holds(equal(Expr({rest.atoms: 1}) if rest.atoms else rest, 0))
            for rest in remainders
        )

    def varies(self, expr: Expr) -> bool:
        return not self.steps.keys().isdisjoint(expr.names)

    def reaches(self, expr: Expr, limit: int) -> bool:
        """Whether `expr` is at least `limit`. If it varies, the middle of its range decides. Of a
        batch, the largest entry does, since it takes the most time."""
        if self.batches.varies(expr):
            return not self.holds(less(expr, limit))
        condition = at_most(limit, expr)
        if not self.varies(expr) or self.known.proves(condition) or self.known.refutes(condition):
            return self.holds(condition)
        low, middle, high = self.range_of(expr)
        if middle >= limit:
            self.guard(at_most(min(limit, low), expr))
        else:
            self.guard(at_most(expr, max(limit - 1, high)))
        return middle >= limit

    def keeps_dividing(self, factor: int, expr: Expr) -> bool:
        """Like `divides`, but no where a varying size is a multiple only by chance."""
        if self.varies(expr):
            typical = {
                name: self.steps[name] * symbol(name) if name in self.steps else self._example(name)
                for name in expr.names
            }
            terms = self.known.compact(self.known.simplify(expr)).terms.items()
            remainders = (Expr({monomial: coefficient}) % factor for monomial, coefficient in terms)
            unproved = (rest for rest in remainders if not self.known.same(rest, ZERO))
            if any(self.varies(rest.substitute(typical)) for rest in unproved):
                return False
        return self.divides(factor, expr)

    def bucket(self, expr: Expr, limits: Sequence[int]) -> int | None:
        """The first of the ascending `limits` that `expr` does not exceed in all its range."""
        low, _, high = self.range_of(expr)
        position = bisect_left(limits, high)
        if position and not self.batches.varies(expr):
            self.guard(at_most(min(limits[position - 1] + 1, low), expr))
        if position == len(limits):
            return None
        self.holds(at_most(expr, limits[position]))
        return limits[position]

    def bound(self, expr: Expr) -> int:
        """The least of 1, 2, ... 8, 10, 12, 14, 16, 20, ... that `expr` does not exceed."""
        value = max(self.range_of(expr).high, 1)
        step = 1 << max((value - 1).bit_length() - 3, 0)
        limit = round_up(value, step)
        self.bucket(expr, [limit - step, limit])
        return limit

    def range_of(self, expr: Expr) -> Range:
        value = self.estimate(expr)
        if not self.varies(expr):
            return Range(value, value, value)
        ranges = {name: range_around(self.hints[name]) for name in expr.names & self.steps.keys()}
        return range_of(expr, ranges, self.hints)

    def _example(self, name: str) -> Expr:
        return as_expr(self.estimate(symbol(name)))

    def estimate(self, expr: ExprLike) -> int:
        """The value under the hints, without a guard: only to rank correct choices."""
        try:
            return as_expr(expr).evaluate(self.hints)
        except KeyError as error:
            name = error.args[0]
            raise PassFailedException(
                f"symbol {name} has no example value; add `fusion.hint [{name} = ...]`"
            ) from None

    def guard(self, *conditions: Condition) -> None:
        """Restricts the module to inputs that meet `conditions`, unless all of them do already."""
        for condition in conditions:
            if not self.known.proves(condition):
                self.state(GuardOp.of(condition=condition.map(self.known.compact)))

    def state(self, op: GuardOp | CheckOp) -> None:
        if trial := self._trial:
            trial.restore_known = trial.restore_known or self.known.checkpoint()
            trial.asked.append(op.condition.data)
            trial.ops.append(op)
        if self._first_function:
            self.module.body.block.insert_op_before(op, self._first_function)
        else:
            self.module.body.block.add_op(op)
        self.known.assume(op.condition.data)

    def fresh(self, name: str, taken: Container[str] = ()) -> str:
        """`name`, numbered if a symbol or one of `taken` already has it."""
        candidates = (f"{name}{number or ''}" for number in count())
        return next(c for c in candidates if c not in self._symbols and c not in taken)


def state_requirements(func: FuncOp, facts: Facts) -> None:
    """Turns what the ops require of their sizes into checks, which outlive the ops."""
    # Until there is a symbol, each requirement is a constant, which the verifier has checked.
    has_symbols = facts.has_symbols or any(source.names for source in func.inputs)
    for op in func.block.ops:
        if not isinstance(op, GraphOp):
            has_symbols = has_symbols or any(expr.names for expr in exprs_of(op))
        elif has_symbols:
            for condition, reason in op.requirements():
                test = facts.known.knows if is_intricate(condition.expr) else facts.known.proves
                if not test(condition):
                    message = f"{op.name.removeprefix('fusion.')}: {reason}"
                    facts.state(inherit(CheckOp.of(condition=condition, otherwise=message), op))


def names_in(op: Operation) -> set[str]:
    exprs = {expr for inner in op.walk() for expr in exprs_of(inner)}
    return {name for expr in exprs for name in expr.names}
