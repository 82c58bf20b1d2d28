"""Where a call runs, and the limits of that device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch

from fuser.dialects.sched.device import DeviceSpec
from fuser.runtime.common.signature import InputError
from fuser.runtime.common.torch_types import Input

DeviceLike = int | str | torch.device | None
SIMULATOR = torch.device("cpu")
_H100 = DeviceSpec()
_cluster_limits: dict[torch.device, int] = {}


class ClusterTooLarge(RuntimeError):
    """The driver cannot place a kernel's cluster, as on a part of a GPU. No property tells that."""

    def __init__(self, message: str, blocks: int) -> None:
        super().__init__(message)
        self.blocks = blocks


def choose_device(inputs: Sequence[Input], wanted: DeviceLike) -> torch.device:
    """A CUDA device, the CPU for the simulator, or meta. A 0-dim CPU tensor goes along with any."""
    placed = [
        (position, value.device)
        for position, value in enumerate(inputs)
        if isinstance(value, torch.Tensor) and (value.ndim or not value.is_cpu)
    ]
    if placed and all(device.type == "meta" for _, device in placed):
        return placed[0][1]
    if wanted is not None:
        device, reason = parse_device(wanted), "as asked for"
    elif placed:
        position, device = next((pair for pair in placed if pair[1].type == "cuda"), placed[0])
        reason = f"like input {position}"
    else:
        return torch.device("cuda", 0) if torch.cuda.is_available() else SIMULATOR
    for position, actual in placed:
        if actual.type not in ("cuda", "cpu"):
            raise InputError(
                f"input {position}: expected a CUDA or CPU tensor, got one on {actual}"
            )
        if actual != device:
            raise InputError(
                f"input {position}: expected a tensor on {device}, {reason}, got one on {actual}"
            )
    return device


def parse_device(wanted: int | str | torch.device) -> torch.device:
    device = _parse(wanted)
    if device.index is None and device is not SIMULATOR:
        return torch.device("cuda", torch.cuda.current_device())
    return device


@lru_cache(maxsize=256)
def _parse(wanted: int | str | torch.device) -> torch.device:
    device = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    if device.type == "cpu":
        return SIMULATOR
    if device.type != "cuda":
        raise InputError(f"expected a CUDA device or the CPU, got {device}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"{device} was asked for, but there are {torch.cuda.device_count()} GPUs")
    return device


def device_spec_for(device: torch.device, limits: DeviceSpec | None = None) -> DeviceSpec:
    """The simulator stands in for an H100. `limits` replace all but a GPU's architecture."""
    if device.type != "cuda":
        spec = limits or _H100
    else:
        spec = replace(limits, arch=_query(device).arch) if limits else _query(device)
    limit = _cluster_limits.get(device, spec.cluster_blocks)
    return replace(spec, cluster_blocks=limit) if limit < spec.cluster_blocks else spec


def limit_clusters(device: torch.device, blocks: int) -> bool:
    """Later plans have no larger clusters. Says whether that is news."""
    if is_lower := blocks < _cluster_limits.get(device, blocks + 1):
        _cluster_limits[device] = blocks
    return is_lower


def allows_tf32() -> bool:
    """Whether torch lets the factors of a product of float32 be rounded."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


@cache
def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "simulator"


@cache
def _query(device: torch.device) -> DeviceSpec:
    found: Any = torch.cuda.get_device_properties(device)
    arch = 10 * found.major + found.minor
    if arch < 80:
        raise RuntimeError(f"{found.name} has compute capability {arch / 10}; 8.0 is the least")
    return DeviceSpec(
        arch=arch,
        sms=found.multi_processor_count,
        sm_threads=found.max_threads_per_multi_processor,
        sm_registers=found.regs_per_multiprocessor,
        block_shared=found.shared_memory_per_block_optin,
        sm_shared=found.shared_memory_per_multiprocessor,
        # 8 blocks is what every device with clusters allows; the data-centre devices allow 16.
        cluster_blocks=1 if arch < 90 else 16 if found.major in (9, 10) else 8,
    )
