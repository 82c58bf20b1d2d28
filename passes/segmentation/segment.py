"""Cuts the entry function into one function for each kernel.

    fusion.func @main(%x) {             fusion.func @main(%x) {
      %s = fusion.sum %x ...              %s = fusion.call @segment0 %x
      %y = fusion.div %x, %s       ->     %y = fusion.call @segment1 %x, %s
    }                                   }

Any single op has a kernel, and segmentation only merges, so it cannot fail.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.tensor import TensorType
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.ops import GraphOp
from fuser.dialects.fusion.program import CallOp, FuncOp, ReturnOp, entry_of
from fuser.dialects.sched.schedule import ScheduleOp
from fuser.passes.graph.layouts import Layouts
from fuser.passes.graph.legalize import legalize
from fuser.passes.kernels.segment import Segment
from fuser.passes.segmentation.graph import MAX_OPS, Graph
from fuser.passes.segmentation.merging import Merger
from fuser.passes.segmentation.seeds import choose_roots, make_legal


@dataclass(frozen=True)
class SegmentPass(ModulePass):
    """Group ops into kernels, and outline each group as a function."""

    name = "segment"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if is_scheduled_by_hand(op):
            raise PassFailedException("the graph has a schedule; run apply-hand-schedule instead")
        facts, entry = legalize(ctx, op), entry_of(op)
        graph = Graph(entry, Layouts(entry, facts), facts)
        taken = {each.properties.get("sym_name") for each in op.ops}
        names = (f"segment{n}" for n in count() if StringAttr(f"segment{n}") not in taken)

        host: list[Operation] = []
        moved: dict[SSAValue, SSAValue] = {}
        for roots in sorted(groups_of(graph), key=lambda roots: isinstance(roots[0], UpdateOp)):
            if isinstance(roots[0], GraphOp):
                segment, name = graph.segment(roots), next(names)
                op.body.block.add_op(_outline(name, segment))
                operands = [moved.get(value, value) for value in segment.inputs]
                call = CallOp.of(operands, [kind for _, kind in segment.outputs], callee=name)
                for (value, _), result in zip(segment.outputs, call.results):
                    moved[value], result.name_hint = result, value.name_hint
                host.append(call)
            elif roots[0] is not entry.terminator:
                host.append(roots[0].clone(moved))
        host.append(entry.terminator.clone(moved))
        for old in reversed(graph.ops):
            entry.block.erase_op(old)
        entry.block.add_ops(host)


def is_scheduled_by_hand(module: ModuleOp) -> bool:
    return any(isinstance(op, ScheduleOp) for op in entry_of(module).block.ops)


def groups_of(graph: Graph) -> list[list[Operation]]:
    choose_roots(graph)
    host = [op for op in graph.ops if not isinstance(op, GraphOp)]
    roots = [op for op in graph.ops if op in graph.roots]
    # Most fusions are one kernel, which one trial shows.
    graph.note_readers()
    if len(host) == 1 and roots and _are_connected(graph, roots) and not graph.objection(roots):
        return [roots, host]
    make_legal(graph)
    graph.note_readers()
    return [group.roots for group in Merger(graph).run()]


def _are_connected(graph: Graph, roots: list[Operation]) -> bool:
    """Whether the roots hang together, so that each merge among them would save bytes."""
    reached: set[Operation] = {roots[0]}
    pending = [roots[0]]
    while pending and len(reached) <= MAX_OPS:
        root = pending.pop()
        values = (*graph.inputs(graph.body([root])), *root.results)
        linked = {op for value in values for op in (value.owner, *graph.readers(value))}
        found = graph.roots.intersection(linked) - reached
        reached |= found
        pending += found
    return len(reached) == len(roots)


def _outline(name: str, segment: Segment) -> FuncOp:
    block = Block(arg_types=[TensorType(kind) for kind in segment.inputs.values()])
    inside: dict[SSAValue, SSAValue] = dict(zip(segment.inputs, block.args))
    for outer, inner in inside.items():
        inner.name_hint = outer.name_hint
    block.add_ops(op.clone(inside) for op in segment.ops)
    block.add_op(ReturnOp.of([inside[value] for value, _ in segment.outputs]))
    return FuncOp.get(name, block, (kind for _, kind in segment.outputs))
