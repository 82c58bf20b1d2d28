"""The `FusionDefinition` of the first two generations, around one of the core."""

from __future__ import annotations

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch

from fuser.compat.common.placeholders import CommunicatorBackend
from fuser.compat.legacy.cache import REGISTRY
from fuser.compat.legacy.handles import Scalar, Tensor, Vector, unwrap
from fuser.compat.legacy.recorder import Recorder
from fuser.compat.legacy.sched import SchedOperators
from fuser.frontend import definition as core
from fuser.frontend.executor import FusionExecutorCache
from fuser.frontend.fusion import cuda_source
from fuser.frontend.graph.data_type import DataType
from fuser.frontend.graph.handles import Val, type_of
from fuser.frontend.inputs import Inputs, flatten, without_data
from fuser.frontend.profiler import FusionProfile
from fuser.frontend.source import Naming, function_source, repro_script
from fuser.runtime.common.devices import DeviceLike
from fuser.runtime.common.diagnostics import log
from fuser.runtime.common.facade import Facade, state_of
from fuser.runtime.common.torch_types import Input
from fuser.runtime.measure import profiler
from fuser.runtime.reference import validation


@dataclass
class _Slot:
    definition: FusionDefinition | None = None


class Fusion(Facade[_Slot]):
    """Until March 2023, a `FusionDefinition` filled a `Fusion`, which then ran the program."""

    def __init__(self, fusion_id: int | None = None) -> None:
        self._state = _Slot()
        if fusion_id is not None:
            self.define(fusion_id)

    def define(self, fusion_id: int) -> None:
        self._state.definition = FusionDefinition(fusion_id)

    def defined(self) -> bool:
        return self._state.definition is not None

    def id(self) -> int | None:
        return self._definition().id()

    def execute(self, inputs: Inputs) -> list[torch.Tensor]:
        outputs: list[torch.Tensor] = self._definition().execute(inputs)
        return outputs

    def print(self) -> None:
        print(self._definition().fusion_ir(), end="")

    def _definition(self) -> FusionDefinition:
        if self._state.definition is None:
            raise RuntimeError("this Fusion is not defined; use `with FusionDefinition(it) as fd`")
        return self._state.definition


