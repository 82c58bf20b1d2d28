"""nvFuser's `pytorch_utils`."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from unittest import SkipTest

import torch

from fuser.dialects.common.dtypes import Number
from fuser.frontend.graph.data_type import DataType, from_torch
from fuser.runtime.launch.gpu import peak_bandwidth

__all__ = [
    "DEVICE_PROPERTIES",
    "DataType",
    "get_device_properties",
    "python_scalar_to_nvfuser_dtype",
    "retry_on_oom_or_skip_test",
    "torch_dtype_to_nvfuser_dtype",
]

P = ParamSpec("P")
T = TypeVar("T")

_NUMBER_TYPES: dict[type, DataType] = {
    bool: DataType.Bool,
    int: DataType.Int,
    float: DataType.Double,
    complex: DataType.ComplexDouble,
}


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    """Raises `KeyError` for a type that has no `DataType`."""
    return from_torch(dtype) if isinstance(dtype, torch.dtype) else _NUMBER_TYPES[dtype]


def python_scalar_to_nvfuser_dtype(a: Number) -> DataType:
    return _NUMBER_TYPES[type(a)]


def get_device_properties() -> dict[str, Any]:
    """Those of the current GPU."""
    device = torch.cuda.current_device()
    device_spec: Any = torch.cuda.get_device_properties(device)
    return {
        "gpu_name": device_spec.name,
        "gpu_compute_capability_major": device_spec.major,
        "gpu_compute_capability_minor": device_spec.minor,
        "gpu_gmem_bytes": device_spec.total_memory,
        "gpu_l2_bytes": device_spec.L2_cache_size,
        "gpu_sm_count": device_spec.multi_processor_count,
        "gpu_smem_bytes_per_block": device_spec.shared_memory_per_block,
        "gpu_smem_bytes_per_sm": device_spec.shared_memory_per_multiprocessor,
        "gpu_regs_per_sm": device_spec.regs_per_multiprocessor,
        "gpu_max_threads_per_sm": device_spec.max_threads_per_multi_processor,
        "gpu_peak_bandwidth_gbps": peak_bandwidth(device) / 1e9,
    }


DEVICE_PROPERTIES = get_device_properties() if torch.cuda.is_available() else None


def retry_on_oom_or_skip_test(test: Callable[P, T]) -> Callable[P, T]:
    """Out of memory, the test runs again after torch's cache is emptied, and then is skipped."""

    @wraps(test)
    def retrying(*args: P.args, **kwargs: P.kwargs) -> T:
        for _ in range(2):
            try:
                return test(*args, **kwargs)
            except torch.OutOfMemoryError:
                pass  # the traceback holds the tensors until this block ends
            gc.collect()
            torch.cuda.empty_cache()
        raise SkipTest("the device ran out of memory twice")

    return retrying
