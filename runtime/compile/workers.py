"""Other processes that lower modules, so that a model's segments and graphs compile side by side.

Whatever goes wrong in one, the caller then lowers that module itself, and raises the errors. A job
and its plan are a line of JSON each. A worker needs no torch, so it starts within a second.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.common.locations import Place, defining_ops, location_at, mark_origins, place
from fuser.dialects.text import parse_module
from fuser.runtime.common.diagnostics import log, trace
from fuser.runtime.common.encoding import decode, encode
from fuser.runtime.compile.compiler import Options, lower
from fuser.runtime.compile.identity import COMPILER_ID
from fuser.runtime.compile.plan import Plan, plan_from_json, plan_to_json

_MAX_WORKERS = 8
_CORES_FOR_A_WORKER = 2
_IDLE_SECONDS = 120


class _Job(NamedTuple):
    request: str
    result: Future[Plan | None]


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
                    plan = None
                    try:
                        answer = json.loads(_exchange(process, job.request))
                        if "plan" in answer:
                            plan = plan_from_json(answer["plan"])
                        else:
                            trace(f"a worker failed on a module: {answer['error']}")
                    finally:
                        job.result.set_result(plan)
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


def are_ready() -> bool:
    return _pool.ready > 0


def submit(module: ModuleOp, options: Options) -> Future[Plan | None] | None:
    """Gives a worker a module to lower, if one is ready. A failure there gives no plan."""
    if not are_ready():
        return None
    # Passes only ask which ops come from the same line, so a number stands for each.
    numbers: dict[Place | None, int] = {}
    lines = [numbers.setdefault(place(op), len(numbers)) for op in defining_ops(module)]
    request = {"ir": str(module), "lines": lines, "options": encode(options, Options)}
    job = _Job(json.dumps(request), Future())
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


def _answer(job: dict[str, Any]) -> dict[str, Any]:
    try:
        module = parse_module(job["ir"], "<job>")
        for op, line in zip(defining_ops(module), job["lines"], strict=True):
            op.location = location_at("<job>", line)
        mark_origins(module)
        return {"plan": plan_to_json(lower(module.clone, decode(job["options"], Options)))}
    except Exception as error:
        return {"error": repr(error)}


def _serve() -> None:
    """Ends with its input, and so with the process that started it."""
    print(COMPILER_ID, flush=True)
    for line in sys.stdin:
        print(json.dumps(_answer(json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve()
