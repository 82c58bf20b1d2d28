"""`nvfuser_direct`, the generation from May 2025 on. It is fuser's own interface, and in addition
functions that act on a current fusion."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Sequence
from typing import Any, ClassVar, Self, cast

import torch

from fuser.compat.common.attention import with_dropout_fourth
from fuser.compat.common.placeholders import CommunicatorBackend, IdMappingMode, MatmulParams
from fuser.compat.common.versions import NvfuserVersion, answering_to
from fuser.frontend import definition
from fuser.frontend import multidevice as multidevice
from fuser.frontend.executor import FusionExecutorCache
from fuser.frontend.fusion import Fusion, checked_state
from fuser.frontend.fusion_state import FusionState
from fuser.frontend.graph.data_type import DataType
from fuser.frontend.graph.handles import Statement, Val
from fuser.frontend.graph.layouts import compute_tensor_descriptor
from fuser.frontend.graph.recording import BroadcastCall as BroadcastOp
from fuser.frontend.graph.recording import RecordedCall as Expr
from fuser.frontend.graph.recording import ReshapeCall as ReshapeOp
from fuser.frontend.graph.recording import SqueezeCall as SqueezeOp
from fuser.frontend.graph.recording import handles_in
from fuser.frontend.inputs import Inputs, flatten
from fuser.frontend.kernel_executor import KernelExecutor
from fuser.frontend.lru import LRUCache, LruFusionCache
from fuser.frontend.multidevice import execute_with_dtensors
from fuser.frontend.ops import Operators
from fuser.frontend.profiler import (
    FusionProfile,
    KernelProfile,
    PythonProfiler,
    get_fusion_profile,
    reset_profiler,
)
from fuser.frontend.sched import Sched
from fuser.frontend.scheduling.graph import graph_of
from fuser.frontend.scheduling.handles import IterDomain, Merge, Split, TensorDomain, TensorView
from fuser.frontend.scheduling.types import CacheOp, LoadStoreOpType, MemoryType, ParallelType
from fuser.frontend.source import Naming, function_source
from fuser.frontend.tuning import (
    CompileParams,
    HeuristicParams,
    LaunchParams,
    PointwiseParams,
    ReductionParams,
    SchedulerType,
)
from fuser.runtime.common.facade import state_of
from fuser.runtime.program import Program
from fuser.runtime.reference import validation

__all__ = [
    "BroadcastOp", "CacheOp", "CommunicatorBackend", "CompileParams", "DataType", "Expr", "Fusion",
    "FusionDefinition", "FusionExecutorCache", "FusionGuard", "FusionProfile", "HeuristicParams",
    "IdMappingMode", "IterDomain", "KernelExecutor", "KernelProfile", "LRUCache", "LaunchParams",
    "LoadStoreOpType", "LruFusionCache", "MatmulParams", "MemoryType", "Merge", "ParallelType",
    "PointwiseParams", "PythonProfiler", "ReductionParams", "ReshapeOp", "SchedulerType", "Split",
    "SqueezeOp", "Statement", "TensorDomain", "TensorView", "Val", "__version__",
    "compute_tensor_descriptor", "define_scalar", "define_tensor", "execute_with_dtensors",
    "get_fusion_profile", "get_val_tolerances", "reset_profiler", "translate_fusion",
    "validate_with_auto_inferred_outputs", "version",
]  # fmt: skip

__version__ = answering_to("0.2.36")


def version() -> NvfuserVersion:
    return __version__


class _Guards(threading.local):
    def __init__(self) -> None:
        self.fusions: dict[int, Fusion] = {}
        """The fusion of each live guard by the guard's id, from the oldest to the newest."""


_GUARDS = _Guards()


class FusionGuard:
    """Makes `fusion` the current one, until the guard is deleted or its `with` block ends."""

    def __init__(self, fusion: Fusion) -> None:
        self._fusions = _GUARDS.fusions
        if not isinstance(fusion, Fusion):
            raise TypeError(f"FusionGuard: expected a Fusion, got {type(fusion).__name__}")
        self._fusions[id(self)] = fusion

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._fusions.pop(id(self), None)

    def __del__(self) -> None:
        self.__exit__()


