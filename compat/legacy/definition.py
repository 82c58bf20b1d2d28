"""The `FusionDefinition` of the first two generations, around one of the core."""

from __future__ import annotations

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import torch

from fuser.compat.legacy.cache import FusionCache
from fuser.compat.legacy.handles import Scalar, Tensor, Vector, unwrap, wrap
from fuser.compat.legacy.sched import SchedOperators
from fuser.compat.legacy.spellings import Spellings
from fuser.compat.placeholders import CommunicatorBackend
from fuser.frontend import definition as core
from fuser.frontend.executor import FusionExecutorCache, Inputs, cuda_source, flatten
from fuser.frontend.graph.data_type import DataType
from fuser.frontend.graph.handles import Val
from fuser.frontend.graph.source import Naming, function_source, repro_script
from fuser.frontend.profiler import FusionProfile
from fuser.runtime.common.devices import DeviceLike
from fuser.runtime.common.diagnostics import log
from fuser.runtime.common.torch_types import Input
from fuser.runtime.measure import profiler
from fuser.runtime.reference import validation


class Fusion:
    """Until March 2023, what a definition defined and what then ran it."""

    def __init__(self, fusion_id: int | None = None) -> None:
        self._fd = None if fusion_id is None else FusionDefinition(fusion_id)

    def define(self, fusion_id: int) -> None:
        self._fd = FusionDefinition(fusion_id)

    def defined(self) -> bool:
        return self._fd is not None

    def id(self) -> int | None:
        return self._definition().id()

    def execute(self, inputs: Inputs) -> list[torch.Tensor]:
        outputs: list[torch.Tensor] = self._definition().execute(inputs)
        return outputs

    def print(self) -> None:
        print(self._definition().fusion_ir(), end="")

    def _definition(self) -> FusionDefinition:
        if self._fd is None:
            raise RuntimeError("this Fusion is not defined; use `with FusionDefinition(it) as fd`")
        return self._fd


class _Ops:
    def __init__(self, fd: FusionDefinition) -> None:
        self._fd = fd

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._fd._define, self._fd._spellings.op(name))

    def __dir__(self) -> list[str]:
        return [*dir(self._fd._core.ops), "view"]

    def shape(self, arg: Tensor) -> Vector:
        return Vector(self._fd, unwrap(self.__getattr__("shape")(arg)))


