"""Prints a definition as Python: the function that rebuilds it, and a script that runs it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import indent

import torch

from fuser.dialects.common.integers import span
from fuser.frontend.graph.handles import Val
from fuser.frontend.graph.recording import RecordedCall, Recording
from fuser.frontend.version import VERSION
from fuser.runtime.common.signature import misalignment
from fuser.runtime.common.torch_types import Input
from fuser.runtime.program import Options

_INDENT = "    "


@dataclass(frozen=True)
class Naming:
    function: str = "nvfuser_fusion"
    tensor: str = "tv"
    scalar: str = "c"


def function_source(recording: Recording, naming: Naming) -> str:
    """The function needs only `FusionDefinition` and `DataType` in scope."""
    body = "\n".join(_statement(recording, call, naming) for call in recording.calls) or "pass"
    return f"def {naming.function}(fd : FusionDefinition) -> None :\n{indent(body, _INDENT)}\n"


def _statement(recording: Recording, call: RecordedCall, naming: Naming) -> str:
    def spell(value: object) -> str:
        if isinstance(value, Val):
            stem = naming.tensor if value.is_tensor() else naming.scalar
            return f"{stem}{recording.numbers[value]}"
        return f"[{', '.join(map(spell, value))}]" if isinstance(value, list) else _literal(value)

    def target(result: object) -> str:
        if isinstance(result, tuple) and len(result) > 1:
            return ", ".join(map(target, result))
        if isinstance(result, tuple | list):
            return f"[{', '.join(map(target, result))}]"
        return spell(result) if isinstance(result, Val) else "_"

    named = (f"{key}={spell(value)}" for key, value in call.kwargs.items())
    text = f"fd.{call.target}({', '.join([*map(spell, call.args), *named])})"
    return f"{target(call.result)} = {text}" if call.outputs() else text


def _literal(value: object) -> str:
    if isinstance(value, complex):
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{"-" if math.copysign(1, value) < 0 else ""}{abs(value)}")'
    if isinstance(value, str) and "\n" in value:
        return "".join(["\n", *(f"{_INDENT}{line!r}\n" for line in value.splitlines(True))])
    return repr(value)


def repro_script(
    recording: Recording,
    naming: Naming,
    package: str,
    options: Options,
    inputs: Sequence[Input] | None,
    method: str = "execute",
) -> str:
    devices = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    lines = [
        f"# CUDA devices: {', '.join(devices) or 'none'}",
        f"# torch version: {torch.__version__}",
        f"# fuser version: {VERSION}",
        "import torch",
    ]
    if package != "fuser":
        lines += ["import fuser.compat", "fuser.compat.install()"]
    keywords = ["exact=True"] if options.exact else []
    if options.matmul != "auto":
        keywords.append(f'matmul="{options.matmul}"')
    if options.index_bits:
        keywords.append(f"index_type=DataType.{'Int32' if options.index_bits == 32 else 'Int'}")
    lines += [
        f"from {package} import FusionDefinition, DataType",
        "",
        function_source(recording, naming),
        f"with FusionDefinition({', '.join(keywords)}) as fd:",
        f"{_INDENT}{naming.function}(fd)",
    ]
    if inputs is not None:
        items = (f"{_INDENT}{_random_like(value)}," for value in inputs)
        lines += ["", "inputs = [", *items, "]", f"fd.{method}(inputs)"]
    return "\n".join([*lines, ""])


def _random_like(value: Input) -> str:
    """Keeps all that decides which kernels run: sizes, strides, dtype, device and alignment."""
    if not isinstance(value, torch.Tensor):
        return _literal(value)
    shape, strides = tuple(value.shape), value.stride()
    keywords = f"dtype={value.dtype}, device={str(value.device)!r}"
    if not (value.is_floating_point() or value.is_complex() or value.dtype is torch.bool):
        low, high = _integer_range(value)
        keywords += f", low={low}, high={high}"
    offset = misalignment(value) if value.numel() else 0
    if not offset and strides == torch.empty(shape, device="meta").stride():
        return f"torch.testing.make_tensor({shape}, {keywords})"
    storage = f"torch.testing.make_tensor(({offset + span(shape, strides)},), {keywords})"
    return f"{storage}.as_strided({shape}, {strides}, {offset})"


def _integer_range(value: torch.Tensor) -> tuple[int, int]:
    """A half-open range. Integers may be indices, so they stay in the range seen, or else at 0."""
    if value.untyped_storage().device.type == "meta" or not value.numel():
        return 0, 1
    limits = torch.iinfo(value.dtype)
    low, high = (max(int(end), limits.min) for end in torch.aminmax(value.long()))
    high = min(high + 1, limits.max, torch.iinfo(torch.int64).max)  # all that make_tensor takes
    return min(low, high - 1), high
