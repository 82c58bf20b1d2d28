"""The `options` and the `mode` that `torch.compile` hands to the backend."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, Self

from fuser.passes.products.modes import check_mode
from fuser.runtime.common.torch_private import inductor_modes, inductor_options

_OURS_FOR_INDUCTORS = {
    "coordinate_descent_tuning": "autotune",
    "fallback_random": "eager_random",
    "max_autotune": "autotune",
    "max_autotune_gemm": "autotune",
    "max_autotune_pointwise": "autotune",
    "triton.cudagraphs": "cuda_graphs",
}


@dataclass(frozen=True)
class Options:
    strict: bool = False
    simulate: bool = False
    cuda_graphs: bool = False
    autotune: bool = False
    eager_random: bool = False
    matmul: str = "auto"

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None, mode: str | None = None) -> Self:
        """A mode stands for some of Inductor's options. Our own names overrule Inductor's."""
        known = [each.name for each in fields(cls)]
        own: dict[str, Any] = {}
        mapped: dict[str, Any] = {}
        ignored: list[str] = []
        for spelling, value in {**_options_of(mode), **(options or {})}.items():
            name = str(spelling).replace("-", "_")  # as Inductor reads it
            if name == "matmul":
                check_mode(value)
                own[name] = value
            elif name in known:
                own[name] = _switch(name, value)
            elif ours := _OURS_FOR_INDUCTORS.get(name):
                mapped[ours] = _switch(name, value) or mapped.get(ours, False)
            elif name in inductor_options():
                ignored.append(name)
            else:
                names = ", ".join(map(repr, known))
                raise ValueError(f"the fuser backend has no option {spelling!r}; it has {names}")
        if ignored:
            _warn_of_ignoring(", ".join(sorted(ignored)))
        return cls(**(mapped | own))


def _options_of(mode: str | None) -> Mapping[str, Any]:
    if mode is None:
        return {}
    if mode not in (modes := inductor_modes()):
        raise ValueError(
            f"torch.compile has no mode {mode!r}; it has {', '.join(map(repr, modes))}"
        )
    return modes[mode]


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"the option {name!r} must be True or False, got {value!r}")
    return value


@cache
def _warn_of_ignoring(names: str) -> None:
    """The backend gets the options again with each graph."""
    warnings.warn(f"fuser ignores these options of Inductor's: {names}", stacklevel=1)
