"""CUDA C++ to machine code. This needs no GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from cuda.bindings import nvrtc


class CompileError(RuntimeError):
    pass


@dataclass(frozen=True)
class Binary:
    cubin: bytes = field(repr=False)
    registers: int
    local_bytes: int
    """The stack frame of a thread: spilled registers, and arrays that could not be registers."""


def compile_source(source: str, arch: int) -> Binary:
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        # NVRTC's own cache would leave the resource report out of the log.
        options = [
            f"-arch=sm_{arch}",
            "-std=c++17",
            "--ptxas-options=-v",
            "--minimal",
            "--no-cache",
        ]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC failed for sm_{arch}:\n{log.rstrip(chr(0))}\n{source}")
        cubin = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Binary(
        cubin, _largest(r"Used (\d+) registers", log), _largest(r"(\d+) bytes stack", log)
    )


def _largest(pattern: str, log: str) -> int:
    return max(map(int, re.findall(pattern, log)), default=0)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed: {result[0].name}")
    return result[-1]
