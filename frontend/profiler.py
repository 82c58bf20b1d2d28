"""nvFuser's profiler objects, filled from the runtime's records."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self

from fuser.runtime.measure.profiler import CallRecord, KernelRecord, record


@dataclass(frozen=True)
class KernelProfile:
    name: str
    scheduler: str
    segment_id: int
    device: int
    stream: int
    correlation_id: int
    """The launch's position in the call."""
    time_ms: float
    compile_time_ms: float
    effective_bandwidth_gbs: float
    percentage_peak_bandwidth: float
    grid_str: str
    block_str: str
    cluster_str: str
    shared_mem_str: str
    registers: int
    input_bytes: int
    output_bytes: int

    @classmethod
    def of(cls, kernel: KernelRecord) -> Self:
        return cls(
            name=kernel.name,
            scheduler=kernel.scheduler,
            segment_id=kernel.segment,
            device=kernel.device,
            stream=kernel.stream,
            correlation_id=kernel.segment,
            time_ms=kernel.time_ms,
            compile_time_ms=kernel.compile_ms,
            effective_bandwidth_gbs=kernel.bandwidth_gbs,
            percentage_peak_bandwidth=kernel.peak_percent,
            grid_str=f"[{kernel.blocks}, 1, 1]",
            block_str=f"[{kernel.threads}, 1, 1]",
            cluster_str=f"[{kernel.cluster}, 1, 1]",
            shared_mem_str=f"[{kernel.shared_bytes}, 0]",
            registers=kernel.registers,
            input_bytes=kernel.input_bytes,
            output_bytes=kernel.output_bytes,
        )


@dataclass(frozen=True)
class FusionProfile:
    fusion_id: int
    segments: int
    kernel_profiles: list[KernelProfile]
    cuda_evt_time_ms: float
    host_time_ms: float
    compile_time_ms: float
    kernel_time_ms: float
    effective_bandwidth_gbs: float
    percentage_peak_bandwith: float  # so spelled in nvFuser
    input_bytes: int
    output_bytes: int
    verbose: bool = False

    @classmethod
    def of(cls, call: CallRecord, fusion_id: int = 0) -> Self:
        return cls(
            fusion_id=fusion_id,
            segments=len(call.kernels),
            kernel_profiles=[KernelProfile.of(kernel) for kernel in call.kernels],
            cuda_evt_time_ms=call.device_ms,
            host_time_ms=call.host_ms,
            compile_time_ms=call.compile_ms,
            kernel_time_ms=call.kernel_ms,
            effective_bandwidth_gbs=call.bandwidth_gbs,
            percentage_peak_bandwith=call.peak_percent,
            input_bytes=call.input_bytes,
            output_bytes=call.output_bytes,
        )


class PythonProfiler:
    """Times the calls that this thread makes in a `with` block. `profile` describes the last."""

    def __init__(self, auto_scheduled: bool = True) -> None:
        """With `auto_scheduled=False`, each kernel's scheduler is reported as "user"."""
        self._auto_scheduled = auto_scheduled
        self._calls: list[CallRecord] = []
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        global _latest
        self._calls = self._stack.enter_context(record())
        _latest = self
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def profile(self) -> FusionProfile:
        if not self._calls:
            raise RuntimeError("nothing was profiled; call execute inside the profiler's block")
        profile = FusionProfile.of(self._calls[-1])
        if self._auto_scheduled:
            return profile
        kernels = [replace(kernel, scheduler="user") for kernel in profile.kernel_profiles]
        return replace(profile, kernel_profiles=kernels)


_latest: PythonProfiler | None = None


def get_fusion_profile() -> FusionProfile:
    """The profile of the profiler that was entered last."""
    return (_latest or PythonProfiler()).profile


def reset_profiler() -> None:
    global _latest
    _latest = None