class FusionDefinition(Facade[Recorder]):
    """Define it in a `with` block, or override `definition`. `id` names a cached definition.

    A subclass may also have `schedule` or `multidevice_schedule`, which the first `execute` runs.
    torch.distributed chooses the transport, whatever the last two parameters say.
    """

    def __init__(
        self,
        id: int | Fusion | None = None,
        max_length: int = 9999,
        use_multidevice_executor: bool = False,
        backend_type: CommunicatorBackend = CommunicatorBackend.nccl,
    ) -> None:
        self._handle = id if isinstance(id, Fusion) else None
        self._state = Recorder(max_length, is_early=self._handle is not None)
        self.ops, self.sched = self._state.ops, SchedOperators(self._state)
        self._scheduled: core.FusionDefinition | None = None
        self._segments: list[FusionDefinition] = []
        self._profile: FusionProfile | None = None
        self._debug_output: str | None = None
        if id is not None and not isinstance(id, Fusion):
            core.clone(REGISTRY.find(id), self._state.core)
            self._state.id = id

    def __enter__(self) -> Self:
        if self._state.id is not None or (self._handle and self._handle.defined()):
            raise RuntimeError("the definition is finished; start a new FusionDefinition")
        self._state.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        if error_type is None:
            self._finish()

    def __repr__(self) -> str:
        return f"\n{function_source(state_of(self._state.core).graph.recording, self._naming())}"

    def definition(self) -> None:
        raise NotImplementedError("nothing is defined; use a `with` block or override definition()")

    def define_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        tensor: Tensor = self._state.define(self._state.spellings.define_tensor, *args, **kwargs)
        return tensor

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> Tensor:
        handle: Tensor = self._state.define(self._state.core.from_pytorch, tensor, static_sizes)
        return handle

    def define_scalar(self, *args: Any, **kwargs: Any) -> Scalar:
        scalar: Scalar = self._state.define(self._state.spellings.define_scalar, *args, **kwargs)
        return scalar

    def define_constant(self, *args: Any, **kwargs: Any) -> Scalar:
        if not self._state.spellings.is_early:
            warnings.warn("define_constant is now define_scalar", DeprecationWarning, stacklevel=2)
        return self.define_scalar(*args, **kwargs)

    def define_vector(
        self,
        values: int | Sequence[Scalar | int] | None = None,
        dtype: DataType = DataType.Int,
        *,
        size: int | None = None,
    ) -> Vector:
        """Given a size, it adds that many inputs."""
        given = unwrap(size if values is None else values)
        if not isinstance(given, list):
            return Vector(
                self.ops, unwrap(self._state.define(self._state.core.define_vector, given))
            )
        if dtype not in (DataType.Int, DataType.Int32, DataType.Index):
            raise RuntimeError(f"define_vector: expected an integer dtype, got {dtype}")
        for item in given:
            if not (isinstance(item, Val) or (isinstance(item, int) and item >= -1)):
                raise RuntimeError(f"define_vector: expected a scalar or an int >= -1, got {item}")
        return Vector(self.ops, given)

    def define_ir(self, text: str) -> None:
        self._state.define(self._state.core.define_ir, text)

    def add_output(self, *args: Any, **kwargs: Any) -> None:
        self._state.define(self._state.spellings.add_output, *args, **kwargs)

    def id(self) -> int | None:
        return self._state.id

    def inputs(self) -> list[int]:
        return self._numbers(self._defined().fusion.inputs())

    def outputs(self) -> list[int]:
        return self._numbers(self._defined().fusion.outputs())

    def extents(self) -> list[int]:
        """The sizes of the input tensors count down from -1."""
        count = sum(type_of(handle).rank for handle in self._defined().fusion.inputs())
        return list(range(-1, -count - 1, -1))

    def execute(
        self,
        inputs: Inputs,
        *,
        device: DeviceLike = None,
        override_user_schedule: bool = False,
        capture_debug_output: bool = False,
        print_repro: bool = False,
        profile: bool = False,
        save_repro_inputs: bool | None = False,
        _enable_options: Sequence[str] | None = None,
        _disable_options: Sequence[str] | None = None,
    ) -> Any:
        """Gives the outputs and, with a `multidevice_schedule`, their shardings beside them."""
        fd = self._defined()
        if self._has_schedule(override_user_schedule):
            fd = self._user_scheduled(inputs := flatten(inputs))
        if print_repro:
            print(self.repro_script_for(inputs := flatten(inputs)))
        with ExitStack() as stack:
            calls = stack.enter_context(profiler.record()) if profile else None
            trace = stack.enter_context(_captured_trace()) if capture_debug_output else None
            if _enable_options or _disable_options:
                state_of(fd).executor().apply_options(_enable_options, _disable_options)
            if save_repro_inputs:
                inputs = flatten(inputs)
                self._state.core.fake_inputs = without_data(inputs)
            by_hand = fd is self._scheduled and hasattr(self, "schedule")
            outputs = (fd.manual_execute if by_hand else fd.execute)(inputs, device=device)
        self._profile = FusionProfile.of(calls[-1], self._state.id or 0) if calls else None
        self._debug_output = None if trace is None else trace.getvalue()
        if hasattr(self, "multidevice_schedule"):
            return outputs, state_of(fd).fec().get_output_shardings()
        return outputs

    def validate(
        self, inputs: Inputs, reference_outputs: Sequence[torch.Tensor] | None = None, **kwargs: Any
    ) -> list[torch.Tensor]:
        values, is_sharded = flatten(inputs), hasattr(self, "multidevice_schedule")
        program = state_of(self._executor(values, override_user_schedule=True)).program()

        def run() -> list[torch.Tensor]:
            result = self.execute(values, **kwargs)
            return list(result[0] if is_sharded else result)

        return core.checked_run(program, values, kwargs.get("device"), run, reference_outputs)

    def getValTolerances(self, inputs: Inputs) -> list[tuple[float, float]]:
        program = state_of(self._defined()).executor().program()
        return validation.tolerances(program, flatten(inputs))

    def segment(self, inputs: Inputs) -> list[FusionDefinition]:
        self._defined().segment(inputs)
        return self.segments

    @property
    def segments(self) -> list[FusionDefinition]:
        """Wraps the segments of the core, which a run on other inputs may replace."""
        if [state_of(segment).core for segment in self._segments] != self._state.core.segments:
            self._segments = [FusionDefinition() for _ in self._state.core.segments]
            for segment, inner in zip(self._segments, self._state.core.segments):
                state_of(segment).start(inner)
                state_of(segment).finish()
        return self._segments

    def profile(self) -> FusionProfile:
        if self._profile is None:
            raise ValueError("the last call was not profiled; call execute with profile=True")
        return self._profile

    def debug_output(self) -> str | None:
        """The trace of the last call, if that was made with `capture_debug_output=True`."""
        return self._debug_output

    def fusion_ir(self) -> str:
        return self._defined().fusion.print_math()

    def cuda_code_for(
        self, inputs: Inputs, intrinsic_code: bool = False, override_user_schedule: bool = False
    ) -> str:
        values = flatten(inputs)
        return self._executor(values, override_user_schedule).get_cuda_kernel(values)

    def last_cuda_code(
        self, intrinsic_code: bool = False, override_user_schedule: bool = False
    ) -> str:
        return cuda_source(state_of(self._executor(None, override_user_schedule)).last_plan())

    def scheduled_fusion_ir_for(
        self, inputs: Inputs, tensor_transforms: bool = False, override_user_schedule: bool = False
    ) -> str:
        values = flatten(inputs)
        return self._executor(values, override_user_schedule).get_scheduled_ir(values)

    def last_scheduled_fusion_ir(
        self, tensor_transforms: bool = False, override_user_schedule: bool = False
    ) -> str:
        return self._executor(None, override_user_schedule).get_most_recent_scheduled_ir()

    def repro_script_for(self, inputs: Inputs | None = None) -> str:
        fusion = state_of(self._state.core.fusion)
        values = None if inputs is None else flatten(inputs)
        recording = fusion.graph.recording
        return repro_script(recording, self._naming(), "nvfuser", fusion.options, values)

    getReproString = repro_script_for

    @property
    def fake_inputs(self) -> Inputs:
        return self._state.core.fake_inputs

    def last_repro_script(self) -> str:
        """Without saved inputs, the script only defines the fusion."""
        return self.repro_script_for(getattr(self, "fake_inputs", None))

    def _has_schedule(self, override_user_schedule: bool) -> bool:
        is_by_hand = hasattr(self, "schedule") and not override_user_schedule
        return is_by_hand or hasattr(self, "multidevice_schedule")

    def _user_scheduled(self, inputs: Sequence[Input]) -> core.FusionDefinition:
        if self._scheduled is None:
            with state_of(self.sched).scheduling(inputs) as copy:
                for name in ("multidevice_schedule", "schedule"):
                    if method := getattr(self, name, None):
                        method()
            self._scheduled = copy
        return self._scheduled

    def _executor(
        self, inputs: Sequence[Input] | None, override_user_schedule: bool
    ) -> FusionExecutorCache:
        """The executor that would run `inputs` or, without them, the one that has run."""
        fd = self._defined()
        if self._has_schedule(override_user_schedule):
            fd = (self._scheduled or fd) if inputs is None else self._user_scheduled(inputs)
        if fd is self._scheduled and hasattr(self, "schedule"):
            return FusionExecutorCache(fd.fusion, auto_schedule=False)
        return state_of(fd).fec()

    def _finish(self) -> None:
        self._state.finish()
        if self._handle:
            state_of(self._handle).definition = self

    def _defined(self) -> core.FusionDefinition:
        if self._state.id is None:
            if self._state.length and type(self).definition is FusionDefinition.definition:
                raise RuntimeError("the definition is incomplete; its `with` block has not ended")
            self._state.start()
            self.definition()
            self._finish()
        return self._state.core

    def _naming(self) -> Naming:
        name = (
            "nvfuser_incomplete_fusion"
            if self._state.id is None
            else f"nvfuser_fusion_id{self._state.id}"
        )
        return Naming(name, "T", "S")

    def _numbers(self, handles: Sequence[Val]) -> list[int]:
        return [state_of(self._state.core).graph.recording.numbers[handle] for handle in handles]


def clone(source: FusionDefinition, destination: FusionDefinition, /) -> None:
    """Fills the undefined `destination` with the definition of `source`."""
    source.inputs()  # runs a `definition` method that has not run yet
    with destination:
        core.clone(state_of(source).core, state_of(destination).core)


@contextmanager
def _captured_trace() -> Iterator[io.StringIO]:
    text, level = io.StringIO(), log.level
    log.addHandler(handler := logging.StreamHandler(text))
    log.setLevel(logging.DEBUG)
    try:
        yield text
    finally:
        log.setLevel(level)
        log.removeHandler(handler)
