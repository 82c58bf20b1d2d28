"""Times calls and their kernels: with CUDA events on a GPU, and by the clock on the simulator."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from fuser.dialects.common.tensor import Passing
from fuser.runtime.common.counters import COUNTERS
from fuser.runtime.common.torch_private import spin
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile.nvrtc import HAS_NVRTC
from fuser.runtime.compile.plan import Launch, LibraryCall
from fuser.runtime.launch.executable import BoundPlan
from fuser.runtime.launch.gpu import peak_bandwidth

_SLEEP_CYCLES = 400_000  # about 0.2 ms for each step, in which the host queues it


@dataclass(frozen=True, kw_only=True)
class _Transfer:
    input_bytes: int
    output_bytes: int
    bandwidth_gbs: float
    peak_percent: float
    """The bandwidth as a share of the memory's nominal one. It is 0 on the simulator."""


@dataclass(frozen=True, kw_only=True)
class KernelRecord(_Transfer):
    name: str
    scheduler: str
    segment: int
    device: int
    stream: int
    time_ms: float
    compile_ms: float = 0.0
    """What NVRTC took for this kernel, whenever that was."""
    blocks: int = 0
    threads: int = 0
    cluster: int = 0
    shared_bytes: int = 0
    registers: int = 0


@dataclass(frozen=True, kw_only=True)
class CallRecord(_Transfer):
    key: str
    host_ms: float
    """The host's time, which excludes compiling and includes recording the events."""
    compile_ms: float
    device_ms: float
    kernel_ms: float
    kernels: list[KernelRecord]


RECORDS: ContextVar[list[CallRecord] | None] = ContextVar("records", default=None)


@contextmanager
def record() -> Iterator[list[CallRecord]]:
    """Each call that this thread makes in the block waits for the device, and joins the list."""
    records: list[CallRecord] = []
    token = RECORDS.set(records)
    try:
        yield records
    finally:
        RECORDS.reset(token)


class _WallClock:
    stream = 0

    def __init__(self) -> None:
        self._marks: list[float] = []

    def mark(self) -> None:
        self._marks.append(time.perf_counter())

    def milliseconds(self) -> list[float]:
        return [1e3 * (mark - self._marks[0]) for mark in self._marks]


class _EventClock:
    def __init__(self, device: torch.device, steps: int) -> None:
        self._stream = torch.cuda.current_stream(device)
        self.stream: int = self._stream.cuda_stream
        self._marks: list[torch.Event] = []
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("a call cannot be profiled while a CUDA graph is captured")
            # Otherwise the device would wait for the host between two events.
            spin(_SLEEP_CYCLES * (steps + 1))

    def mark(self) -> None:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(self._stream)
        self._marks.append(event)

    def milliseconds(self) -> list[float]:
        self._marks[-1].synchronize()
        return [self._marks[0].elapsed_time(mark) for mark in self._marks]


def measure(
    key: str, prepare: Callable[[], BoundPlan], inputs: Sequence[Input], records: list[CallRecord]
) -> list[torch.Tensor]:
    """Makes a call, and adds its record."""
    compiled_before, start = COUNTERS.compile_seconds, time.perf_counter()
    bound = prepare()
    compile_seconds = COUNTERS.compile_seconds - compiled_before
    host_seconds = max(time.perf_counter() - start - compile_seconds, 0.0)
    plan = bound.plan
    steps = [step for step in plan.steps if isinstance(step, Launch | LibraryCall)]
    run = bound.timed(lambda: clock.mark())
    clock = _WallClock() if bound.simulator else _EventClock(bound.device, len(steps))

    clock.mark()
    start = time.perf_counter()
    outputs = run(inputs)
    host_seconds += time.perf_counter() - start
    clock.mark()
    _, *marks, end = clock.milliseconds()

    kernels = [
        _kernel_record(bound, step, segment, clock.stream, after - before)
        for segment, (step, before, after) in enumerate(zip(steps, marks[::2], marks[1::2]))
    ]
    kernel_ms = sum(kernel.time_ms for kernel in kernels)
    transfer = _transfer(bound, range(plan.input_count), plan.outputs, kernel_ms)
    records.append(
        CallRecord(
            key=key,
            host_ms=1e3 * host_seconds,
            compile_ms=1e3 * compile_seconds,
            device_ms=end,
            kernel_ms=kernel_ms,
            kernels=kernels,
            **vars(transfer),
        )
    )
    return outputs


def _kernel_record(
    bound: BoundPlan, step: Launch | LibraryCall, segment: int, stream: int, time_ms: float
) -> KernelRecord:
    device = -1 if bound.simulator else bound.device.index
    written = step.written if isinstance(step, Launch) else step.results
    read = [slot for slot in step.args if slot not in written]
    common = vars(_transfer(bound, read, written, time_ms))
    common |= {"segment": segment, "device": device, "stream": stream, "time_ms": time_ms}
    if isinstance(step, LibraryCall):
        return KernelRecord(name=step.function, scheduler="library", **common)
    kernel = step.kernel
    if HAS_NVRTC or not bound.simulator:
        binary = bound.executable.binaries()[kernel.name]
        common |= {"compile_ms": 1e3 * binary.seconds, "registers": binary.registers}
    return KernelRecord(
        name=kernel.name,
        scheduler=kernel.scheduler,
        blocks=step.blocks.evaluate(bound.values),
        threads=kernel.config.threads,
        cluster=kernel.config.cluster,
        shared_bytes=kernel.config.shared_bytes,
        **common,
    )


def _transfer(
    bound: BoundPlan, read: Iterable[int], written: Iterable[int], milliseconds: float
) -> _Transfer:
    def size(slots: Iterable[int]) -> int:
        types = (bound.plan.slots[slot] for slot in set(slots))
        in_memory = (type_ for type_ in types if type_.passing is Passing.MEMORY)
        return sum(type_.stored_bytes.evaluate(bound.values) for type_ in in_memory)

    input_bytes, output_bytes = size(read), size(written)
    rate = 1e3 * (input_bytes + output_bytes) / milliseconds if milliseconds else 0.0
    peak = 0.0 if bound.simulator else peak_bandwidth(bound.device.index)
    return _Transfer(
        input_bytes=input_bytes,
        output_bytes=output_bytes,
        bandwidth_gbs=rate / 1e9,
        peak_percent=100 * rate / peak if peak else 0.0,
    )
