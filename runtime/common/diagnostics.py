"""What the runtime tells about its work: the trace, dumps, and repro files."""

from __future__ import annotations

import logging
import os
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.text import IRError

log = logging.getLogger("fuser")
_STARTED = time.perf_counter()


class InternalError(RuntimeError):
    """A fault of the compiler, and not of its input."""


def is_tracing() -> bool:
    if os.environ.get("FUSER_TRACE", "0") not in ("", "0") and log.level != logging.DEBUG:
        log.setLevel(logging.DEBUG)
        if not log.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("fuser[%(process)d] %(message)s"))
            log.addHandler(handler)
    return log.isEnabledFor(logging.DEBUG)


def trace(message: str) -> None:
    if is_tracing():
        log.debug("%9.3f s  %s", time.perf_counter() - _STARTED, message)


@contextmanager
def traced(step: str) -> Iterator[None]:
    """Logs a step as it starts, so that the last line names one that hangs."""
    trace(f"{step} ...")
    start = time.perf_counter()
    yield
    trace(f"{step} took {1e3 * (time.perf_counter() - start):.1f} ms")


def dump_root() -> Path | None:
    """torchrun starts a process for each GPU of a machine. Only the first one dumps."""
    root = os.environ.get("FUSER_DUMP")
    return Path(root) if root and os.environ.get("LOCAL_RANK", "0") == "0" else None


def replay_command(path: str | Path, passes: str) -> str:
    return shlex.join(["fuser-opt", str(path), *(("-p", passes) if passes else ()), "-t", "cuda"])


class Dump:
    """The files of one compilation. One that cannot be written costs a warning, and ends it."""

    def __init__(self, folder: Path, module: str, passes: str) -> None:
        self._folder: Path | None = folder
        self._count = 0
        trace(f"dumping to {folder}")
        self.write_ir("input", module)
        command = replay_command("00-input.mlir", passes)
        self.write("replay.sh", f'#!/bin/sh\ncd "$(dirname "$0")" && {command} "$@"\n')

    def write_ir(self, stage: str, module: str) -> None:
        self.write(f"{self._count:02}-{stage}.mlir", f"{module}\n")
        self._count += 1

    def write(self, name: str, text: str) -> None:
        if self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_text(text, encoding="utf-8")
        except OSError as error:
            log.warning("cannot dump to %s: %s", self._folder, error)
            self._folder = None


@contextmanager
def leaving_repro(module: Callable[[], str], passes: str) -> Iterator[None]:
    """Turns a crash into an `InternalError` that names a file with the module in it."""
    try:
        yield
    except (PassFailedException, IRError, MemoryError):  # refusals, which explain themselves
        raise
    except Exception as error:
        raise InternalError(
            f"internal error: {type(error).__name__}: {error}\n{_write_repro(module(), passes)}"
        ) from error


def _write_repro(module: str, passes: str) -> str:
    try:
        handle, path = tempfile.mkstemp(prefix="fuser-repro-", suffix=".mlir")
        with open(handle, "w", encoding="utf-8") as file:
            file.write(f"// {replay_command(path, passes)}\n{module}\n")
    except OSError as error:
        return f"No repro file could be written: {error}"
    return f"Please report it with the file {path}. To replay: {replay_command(path, passes)}"
