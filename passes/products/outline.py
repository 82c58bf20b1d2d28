"""Writes one function for some library products and the segments around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, total
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import Tensor, TensorType, tensor
from fuser.dialects.fusion.ops import CastOp, ViewOp
from fuser.dialects.fusion.program import AliasOp, CallOp, FuncOp, ReturnOp
from fuser.dialects.fusion.values import Body
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import erase_dead_ops
from fuser.passes.graph.unpin import unpinned
from fuser.passes.kernels.segment import Unfusable
from fuser.passes.products.calls import LibraryProduct


@dataclass(frozen=True)
class Candidate:
    products: Sequence[LibraryProduct]
    reader: CallOp | None = None
    writers: Sequence[CallOp] = ()
    """Calls whose one result serves only as a factor of the products, through aliases."""

    @property
    def calls(self) -> list[CallOp]:
        return [*self.writers, *filter(None, [self.reader])]

    @property
    def ops(self) -> list[Operation]:
        before = [op for writer in self.writers for op in (writer, *_alias_ops(writer))]
        return [*before, *(product.op for product in self.products), *filter(None, [self.reader])]

    @property
    def inner(self) -> list[SSAValue]:
        """The values that its ops pass to each other."""
        return [value for op in self.ops if op is not self.reader for value in op.results]

    @property
    def flops(self) -> Expr:
        return total(product.flops for product in self.products)

    @property
    def operands(self) -> list[SSAValue]:
        """The host's values that the function takes."""
        own = set(self.inner)
        return list(dict.fromkeys(v for op in self.ops for v in op.operands if v not in own))

    @property
    def results(self) -> list[SSAValue]:
        """The host's values that it gives: the reader's, and each product that others need."""
        products = (product.result for product in self.products)
        stored = (v for v in products if any(use.operation is not self.reader for use in v.uses))
        return [*(self.reader.results if self.reader else ()), *stored]


def aliases_of(value: SSAValue) -> Iterator[SSAValue]:
    """`value` first."""
    yield value
    for use in value.uses:
        if isinstance(use.operation, AliasOp):
            yield from aliases_of(use.operation.result)


def _alias_ops(call: CallOp) -> list[AliasOp]:
    owners = (value.owner for value in aliases_of(call.results[0]))
    return [op for op in owners if isinstance(op, AliasOp)]


def outline(
    candidate: Candidate,
    callee_of: Callable[[CallOp], FuncOp],
    facts: Facts,
    is_exact: bool,
    repacked: Mapping[SSAValue, Tensor],
) -> FuncOp:
    """Unless `is_exact`, the reader takes a product in f32 if that is not stored, as it would take
    the result of any other op. `repacked` has the types of the operands that will be copies.
    Raises `Unfusable`."""
    operands, results = candidate.operands, candidate.results
    block = Block(arg_types=[TensorType(repacked.get(value, tensor(value))) for value in operands])
    inside: dict[SSAValue, SSAValue] = dict(zip(operands, block.args))
    for outer, inner in inside.items():
        inner.name_hint = outer.name_hint
    unrounded: dict[SSAValue, SSAValue] = {}
    for writer in candidate.writers:
        _inline(writer, callee_of(writer), block, inside, {})
        for alias in (op.results[0] for op in _alias_ops(writer)):
            view = unpinned(alias, body := Body(), facts).ssa
            if view is alias:
                raise Unfusable("the product reads its factor with gaps")
            block.add_ops(op.clone(inside) for op in body.block.ops)
            inside[alias] = inside[view]
            body.block.erase(safe_erase=False)
    for product in candidate.products:

        def add(op: Operation, call: Operation = product.op) -> SSAValue:
            block.add_op(inherit(op, call))
            return op.results[0]

        wide = product.write(add, inside)
        inside[product.result] = add(CastOp.get(wide, tensor(product.result).dtype))
        if not is_exact and product.result not in results:
            unrounded[inside[product.result]] = wide
    if candidate.reader:
        _inline(candidate.reader, callee_of(candidate.reader), block, inside, unrounded)
    block.add_op(ReturnOp.of([inside[value] for value in results]))
    func = FuncOp.get("product", block, map(tensor, results))
    erase_dead_ops(func)
    return func


def _inline(
    call: CallOp,
    segment: FuncOp,
    block: Block,
    inside: dict[SSAValue, SSAValue],
    unrounded: dict[SSAValue, SSAValue],
) -> None:
    inside |= zip(segment.block.args, [inside[value] for value in call.args])
    for old in list(segment.block.ops)[:-1]:
        block.add_op(op := old.clone(inside))
        if not op.operands or (wide := unrounded.get(op.operands[0])) is None:
            continue
        if isinstance(op, CastOp) and op.type.dtype is DType.f32:
            inside[old.results[0]] = wide
        elif isinstance(op, ViewOp):
            types = [TensorType(op.type.logical(DType.f32))]
            twin = op.create(operands=[wide], result_types=types, properties=dict(op.properties))
            block.add_op(inherit(twin, op))
            unrounded[op.result] = twin.result
    inside |= zip(call.results, [inside[value] for value in segment.terminator.operands])