class FusionDefinition:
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
        self.ops, self.sched = _Ops(self), SchedOperators(self)
        self._scheduled: core.FusionDefinition | None = None
        self._segments: list[FusionDefinition] = []
        self._max_length, self._length = max_length, 0
        self._handle = id if isinstance(id, Fusion) else None
        self._id: int | None = None
        self._profile: FusionProfile | None = None
        self._debug_output: str | None = None
        self._start()
        if id is not None and not isinstance(id, Fusion):
            core.clone(FusionCache.get()._find(id), self._core)
            self._id = id

    def __enter__(self) -> Self:
        if self._id is not None or (self._handle and self._handle.defined()):
            raise RuntimeError("the definition is finished; start a new FusionDefinition")
        self._start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        if error_type is None:
            self._finish()

    def __repr__(self) -> str:
        return f"\n{function_source(self._core._graph.recording, self._naming())}"

    def definition(self) -> None:
        raise NotImplementedError("nothing is defined; use a `with` block or override definition()")

    def define_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        tensor: Tensor = self._define(self._spellings.define_tensor, *args, **kwargs)
        return tensor

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> Tensor:
        handle: Tensor = self._define(self._core.from_pytorch, tensor, static_sizes)
        return handle

    def define_scalar(self, *args: Any, **kwargs: Any) -> Scalar:
        scalar: Scalar = self._define(self._spellings.define_scalar, *args, **kwargs)
        return scalar

    def define_constant(self, *args: Any, **kwargs: Any) -> Scalar:
        if not self._spellings.is_early:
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
            return Vector(self, unwrap(self._define(self._core.define_vector, given)))
        if dtype not in (DataType.Int, DataType.Int32, DataType.Index):
            raise RuntimeError(f"define_vector: expected an integer dtype, got {dtype}")
        for item in given:
            if not (isinstance(item, Val) or (isinstance(item, int) and item >= -1)):
                raise RuntimeError(f"define_vector: expected a scalar or an int >= -1, got {item}")
        return Vector(self, given)

    def define_ir(self, text: str) -> None:
        self._define(self._core.define_ir, text)

    def add_output(self, *args: Any, **kwargs: Any) -> None:
        self._define(self._spellings.add_output, *args, **kwargs)

    def id(self) -> int | None:
        return self._id

    def inputs(self) -> list[int]:
        return self._numbers(self._defined().fusion.inputs())

    def outputs(self) -> list[int]:
        return self._numbers(self._defined().fusion.outputs())

    def extents(self) -> list[int]:
        """The sizes of the input tensors count down from -1."""
        count = sum(handle._type.rank for handle in self._defined().fusion.inputs())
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
            inputs = fd._prepare(inputs, save_repro_inputs, _enable_options, _disable_options)
            if save_repro_inputs:
                self._core.fake_inputs = fd.fake_inputs
            by_hand = fd is self._scheduled and hasattr(self, "schedule")
            outputs = (fd.manual_execute if by_hand else fd.execute)(inputs, device=device)
        self._profile = FusionProfile.of(calls[-1], self._id or 0) if calls else None
        self._debug_output = None if trace is None else trace.getvalue()
        if hasattr(self, "multidevice_schedule"):
            return outputs, fd._any_executor().get_output_shardings()
        return outputs

    def validate(
        self, inputs: Inputs, reference_outputs: Sequence[torch.Tensor] | None = None, **kwargs: Any
    ) -> list[torch.Tensor]:
        values, is_sharded = flatten(inputs), hasattr(self, "multidevice_schedule")
        program = self._executor(values, override_user_schedule=True)._program()

        def run() -> list[torch.Tensor]:
            result = self.execute(values, **kwargs)
            return list(result[0] if is_sharded else result)

        return core.checked_run(program, values, kwargs.get("device"), run, reference_outputs)

    def getValTolerances(self, inputs: Inputs) -> list[tuple[float, float]]:
        return validation.tolerances(self._defined()._program(), flatten(inputs))

    def segment(self, inputs: Inputs) -> list[FusionDefinition]:
        self._defined().segment(inputs)
        return self.segments

    @property
    def segments(self) -> list[FusionDefinition]:
        """They follow the core's, which a run on other inputs may replace."""
        if [segment._core for segment in self._segments] != self._core.segments:
            self._segments = [FusionDefinition() for _ in self._core.segments]
            for segment, inner in zip(self._segments, self._core.segments):
                segment._start(inner)
                segment._finish()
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
        return cuda_source(self._executor(None, override_user_schedule)._last_plan())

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
        fd, values = self._core, None if inputs is None else flatten(inputs)
        return repro_script(fd._graph.recording, self._naming(), "nvfuser", fd._options, values)

    getReproString = repro_script_for

    @property
    def fake_inputs(self) -> Inputs:
        return self._core.fake_inputs

    def last_repro_script(self) -> str:
        """Without saved inputs, the script only defines the fusion."""
        return self.repro_script_for(getattr(self, "fake_inputs", None))

    def _has_schedule(self, override_user_schedule: bool) -> bool:
        is_by_hand = hasattr(self, "schedule") and not override_user_schedule
        return is_by_hand or hasattr(self, "multidevice_schedule")

    def _user_scheduled(self, inputs: Sequence[Input]) -> core.FusionDefinition:
        if self._scheduled is None:
            with self.sched._scheduling(inputs) as copy:
                for name in ("multidevice_schedule", "schedule"):
                    if method := getattr(self, name, None):
                        method()
            self._scheduled = copy
        return self._scheduled

    def _executor(
        self, inputs: Sequence[Input] | None, override_user_schedule: bool
    ) -> FusionExecutorCache:
        """Without `inputs`, the one that has run."""
        fd = self._defined()
        if self._has_schedule(override_user_schedule):
            fd = self._scheduled or fd if inputs is None else self._user_scheduled(inputs)
        if fd is self._scheduled and hasattr(self, "schedule"):
            return FusionExecutorCache(fd.fusion, auto_schedule=False)
        return fd._any_executor()

    def _start(self, inner: core.FusionDefinition | None = None) -> None:
        self._core, self._length = inner or core.FusionDefinition(), 0
        self._spellings = Spellings(self._core)
        self._spellings.is_early = self._handle is not None

    def _finish(self) -> None:
        self._id = FusionCache.get()._register(self._core)
        if self._handle:
            self._handle._fd = self

    def _defined(self) -> core.FusionDefinition:
        if self._id is None:
            if self._length and type(self).definition is FusionDefinition.definition:
                raise RuntimeError("the definition is incomplete; its `with` block has not ended")
            self._start()
            self.definition()
            self._finish()
        return self._core

    def _define(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._id is not None:
            raise RuntimeError("the definition is finished; start a new FusionDefinition")
        if self._length >= self._max_length:
            raise RuntimeError(
                f"the definition has over {self._max_length} calls; raise max_length"
            )
        result = function(*unwrap(args), **{key: unwrap(value) for key, value in kwargs.items()})
        self._length += 1
        return wrap(self, result)

    def _naming(self) -> Naming:
        name = "nvfuser_incomplete_fusion" if self._id is None else f"nvfuser_fusion_id{self._id}"
        return Naming(name, "T", "S")

    def _numbers(self, handles: Sequence[Val]) -> list[int]:
        return [self._core._graph.recording.numbers[handle] for handle in handles]


def clone(source: FusionDefinition, destination: FusionDefinition, /) -> None:
    """Fills the undefined `destination` with the definition of `source`."""
    original = source._defined()
    with destination:
        core.clone(original, destination._core)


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
