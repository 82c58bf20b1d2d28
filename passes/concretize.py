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
from math import gcd

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.attributes import BindingsAttr, ExprMap
from fuser.dialects.base import exprs_of, map_exprs
from fuser.dialects.expr import (
    ONE,
    ZERO,
    Atom,
    Condition,
    Expr,
    apply,
    as_expr,
    at_most,
    common_factor,
    equal,
    symbol,
)
from fuser.dialects.fusion.ops import ReshapeOp
from fuser.dialects.fusion.program import CheckOp, FuncOp, GuardOp, HintOp, entry_of
from fuser.dialects.tensor import Shape, Tensor, tensor
from fuser.passes.facts import Facts, names_in, state_requirements


@dataclass(frozen=True)
class ConcretizePass(ModulePass):
    """Specialise on guarded facts about the example sizes, strides and alignments."""

    name = "concretize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        concretizer = _Concretizer(op)
        concretizer.reject_failed_checks()
        for step in (
            concretizer.unify_extents,
            concretizer.pin_small_symbols,
            concretizer.resolve_extents,
            concretizer.unify_extents,  # a size that is not 1 after all does not stretch
            concretizer.align_reshapes,
            concretizer.pin_layouts,
        ):
            step()
            concretizer.commit()
        concretizer.tidy()


