"""Gives one name to sizes that must be equal.

    (%x: f32[a, b], %y: f32[c, d])         (%x: f32[a, b], %y: f32[a, b])
    fusion.add %x, %y : f32[a, b]     ->   fusion.add %x, %y : f32[a, b]

The equalities are the module's checks, which include what its ops require. One that can be solved
for a symbol moves into the signature, where each call still tests it.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.attributes import ExprMap
from fuser.dialects.common.base import exprs_of, map_exprs
from fuser.dialects.common.expr import Condition, Expr, common_factor, equal, less, symbol
from fuser.dialects.fusion.program import CheckOp, GuardOp, HintOp, entry_of
from fuser.passes.analysis.facts import Facts, names_in, state_requirements


@dataclass(frozen=True)
class UnifyExtentsPass(ModulePass):
    """Replace symbols by the sizes that they must equal."""

    name = "unify-extents"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        unifier = Unifier(op)
        unifier.solve_checks()
        unifier.commit()
        unifier.tidy()


class Unifier:
    """Collects values for symbols, and substitutes them all at once."""

    def __init__(self, module: ModuleOp) -> None:
        self.module, self.func, self.facts = module, entry_of(module), Facts(module)
        self.solved: dict[str, Expr] = {}
        self._mentions: dict[str, dict[str, None]] = {}
        """For each symbol, the solved symbols whose values have it."""
        state_requirements(self.func, self.facts)
        # Of two equal symbols, the one that the signature names first survives.
        sizes = [size for source in self.func.inputs for size in source.shape]
        exprs = (*sizes, *(expr for source in self.func.inputs for expr in source.exprs()))
        names = dict.fromkeys(expr.name for expr in exprs if expr.name)
        self._seniority = {name: rank for rank, name in enumerate(names)}

    @property
    def checks(self) -> list[CheckOp]:
        return [op for op in self.module.ops if isinstance(op, CheckOp)]

    def solve_checks(self) -> None:
        hints = self.facts.hints
        for check in self.checks:
            condition = check.condition.data
            if condition.expr.names <= hints.keys() and not condition.evaluate(hints):
                raise PassFailedException(f"the hints break a check: {check.otherwise.data}")
        for check in self.checks:
            if check.condition.data.is_equality:
                self.solve(check.condition.data.expr)

    def solve(self, zero: Expr) -> bool:
        """Eliminates a symbol by `zero == 0`, if one can be isolated."""
        zero = zero.substitute(self.solved)
        if zero == 0:
            return True
        if not zero.names <= self._seniority.keys():  # it has a size that `fusion.let` names
            return False
        factor = common_factor(zero)
        if len(zero.terms) > 1 and self._is_not_zero(factor):
            zero = zero.split(factor)[0]
        for name in sorted(zero.names, key=self._seniority.__getitem__, reverse=True):
            slope = zero.slope(name)
            if slope is not None and slope.constant in (1, -1):
                value = symbol(name) - zero * slope
                if _can_bind(value):
                    self._bind(name, value)
                    return True
        return False

    def commit(self) -> None:
        if solved := self.solved:
            self.solved, self._mentions = {}, {}
            self.rewrite(lambda expr: expr.substitute(solved))

    def rewrite(self, function: ExprMap) -> None:
        """Applies `function` to every expression in the module."""
        image, has_changed = cache(function), False
        for op in list(self.module.walk()):
            if any(image(expr) != expr for expr in exprs_of(op)):
                map_exprs(op, image)
                has_changed = True
        if has_changed:
            self.facts = Facts(self.module)

    def tidy(self) -> None:
        """Drops the facts that say nothing new, and the hints that nothing reads."""
        seen: set[Condition] = set()
        for op in list(self.module.ops):
            if isinstance(op, GuardOp | CheckOp):
                if op.condition.data.truth or op.condition.data in seen:
                    self.module.body.block.erase_op(op)
                else:
                    seen.add(op.condition.data)
        used = names_in(self.func)
        for hint in [op for op in self.module.ops if isinstance(op, HintOp)]:
            if values := {name: value for name, value in hint.examples.items() if name in used}:
                hint.properties = HintOp.get(values, hint.steps).properties
            else:
                self.module.body.block.erase_op(hint)

    def _is_not_zero(self, factor: Expr) -> bool:
        facts = self.facts
        if not factor.names <= facts.hints.keys():
            return facts.known.proves(less(0, factor))
        return facts.estimate(factor) != 0 and not facts.holds(equal(factor, 0))

    def _bind(self, name: str, value: Expr) -> None:
        changed = [*self._mentions.pop(name, ()), name]
        self.solved[name] = value
        for other in changed:
            self.solved[other] = self.solved[other].substitute({name: value})
            for mentioned in value.names:
                self._mentions.setdefault(mentioned, {})[other] = None


def _can_bind(value: Expr) -> bool:
    """Whether `value` is plain enough to stand in a signature, and cannot be negative."""
    return all(atom.kind == "name" for atom in value.atoms) and all(
        coefficient > 0 for coefficient in value.terms.values()
    )
