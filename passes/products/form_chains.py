"""Finds attention among the library calls of a definition, and writes it as a chain.

    %s = fusion.library matmul %q, %kt              %s = fusion.scores %q, %k
    %x = ... pointwise ops on %s                    %x = ... the same ops
    %e = exp(%x - max %x)                   ->      %o, %top, %total = fusion.attend %x, %v
    %o = fusion.library matmul (%e / sum %e), %v

`sdpfa_fwd` with a bias or a mask, for which the library stores the scores, becomes one too. Under
`torch.compile` the backend has done this already, since it must rewrite the gradient with it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, at_most, product, symbol
from fuser.dialects.common.integers import round_up
from fuser.dialects.common.tensor import Shape, tensor
from fuser.dialects.fusion.attention import CHAIN_DTYPES, AttendOp, ScoresOp
from fuser.dialects.fusion.library import KEYWORDS, LibraryOp
from fuser.dialects.fusion.ops import (
    CastOp,
    CopyOp,
    IdentityOp,
    MaxOp,
    PointwiseOp,
    ReductionOp,
    SumOp,
    ViewOp,
)
from fuser.dialects.fusion.program import FuncOp
from fuser.dialects.fusion.values import Body, Value, where
from fuser.dialects.sched.chains import name_of
from fuser.dialects.sched.tensor_cores import PANEL
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.index_maps import normal_index, operand_index
from fuser.passes.chains import worth
from fuser.passes.graph.graph_pass import GraphPass
from fuser.passes.products.modes import TakesMode

_GROWTH = 8


@dataclass(frozen=True)
class FormChainsPass(TakesMode, GraphPass):
    """Write attention as a chain. `matmul` is auto, library or generated."""

    name = "form-chains"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        if self.matmul == "library":
            return
        for op in [op for op in func.block.ops if isinstance(op, LibraryOp)]:
            if op.function.data == "matmul":
                self._of_matmul(op, facts)
            elif op.function.data == "sdpfa_fwd":
                self._of_call(op, facts)

    def _suits(
        self, shape: Shape, factors: list[SSAValue], sizes: list[Expr], facts: Facts
    ) -> bool:
        """`shape` is that of the scores."""
        types = [tensor(each) for each in factors]
        is_narrow = all(t.dtype is types[0].dtype and t.dtype in CHAIN_DTYPES for t in types)
        if not is_narrow or any(t.is_empty or t.rank < 2 for t in types) or 1 in shape[-2:]:
            return False
        *inner, columns = map(facts.estimate, sizes)
        if len(shape) > worth.MAX_RANK or worth.objection(inner, columns, facts.device):
            return False
        for size in sizes:  # other head sizes may not fit
            facts.guard(at_most(size, round_up(facts.estimate(size), PANEL)))
        rows, length, batch = map(facts.estimate, (*shape[-2:], product(shape[:-2])))
        if self.matmul == "generated" or worth.is_worth_it(batch, rows, length, facts.device):
            return True
        # Much larger scores deserve another look.
        facts.guard(at_most(product(shape), _GROWTH * batch * rows * length))
        return False

    def _of_matmul(self, last: LibraryOp, facts: Facts) -> None:
        weights, values = last.args
        if not (found := _softmax_under(weights, facts)):
            return
        scores, shape = found, tensor(weights).shape
        first = [
            op
            for op in dict.fromkeys(_products_under(scores))
            if tensor(op.results[0]).shape == shape
        ]
        if len(first) != 1 or tensor(last.results[0]).shape[:-1] != shape[:-1]:
            return
        (queries, keys), sizes = (
            first[0].args,
            [tensor(first[0].args[0]).shape[-1], tensor(values).shape[-1]],
        )
        if not _serves_only(first[0], last) or not self._suits(
            shape, [queries, keys, values], sizes, facts
        ):
            return
        body = _body_for(first[0])
        q, k = (_in_batches(body, each, shape) for each in (queries, keys))
        wide = body.add(ScoresOp.get(q.ssa, k.permute(_transposition(k.rank)).ssa))
        for use in list(first[0].results[0].uses):
            if isinstance(cast := use.operation, CastOp) and cast.type.dtype is DType.f32:
                cast.result.replace_all_uses_with(wide.ssa)
        _replace(first[0], body, [wide.held_as(q.dtype)])
        body = _body_for(last)
        scores = _softmax_under(weights, facts) or scores  # it may have been such a cast
        x = Value(body, scores, tensor(scores).dtype).held_as(DType.f32)
        attended = body.add(
            AttendOp.get(x, _in_batches(body, values, shape).ssa, None, is_safe=False)
        )
        _replace(last, body, [_laid_out(attended, last.results[0])])

    def _of_call(self, op: LibraryOp, facts: Facts) -> None:
        options, (queries, keys, values, *rest) = op.constants, op.args
        named = dict(zip(options.get(KEYWORDS, ()), rest))
        if not named or not named.keys() <= {"bias", "mask"} or options.get("dropout_p"):
            return
        shape, size = (*tensor(queries).shape[:-1], tensor(keys).shape[-2]), tensor(keys).shape[-1]
        if not self._suits(shape, [queries, keys, values], [size, tensor(values).shape[-1]], facts):
            return
        body = _body_for(op)
        scale = options.get("scale")
        x = body.add(ScoresOp.get(queries, keys)) * (
            body.value(size, DType.f32).rsqrt() if scale is None else scale
        )
        if options.get("is_causal"):
            x = where(x.positions(x.rank - 1) <= x.positions(x.rank - 2), x, -math.inf)
        if bias := named.get("bias"):
            x += Value(body, bias, tensor(bias).dtype)
        if mask := named.get("mask"):
            x = where(Value(body, mask, DType.i1), x, -math.inf)
        attended = body.add(attend := AttendOp.get(x.ssa, values, None, is_safe=True))
        top, total = (Value(body, each, DType.f32) for each in (attend.top, attend.total))
        states = (body.value(0, DType.u64).expand(tensor(each).shape) for each in op.results[2:])
        results = attended, top + total.log(), *states
        _replace(op, body, [*map(_laid_out, results, op.results)])


def _body_for(op: Operation) -> Body:
    body = Body()
    body.location = op.location
    return body


def _replace(op: Operation, body: Body, results: list[SSAValue]) -> None:
    Rewriter.inline_block(body.block, InsertPoint.before(op))
    Rewriter.replace_op(op, (), results)


def _laid_out(value: Value, old: SSAValue) -> SSAValue:
    """As the library's result was, since the caller may get it."""
    type_ = tensor(old)
    return value.body.add(
        CopyOp.of([value.ssa], [replace(type_, strides=type_.layout or None)])
    ).ssa


