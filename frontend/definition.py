"""`FusionDefinition`: records a tensor program, and runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from typing import Any, ClassVar, Self

import torch

from fuser.frontend import multidevice_validation, tuning
from fuser.frontend.executor import FusionExecutorCache, Inputs, flatten, target_of
from fuser.frontend.fusion import Fusion
from fuser.frontend.graph.builder import Builder
from fuser.frontend.graph.data_type import DataType
from fuser.frontend.graph.source import Naming, function_source, repro_script
from fuser.frontend.kernel_executor import KernelExecutor
from fuser.frontend.scheduling.calls import Sched
from fuser.frontend.segments import Segmentation
from fuser.runtime import saved
from fuser.runtime.autotune.report import TuningReport
from fuser.runtime.autotune.search import CANDIDATES, autotune
from fuser.runtime.common.devices import DeviceLike, choose_device
from fuser.runtime.common.signature import is_abstract
from fuser.runtime.common.torch_types import Input
from fuser.runtime.explain import Explanation
from fuser.runtime.program import Options, Program
from fuser.runtime.reference import validation

_INDEX_BITS = {None: None, DataType.Int32: 32, DataType.Int: 64}


class FusionDefinition(Builder):
    """Define inputs, ops and outputs in a `with` block, and then call `execute`.

    With `exact=True`, kernels do not use the hardware's quick `exp` and division, which otherwise
    serve values that are rounded to 16 bits anyway. `index_type`, `DataType.Int32` or
    `DataType.Int`, forces the width of the kernels' index arithmetic.
    """

    _PACKAGE: ClassVar = "fuser"
    """What a repro script imports from."""

    def __init__(self, *, exact: bool = False, index_type: DataType | None = None) -> None:
        if index_type not in _INDEX_BITS:
            raise ValueError(f"index_type must be DataType.Int32 or DataType.Int, got {index_type}")
        self._fusion = Fusion()
        self._fusion._options = Options(exact=exact, index_bits=_INDEX_BITS[index_type])
        super().__init__(self._fusion._graph, self._fusion._builder.ops)
        self.sched = Sched(self._graph)
        self.segments: list[FusionDefinition] = []
        self._executor: FusionExecutorCache | None = None
        self._run: Callable[[Inputs, DeviceLike], list[torch.Tensor]] | None = None
        self._by_hand: FusionExecutorCache | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    def __repr__(self) -> str:
        return function_source(self._graph.recording, Naming())

    @property
    def fusion(self) -> Fusion:
        return self._fusion if self._executor is None else self._executor.fusion()

    @property
    def fec(self) -> FusionExecutorCache:
        """Exists once `execute` has run, or one has been assigned from an `LRUCache`."""
        if self._executor is None:
            raise AttributeError("fec exists only once execute has run")
        return self._executor

    @fec.setter
    def fec(self, executor: FusionExecutorCache) -> None:
        if executor.fusion()._graph is not self._graph:
            self._graph.is_finished = True  # what was added would never run
        self._executor, self._run, self.segments = executor, executor._run, []

    @property
    def ke(self) -> KernelExecutor:
        """Exists once `manual_execute` has run."""
        if self._by_hand is None:
            raise AttributeError("ke exists only once manual_execute has run")
        executor = KernelExecutor()
        executor._executor = self._by_hand
        return executor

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
        if save_repro_inputs or _enable_options or _disable_options:
            inputs = self._prepare(inputs, save_repro_inputs, _enable_options, _disable_options)
        return (self._run or self._first_run)(inputs, device)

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
        return checked_run(self._automatic()._program(), values, device, run, reference_outputs)

    def manual_execute(
        self,
        inputs: Inputs,
        heuristic_params: tuning.HeuristicParams | None = None,
        *,
        device: DeviceLike = None,
    ) -> list[torch.Tensor]:
        """Runs the fusion as one kernel, with the schedule that its scheduling calls or a
        scheduler's parameters give it. Axes that have none are serial loops."""
        if self._run is not None:
            raise AssertionError("execute has run this definition; manual_execute needs its own")
        executor = self._by_hand or FusionExecutorCache(self.fusion, auto_schedule=False)
        executor._params = heuristic_params
        outputs = executor._run(inputs, device)
        self._by_hand = executor
        return outputs

    def manual_validate(
        self,
        inputs: Inputs,
        reference_outputs: Sequence[torch.Tensor] | None = None,
        *,
        device: DeviceLike = None,
    ) -> list[torch.Tensor]:
        """As `validate`, for `manual_execute`."""
        values, program = flatten(inputs), self.fusion._manual_program(None, None)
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
        reason = self.fusion._graph.incompleteness()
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
        has_params = self.fusion._heuristics or (self._by_hand and self._by_hand._params)
        method = "manual_execute" if self._is_manual and not has_params else "execute"
        recording = self._graph.recording
        return repro_script(recording, Naming(), self._PACKAGE, self._options, values, method)

    def last_repro_script(self) -> str:
        if not hasattr(self, "fake_inputs"):
            raise AssertionError("no inputs are saved; call execute with save_repro_inputs=True")
        return self.repro_script_for(self.fake_inputs)

    @property
    def _options(self) -> Options:
        return self.fusion._options

    @_options.setter
    def _options(self, options: Options) -> None:
        self.fusion._options = options
        self.fusion._graph.version += 1

    @property
    def _is_manual(self) -> bool:
        return self._by_hand is not None or self.fusion._is_scheduled

    def _any_executor(self) -> FusionExecutorCache:
        """The one that runs this definition, or would."""
        if self._is_manual:
            return self._by_hand or FusionExecutorCache(self.fusion, auto_schedule=False)
        return self._automatic()

    def _automatic(self) -> FusionExecutorCache:
        if self._by_hand is not None:
            raise AssertionError("manual_execute has run this definition; execute needs its own")
        if self._executor is None:
            executor = FusionExecutorCache(self._fusion)
            executor._program()  # `fec` exists only for a definition that can run
            self._executor = executor
        return self._executor

    def _prepare(
        self,
        inputs: Inputs,
        save_repro_inputs: bool | None,
        enable: Sequence[str] | None,
        disable: Sequence[str] | None,
    ) -> Inputs:
        if enable or disable:
            self._any_executor()._apply_options(enable, disable)
        if save_repro_inputs:
            inputs = flatten(inputs)
            self.fake_inputs = _without_data(inputs)
        return inputs

    def _first_run(self, inputs: Inputs, device: DeviceLike) -> list[torch.Tensor]:
        run = self._automatic()._run
        outputs = run(inputs, device)
        self._run = run
        return outputs

    def _whole_program(self, inputs: Sequence[Input], name: str) -> Program:
        """For what only the automatic schedulers on one device can do."""
        if self._is_manual:
            raise RuntimeError(f"{name}: this definition is scheduled by hand, as one kernel")
        if (program := self._program()).is_sharded_for(inputs):
            raise NotImplementedError(f"{name} is not supported for a sharded definition")
        return program

    def _program(self) -> Program:
        return self._any_executor()._program()

    def _segment(self, inputs: Sequence[Input]) -> None:
        executor = self._automatic()
        segmentation = Segmentation(executor._specialize(inputs), self._options)
        self.segments, self._run = [], executor._run
        if len(segmentation.modules) > 1:
            self.segments = [from_ir(str(m), self._options) for m in segmentation.modules]
            self._run = partial(self._run_segments, segmentation, executor._graph.version)

    def _run_segments(
        self, segmentation: Segmentation, version: int, inputs: Inputs, device: DeviceLike
    ) -> list[torch.Tensor]:
        values = flatten(inputs)
        if is_abstract(values):
            return self.fec._run(values, device)
        sizes = segmentation.match(values) if version == self.fusion._graph.version else None
        if sizes is None:
            self._segment(values)
            return self.execute(values, device=device)
        place = choose_device(values, device)
        runners = [partial(segment.execute, device=place) for segment in self.segments]
        return segmentation.run(values, sizes, runners)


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
    definition._options = options
    return definition


def from_program(program: Program) -> FusionDefinition:
    definition = from_ir(program.text, program.options)
    definition._program()  # takes a share in the kernels while `program` keeps them alive
    return definition


def clone(source: FusionDefinition, destination: FusionDefinition, /) -> None:
    """Fills the empty `destination` with the inputs, ops and outputs of `source`."""
    if destination._graph.recording.calls:
        raise RuntimeError("clone: the destination is defined already; pass a new definition")
    source._graph.recording.replay(destination)
    destination.fusion._heuristics = source.fusion._heuristics


def load(path: str | PathLike[str]) -> FusionDefinition:
    """The definition that `save` wrote. Raises `ValueError` for a damaged or foreign file."""
    entries = saved.load(path)
    if len(entries) != 1:
        raise saved.SavedFileError(
            f"{path} holds {len(entries)} fusions; read it with FusionCache.deserialize"
        )
    return from_program(entries[0].program)


def _without_data(inputs: Sequence[Input]) -> list[Input]:
    from torch._subclasses.fake_tensor import FakeTensorMode

    mode = FakeTensorMode()
    return [mode.from_tensor(v) if isinstance(v, torch.Tensor) else v for v in inputs]
