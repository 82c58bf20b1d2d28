"""Simplifies what a chain computes for each of its weights, where every instruction counts.

    %i = sched.index i; %r = sched.index r; fusion.ge %i, %r    ->    sched.holds [r <= i]
    (%s * 0.125) * 1.44                                         ->    %s * 0.18
    sched.softmax (where(%c, %s * 0.125, -inf))                 ->    sched.softmax ... scale 0.125

The first kind is exact, and shows the mask to `masks.py`. The others round differently, by far less
than the weights are rounded afterwards.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.attributes import NumberAttr
from fuser.dialects.common.base import map_exprs
from fuser.dialects.common.dtypes import DType, Number
from fuser.dialects.common.expr import Condition, Expr, as_expr, at_most, equal, less
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion.ops import ELEMENTWISE_OPS, CastOp, ConstantOp, WhereOp
from fuser.dialects.sched.body import HoldsOp, IndexOp, LoadOp, SubscriptOp
from fuser.dialects.sched.chain_ops import SoftmaxOp
from fuser.dialects.sched.chains import Chain, is_chain, name_of, number_of
from fuser.dialects.sched.dataflow import producer
from fuser.dialects.sched.kernel import KernelOp, kernels_of
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.cse import op_key

_INDEX_DTYPES = DType.i32, DType.i64
_LIMIT = 2**30
_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "cast": lambda x: x,
}
_RELATIONS: dict[str, Callable[[Expr, Expr], Condition]] = {
    "lt": less,
    "le": at_most,
    "gt": lambda a, b: less(b, a),
    "ge": lambda a, b: at_most(b, a),
    "eq": equal,
}
_MODERATE = 1e4


@dataclass(frozen=True)
class SimplifyChainsPass(ModulePass):
    """Fold the arithmetic on indices and the constant scales between the products of each chain."""

    name = "simplify-chains"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_of(op):
            if is_chain(kernel.block) and not kernel.is_scheduled:
                _Simplifier(kernel, Facts(op)).run()


class _Simplifier:
    def __init__(self, kernel: KernelOp, facts: Facts) -> None:
        self._kernel, self._facts = kernel, facts
        self._chain = Chain(kernel.axes, kernel.block)
        self._known = facts.known.over(self._chain.extents)
        self._current: Operation = kernel

    def run(self) -> None:
        for op in self._chain.middle:
            self._current = op
            if isinstance(op, SubscriptOp):
                self._inline_subscript(op)
            elif isinstance(op, SoftmaxOp):
                self._take_scale(op)
            elif op.results and op.results[0] not in self._chain.weights:
                rules = self._on_indices, self._on_choices, self._on_scales
                if new := next(filter(None, (rule(op) for rule in rules)), None):
                    Rewriter.replace_op(op, (), [new])
        self._tidy()
        if not self._chain.softmax:
            for op in self._chain.outer:
                self._scale_the_sum(op)
            self._tidy()

    def _tidy(self) -> None:
        block, seen = self._kernel.block, dict[object, Operation]()
        for op in [op for op in block.ops if op.results]:
            if (first := seen.setdefault(op_key(op), op)) is not op:
                Rewriter.replace_op(op, (), first.results)
        for op in reversed(list(block.ops)):
            if op.results and not any(result.uses for result in op.results):
                block.erase_op(op)

    def _add(self, op: Operation) -> SSAValue:
        Rewriter.insert_op(inherit(op, self._current), InsertPoint.before(self._current))
        return op.results[0]

    def _constant(self, number: Number, dtype: DType = DType.f32) -> SSAValue:
        return self._add(ConstantOp.get(number, dtype))

    def _apply(self, name: str, *operands: SSAValue) -> SSAValue:
        return self._add(ELEMENTWISE_OPS[name].get(*operands))

    # Indices

    def _expr_of(self, value: SSAValue) -> Expr | None:
        op = value.owner
        if tensor(value).dtype not in _INDEX_DTYPES:
            return None
        if isinstance(op, CastOp):
            return self._expr_of(op.input)
        number = number_of(value)
        found = (
            op.value.data
            if isinstance(op, IndexOp)
            else number is not None and as_expr(int(number))
        )
        return found if isinstance(found, Expr) and self._fits(found) else None

    def _fits(self, expr: Expr) -> bool:
        """Whether no step on the way to it can leave 32 bits."""
        if not expr.names <= {*self._chain.extents, *self._facts.symbols - self._facts.signed}:
            return False
        sizes = Expr({monomial: abs(factor) for monomial, factor in expr.terms.items()})
        is_plain = all(not atom.args or atom.kind == "div" for atom in expr.atoms)
        return is_plain and self._facts.holds(less(sizes.substitute(self._chain.extents), _LIMIT))

    def _on_indices(self, op: Operation) -> SSAValue | None:
        name, exprs = name_of(op), [self._expr_of(operand) for operand in op.operands]
        args, dtype = [each for each in exprs if each is not None], tensor(op.results[0]).dtype
        if not name or len(args) < len(exprs):
            return None
        if name in _RELATIONS or name == "ne":
            holds = self._holds(_RELATIONS.get(name, equal)(*args))
            return self._apply("bitwise_not", holds) if name == "ne" else holds
        if name in ("div", "fmod", "remainder"):
            if (args[1].constant or 0) <= 0 or not self._known.proves(at_most(0, args[0])):
                return None
            expr = args[0] // args[1] if name == "div" else args[0] % args[1]
        elif name in _ARITHMETIC and dtype in _INDEX_DTYPES:
            expr = _ARITHMETIC[name](*args)
        else:
            return None
        if not self._fits(expr) or name == "cast":
            return None
        index = self._add(IndexOp.of((), [Tensor(DType.i64)], value=self._known.compact(expr)))
        return index if dtype is DType.i64 else self._add(CastOp.get(index, dtype))

    def _holds(self, condition: Condition) -> SSAValue:
        if self._known.proves(condition) or self._known.refutes(condition):
            return self._constant(self._known.proves(condition), DType.i1)
        return self._add(HoldsOp.of((), [Tensor(DType.i1)], mask=(condition,)))

    def _inline_subscript(self, op: SubscriptOp) -> None:
        """One that is known to be in range needs no check, and its loads can be vectors."""
        expr = self._expr_of(op.value)
        if (
            expr is not None
            and self._known.simplify_mask([at_most(0, expr), less(expr, op.below.data)]) == ()
        ):
            for each in self._kernel.block.ops:
                map_exprs(each, lambda e: e.substitute({op.named.data: expr}))
            Rewriter.erase_op(op)

    # Choices between constants, as in `ones.tril() == 0`

    def _on_choices(self, op: Operation) -> SSAValue | None:
        name, numbers = name_of(op), [*map(number_of, op.operands)]
        dtype = tensor(op.results[0]).dtype
        if isinstance(op, WhereOp):
            if numbers[0] is not None:
                return op.if_true if numbers[0] else op.if_false
            if dtype is DType.i1 and None not in numbers[1:]:
                return self._choice(op.condition, *numbers[1:], dtype)
            return None
        if name in ("bitwise_and", "bitwise_or") and dtype is DType.i1 and numbers != [None] * 2:
            known = numbers[0] is None
            return op.operands[
                known if bool(numbers[known]) == (name == "bitwise_or") else not known
            ]
        if (
            name == "cast"
            and numbers[0] in (0, 1, -math.inf)
            and (dtype.is_float or numbers[0] != -math.inf)
        ):
            return (
                self._constant(numbers[0], dtype)
                if dtype.itemsize > 1 or dtype is DType.i1
                else None
            )
        choice = op.operands[0].owner if name in ("cast", "eq", "ne") else None
        if not isinstance(choice, WhereOp) or None in numbers[1:]:
            return None
        ends = [number_of(each) for each in choice.operands[1:]]
        if not all(end in (0, 1, -math.inf) for end in ends):
            return None
        if name == "cast":
            is_held = dtype in (DType.i1, DType.f32) or -math.inf not in ends
            return self._choice(choice.condition, *ends, dtype) if is_held else None
        truths = ((end == numbers[1]) == (name == "eq") for end in ends)
        return self._choice(choice.condition, *truths, dtype)

    def _choice(self, condition: SSAValue, *ends_and_dtype: object) -> SSAValue:
        *ends, dtype = ends_and_dtype
        assert isinstance(dtype, DType)
        a, b = (dtype.coerce(end) for end in ends)  # type: ignore[arg-type]
        if dtype is DType.i1 and a != b:
            return condition if a else self._apply("bitwise_not", condition)
        return self._add(WhereOp.get(condition, self._constant(a, dtype), self._constant(b, dtype)))

    # Scales

    def _on_scales(self, op: Operation) -> SSAValue | None:
        """Writes each as `x * c`, and takes it outside a mask and other products."""
        if tensor(op.results[0]).dtype is not DType.f32:
            return None
        name, numbers = name_of(op), [*map(number_of, op.operands)]
        parts = [_unscaled(operand) for operand in op.operands]
        if name in ("mul", "div") and _is_scale(numbers[1]):
            assert numbers[1]
            return self._scaled(
                parts[0][0], parts[0][1] * numbers[1] ** (1 if name == "mul" else -1)
            )
        if name == "mul" and _is_scale(numbers[0]):
            assert numbers[0]
            return self._scaled(parts[1][0], parts[1][1] * numbers[0])
        if name == "mul" and (scale := parts[0][1] * parts[1][1]) != 1:
            return self._scaled(self._apply("mul", parts[0][0], parts[1][0]), scale)
        if isinstance(op, WhereOp):
            for taken, other in ((1, 2), (2, 1)):
                if numbers[other] in (0, -math.inf) and parts[taken][1] != 1:
                    operands = [*op.operands]
                    operands[taken] = parts[taken][0]
                    return self._scaled(self._add(WhereOp.get(*operands)), parts[taken][1])
        if name == "add":  # of a mask that is 0 or minus infinity
            for x, mask in (op.operands, reversed(op.operands)):
                if isinstance(choice := mask.owner, WhereOp):
                    ends = [number_of(each) for each in choice.operands[1:]]
                    if {*ends} == {0, -math.inf}:
                        base, scale = _unscaled(x)
                        branches = (base if end == 0 else self._constant(-math.inf) for end in ends)
                        chosen = self._add(WhereOp.get(choice.condition, *branches))
                        return self._scaled(chosen, scale)
        return None

    def _scaled(self, value: SSAValue, scale: float) -> SSAValue:
        return value if scale == 1 else self._apply("mul", value, self._constant(scale))

    def _take_scale(self, op: SoftmaxOp) -> None:
        if self._is_moderate(op.scores):
            op.operands[0], scale = _unscaled(op.scores)
            op.scale = NumberAttr.of(scale)

    def _is_moderate(self, value: SSAValue) -> bool:
        """Not if it may hold a mask of huge numbers, as one that comes from memory may."""
        op = value.owner
        if not tensor(value).dtype.is_float or op in self._chain.inner or name_of(op) == "tanh":
            return True
        if (number := number_of(value)) is not None:
            return abs(number) <= _MODERATE or number == -math.inf
        is_computed = isinstance(op, Operation) and not isinstance(op, LoadOp)
        return is_computed and all(map(self._is_moderate, producer(value).operands))

    def _scale_the_sum(self, op: Operation) -> None:
        """Not for f16, in whose narrow range the unscaled weights may not fit."""
        rounding = producer(op.operands[0])
        base, scale = _unscaled(rounding.operands[0])
        if scale != 1 and tensor(op.operands[0]).dtype is DType.bf16 and op.next_op:
            rounding.operands[0], self._current = base, op.next_op
            scaled = self._scaled(op.results[0], scale)
            op.results[0].replace_uses_with_if(
                scaled, lambda use: use.operation is not scaled.owner
            )


def _is_scale(number: float | None) -> bool:
    return number is not None and 1 / _MODERATE <= number <= _MODERATE


def _unscaled(value: SSAValue) -> tuple[SSAValue, float]:
    op = value.owner
    if isinstance(op, Operation) and name_of(op) == "mul" and _is_scale(number_of(op.operands[1])):
        return op.operands[0], number_of(op.operands[1]) or 1
    return value, 1.0
