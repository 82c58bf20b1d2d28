"""Stores the factors of a chain densely, unless TMA can cut tiles from them as they are."""

from __future__ import annotations

from dataclasses import replace

from xdsl.ir import SSAValue

from fuser.dialects.common.expr import ZERO, Expr, at_most, symbol
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import ALIGNMENT, Passing, tensor
from fuser.dialects.fusion.attention import TensorCoreOp
from fuser.dialects.fusion.ops import CopyOp, GraphOp, ViewOp
from fuser.dialects.fusion.program import FuncOp
from fuser.dialects.ptx import MAX_MAP_RANK
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.index_maps import normal_index, operand_index
from fuser.passes.graph.layouts import Layouts


def views_of(factor: SSAValue) -> tuple[list[ViewOp], SSAValue]:
    """The views that a kernel looks through, and the value that it then finds in memory."""
    views: list[ViewOp] = []
    while isinstance(op := factor.owner, ViewOp) and op.type.strides is None:
        if not all(isinstance(use.operation, GraphOp) for use in factor.uses):
            break
        views.append(op)
        factor = op.input
    return views, factor


def lay_out_factors(func: FuncOp, facts: Facts) -> None:
    products = [op for op in func.block.ops if isinstance(op, TensorCoreOp)]
    layouts = Layouts(func, facts) if products else None
    copies: dict[SSAValue, SSAValue] = {}
    for op in products:
        for position, factor in enumerate(op.operands):
            assert layouts is not None
            if factor in op.factors and not _has_tiles(factor, layouts, facts):
                if factor not in copies:
                    copies[factor] = _dense_copy(factor, op)
                op.operands[position] = copies[factor]


def _has_tiles(factor: SSAValue, layouts: Layouts, facts: Facts) -> bool:
    type_, (views, source) = tensor(factor), views_of(factor)
    names = [f"index.{dim}" for dim in range(type_.rank)]
    known = facts.known.over(dict(zip(names, type_.shape)))
    index = normal_index(map(symbol, names), type_, known)
    for view in views:
        index = normal_index(operand_index(view, index, known), view.source, known)
    memory = layouts.storage(source)
    if memory.passing is not Passing.MEMORY:
        return False
    strides: dict[Expr, Expr] = {}
    for monomial, coefficient in known.simplify(memory.address(index)).terms.items():
        place = Expr({tuple(atom for atom in monomial if atom.names & set(names)): 1})
        strides[place] = strides.get(place, ZERO) + Expr({monomial: coefficient}).split(place)[0]
    offset = strides.pop(ZERO + 1, ZERO)
    sides = [strides.pop(symbol(name), ZERO) for name in names[-2:]]
    if len(strides) > MAX_MAP_RANK - 2 or not all(_is_digit(each, names[:-2]) for each in strides):
        return False
    inner = next((side for side in reversed(sides) if known.same(side, ZERO + 1)), None)
    if inner is None:
        return False
    sides.remove(inner)
    pitches, vector = [*sides, *strides.values()], ALIGNMENT // type_.dtype.itemsize
    is_aligned = all(facts.divides(vector, each) for each in (offset, *pitches))
    return is_aligned and all(facts.holds(at_most(1, each)) for each in pitches)


def _is_digit(place: Expr, names: list[str]) -> bool:
    """Whether it becomes an axis by itself, once the kernel's axes are split at its divisors."""
    atom = place.atom
    if atom and atom.kind in ("div", "mod"):
        return _is_digit(atom.args[0], names)
    return place.name in names


def _dense_copy(factor: SSAValue, user: GraphOp) -> SSAValue:
    type_ = replace(tensor(factor).logical(), expanded=frozenset())
    vector = ALIGNMENT // type_.dtype.itemsize
    padded = replace(type_, shape=(*type_.shape[:-1], type_.shape[-1].ceil_div(vector) * vector))
    copy = CopyOp.of([factor], [replace(type_, strides=padded.dense_strides(range(type_.rank)))])
    assert user.parent is not None
    user.parent.insert_op_before(inherit(copy, user), user)
    return copy.result
