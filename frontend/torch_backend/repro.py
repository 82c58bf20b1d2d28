"""A script that compiles one region again, on tensors of the same kinds."""

from __future__ import annotations

import tempfile
import textwrap
from typing import Any

import torch

from fuser.frontend.torch_backend.nodes import hint, value_of
from fuser.frontend.torch_backend.regions import Region

_SCRIPT = """\
# A region on which fuser failed, with torch {version}. The inputs hold ones, and not your data.
import operator
from math import inf, nan

import torch
from torch import device

import fuser.frontend.torch_backend.aten  # defines the ops in torch.ops.fuser

DEVICE = "cuda" if {is_cuda} and torch.cuda.is_available() else "cpu"


def tensor(sizes, strides, dtype, device=DEVICE):
    length = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides) if size)
    return torch.ones(length, dtype=dtype, device=device).as_strided(sizes, strides)


class Region(torch.nn.Module):
{forward}


inputs = [
{inputs}]
options = {{"strict": True, "simulate": DEVICE == "cpu"}}
torch.compile(Region(), backend="fuser", dynamic={is_dynamic}, options=options)(*inputs)
"""


def write_repro(region: Region) -> str:
    """Writes the script, and gives a sentence that says where it is."""
    try:
        script = _script(region)
        handle, path = tempfile.mkstemp(prefix="fuser-repro-", suffix=".py")
        with open(handle, "w", encoding="utf-8") as file:
            file.write(script)
    except OSError as error:
        return f"No repro script could be written: {error}"
    return f"Please report it with the script {path}"


def _script(region: Region) -> str:
    device, values = region.device, [value_of(node) for node in region.inputs]
    forward = region.module().code.strip().replace(repr(device).removeprefix("torch."), "DEVICE")
    numbers = (n for v in values for n in (v.shape if isinstance(v, torch.Tensor) else [v]))
    return _SCRIPT.format(
        version=torch.__version__,
        is_cuda=device.type == "cuda",
        forward=textwrap.indent(forward, "    "),
        inputs="".join(f"    {_input(value, device)},\n" for value in values),
        is_dynamic=any(isinstance(number, torch.SymInt) for number in numbers),
    )


def _input(value: Any, device: torch.device) -> str:
    def number(symbol: Any) -> Any:
        return 2 if hint(symbol) is None else hint(symbol)

    if not isinstance(value, torch.Tensor):
        return repr(number(value))
    sizes, strides = [*map(number, value.shape)], [*map(number, value.stride())]
    place = "" if value.device == device else ', "cpu"'
    return f"tensor({sizes}, {strides}, {value.dtype}{place})"
