"""Machine code for kernels: from memory, from the disk, or from NVRTC, several at a time."""

from __future__ import annotations

import json
import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from fuser.runtime.common.counters import COUNTERS
from fuser.runtime.common.diagnostics import leaving_repro, traced
from fuser.runtime.common.encoding import decode, encode
from fuser.runtime.common.forking import MAX_WAIT_SECONDS, free_after_fork
from fuser.runtime.compile import disk_cache
from fuser.runtime.compile.identity import digest
from fuser.runtime.compile.nvrtc import NVRTC_ID, Binary, SetupError, compile_source
from fuser.runtime.compile.plan import Kernel

_MAX_BINARIES = 1024
_lock = free_after_fork(threading.Lock())
# Futures, so that threads share a compile in flight, and Ctrl-C does not lose it.
_binaries: OrderedDict[str, Future[Binary]] = OrderedDict()


def request(kernels: Sequence[Kernel], arch: int) -> list[Future[Binary]]:
    """Starts what has to be compiled, and returns at once. Equal kernels share a future."""
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), thread_name_prefix="fuser-nvrtc")
    try:
        with _lock:
            return [_request(kernel, arch, pool) for kernel in kernels]
    finally:
        pool.shutdown(wait=False)


def wait_for(kernels: Sequence[Kernel], arch: int) -> dict[str, Binary]:
    """By the kernels' names."""
    return {k.name: _result(k, future) for k, future in zip(kernels, request(kernels, arch))}


def _result(kernel: Kernel, future: Future[Binary]) -> Binary:
    if isinstance(error := future.exception(), SetupError):
        raise error
    with leaving_repro(lambda: kernel.ir.text, passes=""):
        return future.result()


def forget() -> None:
    with _lock:
        _binaries.clear()


def _finish_before_fork() -> None:
    """NVRTC has locks of its own."""
    wait(list(_binaries.values()), MAX_WAIT_SECONDS)


def _drop_unfinished() -> None:
    for key in [key for key, future in _binaries.items() if not future.done()]:
        del _binaries[key]


os.register_at_fork(before=_finish_before_fork, after_in_child=_drop_unfinished)


def _request(kernel: Kernel, arch: int, pool: ThreadPoolExecutor) -> Future[Binary]:
    key = digest("binary 1", NVRTC_ID, str(arch), kernel.unit)
    future = _binaries.get(key)
    if future is None or (future.done() and future.exception()):
        if binary := _read(key):
            future = _finished(binary)
        elif threading.main_thread().is_alive():
            future = pool.submit(_compile, kernel, arch, key)
        else:  # at exit, no thread can start
            future = _finished(_compile(kernel, arch, key))
        _binaries[key] = future
    _binaries.move_to_end(key)
    if len(_binaries) > _MAX_BINARIES:
        _binaries.popitem(last=False)
    return future


def _finished(binary: Binary) -> Future[Binary]:
    future: Future[Binary] = Future()
    future.set_result(binary)
    return future


def _read(key: str) -> Binary | None:
    for path, data in disk_cache.entries(key):
        try:
            binary = decode(json.loads(data), Binary)
        except ValueError as error:
            disk_cache.discard(path, str(error))
        else:
            disk_cache.mark_used(path)
            return binary
    return None


def _compile(kernel: Kernel, arch: int, key: str) -> Binary:
    with traced(f"NVRTC for {kernel.name}"):
        binary = compile_source(kernel.unit, arch)
    COUNTERS.kernel_compiles += 1
    disk_cache.store(key, json.dumps(encode(binary, Binary)).encode())
    return binary
