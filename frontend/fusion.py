"""`fd.fusion`: the graph of a definition, apart from what runs it."""

from __future__ import annotations

from fuser.dialects.fusion.program import entry_of
from fuser.frontend.fusion_state import FusionState
from fuser.frontend.graph.handles import Val
from fuser.frontend.inputs import Inputs, flatten, target_of
from fuser.frontend.scheduling.examples import EXAMPLE_SIZE, example_inputs
from fuser.frontend.scheduling.handles import TensorView
from fuser.frontend.tuning import CompileParams
from fuser.passes.graph.graph_pass import erase_dead_ops
from fuser.runtime.common.devices import SIMULATOR
from fuser.runtime.common.facade import Facade, state_of
from fuser.runtime.common.signature import InputError
from fuser.runtime.compile.plan import Plan


class Fusion(Facade[FusionState]):
    """Two are equal if they have the same inputs, ops, outputs and schedule, however spelled."""

    def __init__(self) -> None:
        self._state = FusionState()

    def inputs(self) -> list[Val]:
        return list(self._state.graph.inputs)

    def outputs(self) -> list[Val]:
        return [handle for handle, _ in self._state.graph.outputs]

    def vals(self) -> list[Val]:
        """Includes the reductions that ops such as `var_mean` do not return."""
        graph = self._state.graph
        return list(dict.fromkeys([*graph.recording.numbers, *graph.hidden_reductions()]))

    def add_input(self, input: Val) -> None:
        """Makes `input`, from `define_tensor` or `define_scalar`, the last of the inputs."""
        graph = self._state.graph
        if graph.inputs[-1:] != [input]:
            graph.recording.call("fusion.add_input", graph.move_input_last, input)

    def add_output(self, output: Val, alias_input: TensorView | None = None) -> None:
        self._state.builder.add_output(output, alias_input)

    def print_math(self, from_outputs_only: bool = True) -> str:
        """The `fusion` IR with its schedule, which `fuser-opt` and `define_ir` read. Comments give
        the loop domain of each tensor that is scheduled."""
        module, problem = self._state.as_written()
        domains = self._state.graph.domains.values()
        notes = [domain.describe() for domain in domains if domain.is_scheduled]
        if problem:
            notes.append(f"This cannot run yet: {problem}")
        if from_outputs_only:
            erase_dead_ops(entry_of(module))
        return "".join([f"{module!s}\n", *(f"// {note}\n" for note in notes)])

    def print_kernel(
        self, compile_params: CompileParams | None = None, *, inputs: Inputs | None = None
    ) -> str:
        """The CUDA that `manual_execute` runs: for `inputs`, or else for those of its last call, or
        else for dense tensors whose open sizes are 32."""
        index_bits = self._state.index_bits(compile_params=compile_params)
        program = self._state.manual_program(index_bits=index_bits)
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

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fusion):
            return NotImplemented
        return self._state.structure() == state_of(other).structure()

    def __hash__(self) -> int:
        return hash(self._state.structure())


def checked_state(fusion: Fusion) -> FusionState:
    """The state of a fusion that the user has passed in."""
    if not isinstance(fusion, Fusion):
        raise TypeError(f"expected a Fusion, such as fd.fusion, got {type(fusion).__name__}")
    return state_of(fusion)


def cuda_source(plan: Plan) -> str:
    return "\n".join(kernel.source for kernel in plan.kernels)
