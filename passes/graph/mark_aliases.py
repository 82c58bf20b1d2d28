"""An output that is only a view of something in memory launches nothing.

    %t = fusion.permute %x dims [1, 0] : f32[n, m]
    ->
    %t = fusion.alias %x : f32[n, m] strides [1, n]

The same goes for the operands of the host's other ops. Kernels keep reading through the views.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from fuser.dialects.common.base import retype
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.ops import BoundaryOp, GraphOp, ViewOp
from fuser.dialects.fusion.program import AliasOp, FuncOp, ReturnOp, entry_of
from fuser.dialects.fusion.writes import ScatterOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.index_maps import view_layout
from fuser.passes.graph.graph_pass import GraphPass
from fuser.passes.graph.layouts import Layouts, is_in_memory, satisfies
from fuser.passes.graph.written_memory import separate_written_memory


@dataclass(frozen=True)
class MarkAliasesPass(GraphPass):
    """Make outputs that are views of inputs, or of other outputs, on the host."""

    name = "mark-aliases"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        if func is not entry_of(facts.module):
            return  # a segment writes its results where its caller says
        separate_written_memory(func, facts)
        layouts = Layouts(func, facts)
        declared = dict(zip(func.terminator.operands, func.outputs.data))
        # A result with declared strides may yet be copied, so it is no base.
        bases = {value for value, type_ in declared.items() if type_.strides is None}
        bases |= {
            op.result for op in func.block.ops if isinstance(op, BoundaryOp | ScatterOp)
        } - declared.keys()
        for user in [op for op in func.block.ops if not isinstance(op, GraphOp | AliasOp)]:
            for position, value in enumerate(user.operands):
                base, views = _view_chain(value, bases)
                if not views or not (is_in_memory(base) or base in bases):
                    continue
                type_ = _layout_after(views, layouts.storage(base), facts)
                if type_ is None or (
                    isinstance(user, ReturnOp)
                    and not satisfies(type_, func.outputs.data[position], facts)
                ):
                    continue
                alias = inherit(AliasOp.of([base], [type_]), views[-1])
                func.block.insert_op_before(alias, user)
                user.operands[position] = alias.result
                if not is_in_memory(base):
                    bases.add(retype(base, layouts.storage(base)))


def _view_chain(value: SSAValue, bases: set[SSAValue]) -> tuple[SSAValue, list[ViewOp]]:
    """The earliest value in memory that `value` is a view of, and the views from there on."""
    views: list[ViewOp] = []
    found: tuple[SSAValue, int] = value, 0
    while isinstance(value.owner, ViewOp):
        views.append(value.owner)
        value = value.owner.input
        if value in bases or is_in_memory(value):
            found = value, len(views)
    return found[0], views[: found[1]][::-1]


def _layout_after(views: list[ViewOp], type_: Tensor | None, facts: Facts) -> Tensor | None:
    for view in views:
        type_ = type_ and view_layout(view, type_, facts.known)
    return type_
