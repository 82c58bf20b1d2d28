"""Writes one function for some library products and the segment that reads them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, total
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import TensorType, tensor
from fuser.dialects.fusion.ops import CastOp, ViewOp
from fuser.dialects.fusion.program import CallOp, FuncOp, ReturnOp
from fuser.passes.graph.graph_pass import erase_dead_ops
from fuser.passes.products.calls import LibraryProduct


@dataclass(frozen=True)
class Candidate:
    products: Sequence[LibraryProduct]
    reader: CallOp | None = None

    @property
    def ops(self) -> list[Operation]:
        return [*(product.op for product in self.products), *filter(None, [self.reader])]

    @property
    def flops(self) -> Expr:
        return total(product.flops for product in self.products)

    @property
    def operands(self) -> list[SSAValue]:
        """The host's values that the function takes."""
        own = {product.result for product in self.products}
        return list(dict.fromkeys(v for op in self.ops for v in op.operands if v not in own))

    @property
    def results(self) -> list[SSAValue]:
        """The host's values that it gives: the reader's, and each product that others need."""
        products = (product.result for product in self.products)
        stored = (v for v in products if any(use.operation is not self.reader for use in v.uses))
        return [*(self.reader.results if self.reader else ()), *stored]


def outline(candidate: Candidate, segment: FuncOp | None, is_exact: bool) -> FuncOp:
    """`segment` is the reader's callee. Unless `is_exact`, it takes a product in f32 if that is not
    stored, as it would take the result of any other op."""
    operands, results = candidate.operands, candidate.results
    block = Block(arg_types=[value.type for value in operands])
    inside: dict[SSAValue, SSAValue] = dict(zip(operands, block.args))
    for outer, inner in inside.items():
        inner.name_hint = outer.name_hint
    unrounded: dict[SSAValue, SSAValue] = {}
    for product in candidate.products:

        def add(op: Operation, call: Operation = product.op) -> SSAValue:
            block.add_op(inherit(op, call))
            return op.results[0]

        wide = product.write(add, inside)
        inside[product.result] = add(CastOp.get(wide, tensor(product.result).dtype))
        if not is_exact and product.result not in results:
            unrounded[inside[product.result]] = wide
    if candidate.reader and segment:
        inside |= zip(segment.block.args, [inside[value] for value in candidate.reader.args])
        _inline(segment, block, inside, unrounded)
        inside |= zip(candidate.reader.results, [inside[v] for v in segment.terminator.operands])
    block.add_op(ReturnOp.of([inside[value] for value in results]))
    func = FuncOp.get("product", block, map(tensor, results))
    erase_dead_ops(func)
    return func


def _inline(
    segment: FuncOp,
    block: Block,
    inside: dict[SSAValue, SSAValue],
    unrounded: dict[SSAValue, SSAValue],
) -> None:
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
