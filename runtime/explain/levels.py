"""A plan's IR at each level. Plans keep only that of their kernels, so the passes run again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from io import StringIO
from itertools import takewhile

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.printer import Printer

from fuser.dialects import cuda
from fuser.dialects.common.batch import BatchEntry, entries_of
from fuser.dialects.common.expr import ZERO, Expr
from fuser.dialects.fusion.distributed import CollectiveOp
from fuser.dialects.fusion.library import LibraryOp, UpdateOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.program import AliasOp, CallOp, FuncOp, entry_of
from fuser.dialects.sched.kernel import KernelOp, LaunchOp, kernels_of
from fuser.lowering.lower_to_gpu import LowerToGpuPass
from fuser.passes.batching.batch_calls import BatchCallsPass, batch_calls
from fuser.passes.products.fuse import Choice, FuseProductsPass
from fuser.passes.scheduling.start_grid_scans import SUFFIXES
from fuser.passes.segmentation.reasons import Cut, cuts_of
from fuser.passes.segmentation.segment import SegmentPass
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.compile.compiler import Options, run_passes
from fuser.runtime.compile.plan import Alias, Launch, LibraryCall, Plan, Update

Work = Launch | LibraryCall | Alias | Update
"""The steps of a plan that stand for ops of the definition."""

_CALLS = CallOp, LaunchOp, cuda.LaunchOp


@dataclass(eq=False)
class Part:
    """An op of the segmented entry function, and the steps that it became."""

    op: Operation
    body: FuncOp | KernelOp | None
    steps: list[Work]
    choice: str | None = None
    """For a matrix product, why it is generated or why it is not."""
    flops: Expr = ZERO
    """Those of its matrix products."""

    @property
    def ops(self) -> list[Operation]:
        return list(self.body.block.ops) if self.body else [self.op]

    @property
    def own_steps(self) -> list[Work]:
        """Without the launches that start a scan or finish a reduction. A batch has several if it
        exceeds its kernel's table."""
        return self._like(self.steps[len(self.starting_steps)])

    @property
    def starting_steps(self) -> list[Work]:
        return list(takewhile(self._is_start, self.steps))

    def _is_start(self, step: Work) -> bool:
        if not (isinstance(step, Launch) and isinstance(self.op, _CALLS)):
            return False
        return step.kernel.name.removeprefix(self.op.callee.root_reference.data) in SUFFIXES

    @property
    def lacks_entries(self) -> bool:
        return sum(map(_entry_count, self.own_steps)) < len(entries_of(self.op))

    def entries_in(self, step: Work) -> tuple[BatchEntry, ...]:
        earlier = takewhile(lambda other: other is not step, self._like(step))
        start = sum(map(_entry_count, earlier))
        return entries_of(self.op)[start : start + _entry_count(step)]

    def _like(self, step: Work) -> list[Work]:
        if not isinstance(step, Launch):
            return [step]
        launches = (other for other in self.steps if isinstance(other, Launch))
        return [other for other in launches if other.kernel.name == step.kernel.name]


def _entry_count(step: Work) -> int:
    return len(step.rows) if isinstance(step, Launch) else 1


