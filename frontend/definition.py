"""`FusionDefinition`: records a tensor program, and runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from typing import Any, ClassVar, Self

import torch
from torch.compiler import is_dynamo_compiling

from fuser.frontend import multidevice_validation
from fuser.frontend.builder import Builder
from fuser.frontend.executor import FusionExecutorCache
from fuser.frontend.fusion import Fusion
from fuser.frontend.graph.data_type import DataType
from fuser.frontend.inputs import Inputs, flatten, target_of, without_data
from fuser.frontend.kernel_executor import KernelExecutor
from fuser.frontend.modes import (
    DEFINITIONS,
    Automatic,
    DefinitionState,
    Manual,
    Segmented,
    Undecided,
)
from fuser.frontend.sched import Sched
from fuser.frontend.segments import Segmentation
from fuser.frontend.source import Naming, function_source, repro_script
from fuser.frontend.tuning.params import INDEX_BITS, HeuristicParams
from fuser.runtime import saved
from fuser.runtime.autotune.report import TuningReport
from fuser.runtime.autotune.search import CANDIDATES, autotune
from fuser.runtime.common.devices import DeviceLike, choose_device
from fuser.runtime.common.facade import Facade, facade_of, state_of
from fuser.runtime.common.signature import is_abstract
from fuser.runtime.common.torch_types import Input
from fuser.runtime.explain import Explanation
from fuser.runtime.program import Options, Program
from fuser.runtime.reference import validation


class FusionDefinition(Builder, Facade[DefinitionState]):
    """Define inputs, ops and outputs in a `with` block, and then call `execute`.

    With `exact=True`, kernels do not use the hardware's quick `exp` and division, which otherwise
    serve values that are rounded to 16 bits anyway. `index_type`, `DataType.Int32` or
    `DataType.Int`, forces the width of the kernels' index arithmetic. `matmul` says who
    computes matrix products: "library", "generated", or with "auto" whichever should be quicker.
    """

    _PACKAGE: ClassVar = "fuser"
    """What a repro script imports from."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        DEFINITIONS[id(made)] = made
        return made

    def __init__(
        self, *, exact: bool = False, index_type: DataType | None = None, matmul: str = "auto"
    ) -> None:
        if index_type is not None and index_type not in INDEX_BITS:
            raise ValueError(f"index_type must be DataType.Int32 or DataType.Int, got {index_type}")
        # Programs for nvFuser read this attribute, and delete it once they have assigned `fec`.
        self._fusion = Fusion()
        fusion = state_of(self._fusion)
        index_bits = None if index_type is None else INDEX_BITS[index_type]
        fusion.options = Options(exact=exact, index_bits=index_bits, matmul=matmul)
        super().__init__(fusion.graph, fusion.builder.ops)
        self.sched = Sched(fusion.graph)
        self._state = DefinitionState(fusion.graph, Undecided(FusionExecutorCache(self._fusion)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    def __repr__(self) -> str:
        return function_source(self._graph.recording, Naming())

    @property
    def fusion(self) -> Fusion:
        return self._state.mode.fec.fusion()

    @property
    def fec(self) -> FusionExecutorCache:
        """Exists once `execute` has run, or one has been assigned from an `LRUCache`."""
        mode = self._state.mode
        if isinstance(mode, Manual) or (type(mode) is Undecided and not mode.executor.has_program):
            raise AttributeError("fec exists only once execute has run")
        return mode.fec

    @fec.setter
    def fec(self, fec: FusionExecutorCache) -> None:
        mode = self._state.mode = Automatic(fec)
        if mode.executor.fusion.graph is not self._graph:
            self._graph.is_finished = True  # what was added from now on would never run

    @property
    def ke(self) -> KernelExecutor:
        """Exists once `manual_execute` has run."""
        if not isinstance(mode := self._state.mode, Manual):
            raise AttributeError("ke exists only once manual_execute has run")
        return facade_of(KernelExecutor, mode.executor)

    @property
    def segments(self) -> list[FusionDefinition]:
        """The definitions that `execute` runs in order, once `segment` has made several."""
        mode = self._state.mode
        return mode.segments if isinstance(mode, Segmented) else []

    def execute(
        self,
        inputs: Inputs,
        *,
        device: DeviceLike = None,
        save_repro_inputs: bool | None = False,
        _enable_options: Sequence[str] | None = None,
        _disable_options: Sequence[str] | None = None,
    ) -> list[torch.Tensor]:
        """Runs on the GPU that holds the inputs, or on the simulator if they are CPU tensors."""
        if is_dynamo_compiling():
            from fuser.frontend import opaque_execute

            options = {"_enable_options": _enable_options, "_disable_options": _disable_options}
            return opaque_execute.execute(
                self, inputs, device, save_repro_inputs=save_repro_inputs, **options
            )
        if _enable_options or _disable_options:
            self._state.executor().apply_options(_enable_options, _disable_options)
        if save_repro_inputs:
            inputs = flatten(inputs)
            self.fake_inputs = without_data(inputs)
        mode = self._state.mode
        if type(mode) is Automatic:
            return mode.executor.run(inputs, device)
        if type(mode) is Segmented:
            return self._run_segments(mode, flatten(inputs), device)
        mode = Automatic(self._state.automatic())
        outputs = mode.executor.run(inputs, device)
        self._state.mode = mode  # only a call that succeeds decides the mode
        return outputs

    def validate(
        self,
        inputs: Inputs,
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: DeviceLike = None,
        **kwargs: Any,
    ) -> list[torch.Tensor]:
        """Executes, and raises `AssertionError` unless the outputs match the references. Without
        those, the graph is evaluated op by op in torch. `kwargs` go to `execute`."""
        values = flatten(inputs)
        run = partial(self.execute, values, device=device, **kwargs)
        program = state_of(self._state.automatic()).program()
        return checked_run(program, values, device, run, reference_outputs)

    def manual_execute(
        self,
        inputs: Inputs,
        heuristic_params: HeuristicParams | None = None,
        *,
        device: DeviceLike = None,
    ) -> list[torch.Tensor]:
        """Runs the fusion as one kernel, with the schedule that its scheduling calls or a
        scheduler's parameters give it. Axes that have none are serial loops."""
        if isinstance(self._state.mode, Automatic | Segmented):
            raise AssertionError("execute has run this definition; manual_execute needs its own")
        mode = self._state.manual()
        mode.executor.params = heuristic_params
        outputs = mode.executor.run(inputs, device)
        self._state.mode = mode
        return outputs

    def manual_validate(
        self,
        inputs: Inputs,
        reference_outputs: Sequence[torch.Tensor] | None = None,
        *,
        device: DeviceLike = None,
    ) -> list[torch.Tensor]:
        """As `validate`, for `manual_execute`."""
        values = flatten(inputs)
        program = state_of(self.fusion).manual_program()
        run = partial(self.manual_execute, values, device=device)
        return checked_run(program, values, device, run, reference_outputs)

    def autotune(
        self,
        inputs: Inputs,
        *,
        device: DeviceLike = None,
        candidates: int = CANDIDATES,
        progress: bool = True,
    ) -> TuningReport:
        """Times up to `candidates` schedules for each kernel on the GPU. From then on, `execute`
        uses the winners for inputs with these sizes and strides, in later processes too."""
        if self.segments:
            raise RuntimeError("autotune: execute runs fd.segments now; autotune each of those")
        values = flatten(inputs)
        program = self._whole_program(values, "autotune")
        return autotune(program, values, device=device, candidates=candidates, progress=progress)

    def validate_definition(self) -> tuple[bool, str | None]:
        """Whether the definition can run and, if not, why."""
        reason = state_of(self.fusion).graph.incompleteness()
        return reason is None, reason

    def explain(self, inputs: Inputs, *, device: DeviceLike = None) -> Explanation:
        """What these inputs would run, and why. Without a CUDA input, on an H100."""
        program, values = self._program().on_this_rank(flatten(inputs))
        return Explanation(program, values, target_of(values, device))

    def segment(self, inputs: Inputs) -> list[FusionDefinition]:
        """One definition for each kernel or library call, or none if there is only one.

        They are kept in `segments`, and `execute` runs them in order from now on. A segment takes
        the tensors and scalars that it reads, and then any sizes that those do not give.
        """
        values = flatten(inputs)
        self._whole_program(values, "segment")
        self._segment(values)
        return self.segments

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the definition and the kernels compiled so far, for `fuser.load`."""
        saved.save(path, [saved.Saved(self._program())])

    def repro_script_for(self, inputs: Inputs | None = None) -> str:
        """A script that rebuilds the definition and runs it on random tensors like `inputs`."""
        values = None if inputs is None else flatten(inputs)
        state, mode = self._state, self._state.mode
        # A script cannot spell a scheduler's parameters, so it then leaves the schedule to fuser.
        has_params = mode.executor.fusion.heuristics or (
            isinstance(mode, Manual) and mode.executor.params
        )
        method = "manual_execute" if state.is_scheduled_by_hand and not has_params else "execute"
        recording = self._graph.recording
        return repro_script(recording, Naming(), self._PACKAGE, self._options, values, method)

    def last_repro_script(self) -> str:
        if not hasattr(self, "fake_inputs"):
            raise AssertionError("no inputs are saved; call execute with save_repro_inputs=True")
        return self.repro_script_for(self.fake_inputs)

    @property
    def _options(self) -> Options:
        return state_of(self.fusion).options

    @_options.setter
    def _options(self, options: Options) -> None:
        state_of(self.fusion).set_options(options)

    def _whole_program(self, inputs: Sequence[Input], name: str) -> Program:
        """The program, for the method `name`, which needs automatic schedules on one device."""
        if self._state.is_scheduled_by_hand:
            raise RuntimeError(f"{name}: this definition is scheduled by hand, as one kernel")
        if (program := self._program()).is_sharded_for(inputs):
            raise NotImplementedError(f"{name} is not supported for a sharded definition")
        return program

    def _program(self) -> Program:
        return self._state.executor().program()

    def _segment(self, inputs: Sequence[Input]) -> None:
        fec, options = self._state.automatic(), self._options
        segmentation = Segmentation(state_of(fec).specialize(inputs), options)
        if len(segmentation.modules) > 1:
            segments = [from_ir(str(module), options) for module in segmentation.modules]
            self._state.mode = Segmented(fec, segmentation, segments)
        else:
            self._state.mode = Automatic(fec)

    def _run_segments(
        self, mode: Segmented, inputs: Sequence[Input], device: DeviceLike
    ) -> list[torch.Tensor]:
        if is_abstract(inputs):
            return mode.executor.run(inputs, device)
        is_current = mode.version == mode.executor.fusion.graph.version
        sizes = mode.segmentation.match(inputs) if is_current else None
        if sizes is None:
            self._segment(inputs)
            return self.execute(inputs, device=device)
        device = choose_device(inputs, device)
        runners = [partial(segment.execute, device=device) for segment in mode.segments]
        return mode.segmentation.run(inputs, sizes, runners)


def checked_run(
    program: Program,
    inputs: Sequence[Input],
    device: DeviceLike,
    run: Callable[[], list[torch.Tensor]],
    expected: Sequence[torch.Tensor] | None,
) -> list[torch.Tensor]:
    if program.is_sharded_for(inputs):
        return multidevice_validation.validate(program, inputs, run, expected)
    return validation.validate(program, inputs, device, run, expected)


def from_ir(text: str, options: Options) -> FusionDefinition:
    definition = FusionDefinition()
    definition.define_ir(text)
    state_of(definition.fusion).set_options(options)
    return definition


def from_program(program: Program) -> FusionDefinition:
    definition = from_ir(program.text, program.options)
    # Equal programs share their kernels, so this keeps those of `program` alive.
    state_of(definition).executor().program()
    return definition


def clone(source: FusionDefinition, destination: FusionDefinition, /) -> None:
    """Fills the empty `destination` with the inputs, ops and outputs of `source`."""
    if state_of(destination).graph.recording.calls:
        raise RuntimeError("clone: the destination is defined already; pass a new definition")
    state_of(source).graph.recording.replay(destination)
    state_of(destination.fusion).heuristics = state_of(source.fusion).heuristics


def load(path: str | PathLike[str]) -> FusionDefinition:
    """The definition that `save` wrote. Raises `ValueError` for a damaged or foreign file."""
    entries = saved.load(path)
    if len(entries) != 1:
        raise saved.SavedFileError(
            f"{path} holds {len(entries)} fusions; read it with FusionCache.deserialize"
        )
    return from_program(entries[0].program)