def _in_batches(body: Body, factor: SSAValue, shape: Shape) -> Value:
    type_ = tensor(factor)
    return Value(body, factor, type_.dtype).expand((*shape[:-2], *type_.shape[-2:]))


def _transposition(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _past_casts(value: SSAValue) -> SSAValue:
    while isinstance(op := value.owner, CastOp) and tensor(op.input).dtype.widened is DType.f32:
        value = op.input
    return value


def _operands(value: SSAValue, name: str) -> list[SSAValue]:
    op = _past_casts(value).owner
    return list(op.operands) if isinstance(op, Operation) and name_of(op) == name else []


def _softmax_under(weights: SSAValue, facts: Facts) -> SSAValue | None:
    """The operand, if `weights` are a softmax along the last dimension."""
    product_, quotient = _operands(weights, "mul"), _operands(weights, "div")
    for terms, total in (product_, product_[::-1]) if product_ else [quotient] if quotient else ():
        exponent = _operands(terms, "exp")
        summed = _reduced(total, SumOp, facts, is_inverted=bool(product_))
        if exponent and summed is _past_casts(terms) and (shift := _operands(exponent[0], "sub")):
            return shift[0] if _reduced(shift[1], MaxOp, facts) is _past_casts(shift[0]) else None
    return None


def _reduced(
    value: SSAValue, kind: type[ReductionOp], facts: Facts, is_inverted: bool = False
) -> SSAValue | None:
    """The tensor that `value` spreads a reduction of along each of its own rows."""
    type_ = tensor(value)
    names = [f"index.{dim}" for dim in range(type_.rank)]
    known = facts.known.over(dict(zip(names, type_.shape)))
    index = whole = tuple(map(symbol, names))
    while True:
        op = _past_casts(value).owner
        if isinstance(op, ViewOp):
            value, index = op.input, operand_index(op, normal_index(index, op.type, known), known)
        elif is_inverted and isinstance(op, Operation) and name_of(op) == "reciprocal":
            value, is_inverted = op.operands[0], False
        else:
            break
    if is_inverted or not isinstance(op, kind) or op.dims.data != (type_.rank - 1,):
        return None
    is_own = (
        op.source.shape == type_.shape
        and len({normal_index(i, op.type, known) for i in (index, whole[:-1])}) == 1
    )
    return _past_casts(op.input) if is_own else None


def _is_inlined(op: object) -> bool:
    return isinstance(op, PointwiseOp) and not isinstance(op, IdentityOp)


def _products_under(scores: SSAValue) -> Iterator[LibraryOp]:
    pending, seen = [scores], {scores}
    while pending:
        op = pending.pop().owner
        if isinstance(op, LibraryOp) and op.function.data == "matmul":
            yield op
        elif isinstance(op, Operation) and _is_inlined(op):
            pending += (each for each in op.operands if each not in seen)
            seen.update(op.operands)


def _serves_only(first: Operation, last: Operation) -> bool:
    """Whether all that follows from `first` ends in the weights of `last`."""
    pending, seen = [first], {first}
    while pending:
        for use in (use for result in pending.pop().results for use in result.uses):
            user = use.operation
            if user is last and use.index == 0:
                continue
            if not (_is_inlined(user) or isinstance(user, ViewOp | MaxOp | SumOp)):
                return False
            if user not in seen:
                seen.add(user)
                pending.append(user)
    return sum(isinstance(op, ReductionOp) for op in seen) == 2