class Levels:
    def __init__(self, defined: ModuleOp, options: Options, plan: Plan) -> None:
        """`plan` was compiled from `defined`."""
        self.defined = self.segmented = defined
        with working_on_ir():
            module = defined.clone()
            self._unsegmented: ModuleOp | None = None
            self.by_position: list[Operation | None] = []
            """The ops of `segmented` as `cuts` numbers them, which is before any were moved."""
            as_segmented: list[Operation] = []
            self._options, self._last_passes = options, []
            choices: dict[Operation, Choice] = {}
            clones: dict[Operation, Operation] = {}
            for each in (passes := options.pipeline.passes(module)):
                if isinstance(each, LowerToGpuPass):
                    self._last_passes = passes[passes.index(each) :]
                    break
                if isinstance(each, SegmentPass):
                    self._unsegmented = module.clone()
                was_segmented = _has_calls(module)
                if isinstance(each, BatchCallsPass):
                    batches = batch_calls(module)
                    as_segmented = [batches.get(op, op) for op in as_segmented]
                elif isinstance(each, FuseProductsPass):
                    choices = each.decide(module)
                    as_segmented = [choices[op].op if op in choices else op for op in as_segmented]
                else:
                    run_passes(module, [each], options)
                if isinstance(each, SegmentPass):
                    as_segmented = list(entry_of(module).block.ops)
                if isinstance(each, BatchCallsPass) or (_has_calls(module) and not was_segmented):
                    self.segmented = module.clone()
                    clones = dict(zip(*(entry_of(m).block.ops for m in (module, self.segmented))))
                    self.by_position = [clones.get(op) for op in as_segmented]
        self._scheduled = module
        self.kernels = {kernel.sym_name.data: kernel for kernel in kernels_of(module)}
        self.parts = _parts(self.segmented, plan)
        chosen = {clones.get(choice.op): choice for choice in choices.values()}
        for part in self.parts:
            if choice := chosen.get(part.op):
                part.choice, part.flops = choice.reason, choice.flops
        self._parts = {id(step): part for part in self.parts for step in part.steps}

    def part_of(self, step: Work) -> Part:
        return self._parts[id(step)]

    @cached_property
    def lowered(self) -> ModuleOp:
        with working_on_ir():
            return run_passes(self._scheduled.clone(), self._last_passes, self._options)

    @cached_property
    def cuts(self) -> list[Cut] | None:
        """None if a hand schedule, or IR that came segmented, settled the kernels."""
        with working_on_ir():
            return None if self._unsegmented is None else cuts_of(self._unsegmented)


def _has_calls(module: ModuleOp) -> bool:
    return any(isinstance(op, _CALLS) for op in entry_of(module).block.ops)


def _parts(segmented: ModuleOp, plan: Plan) -> list[Part]:
    """Pairs the entry's ops with the plan's steps, which also include those added for the grid."""
    bodies = {op.sym_name.data: op for op in segmented.ops if isinstance(op, FuncOp | KernelOp)}
    op_types = (*_CALLS, LibraryOp, OpaqueOp, CollectiveOp, AliasOp, UpdateOp)
    ops = [op for op in entry_of(segmented).block.ops if isinstance(op, op_types)]
    callees: dict[Operation, str] = {
        op: op.callee.root_reference.data for op in ops if isinstance(op, _CALLS)
    }
    called, pending = set(callees.values()), iter(ops)
    starting = {name + suffix for name in called for suffix in SUFFIXES} - called
    parts: list[Part] = []
    starts: list[Work] = []
    for step in plan.steps:
        is_unfinished = bool(parts) and parts[-1].lacks_entries
        if isinstance(step, Launch) and step.kernel.name in starting:
            starts.append(step)
        elif isinstance(step, Launch) and (is_unfinished or step.kernel.name not in called):
            parts[-1].steps.append(step)
        elif isinstance(step, Work):
            op = next(pending)
            parts.append(Part(op, bodies.get(callees.get(op, "")), [*starts, step]))
            starts = []
    return parts


class _CountingPrinter(Printer):
    """Notes where in the text each op starts."""

    def __init__(self) -> None:
        self.text = StringIO()
        super().__init__(self.text)
        self.starts: dict[int, Operation] = {}

    def print_op(self, op: Operation) -> None:
        self.starts[self.text.tell()] = op
        super().print_op(op)


def printed(op: Operation) -> Iterator[tuple[str, Operation | None]]:
    """Each line of an op's text, with the op that starts on it."""
    with working_on_ir():
        printer = _CountingPrinter()
        printer.print_op(op)
    position = 0
    for line in printer.text.getvalue().split("\n"):
        yield line, printer.starts.get(position + len(line) - len(line.lstrip()))
        position += len(line) + 1
