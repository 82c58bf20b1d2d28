"""Cuts the entry function into one function for each kernel.

    fusion.func @main(%x) {             fusion.func @main(%x) {
      %s = fusion.sum %x ...              %s = fusion.call @segment0 %x
      %y = fusion.div %x, %s       ->     %y = fusion.call @segment1 %x, %s
    }                                   }

Any single op has a kernel, and segmentation only merges, so it cannot fail. Equal segments, such as
those of a model's layers, share one function.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.locations import fused_location, place
from fuser.dialects.common.tensor import TensorType
from fuser.dialects.fusion.ops import GatherOp, GraphOp
from fuser.dialects.fusion.program import CallOp, FuncOp, ReturnOp, entry_of
from fuser.dialects.fusion.writes import ScatterOp
from fuser.dialects.sched.params import ParamsOp
from fuser.dialects.sched.schedule import ScheduleOp
from fuser.passes.graph.layouts import Layouts
from fuser.passes.graph.legalize import legalize
from fuser.passes.kernels.segment import Segment
from fuser.passes.segmentation.graph import MAX_OPS, MAX_TENSORS, RootedGraph, Verdict, is_call
from fuser.passes.segmentation.merging import Merger
from fuser.passes.segmentation.seeds import choose_roots, make_legal


@dataclass(frozen=True)
class SegmentPass(ModulePass):
    """Group ops into kernels, and outline each group. `survive-trials` takes a crash for a no."""

    name = "segment"
    survive_trials: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if is_scheduled_by_hand(op):
            raise PassFailedException("the graph has a schedule; run apply-hand-schedule instead")
        facts, entry = legalize(ctx, op), entry_of(op)
        graph = RootedGraph(entry, Layouts(entry, facts), facts, self.survive_trials)
        outliner = _Outliner(op, graph)
        moved: dict[SSAValue, SSAValue] = {}
        host: list[Operation] = []
        for roots in steps_of(graph):
            if isinstance(roots[0], GraphOp):
                host.append(outliner.call(graph.segment(roots), moved))
            else:
                host.append(roots[0].clone(moved))
        for old in reversed(graph.ops):
            entry.block.erase_op(old)
        entry.block.add_ops(host)


def is_scheduled_by_hand(module: ModuleOp) -> bool:
    return any(isinstance(op, ScheduleOp) for op in entry_of(module).block.ops)


def steps_of(graph: RootedGraph) -> list[list[Operation]]:
    """The roots of each kernel, and each op of the host, in the order in which they run."""
    choose_roots(graph)
    graph.note_readers()
    host = [op for op in graph.ops if not isinstance(op, GraphOp)]
    roots = [op for op in graph.ops if op in graph.roots]
    # Most fusions are one kernel, which one trial shows.
    if len(host) == 1 and roots and _are_connected(graph, roots) and not graph.objection(roots):
        return [roots, host]
    # The same goes for most of what lies between a model's calls. So merge without trials first,
    # and then start again only where that went too far.
    hoped_for = _unmerged(graph)
    if any(map(is_call, host[:-1])):
        hoped_for = Merger(graph, hoped_for, _hope).run()
    steps: list[list[Operation]] = []
    for step in hoped_for:
        if len(step) > 1 and graph.objection(step):
            steps += ([root] for root in sorted(step, key=graph.position.__getitem__))
        else:
            steps.append(step)
    if make_legal(graph, [step[0] for step in steps if len(step) == 1 and step[0] in graph.roots]):
        make_legal(graph, roots)  # the merged groups may read a new root, so they are void
        graph.note_readers()
        steps = _unmerged(graph)
    return Merger(graph, steps, graph.verdict).run()


def _unmerged(graph: RootedGraph) -> list[list[Operation]]:
    return [[op] for op in graph.ops if op in graph.roots or not isinstance(op, GraphOp)]


def _hope(roots: list[Operation]) -> Verdict:
    return Verdict("the kernel would be too large" if len(roots) > MAX_TENSORS else None)


def _are_connected(graph: RootedGraph, roots: list[Operation]) -> bool:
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


class _Outliner:
    """Gives equal segments one function."""

    def __init__(self, module: ModuleOp, graph: RootedGraph) -> None:
        self._module, self._structures = module, graph.structures
        taken = {each.properties.get("sym_name") for each in module.ops}
        self._names = (f"segment{n}" for n in count() if StringAttr(f"segment{n}") not in taken)
        self._with_settings = {
            op.kernel.root_reference.data for op in module.ops if isinstance(op, ParamsOp)
        }
        self._functions: dict[Hashable, tuple[str, list[int]]] = {}
        """By structure: the name, and which of the structure's inputs each argument is."""

    def call(self, segment: Segment, moved: dict[SSAValue, SSAValue]) -> CallOp:
        """`moved` gives the host's values for the graph's, and gains the segment's outputs."""
        name, (key, inputs) = next(self._names), self._structures.of(segment)
        # The error for a bad index names a line, so that has to be equal too.
        lines = frozenset(place(op) for op in segment.ops if isinstance(op, GatherOp | ScatterOp))
        key = name if name in self._with_settings else (key, lines)
        if key not in self._functions:
            self._functions[key] = name, [inputs.index(value) for value in segment.inputs]
            self._module.body.block.add_op(_outline(name, segment))
        callee, order = self._functions[key]
        operands = [moved.get(inputs[position], inputs[position]) for position in order]
        call = CallOp.of(operands, [stored for _, stored in segment.outputs], callee=callee)
        call.location = fused_location(segment.ops)
        for (value, _), result in zip(segment.outputs, call.results):
            moved[value], result.name_hint = result, value.name_hint
        return call


def _outline(name: str, segment: Segment) -> FuncOp:
    block = Block(arg_types=[TensorType(kind) for kind in segment.inputs.values()])
    inside: dict[SSAValue, SSAValue] = dict(zip(segment.inputs, block.args))
    for outer, inner in inside.items():
        inner.name_hint = outer.name_hint
    block.add_ops(op.clone(inside) for op in segment.ops)
    block.add_op(ReturnOp.of([inside[value] for value, _ in segment.outputs]))
    return FuncOp.get(name, block, (kind for _, kind in segment.outputs))
