"""CUDA C++ to machine code. This needs no GPU."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass, field, replace
from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import load_nvidia_dynamic_lib

from fuser.runtime.common.diagnostics import log
from fuser.runtime.compile import ptxas_fault


def _find_version() -> tuple[int, ...]:
    try:
        return tuple(nvrtc.nvrtcVersion()[1:])
    except (RuntimeError, OSError) as error:
        log.debug("there is no NVRTC: %s", error)
        return ()


_VERSION = _find_version()
HAS_NVRTC = bool(_VERSION)
"""The simulator runs without it."""
_OLDEST = (12, 6)
# From 12.9 on NVRTC has a cache of its own, which would leave the resource report out of the log.
_NO_CACHE = ("--no-cache",) if _VERSION >= (12, 9) else ()
_OPTIONS = ("-std=c++17", "--ptxas-options=-v", "--minimal", *_NO_CACHE)
# These instructions exist on one architecture only, whose target then ends in an "a".
_ARCH_SPECIFIC = re.compile(r"\b(wgmma|setmaxnreg)\.")
_ADVICE = (
    "A CUDA build of torch comes with one. Beside another build, install fuser with the extra "
    "[cu12] or [cu13]."
)


class CompileError(RuntimeError):
    pass


class SetupError(CompileError):
    """NVRTC is absent or too old, which is no fault of the kernel."""


@dataclass(frozen=True)
class Binary:
    cubin: bytes = field(repr=False)
    registers: int
    local_bytes: int
    """The stack frame of a thread: spilled registers, and arrays that could not be registers."""
    seconds: float = 0.0
    is_serialized: bool = False
    """Whether the assembler made each `wgmma` wait for the last, which is far slower."""


def require_driver(version: int) -> None:
    """`version` is the driver's, as in 12080. It runs machine code of its whole major version."""
    major, minor = version // 1000, version % 1000 // 10
    if major < (needed := (_VERSION or _OLDEST)[0]):
        other = f", or use torch, cuda-bindings and NVRTC for CUDA {major}"
        raise RuntimeError(
            f"the NVIDIA driver is too old: it is for CUDA {major}.{minor}, and the kernels are "
            f"for CUDA {needed}. Update the driver{other if major >= _OLDEST[0] else ''}"
        )


def _require_compiler(arch: int) -> None:
    if not HAS_NVRTC:
        raise SetupError(f"compiling for a GPU needs NVRTC, and none was found. {_ADVICE}")
    name = "NVRTC {}.{}".format(*_VERSION)
    if _VERSION < _OLDEST:
        raise SetupError("{} is older than {}.{}. {}".format(name, *_OLDEST, _ADVICE))
    if arch not in _checked(nvrtc.nvrtcGetSupportedArchs()):
        raise SetupError(
            f"{name} cannot compile for compute capability {arch / 10}; use a later CUDA"
        )


def compile_source(source: str, arch: int) -> Binary:
    _require_compiler(arch)
    start = time.perf_counter()
    line_tables = ["-lineinfo"] if "\n#line " in source else []  # they change no machine code
    target = f"sm_{arch}a" if _ARCH_SPECIFIC.search(source) else f"sm_{arch}"
    attempts = [
        (source, []),
        (ptxas_fault.FRESH_CONDITIONS + source, []),
        (source, ["--ptxas-options=-O0"]),
    ]
    for text, extra_options in attempts:
        binary = _compile(text, [f"-arch={target}", *_OPTIONS, *line_tables, *extra_options])
        if _VERSION >= ptxas_fault.FIXED_IN or not ptxas_fault.may_be_miscompiled(
            binary.cubin, arch
        ):
            return replace(binary, seconds=time.perf_counter() - start)
        log.info("NVRTC may have lost a predicate; compiling another way")
    raise CompileError(f"this NVRTC miscompiles a kernel; install 13.3 or later:\n{source}")


def _compile(source: str, options: list[str]) -> Binary:
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_OUT_OF_MEMORY:
            raise MemoryError("NVRTC ran out of memory")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC failed for {options[0]}:\n{log.rstrip(chr(0))}\n{source}")
        cubin = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    registers, stack = _largest(r"Used (\d+) registers", log), _largest(r"(\d+) bytes stack", log)
    return Binary(cubin, registers, stack, is_serialized="are serialized" in log)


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


def _identify() -> str:
    if not HAS_NVRTC:
        return "none"
    # The library reports no patch level, but each build has a size of its own.
    path = load_nvidia_dynamic_lib("nvrtc").abs_path
    return repr((_VERSION, path and os.path.getsize(path), _OPTIONS, ptxas_fault.FRESH_CONDITIONS))


NVRTC_ID = _identify()
"""All that a binary depends on, besides its source and its architecture."""
