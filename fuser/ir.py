"""Parses IR, runs passes on it, prints it and runs it. See docs/extending.md."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from io import StringIO
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.text import IRError, make_context, parse_module, verify
from fuser.lowering.catalog import parse_passes, run_each
from fuser.lowering.cuda.printer import CudaTarget
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.common.limits import check_limits

if TYPE_CHECKING:
    from torch import Tensor

    from fuser.runtime.common.devices import DeviceLike
    from fuser.runtime.common.torch_types import Input

__all__ = ["IRError", "compile", "parse", "run_passes", "to_cuda"]


def parse(text: str, name: str = "<text>") -> ModuleOp:
    """The verified module. `name` stands for the file in errors."""
    with working_on_ir():
        return parse_module(text, name)


def run_passes(module: ModuleOp, passes: str | Sequence[ModulePass]) -> ModuleOp:
    """A copy of the module after the passes, which a string spells as `fuser-opt -p` does."""
    pipeline = parse_passes(passes) if isinstance(passes, str) else passes
    with working_on_ir():
        module = _checked_copy(module)
        try:
            for _ in run_each(pipeline, module):
                pass
        except PassFailedException as error:
            raise IRError(f"error: {error}") from error
    return module


def to_cuda(module: ModuleOp) -> str:
    """The CUDA C++ of a module of any level."""
    lowered, output = run_passes(module, "fusion-to-gpu"), StringIO()
    with working_on_ir():
        CudaTarget().emit(make_context(), lowered, output)
    return output.getvalue()


def compile(module: ModuleOp) -> Callable[..., list[Tensor]]:
    """A function that runs a module of any level. It compiles when it meets its inputs."""
    from fuser.runtime.program import Program  # only this needs torch

    with working_on_ir():
        program = Program(_checked_copy(module))

    def run(*inputs: Input, device: DeviceLike = None) -> list[Tensor]:
        return program(inputs, device)

    return run


def _checked_copy(module: ModuleOp) -> ModuleOp:
    """The caller may have built or edited the module."""
    if not isinstance(module, ModuleOp):
        raise TypeError(f"expected a module, as `parse` returns, got {type(module).__name__}")
    verify(module)
    check_limits(module)
    return module.clone()
