"""Writes arithmetic on positions as index expressions, and their comparisons as conditions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from fuser.dialects.common.base import map_exprs
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Condition, Expr, as_expr, at_most, equal, less
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion.ops import CastOp, WhereOp
from fuser.dialects.sched.body import HoldsOp, IndexOp, SubscriptOp
from fuser.dialects.sched.chains import Chain, name_of, number_of
from fuser.passes.analysis.facts import Facts
from fuser.passes.chains.rewriting import Before

_INDEX_DTYPES = DType.i32, DType.i64
_LIMIT = 2**30
_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}
_RELATIONS: dict[str, Callable[[Expr, Expr], Condition]] = {
    "lt": less,
    "le": at_most,
    "gt": lambda a, b: less(b, a),
    "ge": lambda a, b: at_most(b, a),
    "eq": equal,
}
_CONNECTIVES: dict[str, Callable[[bool, bool], bool]] = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
}


class IndexFolder:
    def __init__(self, chain: Chain, facts: Facts) -> None:
        self._extents, self._facts = chain.extents, facts
        self._known = facts.known.over(chain.extents)

    def folded(self, op: Operation) -> SSAValue | None:
        name, out = name_of(op), Before(op)
        args = [expr for expr in map(self._expr_of, op.operands) if expr is not None]
        if len(args) < len(op.operands):
            return None
        if name in _RELATIONS or name == "ne":
            holds = self._holds(out, _RELATIONS.get(name, equal)(*args))
            return out.apply("bitwise_not", holds) if name == "ne" else holds
        if name in _ARITHMETIC:
            expr = _ARITHMETIC[name](*args)
        elif name in ("div", "fmod", "remainder") and self._divides_plainly(*args):
            expr = args[0] // args[1] if name == "div" else args[0] % args[1]
        else:
            return None
        if not self._fits(expr):
            return None
        index = out.add(IndexOp.of((), [Tensor(DType.i64)], value=self._known.compact(expr)))
        dtype = tensor(op.results[0]).dtype
        return index if dtype is DType.i64 else out.add(CastOp.get(index, dtype))

    def inline(self, op: SubscriptOp, body: Block) -> None:
        """A subscript that is known to be in range needs no check, and its loads can be vectors."""
        expr = self._expr_of(op.value)
        if expr is None or not all(
            map(self._known.proves, (at_most(0, expr), less(expr, op.below.data)))
        ):
            return
        for each in body.ops:
            map_exprs(each, lambda e: e.substitute({op.named.data: expr}))
        Rewriter.erase_op(op)

    def _expr_of(self, value: SSAValue) -> Expr | None:
        op, number = value.owner, number_of(value)
        if tensor(value).dtype not in _INDEX_DTYPES:
            return None
        if isinstance(op, CastOp):
            return self._expr_of(op.input)
        if isinstance(op, IndexOp):
            return op.value.data if self._fits(op.value.data) else None
        return as_expr(int(number)) if number is not None and abs(number) < _LIMIT else None

    def _fits(self, expr: Expr) -> bool:
        """Whether no step on the way to it can leave 32 bits."""
        if not expr.names <= {*self._extents, *self._facts.symbols - self._facts.signed}:
            return False
        sizes = Expr({monomial: abs(factor) for monomial, factor in expr.terms.items()})
        is_plain = all(not atom.args or atom.kind in ("div", "mod") for atom in expr.atoms)
        return is_plain and self._facts.holds(less(sizes.substitute(self._extents), _LIMIT))

    def _divides_plainly(self, dividend: Expr, divisor: Expr) -> bool:
        """Whether rounding down and rounding towards zero agree."""
        return (divisor.constant or 0) > 0 and self._known.proves(at_most(0, dividend))

    def _holds(self, out: Before, condition: Condition) -> SSAValue:
        if self._known.proves(condition) or self._known.refutes(condition):
            return out.constant(self._known.proves(condition), DType.i1)
        return out.add(HoldsOp.of((), [Tensor(DType.i1)], mask=(condition,)))


def folded_choice(op: Operation) -> SSAValue | None:
    """Folds what is left of a choice between constants, as in `ones.tril() == 0`."""
    name, numbers, dtype = name_of(op), [*map(number_of, op.operands)], tensor(op.results[0]).dtype
    if isinstance(op, WhereOp) and numbers[0] is not None:
        return op.if_true if numbers[0] else op.if_false
    if isinstance(op, WhereOp) and dtype is DType.i1 and None not in numbers[1:]:
        return _choice(Before(op), op.condition, map(bool, numbers[1:]), dtype)
    if name in _CONNECTIVES and dtype is DType.i1 and numbers != [None, None]:
        known = int(numbers[0] is None)
        truths = (_CONNECTIVES[name](other, bool(numbers[known])) for other in (True, False))
        return _choice(Before(op), op.operands[1 - known], truths, dtype)
    if name not in ("cast", "eq", "ne") or None in numbers[1:]:
        return None
    choice = op.operands[0].owner
    ends = [*map(number_of, choice.operands[1:])] if isinstance(choice, WhereOp) else numbers[:1]
    # These are exact in any type of two bytes or more that has them.
    exact = (0, 1, -math.inf) if dtype.is_float or dtype is DType.i1 else (0, 1)
    if not all(end in exact for end in ends) or (dtype.itemsize == 1 and dtype is not DType.i1):
        return None
    results = [
        end or 0 if name == "cast" else (end == numbers[1]) == (name == "eq") for end in ends
    ]
    if isinstance(choice, WhereOp):
        return _choice(Before(op), choice.condition, results, dtype)
    return Before(op).constant(results[0], dtype)


def _choice(out: Before, condition: SSAValue, ends: Iterable[float], dtype: DType) -> SSAValue:
    a, b = map(dtype.coerce, ends)
    if a == b:
        return out.constant(a, dtype)
    if dtype is DType.i1:
        return condition if a else out.apply("bitwise_not", condition)
    return out.where(condition, out.constant(a, dtype), out.constant(b, dtype))
