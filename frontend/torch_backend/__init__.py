"""The backend behind `torch.compile(model, backend="fuser")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fuser.frontend.torch_backend.compiler import compile_for_dynamo
from fuser.frontend.torch_backend.options import Options


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    return compile_for_dynamo(module, example_inputs, Options.parse(options, mode))
