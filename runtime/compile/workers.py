"""Other processes that run passes, so that a model's graphs and segments compile side by side.

Whatever goes wrong in one, the caller then runs those passes itself, and raises the errors. A job
and its answer are a line of JSON each. A worker needs no torch, so it starts within a second.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from xdsl.dialects.builtin import ModuleOp, UnknownLoc

from fuser.dialects.common.locations import (
    NO_ORIGIN,
    Place,
    defining_ops,
    location_at,
    mark_origins,
    origin,
    place,
)
from fuser.dialects.text import parse_module
from fuser.runtime.common.diagnostics import log, trace
from fuser.runtime.common.encoding import decode, encode
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.common.stack import with_room_for_frames
from fuser.runtime.compile.compiler import Options, early_passes, lower, run_passes
from fuser.runtime.compile.identity import COMPILER_ID
from fuser.runtime.compile.plan import Plan, plan_from_json, plan_to_json

T = TypeVar("T")

_MAX_WORKERS = 8
_CORES_FOR_A_WORKER = 2
_IDLE_SECONDS = 120


class _Job(NamedTuple):
    request: str
    read: Callable[[Any], Any]
    """Makes the result of the answer."""
    result: Future[Any]


class _Background(threading.Thread):
    pass


class _Pool:
    """A thread looks after each process, from its start until it has been idle for long."""

    def __init__(self) -> None:
        self.started = self.ready = 0
        self.starts_on_demand = False
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._lock = threading.Lock()

    def start(self, count: int) -> None:
        with self._lock:
            self.starts_on_demand = False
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
                    result = None
                    try:
                        answer = json.loads(_exchange(process, job.request))
                        if "result" in answer:
                            result = job.read(answer["result"])
                        else:
                            trace(f"a worker failed on a module: {answer['error']}")
                    finally:
                        job.result.set_result(result)
        finally:
            with self._lock:
                self.ready -= 1
                while not self.ready and not self._jobs.empty():
                    self._jobs.get().result.set_result(None)


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def start() -> None:
    """Returns at once. Workers get no jobs until they have started."""
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    count = min(_MAX_WORKERS, (cores - 1) // _CORES_FOR_A_WORKER)
    choice = os.environ.get("FUSER_WORKERS", "")
    if choice and not choice.isdecimal():
        log.warning("FUSER_WORKERS is %r, which is no count; using %d workers", choice, count)
    _pool.start(int(choice) if choice.isdecimal() else count)


def start_on_demand() -> None:
    """They start once there is a job for them, and take those that come later."""
    _pool.starts_on_demand = True


def are_ready() -> bool:
    return _pool.ready > 0


def in_background(compile_graph: Callable[[], object]) -> None:
    """Runs it in a thread that leaves the workers all passes, those over the whole graph too."""
    _Background(target=compile_graph, name="fuser-planner").start()


def is_in_background() -> bool:
    return isinstance(threading.current_thread(), _Background)


def start_lowering(module: ModuleOp, options: Options) -> Future[Plan | None] | None:
    """Gives a worker a module to lower, if one is ready. A failure there gives no plan."""
    return _submit("lower", module, options, plan_from_json)


def segment(module: ModuleOp, options: Options) -> ModuleOp | None:
    """What the early passes make of `module`, if a worker is ready and does not fail."""
    job = _submit("segment", module, options, dict)
    if (answer := job.result() if job else None) is None:
        return None
    with working_on_ir():
        locations = dict(enumerate(op.location for op in defining_ops(module)))
        locations[NO_ORIGIN] = UnknownLoc()
        segmented = parse_module(answer["ir"], "<answer>")
        for op, number in zip(defining_ops(segmented), answer["origins"], strict=True):
            op.location = locations[number]
    return segmented


def _submit(
    task: str, module: ModuleOp, options: Options, read: Callable[[Any], T]
) -> Future[T | None] | None:
    if _pool.starts_on_demand:
        start()
    if not are_ready():
        return None
    with working_on_ir():
        # Passes only ask which ops come from the same line, so a number stands for each.
        numbers: dict[Place | None, int] = {}
        lines = [numbers.setdefault(place(op), len(numbers)) for op in defining_ops(module)]
        text = str(module)
    request = {"task": task, "ir": text, "lines": lines, "options": encode(options, Options)}
    job = _Job(json.dumps(request), read, Future())
    return job.result if _pool.submit(job) else None


def _spawn() -> subprocess.Popen[str]:
    """Not through `multiprocessing`, which would fork a process with threads, or import the user's
    script again."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        process_group=0,  # Ctrl-C is for the user's process
    )


def _exchange(process: subprocess.Popen[str], request: str | None) -> str:
    assert process.stdin and process.stdout
    if request is not None:
        print(request, file=process.stdin, flush=True)
    return str(process.stdout.readline().strip())


def _lowered(module: ModuleOp, options: Options) -> Any:
    return plan_to_json(lower(module.clone, options))


def _segmented(module: ModuleOp, options: Options) -> Any:
    run_passes(module, early_passes(options.pipeline.passes(module)), options)
    return {"ir": str(module), "origins": [*map(origin, defining_ops(module))]}


_TASKS = {"lower": _lowered, "segment": _segmented}


def _answer(job: dict[str, Any]) -> dict[str, Any]:
    try:
        with working_on_ir():
            module = parse_module(job["ir"], "<job>")
            for op, line in zip(defining_ops(module), job["lines"], strict=True):
                op.location = location_at("<job>", line)
            mark_origins(module)
            return {"result": _TASKS[job["task"]](module, decode(job["options"], Options))}
    except Exception as error:
        return {"error": repr(error)}


@with_room_for_frames
def _serve() -> None:
    """Ends with its input, and so with the process that started it."""
    print(COMPILER_ID, flush=True)
    for line in sys.stdin:
        print(json.dumps(_answer(json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve()
