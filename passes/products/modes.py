"""The option `matmul`, which says who computes matrix products."""

from __future__ import annotations

from dataclasses import dataclass

MODES = "auto", "library", "generated"


def check_mode(mode: object) -> None:
    if mode not in MODES:
        raise ValueError(f"matmul must be one of {', '.join(map(repr, MODES))}, got {mode!r}")


@dataclass(frozen=True)
class TakesMode:
    """For a pass that takes products from the library."""

    matmul: str = "auto"

    def __post_init__(self) -> None:
        check_mode(self.matmul)
