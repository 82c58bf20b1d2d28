"""Other processes that run the passes, so that a model's definitions compile side by side.

They only fill the caches. Whatever goes wrong in one, the caller's own compile follows as if there
had been no worker, and raises the errors. A job and its plan are a line of JSON each.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

import torch

from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.text import parse_module
from fuser.runtime.cache.plan_cache import Variant, plan_from_json, plan_to_json
from fuser.runtime.common.counters import COUNTERS
from fuser.runtime.common.devices import device_spec_for
from fuser.runtime.common.diagnostics import dump_root, log, trace
from fuser.runtime.common.encoding import decode, encode
from fuser.runtime.common.signature import measure
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile import binaries, compiler
from fuser.runtime.compile.identity import COMPILER_ID
from fuser.runtime.compile.plan import Plan
from fuser.runtime.launch.executable import Executable
from fuser.runtime.program import Options, Program

_MAX_WORKERS = 6
_CORES_FOR_A_WORKER = 2
_IDLE_SECONDS = 120  # each holds a copy of torch


@dataclass
class _Job:
    program: Program
    values: dict[str, int]
    variant: Variant
    for_gpu: bool
    done: threading.Event = field(default_factory=threading.Event)

    def request(self) -> str:
        device_spec = encode(self.variant.device_spec, DeviceSpec)
        return json.dumps(
            {"ir": self.program.text, "values": self.values, "device_spec": device_spec}
        )

    def finish(self, plan: Plan) -> None:
        if self.for_gpu:
            binaries.request(self.program.lines.plan(plan).kernels, plan.device_spec.arch)
        self.program.cache.add(self.variant, Executable(plan))
        self.program.cache.write(self.variant, plan)
        COUNTERS.compiles += 1


class _Pool:
    """A thread looks after each process, from its start until it has been idle for long."""

    def __init__(self) -> None:
        self.started = self.ready = 0
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._lock = threading.Lock()

    def start(self, count: int) -> None:
        with self._lock:
            while self.started < count:
                self.started += 1
                threading.Thread(target=self._look_after, name="fuser-worker", daemon=True).start()

    def submit(self, job: _Job) -> bool:
        with self._lock:
            if self.ready:
                self._jobs.put(job)
            return bool(self.ready)

    def _look_after(self) -> None:
        try:
            with _spawn() as process:
                try:
                    if _exchange(process, None) == COMPILER_ID:
                        self._feed(process)
                finally:
                    process.kill()
        except (OSError, ValueError) as error:
            trace(f"a worker failed: {error}")
        finally:
            with self._lock:
                self.started -= 1

    def _feed(self, process: subprocess.Popen[str]) -> None:
        with self._lock:
            self.ready += 1
        try:
            with suppress(Empty):
                while job := self._jobs.get(timeout=_IDLE_SECONDS):
                    try:
                        if answer := json.loads(_exchange(process, job.request())):
                            job.finish(plan_from_json(answer))
                    finally:
                        job.done.set()
        finally:
            with self._lock:
                self.ready -= 1
                while not self.ready and not self._jobs.empty():
                    self._jobs.get().done.set()


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def start() -> None:
    """Returns at once. Workers take some seconds to start, and until then get no jobs."""
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    count = min(_MAX_WORKERS, (cores - 1) // _CORES_FOR_A_WORKER)
    choice = os.environ.get("FUSER_WORKERS", "")
    if choice and not choice.isdecimal():
        log.warning("FUSER_WORKERS is %r, which is no count; using %d workers", choice, count)
    if not dump_root():  # a dump needs the passes to run here
        _pool.start(int(choice) if choice.isdecimal() else count)


def are_ready() -> bool:
    return _pool.ready > 0


def compile_ahead(
    program: Program, inputs: Sequence[Input], device: torch.device
) -> threading.Event | None:
    """Gives a worker the plan for `inputs` to make, unless none is ready or a cache has the plan.
    The event is set when the worker is done, with or without success."""
    if not are_ready() or program.options != Options():
        return None
    variant, cache = Variant(device_spec_for(device)), program.cache
    if cache.find(variant, measure(program.inputs, inputs)) or cache.read(variant, inputs):
        return None
    job = _Job(program, program.bind(inputs), variant, device.type == "cuda")
    return job.done if _pool.submit(job) else None


def _spawn() -> subprocess.Popen[str]:
    """Not through `multiprocessing`, which would fork a process with threads, or import the user's
    script again."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""},
        process_group=0,  # Ctrl-C is for the user's process
    )


def _exchange(process: subprocess.Popen[str], request: str | None) -> str:
    assert process.stdin and process.stdout
    if request is not None:
        print(request, file=process.stdin, flush=True)
    return str(process.stdout.readline().strip())


def _compile(text: str, values: dict[str, int], device_spec: DeviceSpec) -> Plan:
    program = Program(parse_module(text, "<job>"))
    return compiler.compile_plan(
        lambda: compiler.specialize(program.module, values, device_spec, ()), program.options
    )


def _serve() -> None:
    """Ends with its input, and so with the process that started it."""
    print(COMPILER_ID, flush=True)
    for job in map(json.loads, sys.stdin):
        answer = None
        with suppress(Exception):
            answer = plan_to_json(
                _compile(job["ir"], job["values"], decode(job["device_spec"], DeviceSpec))
            )
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
