"""The functions that `fusion.library` can name."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Call:
    args: Sequence[Any]
    """Tensors, and Python numbers for scalar inputs."""
    sizes: Sequence[int]
    options: dict[str, Any]
    device: torch.device


_FUNCTIONS: dict[str, Callable[[Call], Sequence[torch.Tensor]]] = {
    "matmul": lambda call: [torch.matmul(*call.args)]
}


def call_library(
    function: str, args: Sequence[Any], sizes: Sequence[int], options: str, device: torch.device
) -> Sequence[torch.Tensor]:
    """The results, in whatever layout torch gives them."""
    with torch.no_grad():
        return _FUNCTIONS[function](Call(args, sizes, json.loads(options or "{}"), device))
