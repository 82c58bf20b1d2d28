"""Specialises a module on facts about its example inputs, but not on their sizes.

    hint [a = 4, b = 1, c = 4, k = 1, o = 0]         hint [a = 4]
                                                ->   guard a >= 2
    (%x: f32[a, b], %y: f32[c] strides [k] offset o) (%x: f32[a, 1], %y: f32[a] strides [1])

The facts are: which sizes are 0 or 1, which must be equal, which side of a `min` or `max` is
taken, how a reshape groups its dimensions, and which strides are dense. An equality that can be
solved for a symbol disappears into the signature; the others stay as guards.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from math import gcd

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.attributes import ExprMap
from fuser.dialects.common.base import exprs_of, map_exprs
from fuser.dialects.common.expr import ONE, ZERO, Atom, Expr, apply, as_expr, at_most, equal
from fuser.dialects.common.simplify import join_interleaved
from fuser.dialects.common.tensor import Shape, Tensor, tensor
from fuser.dialects.fusion.ops import BroadcastOp, ReshapeOp
from fuser.dialects.fusion.program import FuncOp, LetOp, named_sizes
from fuser.passes.analysis.facts import state_requirements
from fuser.passes.graph.unify_extents import Unifier


@dataclass(frozen=True)
class ConcretizePass(ModulePass):
    """Specialise on guarded facts about the example sizes, strides and alignments."""

    name = "concretize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        concretizer = _Concretizer(op)
        for step in (
            concretizer.write_out_named_sizes,
            concretizer.solve_checks,
            concretizer.pin_small_symbols,
            concretizer.resolve_extents,
            concretizer.unify_unstretched,
            concretizer.align_reshapes,
            concretizer.pin_layouts,
        ):
            step()
            concretizer.commit()
        concretizer.tidy()


def extents_of(func: FuncOp) -> Iterable[Expr]:
    values = (*func.block.args, *(result for op in func.block.ops for result in op.results))
    return dict.fromkeys(size for value in values for size in tensor(value).shape)


def _checked_names(source: Tensor) -> set[str]:
    """The symbols in those sizes, strides and values of an input that a call must match."""
    strides = (
        s for size, s in zip(source.shape, source.layout) if size != 1 and not source.is_empty
    )
    values = () if source.binds is None else (source.binds,)
    return {name for expr in (*source.shape, *strides, *values) for name in expr.names}


class _Concretizer(Unifier):
    def write_out_named_sizes(self) -> None:
        """Substitutes the sizes of `fusion.let`. They are short once min and max are resolved."""
        resolve = self._without_extremes()
        for name, size in named_sizes(self.module).items():
            self.solved[name] = resolve(size.substitute(self.solved))
        for op in [op for op in self.module.ops if isinstance(op, LetOp)]:
            self.module.body.block.erase_op(op)

    def unify_unstretched(self) -> None:
        """A broadcast stretches only sizes of 1, so any other size must equal its target."""
        for op in self.func.block.ops:
            if isinstance(op, BroadcastOp):
                for size, dim in zip(op.source.shape, op.dims.data):
                    if size != 1:
                        self._assume_equal(size, op.type.shape[dim])
        state_requirements(self.func, self.facts)
        self.solve_checks()

    def pin_small_symbols(self) -> None:
        for size in extents_of(self.func):
            if size.name:
                self._pin_if_small(size)

    def resolve_extents(self) -> None:
        self.rewrite(self._without_extremes())
        small = {size: self._pin_if_small(size) for size in extents_of(self.func) if size.atoms}
        # An extent like `a*b - c` cannot be solved for a symbol, so replace it as a whole.
        if pinned := {size: value for size, value in small.items() if value is not None}:
            for op in self.func.walk():
                if any(expr in pinned for expr in exprs_of(op)):
                    map_exprs(op, lambda expr: pinned.get(expr, expr))

    def align_reshapes(self) -> None:
        for op in self.func.block.ops:
            if isinstance(op, ReshapeOp) and self.facts.estimate(op.type.numel):
                self._align(op.source.shape, op.type.shape)
        for size in extents_of(self.func):
            for atom in size.atoms:
                self._learn_exact_quotient(atom)

    def pin_layouts(self) -> None:
        sizes = {size for source in self.func.inputs for size in source.shape}
        checked = {name for source in self.func.inputs for name in _checked_names(source)}
        for source in self.func.inputs:
            if source.offset.name and self.facts.estimate(source.offset) == 0:
                self.solve(source.offset)
            elif source.offset.name:
                self.facts.holds(at_most(1, source.offset))
            self._pin_strides(source, sizes, checked)

    def _assume_equal(self, a: Expr, b: Expr) -> None:
        if not self.solve(a - b):
            self.facts.holds(equal(a, b))

    def _pin_if_small(self, size: Expr) -> Expr | None:
        value = as_expr(self.facts.estimate(size))
        if value in (ZERO, ONE):
            self._assume_equal(size, value)
            return value
        if not self.facts.holds(at_most(2, size)):
            raise PassFailedException(f"the hints make size {size} negative")
        return None

    def _without_extremes(self) -> ExprMap:
        """Replaces each minimum and maximum by the side that is taken."""

        @cache
        def resolve(atom: Atom) -> Expr | None:
            if not atom.args:
                return None
            a, b = map(without_extremes, atom.args)
            if atom.kind in ("min", "max"):
                small, large = sorted((a, b), key=self.facts.estimate)
                self.facts.holds(at_most(small, large))
                return small if atom.kind == "min" else large
            return apply(atom.kind, a, b)

        def without_extremes(expr: Expr) -> Expr:
            return join_interleaved(expr.map_atoms(resolve))

        return without_extremes

    def _align(self, before: Shape, after: Shape) -> None:
        """Where both shapes have a boundary at the same element, the sizes up to it are equal."""
        estimate = self.facts.estimate
        old_sizes, new_sizes = list(before), list(after)
        old_group = new_group = ONE
        while old_sizes or new_sizes:
            if old_sizes and (not new_sizes or estimate(old_group) <= estimate(new_group)):
                old_group *= old_sizes.pop(0)
            else:
                new_group *= new_sizes.pop(0)
            if estimate(old_group) == estimate(new_group):
                self._assume_equal(old_group, new_group)
                old_group = new_group = ONE

    def _learn_exact_quotient(self, atom: Atom) -> None:
        """For a size `c*h/32`, guards how the 32 divides among the factors."""
        if atom.kind != "div" or len(atom.args[0].terms) != 1:
            return
        dividend, divisor = atom.args[0], atom.args[1].constant
        if not divisor or self.facts.estimate(dividend) % divisor:
            return
        for factor in dividend.atoms:
            part = gcd(self.facts.estimate(factor.expr), divisor)
            self.facts.divides(part, factor.expr)
            divisor //= part

    def _pin_strides(self, source: Tensor, sizes: set[Expr], checked: set[str]) -> None:
        estimate = self.facts.estimate
        dims = [dim for dim, size in enumerate(source.shape) if size != 1 and not source.is_empty]
        for dim, stride in enumerate(source.layout):
            # No address depends on the stride of a size of 1, so the signature accepts any value.
            if dim not in dims and stride.name and stride.name not in checked:
                self.solve(stride - 1)
        dense = ONE
        for dim in sorted(dims, key=lambda dim: estimate(source.layout[dim])):
            stride = source.layout[dim].substitute(self.solved)
            if stride.name and stride not in sizes:
                if estimate(stride) == 0:
                    self.solve(stride)
                elif estimate(stride) == estimate(dense):
                    self.solve(stride - dense)
                else:
                    self.facts.holds(equal(stride, dense))
            if estimate(stride):
                dense = stride.substitute(self.solved) * source.shape[dim]