def _current(name: str) -> FusionState:
    if not _GUARDS.fusions:
        raise RuntimeError(f"{name}: no fusion is current; call it in a FusionDefinition's block")
    return state_of(next(reversed(_GUARDS.fusions.values())))


def define_tensor(*args: Any, **kwargs: Any) -> TensorView:
    return _current("define_tensor").builder.define_tensor(*args, **kwargs)


def define_scalar(*args: Any, **kwargs: Any) -> Val:
    return _current("define_scalar").builder.define_scalar(*args, **kwargs)


class _DirectOps:
    def __init__(self, ops: Operators) -> None:
        self._ops = ops

    def sdpfa_fwd(self, *args: Any, **kwargs: Any) -> Any:
        """A scalar in the place of `bias` or `mask` shows a call in the older signature."""
        if len(args) > 6 or all(isinstance(arg, TensorView | None) for arg in args[3:5]):
            return self._ops.sdpfa_fwd(*args, **kwargs)
        return with_dropout_fourth(self._ops.sdpfa_fwd, *args, **kwargs)

    def take_along_axis(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        """nvFuser converts a Float index, and Thunder's cross entropy counts on that."""
        if isinstance(index, TensorView) and index.dtype() is DataType.Float:
            index = cast(TensorView, self._ops.cast(index, DataType.Int))
        return self._ops.take_along_axis(arg, index, dim)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def __dir__(self) -> list[str]:
        return dir(self._ops)


class _CurrentOps:
    """The module `ops`."""

    def __getattr__(self, name: str) -> Any:
        getattr(FusionState().builder.ops, name)  # an unknown name fails now, and not when called

        def op(*args: Any, **kwargs: Any) -> Any:
            return getattr(_DirectOps(_current(name).builder.ops), name)(*args, **kwargs)

        return op


class _CurrentSched:
    """The module `schedule`. A call acts on the fusion of its tensors, or else the current one."""

    def __getattr__(self, name: str) -> Any:
        if isinstance(inspect.getattr_static(Sched, name), staticmethod):
            return getattr(Sched, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            given = next(handles_in([*args, *kwargs.values()]), None)
            graph = _current(name).graph if given is None else graph_of(given)
            return getattr(Sched(graph), name)(*args, **kwargs)

        return call


current_ops = _CurrentOps()
current_sched = _CurrentSched()


class FusionDefinition(definition.FusionDefinition):
    _PACKAGE: ClassVar = "nvfuser_direct"

    def __init__(
        self, *, exact: bool = False, index_type: DataType | None = None, matmul: str = "auto"
    ) -> None:
        super().__init__(exact=exact, index_type=index_type, matmul=matmul)
        self.ops = cast(Operators, _DirectOps(self.ops))

    def __enter__(self) -> Self:
        self._fusion_guard = FusionGuard(self.fusion)
        return self

    def __exit__(self, *exception: object) -> None:
        self._fusion_guard.__exit__()


def _reference_of(fusion: Fusion) -> Program:
    state = checked_state(fusion)
    return state.manual_program() if state.is_scheduled else state.unscheduled_program()


def translate_fusion(fusion: Fusion) -> str:
    return function_source(checked_state(fusion).graph.recording, Naming())


def get_val_tolerances(fusion: Fusion, inputs: Inputs) -> list[tuple[float, float]]:
    """The absolute and the relative tolerance that `validate` gives each output."""
    return validation.tolerances(_reference_of(fusion), flatten(inputs))


def validate_with_auto_inferred_outputs(
    fusion: Fusion, outputs: Sequence[torch.Tensor], inputs: Inputs
) -> None:
    """Raises `AssertionError` unless `outputs` match the fusion, evaluated op by op in torch."""
    validation.check(_reference_of(fusion), flatten(inputs), outputs)
