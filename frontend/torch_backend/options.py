"""The `options` and the `mode` that `torch.compile` hands to the backend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from fuser.passes.products.fuse import check_mode

_MODES: dict[str | None, dict[str, Any]] = {
    None: {},
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
}


@dataclass(frozen=True)
class Options:
    strict: bool = False
    simulate: bool = False
    cuda_graphs: bool = False
    matmul: str = "auto"

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None, mode: str | None = None) -> Self:
        if mode not in _MODES:
            modes = ", ".join(repr(name) for name in _MODES if name)
            raise ValueError(f"the fuser backend has no mode {mode!r}; it has {modes}")
        known = [each.name for each in fields(cls)]
        for name, value in (options or {}).items():
            if name not in known:
                names = ", ".join(map(repr, known))
                raise ValueError(f"the fuser backend has no option {name!r}; it has {names}")
            if name == "matmul":
                check_mode(value)
            elif not isinstance(value, bool):
                raise TypeError(f"the option {name!r} must be True or False, got {value!r}")
        return cls(**{**_MODES[mode], **(options or {})})
