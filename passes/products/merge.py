"""Lets the products of one kernel share their accumulators, or a factor.

    %p = sched.contract %a, %b over [r = k]          %q = sched.contract %c, %d over [s = l]
    %q = sched.contract %c, %d over [s = l]    ->    %sum = sched.contract %a, %b, %q over [r = k]
    %sum = fusion.add %p, %q

Products that are added merge along K, which reorders an f32 sum and no more. Products with a
factor in common merge along N: they get one axis, and so one loop that loads that factor once.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, permutations

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.base import map_exprs
from fuser.dialects.common.expr import Expr, symbol
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import ELEMENTWISE_OPS, ConstantOp, PointwiseOp
from fuser.dialects.sched.body import ContractOp, LoadOp
from fuser.dialects.sched.kernel import KernelOp, kernels_of

_ADD = ELEMENTWISE_OPS["add"]


@dataclass(frozen=True)
class MergeProductsPass(ModulePass):
    """Merge products that are added along K, and those with a common factor along N."""

    name = "merge-products"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_of(op):
            if not kernel.is_scheduled:
                merge_products(kernel)


def merge_products(kernel: KernelOp) -> None:
    if len(kernel.ops_of(ContractOp)) > 1:
        while any(_merge_along_k(op) for op in kernel.ops_of(_ADD) if not _is_inner_sum(op)):
            pass
        for first, second in combinations(kernel.ops_of(ContractOp), 2):
            _merge_along_n(first, second)


def _is_inner_sum(op: Operation) -> bool:
    return isinstance(op, _ADD) and isinstance(op.result.get_user_of_unique_use(), _ADD)


def _sums_under(op: Operation) -> Iterator[Operation]:
    """`op`, and then the additions that serve only it."""
    yield op
    for operand in op.operands:
        if isinstance(operand.owner, Operation) and _is_inner_sum(operand.owner):
            yield from _sums_under(operand.owner)


def _merge_along_k(root: Operation) -> bool:
    sums = list(_sums_under(root))
    terms = [value for op in sums for value in op.operands if value.owner not in sums]
    for start, term in permutations(terms, 2):
        old = term.owner
        is_bare = isinstance(old, ContractOp) and not old.onto and term.has_one_use()
        if isinstance(old, ContractOp) and is_bare and _is_one_product(start):
            merged = ContractOp.of([*old.factors, start], [tensor(term)], **old.properties)
            new: list[Operation] = [inherit(merged, old)]
            for other in (each for each in terms if each not in (start, term)):
                new.append(inherit(_ADD.get(new[-1].results[0], other), root))
            Rewriter.replace_op(root, new)
            for op in (*sums[1:], old):
                Rewriter.erase_op(op)
            return True
    return False


def _is_one_product(value: SSAValue) -> bool:
    """Whether only this use needs `value`, which is a product or one that is scaled."""
    op = value.owner
    if not value.has_one_use() or not isinstance(op, ContractOp | PointwiseOp):
        return False
    varying = [operand for operand in op.operands if not _is_uniform(operand)]
    return isinstance(op, ContractOp) or (len(varying) == 1 and _is_one_product(varying[0]))


def _is_uniform(value: SSAValue) -> bool:
    op = value.owner
    if isinstance(op, PointwiseOp):
        return all(map(_is_uniform, op.operands))
    return isinstance(op, ConstantOp) or not isinstance(op, Operation)


def _merge_along_n(first: ContractOp, second: ContractOp) -> None:
    if first.onto or second.onto or first.length != second.length or first.axis == second.axis:
        return
    renamed = {second.axis: symbol(first.axis)}
    for own, other in permutations(second.factors):
        twins = (value for value in first.factors if _is_twin(value, own, renamed))
        if (
            isinstance(load := other.owner, LoadOp)
            and other.has_one_use()
            and (twin := next(twins, None))
        ):
            second.over, second.operands = (
                first.over,
                [twin if v is own else v for v in second.args],
            )
            for op in (second, load):
                op.detach()  # type: ignore[no-untyped-call]
                Rewriter.insert_op(op, InsertPoint.after(first))
            map_exprs(load, lambda expr: expr.substitute(renamed))
            return _erase_if_unused(own)


def _is_twin(value: SSAValue, other: SSAValue, renamed: Mapping[str, Expr]) -> bool:
    """Whether `other` becomes `value` if its axis is renamed."""
    op, theirs = value.owner, other.owner
    if value is other or not isinstance(op, Operation) or not isinstance(theirs, Operation):
        return value is other
    image = theirs.create(properties=dict(theirs.properties))
    map_exprs(image, lambda expr: expr.substitute(renamed))
    is_alike = (op.name, op.properties, value.type) == (image.name, image.properties, other.type)
    return is_alike and all(_is_twin(*pair, renamed) for pair in zip(op.operands, theirs.operands))


def _erase_if_unused(value: SSAValue) -> None:
    if isinstance(op := value.owner, Operation) and op.parent and not value.uses:
        operands = list(op.operands)
        Rewriter.erase_op(op)
        for operand in operands:
            _erase_if_unused(operand)
