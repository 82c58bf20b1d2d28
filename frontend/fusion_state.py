"""What a `Fusion` holds, and the programs that can be made of it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from fuser.dialects.fusion.ops import ConstantOp, SizeOp
from fuser.dialects.fusion.products import AllowTf32Op
from fuser.dialects.fusion.program import FuncOp, entry_of
from fuser.dialects.sched.params import add_params
from fuser.frontend.builder import Builder
from fuser.frontend.graph.unsupported import refusal
from fuser.frontend.scheduling.graph import SchedulableGraph
from fuser.frontend.scheduling.resolution import scheduled_module
from fuser.frontend.scheduling.shardings import declare_shardings
from fuser.frontend.tuning.params import (
    INDEX_BITS,
    CompileParams,
    HeuristicParams,
    LaunchParams,
    proposal_of,
)
from fuser.passes.products.calls import has_f32_products
from fuser.runtime.common.devices import allows_tf32
from fuser.runtime.program import Options, Program


class FusionState:
    def __init__(self) -> None:
        self.graph = SchedulableGraph()
        self.builder = Builder(self.graph)
        self.options = Options()
        self.heuristics: HeuristicParams | None = None
        """The parameters that `sched.schedule` has applied."""
        self._hand_scheduled: tuple[Hashable, Program] | None = None
        """The latest program of the scheduling calls, with the key that it was made for."""

    @property
    def is_scheduled(self) -> bool:
        return self.heuristics is not None or self.graph.is_scheduled

    def set_options(self, options: Options) -> None:
        self.options = options
        self.graph.version += 1

    def module(self) -> ModuleOp:
        """The graph with its shardings, and without a schedule."""
        module = self.graph.module()
        declare_shardings(module, self.graph)
        return module

    def unscheduled_program(self) -> Program:
        """A new program, whose schedule is left to the compiler. It may round to tf32 if torch
        allows that now."""
        self._require_outputs()
        module = self.module()
        # A saved definition follows the setting of the process that runs it.
        for op in [op for op in module.ops if isinstance(op, AllowTf32Op)]:
            Rewriter.erase_op(op)
        if allows_tf32() and has_f32_products(module):
            module.body.block.insert_op_before(AllowTf32Op.of(), entry_of(module))
        return Program(module, self.options)

    def manual_program(
        self, params: HeuristicParams | None = None, index_bits: int | None = None
    ) -> Program:
        """The program of the scheduling calls, or else of a scheduler's parameters."""
        self._require_outputs()
        graph, params = self.graph, params or self.heuristics
        has_calls = graph.is_scheduled
        if has_calls and params and (params.is_edited or self.heuristics):
            raise RuntimeError("a fusion takes either scheduling calls or a scheduler's parameters")
        if params and not has_calls:
            return self.program_with(params)
        key = graph.version, index_bits
        if self._hand_scheduled is None or self._hand_scheduled[0] != key:
            is_sharded = any(domain.is_sharding for domain in graph.domains.values())
            module = self.module() if is_sharded and not has_calls else scheduled_module(graph)
            options = replace(self.options, index_bits=index_bits or self.options.index_bits)
            self._hand_scheduled = key, Program(module, options)
        return self._hand_scheduled[1]

    def program_with(self, params: HeuristicParams) -> Program:
        """The program of a scheduler's parameters, with the edits that they have now."""
        if not isinstance(params, HeuristicParams):
            raise TypeError(
                f"expected parameters from compute_heuristics, got {type(params).__name__}"
            )
        proposal = proposal_of(params)
        key = self.graph, self.graph.version, dict(proposal.edits)
        if proposal.compiled is None or proposal.compiled[0] != key:
            if self.unscheduled_program().key != proposal.program_key:
                raise RuntimeError("the parameters were computed for another fusion")
            options = self.options
            if index_type := proposal.edits.get("index_type"):
                options = replace(options, index_bits=INDEX_BITS[index_type])
            module = add_params(self.module(), proposal.settings())
            proposal.compiled = key, Program(module, options)
        return proposal.compiled[1]

    def index_bits(
        self,
        params: HeuristicParams | None = None,
        launch_params: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
    ) -> int | None:
        """The index width that `compile_params` ask for. Once there is a schedule, launch and
        compile parameters can decide nothing else, so any other request is refused."""
        params = params or self.heuristics
        if launch_params not in (None, LaunchParams(), params and params.lparams):
            raise refusal("launch_constraints", "the schedule gives the launch its shape")
        if compile_params in (None, CompileParams(), params and params.cparams):
            return None
        if not isinstance(compile_params, CompileParams):
            raise TypeError(f"expected CompileParams, got {type(compile_params).__name__}")
        index_type = compile_params.index_type
        if params or compile_params != CompileParams(index_type):
            remedy = "a hand schedule takes only index_type, and a scheduler has its own cparams"
            raise refusal(repr(compile_params), remedy)
        return None if index_type is None else INDEX_BITS[index_type]

    def as_written(self) -> tuple[ModuleOp, str | None]:
        """The graph with its schedule or its shardings. Between two scheduling calls those may be
        inconsistent, and then this gives the bare graph and the reason."""
        try:
            if self.graph.is_scheduled and not self.graph.incompleteness():
                return scheduled_module(self.graph), None
            return self.module(), None
        except RuntimeError as reason:
            return self.graph.module(), str(reason)

    def structure(self) -> Hashable:
        """Equal for fusions that compute the same in the same way, however they were spelled."""
        module, problem = self.as_written()
        return _structure(module), problem, self.options, self.heuristics is None

    def _require_outputs(self) -> None:
        if reason := self.graph.incompleteness():
            raise NotImplementedError(reason)


def _structure(module: ModuleOp) -> Hashable:
    """Constants and sizes count where they are used, so the place of their definition does not."""
    names: dict[SSAValue, Hashable] = {}
    parts: list[Hashable] = []
    for op in module.walk():
        operands = tuple(names[operand] for operand in op.operands)
        part = op.name, operands, tuple(op.properties.items()), tuple(op.result_types)
        if isinstance(op, ConstantOp | SizeOp):
            names[op.result] = part
            continue
        defined = op.block.args if isinstance(op, FuncOp) else op.results
        names.update({value: (len(parts), value.index) for value in defined})
        parts.append((part, tuple(value.type for value in defined)))
    return tuple(parts)
