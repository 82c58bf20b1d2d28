"""The backend behind `torch.compile(model, backend="fuser")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fuser.frontend.torch_backend.options import Options


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    # Dynamo imports this package to look the name up, which should not load the compiler.
    from fuser.frontend.torch_backend.compiler import Compiler
    from fuser.frontend.torch_backend.input_views import InputViews

    settings, views = Options.parse(options, mode), InputViews(module)
    return views.added_to(Compiler(module, settings).compile(example_inputs))
