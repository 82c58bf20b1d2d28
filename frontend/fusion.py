"""`fd.fusion`: the graph of a definition, apart from what runs it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fuser.dialects.fusion.ops import ConstantOp, SizeOp
from fuser.dialects.fusion.program import FuncOp, entry_of
from fuser.frontend import tuning
from fuser.frontend.graph.builder import Builder
from fuser.frontend.graph.graph import Graph
from fuser.frontend.graph.handles import TensorView, Val
from fuser.frontend.graph.unsupported import refusal
from fuser.frontend.scheduling.examples import EXAMPLE_SIZE, example_inputs
from fuser.frontend.scheduling.resolution import is_scheduled, scheduled_module
from fuser.frontend.scheduling.shardings import declare_shardings
from fuser.frontend.tuning import CompileParams, HeuristicParams, LaunchParams
from fuser.frontend.tuning.params import INDEX_BITS
from fuser.passes.graph.graph_pass import erase_dead_ops
from fuser.runtime.common.devices import SIMULATOR
from fuser.runtime.common.signature import InputError
from fuser.runtime.program import Options, Program

if TYPE_CHECKING:
    from fuser.frontend.executor import Inputs


class Fusion:
    """Two are equal if they have the same inputs, ops, outputs and schedule, however spelled."""

    def __init__(self) -> None:
        self._graph = Graph()
        self._builder = Builder(self._graph)
        self._options = Options()
        self._heuristics: HeuristicParams | None = None
        """What `sched.schedule` has applied."""
        self._by_hand: tuple[object, Program] | None = None

    def inputs(self) -> list[Val]:
        return list(self._graph.inputs)

    def outputs(self) -> list[Val]:
        return [handle for handle, _ in self._graph.outputs]

    def vals(self) -> list[Val]:
        return list(self._graph.recording.numbers)

    def add_input(self, input: Val) -> None:
        """Makes `input`, from `define_tensor` or `define_scalar`, the last of the inputs."""
        if self._graph.inputs[-1:] != [input]:
            self._graph.recording.call("fusion.add_input", self._graph.move_input_last, input)

    def add_output(self, output: Val, alias_input: TensorView | None = None) -> None:
        self._builder.add_output(output, alias_input)

    def print_math(self, from_outputs_only: bool = True) -> str:
        """The `fusion` IR with its schedule, which `fuser-opt` and `define_ir` read. Comments give
        the loop domain of each tensor that is scheduled."""
        module, problem = self._as_written()
        notes = self._loop_domains() + ([f"This cannot run yet: {problem}"] if problem else [])
        if from_outputs_only:
            erase_dead_ops(entry_of(module))
        return "".join([f"{module!s}\n", *(f"// {note}\n" for note in notes)])

    def print_kernel(
        self, compile_params: CompileParams | None = None, *, inputs: Inputs | None = None
    ) -> str:
        """The CUDA that `manual_execute` runs: for `inputs`, or else for those of its last call, or
        else for dense tensors whose open sizes are 32."""
        from fuser.frontend.executor import cuda_source, flatten, target_of

        program = self._manual_program(None, self._index_bits(None, None, compile_params))
        if inputs is not None:
            values = flatten(inputs)
            return cuda_source(program.plan(values, target_of(values))[0])
        try:
            plan = program.last_plan or program.plan(example_inputs(program), SIMULATOR)[0]
        except InputError as error:
            raise RuntimeError(
                f"print_kernel: sizes of {EXAMPLE_SIZE} do not suit this fusion ({error}); "
                "pass inputs=[...]"
            ) from None
        return cuda_source(plan)

    @property
    def _is_scheduled(self) -> bool:
        return self._heuristics is not None or is_scheduled(self._graph)

    def _module(self) -> ModuleOp:
        """With its shardings, and no schedule."""
        module = self._graph.module()
        declare_shardings(module, self._graph)
        return module

    def _manual_program(self, params: HeuristicParams | None, index_bits: int | None) -> Program:
        graph = self._graph
        if reason := graph.incompleteness():
            raise NotImplementedError(reason)
        params, by_hand = params or self._heuristics, is_scheduled(graph)
        if by_hand and params and (params.is_edited or self._heuristics):
            raise RuntimeError("a fusion takes either scheduling calls or a scheduler's parameters")
        if params and not by_hand:
            return tuning.program_for(self, params)
        state = graph.version, index_bits
        if self._by_hand is None or self._by_hand[0] != state:
            is_sharded = any(domain.is_sharding for domain in graph.recording.domains.values())
            module = self._module() if is_sharded and not by_hand else scheduled_module(graph)
            options = replace(self._options, index_bits=index_bits or self._options.index_bits)
            self._by_hand = state, Program(module, options)
        return self._by_hand[1]

    def _index_bits(
        self,
        params: HeuristicParams | None,
        launch: LaunchParams | None,
        compiling: CompileParams | None,
    ) -> int | None:
        """All that these can still decide once there is a schedule. The rest is refused."""
        params = params or self._heuristics
        if launch not in (None, LaunchParams(), params and params.lparams):
            raise refusal("launch_constraints", "the schedule gives the launch its shape")
        if compiling in (None, CompileParams(), params and params.cparams):
            return None
        if not isinstance(compiling, CompileParams):
            raise TypeError(f"expected CompileParams, got {type(compiling).__name__}")
        if params or compiling != CompileParams(compiling.index_type):
            remedy = "a hand schedule takes only index_type, and a scheduler has its own cparams"
            raise refusal(repr(compiling), remedy)
        return compiling.index_type and INDEX_BITS[compiling.index_type]

    def _as_written(self) -> tuple[ModuleOp, str | None]:
        """With its schedule or its shardings. Between two calls those may make no sense yet, and
        then it comes without them, and with the reason."""
        try:
            by_hand = is_scheduled(self._graph) and not self._graph.incompleteness()
            return scheduled_module(self._graph) if by_hand else self._module(), None
        except RuntimeError as reason:
            return self._graph.module(), str(reason)

    def _loop_domains(self) -> list[str]:
        domains = self._graph.recording.domains.values()
        return [domain.describe() for domain in domains if domain.is_scheduled]

    def _structure(self) -> Hashable:
        module, problem = self._as_written()
        return _structure(module), problem, self._options, self._heuristics is None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fusion):
            return NotImplemented
        return self._structure() == other._structure()

    def __hash__(self) -> int:
        return hash(self._structure())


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
