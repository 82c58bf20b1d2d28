"""A fusion compiler for NVIDIA GPUs. The names in `__all__` are its public Python interface."""

import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fuser.frontend.data_type import DataType
    from fuser.frontend.definition import FusionDefinition, clone, load
    from fuser.frontend.executor import FusionExecutorCache
    from fuser.frontend.fusion import Fusion
    from fuser.frontend.handles import TensorView, Val
    from fuser.frontend.layouts import compute_tensor_descriptor
    from fuser.frontend.lru import LRUCache, LruFusionCache
    from fuser.frontend.profiler import PythonProfiler
    from fuser.frontend.torch_backend.report import report
    from fuser.runtime.counters import stats

__all__ = [
    "DataType",
    "Fusion",
    "FusionDefinition",
    "FusionExecutorCache",
    "LRUCache",
    "LruFusionCache",
    "PythonProfiler",
    "TensorView",
    "Val",
    "clone",
    "compute_tensor_descriptor",
    "load",
    "report",
    "stats",
]
__version__ = "0.1.0"

_IMPORTED_AT = time.time()  # the disk cache distrusts source files that change after this

# Imported on first use, so that `fuser-opt` starts without torch.
_HOMES = {
    "DataType": "fuser.frontend.data_type",
    "Fusion": "fuser.frontend.fusion",
    "FusionDefinition": "fuser.frontend.definition",
    "FusionExecutorCache": "fuser.frontend.executor",
    "LRUCache": "fuser.frontend.lru",
    "LruFusionCache": "fuser.frontend.lru",
    "PythonProfiler": "fuser.frontend.profiler",
    "TensorView": "fuser.frontend.handles",
    "Val": "fuser.frontend.handles",
    "clone": "fuser.frontend.definition",
    "compute_tensor_descriptor": "fuser.frontend.layouts",
    "load": "fuser.frontend.definition",
    "report": "fuser.frontend.torch_backend.report",
    "stats": "fuser.runtime.counters",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fuser' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
