"""nvFuser's questions to its schedulers, answered by the segmenter and the heuristics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.fusion.library import LibraryOp
from fuser.dialects.fusion.ops import CatOp, PadOp, SliceOp
from fuser.dialects.fusion.program import entry_of
from fuser.dialects.text import make_context
from fuser.frontend.tuning.params import (
    HeuristicParams,
    PointwiseParams,
    ReductionParams,
    SchedulerType,
    TransposeParams,
    propose,
)
from fuser.passes.graph.layouts import Layouts
from fuser.passes.graph.legalize import legalize
from fuser.passes.heuristics.edits import decide
from fuser.passes.heuristics.problem import Problem
from fuser.passes.pipeline import graph_passes
from fuser.passes.segmentation.graph import RootedGraph
from fuser.passes.segmentation.seeds import choose_roots
from fuser.passes.segmentation.segment import SegmentPass
from fuser.runtime.autotune.draft import Draft
from fuser.runtime.common.devices import SIMULATOR, choose_device
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.common.signature import is_abstract
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile.compiler import run_passes
from fuser.runtime.program import Program

_NEEDS = {
    SchedulerType.no_op: "no work",
    SchedulerType.expr_eval: "only views or calls into torch",
    SchedulerType.pointwise: "a kernel without reductions",
    SchedulerType.transpose: "a kernel without reductions that reads or writes across rows",
    SchedulerType.resize: "a kernel without reductions that pads, slices or concatenates",
    SchedulerType.reduction: "reductions whose results do not go back along the reduced axes",
    SchedulerType.inner_persistent: "reductions along the innermost axis that go back along it",
    SchedulerType.outer_persistent: "reductions across the innermost axis that go back along it",
    SchedulerType.inner_outer_persistent: "reductions both along and across the innermost axis",
}
_PARAMS: dict[SchedulerType, type[HeuristicParams]] = {
    SchedulerType.no_op: HeuristicParams,
    SchedulerType.expr_eval: HeuristicParams,
    SchedulerType.pointwise: PointwiseParams,
    SchedulerType.resize: PointwiseParams,
    SchedulerType.transpose: TransposeParams,
}


def checked_scheduler(scheduler_type: object) -> SchedulerType:
    if not isinstance(scheduler_type, SchedulerType):
        raise TypeError(f"expected a SchedulerType, got {scheduler_type!r}")
    return scheduler_type


class Survey:
    """The kernels that a program comes to for some inputs, and the schedulers that take them."""

    def __init__(self, program: Program, inputs: Sequence[Input]) -> None:
        self.program, self._inputs = program, inputs
        if self.program.is_sharded_for(self._inputs):
            raise RuntimeError("the schedulers take no sharded fusion")
        self.draft = Draft(self._specialized(), replace(self.program.options, matmul="library"))
        host = entry_of(self.draft.module).block.ops
        calls = (op.function.data for op in host if isinstance(op, LibraryOp))
        # Reading the state of the random generator does not count as a call into torch.
        self._calls = [name for name in calls if name != "philox_state"]

    def params(self, scheduler_type: SchedulerType) -> HeuristicParams:
        """What that scheduler would choose. Raises `RuntimeError` if it declines."""
        if reason := self.objection(scheduler_type):
            raise RuntimeError(reason)
        params_class = _PARAMS.get(scheduler_type, ReductionParams)
        return propose(params_class, scheduler_type, self.draft, self.program.key)

    def objection(self, scheduler_type: SchedulerType) -> str | None:
        if checked_scheduler(scheduler_type) in self.schedulers:
            return None
        if scheduler_type is SchedulerType.matmul:
            reason = "the option matmul of FusionDefinition says which products are generated"
        elif scheduler_type is SchedulerType.none:
            reason = "it stands for no scheduler"
        elif self.schedulers:
            needs, has = _NEEDS[scheduler_type], _NEEDS[self.schedulers[0]]
            reason = f"it needs {needs}, and this has {has}"
        elif self._calls:
            reason = f"{self._calls[0]} is a call into torch, which no kernel can share"
        else:
            reason = f"it takes {len(self.draft.problems)} kernels, since {self._why_cut()}"
        return f"the {scheduler_type.name} scheduler declines the fusion: {reason}"

    @cached_property
    def schedulers(self) -> list[SchedulerType]:
        problems = list(self.draft.problems.values())
        if not problems:
            outputs = entry_of(self.draft.module).outputs.data
            is_idle = not self._calls and all(output.numel == 0 for output in outputs)
            return [SchedulerType.no_op if is_idle else SchedulerType.expr_eval]
        if len(problems) > 1 or self._calls:
            return []
        with working_on_ir():
            return self._schedulers_for(problems[0])

    def _schedulers_for(self, problem: Problem) -> list[SchedulerType]:
        if problem.flow.carried:
            return [SchedulerType.inner_outer_persistent]
        if problem.reduced and not problem.walks_rows_again:
            return [SchedulerType.reduction]
        if problem.reduced:
            is_inner = problem.innermost in problem.reduced
            return [SchedulerType.inner_persistent if is_inner else SchedulerType.outer_persistent]
        schedulers = [SchedulerType.pointwise]
        if decide(problem, {}).choice.scheduler == "transpose":
            schedulers.append(SchedulerType.transpose)
        resizes = (
            op for op in self.program.module.walk() if isinstance(op, PadOp | SliceOp | CatOp)
        )
        if any(op.type.numel != 1 for op in resizes):  # random ops pick their seed by a slice
            schedulers.append(SchedulerType.resize)
        return schedulers

    def _why_cut(self) -> str:
        """What the segmenter has against one kernel for everything."""
        before = [each for each in graph_passes() if not isinstance(each, SegmentPass)]
        with working_on_ir():
            module = run_passes(self._specialized(), before, self.program.options)
            facts, entry = legalize(make_context(), module), entry_of(module)
            graph = RootedGraph(entry, Layouts(entry, facts), facts)
            choose_roots(graph)
            graph.note_readers()
            roots = [op for op in graph.ops if op in graph.roots]
            return graph.objection(roots) or "its parts share no data"

    def _specialized(self) -> ModuleOp:
        device = SIMULATOR if is_abstract(self._inputs) else choose_device(self._inputs, None)
        return self.program.specialize_call(self._inputs, device, is_tuned=False)
