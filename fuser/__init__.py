"""A fusion compiler for NVIDIA GPUs. The names in `__all__` are its public Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fuser.frontend.version import VERSION as _VERSION

if TYPE_CHECKING:
    from fuser.frontend import multidevice
    from fuser.frontend.definition import FusionDefinition, clone
    from fuser.frontend.exporting import export
    from fuser.frontend.loading import load
    from fuser.frontend.executor import FusionExecutorCache
    from fuser.frontend.fusion import Fusion
    from fuser.frontend.graph.data_type import DataType
    from fuser.frontend.graph.handles import Val
    from fuser.frontend.graph.layouts import compute_tensor_descriptor
    from fuser.frontend.kernel_executor import KernelExecutor
    from fuser.frontend.lru import LRUCache, LruFusionCache
    from fuser.frontend.multidevice import execute_with_dtensors
    from fuser.frontend.profiler import PythonProfiler
    from fuser.frontend.scheduling.handles import IterDomain, TensorView
    from fuser.frontend.scheduling.types import CacheOp, LoadStoreOpType, MemoryType, ParallelType
    from fuser.frontend.torch_backend.report import report
    from fuser.frontend.tuning import (
        CompileParams,
        HeuristicParams,
        LaunchParams,
        PointwiseParams,
        ReductionParams,
        SchedulerType,
        TransposeParams,
    )
    from fuser.runtime.autotune.report import TuningReport
    from fuser.runtime.common.counters import stats

__all__ = [
    "CacheOp",
    "CompileParams",
    "DataType",
    "Fusion",
    "FusionDefinition",
    "FusionExecutorCache",
    "HeuristicParams",
    "IterDomain",
    "KernelExecutor",
    "LRUCache",
    "LaunchParams",
    "LoadStoreOpType",
    "LruFusionCache",
    "MemoryType",
    "ParallelType",
    "PointwiseParams",
    "PythonProfiler",
    "ReductionParams",
    "SchedulerType",
    "TensorView",
    "TransposeParams",
    "TuningReport",
    "Val",
    "clone",
    "compute_tensor_descriptor",
    "execute_with_dtensors",
    "export",
    "load",
    "multidevice",
    "report",
    "stats",
]
__version__ = _VERSION

# Imported on first use, so that `fuser-opt` starts without torch.
_MODULES = {
    "CacheOp": "fuser.frontend.scheduling.types",
    "CompileParams": "fuser.frontend.tuning",
    "DataType": "fuser.frontend.graph.data_type",
    "Fusion": "fuser.frontend.fusion",
    "FusionDefinition": "fuser.frontend.definition",
    "FusionExecutorCache": "fuser.frontend.executor",
    "HeuristicParams": "fuser.frontend.tuning",
    "IterDomain": "fuser.frontend.scheduling.handles",
    "KernelExecutor": "fuser.frontend.kernel_executor",
    "LRUCache": "fuser.frontend.lru",
    "LaunchParams": "fuser.frontend.tuning",
    "LoadStoreOpType": "fuser.frontend.scheduling.types",
    "LruFusionCache": "fuser.frontend.lru",
    "MemoryType": "fuser.frontend.scheduling.types",
    "ParallelType": "fuser.frontend.scheduling.types",
    "PointwiseParams": "fuser.frontend.tuning",
    "PythonProfiler": "fuser.frontend.profiler",
    "ReductionParams": "fuser.frontend.tuning",
    "SchedulerType": "fuser.frontend.tuning",
    "TensorView": "fuser.frontend.scheduling.handles",
    "TransposeParams": "fuser.frontend.tuning",
    "TuningReport": "fuser.runtime.autotune.report",
    "Val": "fuser.frontend.graph.handles",
    "clone": "fuser.frontend.definition",
    "compute_tensor_descriptor": "fuser.frontend.graph.layouts",
    "execute_with_dtensors": "fuser.frontend.multidevice",
    "export": "fuser.frontend.exporting",
    "load": "fuser.frontend.loading",
    "report": "fuser.frontend.torch_backend.report",
    "stats": "fuser.runtime.common.counters",
}
_SUBMODULES = {"multidevice": "fuser.frontend.multidevice"}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(_SUBMODULES[name])
    if name not in _MODULES:
        raise AttributeError(f"module 'fuser' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
