"""Makes a graph that carries a schedule into one kernel with that schedule.

    %s = fusion.sum %x dims [1] : f32[m]          sched.kernel @segment0(...) over [i = m, r = n] {
    sched.space %x over [i, r]               ->     ...
    sched.loops [i: grid, r: thread]                sched.bound r to 100
                                                    sched.loops [i: grid, r: thread]

The axes stay as the schedule names them. They are neither coalesced nor refined.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException, VerifyException

from fuser.dialects.common.attributes import CountAttr, NameAttr
from fuser.dialects.common.expr import ZERO, symbol
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.accumulation import CombiningOp
from fuser.dialects.fusion.library import LibraryOp, UpdateOp
from fuser.dialects.fusion.ops import BoundaryOp, GraphOp, ReductionOp
from fuser.dialects.fusion.program import AllocOp, FuncOp, ReturnOp, entry_of
from fuser.dialects.fusion.rows import RowOp
from fuser.dialects.fusion.writes import ScatterOp
from fuser.dialects.sched.kernel import KernelOp, LaunchOp
from fuser.dialects.sched.schedule import Binding, LoopsOp, ScheduleOp, SpaceOp
from fuser.dialects.sched.tensor_cores import TilesOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import erase_dead_ops
from fuser.passes.graph.layouts import Layouts
from fuser.passes.graph.legalize import legalize
from fuser.passes.graph.unify_extents import Unifier
from fuser.passes.kernels.axes import order_by_stride, rename
from fuser.passes.kernels.body import BodyBuilder
from fuser.passes.kernels.build import mark_carried
from fuser.passes.kernels.form_kernels import index_bits_for
from fuser.passes.kernels.segment import Segment, Unfusable
from fuser.passes.kernels.space import Homes, Space
from fuser.passes.products.calls import as_any_product
from fuser.passes.scheduling.by_hand import HandSchedule
from fuser.passes.scheduling.hand_tiles import apply_tiles, write_out_products
from fuser.passes.segmentation.segment import SegmentPass, is_scheduled_by_hand

_KERNEL = "segment0"
_IN_A_GRAPH = GraphOp, ScheduleOp, LibraryOp, AllocOp, UpdateOp, ReturnOp


@dataclass(frozen=True)
class ApplyHandSchedulePass(ModulePass):
    """Make a graph with a `sched.space` one kernel, scheduled as it says. Takes `index-bits`."""

    name = "apply-hand-schedule"
    index_bits: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not is_scheduled_by_hand(op):
            return
        entry = entry_of(op)
        is_tiled = any(isinstance(each, TilesOp) for each in entry.block.ops)
        _check_ops(entry, is_tiled)
        facts = _equate_unrelated_sizes(legalize(ctx, op))
        if is_tiled:
            write_out_products(entry)
        space, *steps = (each for each in entry.block.ops if isinstance(each, ScheduleOp))
        assert isinstance(space, SpaceOp)
        segment = _whole(entry, facts)
        is_empty = tensor(space.value).is_empty
        if not is_empty and not segment.outputs and not all(map(_is_serial, steps)):
            raise PassFailedException("the outputs are inputs, so there is no kernel to schedule")
        if is_empty or not segment.outputs:  # No loop would run.
            for each in (space, *steps):
                entry.block.erase_op(each)
            erase_dead_ops(entry)
            SegmentPass().apply(ctx, op)
            return
        try:
            kernel = self._kernel(segment, space, steps, facts)
            op.body.block.add_op(kernel)
            kernel.verify()
        except Unfusable as error:
            _refuse(str(error))
        except VerifyException as error:
            reason = str(error).partition("\n")[0].removeprefix("Operation does not verify: ")
            raise PassFailedException(f"the schedule cannot run: {reason}") from None
        _launch(entry, segment)

    def _kernel(
        self, segment: Segment, given: SpaceOp, steps: list[ScheduleOp], facts: Facts
    ) -> KernelOp:
        space = _GivenSpace(given, segment, facts)
        known = facts.known.over(space.axes)
        body = BodyBuilder(segment, Homes(segment, space, known), known)
        axes = order_by_stride(space.axes, body.block, facts)
        mark_carried(axes, body.block)
        kernel = KernelOp.get(_KERNEL, rename(axes, body.block, facts), body.block)
        kernel.scheduler = NameAttr("user")

        renamed = dict(zip(axes, kernel.axes))
        names = {name: renamed.get(at.name or "") for name, at in zip(given.over.data, space.index)}
        if any(isinstance(step, TilesOp) for step in steps):
            tensors = *segment.inputs, *(value for value, _ in segment.outputs)
            apply_tiles(kernel, steps, names, dict(zip(tensors, kernel.block.args)), facts)
        else:
            HandSchedule(kernel, names, body.answers_for, facts).apply(steps)
        bits = index_bits_for(segment, facts, self.index_bits)
        overflows = self.index_bits is None and kernel.nest().wide_axes()
        kernel.index_bits = CountAttr(64 if overflows else bits)
        return kernel


class _GivenSpace(Space):
    def __init__(self, op: SpaceOp, segment: Segment, facts: Facts) -> None:
        reductions = [each for each in segment.ops if isinstance(each, ReductionOp)]
        self.reference = next((each for each in reductions if each.input is op.value), op.value)
        self.facts, type_ = facts, tensor(op.value)
        self.shape = type_.stored_shape if self.reference is op.value else type_.shape
        self.index = tuple(
            ZERO if size == 1 else symbol(f"axis.{dim}") for dim, size in enumerate(self.shape)
        )
        sizes = zip(self.index, self.shape)
        self.axes = {at.name: facts.known.simplify(size) for at, size in sizes if at.name}


def _refuse(reason: str) -> NoReturn:
    raise PassFailedException(
        f"a hand schedule needs the whole fusion to be one kernel, but {reason}; "
        "execute cuts such a fusion into segments and schedules them"
    ) from None


def _check_ops(entry: FuncOp, is_tiled: bool) -> None:
    steps = [op for op in entry.block.ops if isinstance(op, ScheduleOp)]
    if [op for op in steps if isinstance(op, SpaceOp)] != steps[:1]:
        raise PassFailedException("the schedule of a graph starts with its one sched.space")
    erase_dead_ops(entry)
    for op in entry.block.ops:
        if isinstance(op, BoundaryOp):
            _refuse("segment_set asks for a cut")
        if isinstance(op, ScatterOp):
            _refuse("a scatter needs its destination in memory first")
        if isinstance(op, RowOp | CombiningOp):
            _refuse(f"the scheduling calls cannot describe a {op.name}")
        if isinstance(op, LibraryOp) and op.operands and not (is_tiled and as_any_product(op)):
            unless = " unless two axes are bound to mma" if as_any_product(op) else ""
            _refuse(f"{op.function.data} is a call into torch{unless}")
        if not isinstance(op, _IN_A_GRAPH):
            _refuse(f"{op.name} runs on the host")


def _is_serial(step: ScheduleOp) -> bool:
    return isinstance(step, LoopsOp) and all(b is Binding.SERIAL for _, b in step.order.data)


def _equate_unrelated_sizes(facts: Facts) -> Facts:
    """Results that no op ties to the space can share its loops only while their sizes agree."""
    unifier = Unifier(facts.module)
    ops = list(unifier.func.block.ops)
    shape = next(tensor(op.value).shape for op in ops if isinstance(op, SpaceOp))
    names = {name for size in shape for name in size.names}
    spans = [op.input for op in ops if isinstance(op, ReductionOp)]
    for value in (*spans, *_computed_results(unifier.func)):
        for size, axis in zip(reversed(tensor(value).stored_shape), reversed(shape)):
            if size.name and size.name not in names and facts.estimate(size - axis) == 0:
                unifier.solve(size - axis)
    unifier.commit()
    unifier.tidy()
    return Facts(facts.module)


def _computed_results(entry: FuncOp) -> list[SSAValue]:
    readers = (op for op in entry.block.ops if not isinstance(op, GraphOp | ScheduleOp))
    values = (value for op in readers for value in op.operands)
    return list(dict.fromkeys(value for value in values if isinstance(value.owner, GraphOp)))


def _whole(entry: FuncOp, facts: Facts) -> Segment:
    ops = [op for op in entry.block.ops if isinstance(op, GraphOp)]
    inputs = (v for op in ops for v in op.operands if not isinstance(v.owner, GraphOp))
    storage = Layouts(entry, facts).storage
    outputs = [(value, storage(value)) for value in _computed_results(entry)]
    return Segment(ops, {value: storage(value) for value in inputs}, outputs)


def _launch(entry: FuncOp, segment: Segment) -> None:
    """Replaces the graph by a launch, which comes before the updates and the return."""
    old: list[Operation] = [op for op in entry.block.ops if isinstance(op, GraphOp | ScheduleOp)]
    allocs = [AllocOp.of((), [type_]) for _, type_ in segment.outputs]
    buffers: list[SSAValue] = [alloc.result for alloc in allocs]
    launch = LaunchOp.of([*segment.inputs, *buffers], callee=_KERNEL)
    ending = [op for op in entry.block.ops if isinstance(op, UpdateOp)]
    for update in ending:
        entry.block.detach_op(update)
    entry.block.insert_ops_before([*allocs, launch, *ending], entry.terminator)
    for (value, _), buffer in zip(segment.outputs, buffers):
        value.replace_all_uses_with(buffer)
    for op in reversed(old):
        entry.block.erase_op(op)
