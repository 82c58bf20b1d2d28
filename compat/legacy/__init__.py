"""`nvfuser`, the generation from 2023 to February 2026, with the spellings of all those years."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.compat.common.placeholders import CommunicatorBackend, MatmulParams
from fuser.compat.common.versions import NvfuserVersion, answering_to
from fuser.compat.legacy.cache import (
    FusionCache,
    disable_automatic_serialization,
    enable_automatic_serialization,
    serialize,
)
from fuser.compat.legacy.definition import Fusion, FusionDefinition, clone
from fuser.compat.legacy.handles import Scalar, Tensor, Vector
from fuser.frontend.graph.data_type import DataType
from fuser.frontend.graph.layouts import (
    Contiguity,
    check_strides,
    compute_tensor_descriptor,
    contiguity_in,
)
from fuser.frontend.multidevice import Communicator, DeviceMesh, Sharding
from fuser.frontend.profiler import FusionProfile, KernelProfile
from fuser.frontend.scheduling.types import CacheOp, LoadStoreOpType, MemoryType, ParallelType
from fuser.frontend.tuning import (
    CompileParams,
    HeuristicParams,
    LaunchParams,
    PointwiseParams,
    ReductionParams,
    SchedulerType,
)

__all__ = [
    "CacheOp", "Communicator", "CommunicatorBackend", "CompileParams", "DataType", "DeviceMesh",
    "Fusion", "FusionCache", "FusionDefinition", "FusionProfile", "HeuristicParams",
    "KernelProfile", "LaunchParams", "LoadStoreOpType", "MatmulParams", "MemoryType",
    "ParallelType", "PointwiseParams", "ReductionParams", "Scalar", "SchedulerType", "Sharding",
    "Tensor", "Vector", "__version__", "clone", "compute_contiguity", "compute_tensor_descriptor",
    "disable_automatic_serialization", "enable_automatic_serialization", "serialize", "version",
]  # fmt: skip

__version__ = answering_to("0.2.35")


def version() -> NvfuserVersion:
    return __version__


def compute_contiguity(sizes: Sequence[int], strides: Sequence[int]) -> Contiguity:
    """In the logical order of the dimensions. A size of 1 or a stride of 0 gives None."""
    check_strides(sizes, strides)
    return contiguity_in(range(len(sizes)), sizes, strides)