class _Concretizer:
    def __init__(self, module: ModuleOp) -> None:
        self._module = module
        self._func: FuncOp = entry_of(module)
        self._facts = Facts(module)
        self._solved: dict[str, Expr] = {}
        state_requirements(self._func, self._facts)
        # Of two equal symbols, the one that the signature names first survives.
        sizes = [size for source in self._func.inputs for size in source.shape]
        exprs = (*sizes, *(expr for source in self._func.inputs for expr in source.exprs()))
        names = dict.fromkeys(expr.name for expr in exprs if expr.name)
        self._seniority = {name: rank for rank, name in enumerate(names)}

    def reject_failed_checks(self) -> None:
        for check in self._checks():
            condition = check.condition.data
            if not condition.map(lambda e: as_expr(self._facts.estimate(e))).truth:
                raise PassFailedException(f"the hints break a check: {check.otherwise.data}")

    def unify_extents(self) -> None:
        state_requirements(self._func, self._facts)
        for check in self._checks():
            if check.condition.data.is_equality:
                self._solve(check.condition.data.expr)

    def pin_small_symbols(self) -> None:
        for size in self._extents():
            if size.name:
                self._pin_if_small(size)

    def resolve_extents(self) -> None:
        self._map(self._resolve_extremes)
        self._facts = Facts(self._module)
        small = {size: self._pin_if_small(size) for size in self._extents() if size.atoms}
        # An extent like `a*b - c` cannot be solved for a symbol, so replace it as a whole.
        if pinned := {size: value for size, value in small.items() if value is not None}:
            for op in self._func.walk():
                map_exprs(op, lambda expr: pinned.get(expr, expr))

    def align_reshapes(self) -> None:
        for op in self._func.block.ops:
            if isinstance(op, ReshapeOp) and self._facts.estimate(op.type.numel):
                self._align(op.source.shape, op.type.shape)
        for size in self._extents():
            for atom in size.atoms:
                self._learn_exact_quotient(atom)

    def pin_layouts(self) -> None:
        for source in self._func.inputs:
            if source.offset.name and self._facts.estimate(source.offset) == 0:
                self._solve(source.offset)
            elif source.offset.name:
                self._facts.holds(at_most(1, source.offset))
            self._pin_strides(source)

    def commit(self) -> None:
        if solved := self._solved:
            self._solved = {}
            self._map(lambda expr: expr.substitute(solved))
            self._facts = Facts(self._module)

    def tidy(self) -> None:
        """Drops the facts that say nothing new, and the hints that nothing reads."""
        seen: set[Condition] = set()
        for op in list(self._module.ops):
            if isinstance(op, GuardOp | CheckOp):
                if op.condition.data.truth or op.condition.data in seen:
                    self._module.body.block.erase_op(op)
                else:
                    seen.add(op.condition.data)
        used = names_in(self._func)
        for hint in [op for op in self._module.ops if isinstance(op, HintOp)]:
            if values := tuple(pair for pair in hint.values.data if pair[0] in used):
                hint.values = BindingsAttr(values)
            else:
                self._module.body.block.erase_op(hint)

    def _checks(self) -> list[CheckOp]:
        return [op for op in self._module.ops if isinstance(op, CheckOp)]

    def _extents(self) -> Iterable[Expr]:
        block = self._func.block
        values = (*block.args, *(result for op in block.ops for result in op.results))
        return dict.fromkeys(size for value in values for size in tensor(value).shape)

    def _map(self, function: ExprMap) -> None:
        images = {expr: None for op in self._module.walk() for expr in exprs_of(op)}
        mapped = {expr: function(expr) for expr in images}
        for op in list(self._module.walk()):
            if any(mapped.get(expr, expr) != expr for expr in exprs_of(op)):
                map_exprs(op, lambda expr: mapped.get(expr, expr))

    def _solve(self, zero: Expr) -> bool:
        """Eliminates a symbol by `zero == 0`, if one can be isolated."""
        zero = zero.substitute(self._solved)
        if zero == 0:
            return True
        factor = common_factor(zero)
        if len(zero.terms) > 1 and self._facts.estimate(factor) != 0:
            if factor.atoms:
                self._facts.holds(equal(factor, 0))
            zero = zero.split(factor)[0]
        for name in sorted(zero.names, key=self._seniority.__getitem__, reverse=True):
            slope = zero.slope(name)
            if slope is not None and slope.constant in (1, -1):
                value = symbol(name) - zero * slope
                if self._can_bind(value):
                    self._solved = {k: v.substitute({name: value}) for k, v in self._solved.items()}
                    self._solved[name] = value
                    return True
        return False

    def _can_bind(self, value: Expr) -> bool:
        """Whether `value` is plain enough to stand in a signature, and cannot be negative."""
        return all(atom.kind == "name" for atom in value.atoms) and all(
            coefficient > 0 for coefficient in value.terms.values()
        )

    def _assume_equal(self, a: Expr, b: Expr) -> None:
        if not self._solve(a - b):
            self._facts.holds(equal(a, b))

    def _pin_if_small(self, size: Expr) -> Expr | None:
        value = as_expr(self._facts.estimate(size))
        if value in (ZERO, ONE):
            self._assume_equal(size, value)
            return value
        if not self._facts.holds(at_most(2, size)):
            raise PassFailedException(f"the hints make size {size} negative")
        return None

    def _resolve_extremes(self, expr: Expr) -> Expr:
        def resolve(atom: Atom) -> Expr | None:
            if not atom.args:
                return None
            a, b = map(self._resolve_extremes, atom.args)
            if atom.kind in ("min", "max"):
                small, large = sorted((a, b), key=self._facts.estimate)
                self._facts.holds(at_most(small, large))
                return small if atom.kind == "min" else large
            return apply(atom.kind, a, b)

        return expr.map_atoms(resolve)

    def _align(self, before: Shape, after: Shape) -> None:
        """Where both shapes have a boundary at the same element, the sizes up to it are equal."""
        estimate = self._facts.estimate
        sides = [list(before), list(after)]
        groups = [ONE, ONE]
        while any(sides):
            behind = 0 if sides[0] and estimate(groups[0]) <= estimate(groups[1]) else 1
            behind = behind if sides[behind] else 0
            groups[behind] *= sides[behind].pop(0)
            if estimate(groups[0]) == estimate(groups[1]):
                self._assume_equal(*groups)
                groups = [ONE, ONE]

    def _learn_exact_quotient(self, atom: Atom) -> None:
        """For a size `c*h/32`, finds which of the factors takes the 32."""
        if atom.kind != "div" or len(atom.args[0].terms) != 1:
            return
        dividend, divisor = atom.args[0], atom.args[1].constant
        if not divisor or self._facts.estimate(dividend) % divisor:
            return
        for factor in dividend.atoms:
            part = gcd(self._facts.estimate(factor.expr), divisor)
            self._facts.divides(part, factor.expr)
            divisor //= part

    def _pin_strides(self, source: Tensor) -> None:
        estimate = self._facts.estimate
        dims = [dim for dim, size in enumerate(source.shape) if size != 1 and not source.is_empty]
        for dim, stride in enumerate(source.layout):
            # No address depends on the other strides. Any value matches them.
            if dim not in dims and stride.name and stride not in self._sizes():
                self._solve(stride - 1)
        dense = ONE
        for dim in sorted(dims, key=lambda dim: estimate(source.layout[dim])):
            stride = source.layout[dim].substitute(self._solved)
            if stride.name and stride not in self._sizes():
                if estimate(stride) in (0, estimate(dense)):
                    self._solve(stride - (dense if estimate(stride) else 0))
                else:
                    self._facts.holds(equal(stride, dense))
            if estimate(stride):
                dense = stride.substitute(self._solved) * source.shape[dim]

    def _sizes(self) -> set[Expr]:
        return {size for source in self._func.inputs for size in source.shape}
