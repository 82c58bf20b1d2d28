"""nvFuser's questions to its schedulers, answered by the segmenter and the heuristics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.fusion.library import LibraryOp
from fuser.dialects.fusion.ops import CatOp, PadOp, SliceOp
from fuser.dialects.fusion.program import entry_of
from fuser.dialects.sched.params import add_params
from fuser.dialects.text import make_context
from fuser.frontend.tuning.params import (
    INDEX_BITS,
    HeuristicParams,
    PointwiseParams,
    ReductionParams,
    SchedulerType,
    TransposeParams,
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

if TYPE_CHECKING:
    from fuser.frontend.executor import Inputs
    from fuser.frontend.fusion import Fusion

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


def can_schedule(fusion: Fusion, scheduler_type: SchedulerType, inputs: Inputs) -> tuple[bool, str]:
    """Whether that scheduler takes the whole fusion and, if not, why."""
    reason = _Survey(fusion, inputs).objection(scheduler_type)
    return reason is None, reason or ""


def find_compatible_schedulers(fusion: Fusion, inputs: Inputs) -> list[SchedulerType]:
    return _Survey(fusion, inputs).takers


def compute_heuristics(
    fusion: Fusion, scheduler_type: SchedulerType, inputs: Inputs
) -> HeuristicParams:
    """What that scheduler would choose. Raises `RuntimeError` if it declines."""
    survey = _Survey(fusion, inputs)
    if reason := survey.objection(scheduler_type):
        raise RuntimeError(reason)
    kind = _PARAMS.get(scheduler_type, ReductionParams)
    return kind._of(scheduler_type, survey.draft, survey.program.key)


def schedule(
    fusion: Fusion, scheduler_type: SchedulerType, inputs_or_params: Inputs | HeuristicParams
) -> HeuristicParams:
    """Makes `manual_execute` use the parameters. Raises `RuntimeError` if they make no kernel."""
    if isinstance(params := inputs_or_params, HeuristicParams):
        if params.scheduler_type is not _checked(scheduler_type):
            raise RuntimeError(
                f"the parameters are for {params.scheduler_type}, not {scheduler_type}"
            )
        program_for(fusion, params)
        params._draft.plan(params._settings())
    else:
        params = compute_heuristics(fusion, scheduler_type, params)
    fusion._heuristics = params
    return params


def program_for(fusion: Fusion, params: HeuristicParams) -> Program:
    """With the parameters as they are now."""
    if not isinstance(params, HeuristicParams):
        raise TypeError(f"expected parameters from compute_heuristics, got {type(params).__name__}")
    state = fusion._graph, fusion._graph.version, dict(params._edits)
    if params._compiled is None or params._compiled[0] != state:
        if _program(fusion).key != params._source:
            raise RuntimeError("the parameters were computed for another fusion")
        options = fusion._options
        if index_type := params._edits.get("index_type"):
            options = replace(options, index_bits=INDEX_BITS[index_type])
        module = add_params(fusion._module(), params._settings())
        params._compiled = state, Program(module, options)
    return params._compiled[1]


def _program(fusion: Fusion) -> Program:
    if reason := fusion._graph.incompleteness():
        raise NotImplementedError(reason)
    return Program(fusion._module(), fusion._options)


def _checked(scheduler_type: object) -> SchedulerType:
    if not isinstance(scheduler_type, SchedulerType):
        raise TypeError(f"expected a SchedulerType, got {scheduler_type!r}")
    return scheduler_type


class _Survey:
    """What a fusion comes to for some inputs."""

    def __init__(self, fusion: Fusion, inputs: Inputs) -> None:
        from fuser.frontend.executor import flatten  # which imports this package

        self.program = _program(fusion)
        self._inputs: Sequence[Input] = flatten(inputs)
        if self.program.is_sharded_for(self._inputs):
            raise RuntimeError("the schedulers take no sharded fusion")
        self.draft = Draft(self._specialized(), self.program.options)
        host = entry_of(self.draft.module).block.ops
        calls = (op.function.data for op in host if isinstance(op, LibraryOp))
        # Drawing the generator's state is no work of its own.
        self._calls = [name for name in calls if name != "philox_state"]

    def objection(self, scheduler_type: SchedulerType) -> str | None:
        if _checked(scheduler_type) in self.takers:
            return None
        if scheduler_type is SchedulerType.matmul:
            reason = "fuser leaves matrix products to torch"
        elif scheduler_type is SchedulerType.none:
            reason = "it stands for no scheduler"
        elif self.takers:
            needs, has = _NEEDS[scheduler_type], _NEEDS[self.takers[0]]
            reason = f"it needs {needs}, and this has {has}"
        elif self._calls:
            reason = f"{self._calls[0]} is a call into torch, which no kernel can share"
        else:
            reason = f"it takes {len(self.draft.problems)} kernels, since {self._why_cut()}"
        return f"the {scheduler_type.name} scheduler declines the fusion: {reason}"

    @cached_property
    def takers(self) -> list[SchedulerType]:
        problems = list(self.draft.problems.values())
        if not problems:
            outputs = entry_of(self.draft.module).outputs.data
            is_idle = not self._calls and all(kind.numel == 0 for kind in outputs)
            return [SchedulerType.no_op if is_idle else SchedulerType.expr_eval]
        if len(problems) > 1 or self._calls:
            return []
        with working_on_ir():
            return self._takers_of(problems[0])

    def _takers_of(self, problem: Problem) -> list[SchedulerType]:
        if problem.flow.carried:
            return [SchedulerType.inner_outer_persistent]
        if problem.reduced and not problem.walks_rows_again:
            return [SchedulerType.reduction]
        if problem.reduced:
            is_inner = problem.innermost in problem.reduced
            return [SchedulerType.inner_persistent if is_inner else SchedulerType.outer_persistent]
        takers = [SchedulerType.pointwise]
        if decide(problem, {}).choice.scheduler == "transpose":
            takers.append(SchedulerType.transpose)
        resizes = (
            op for op in self.program.module.walk() if isinstance(op, PadOp | SliceOp | CatOp)
        )
        if any(op.type.numel != 1 for op in resizes):  # random ops pick their seed by a slice
            takers.append(SchedulerType.resize)
        return takers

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
