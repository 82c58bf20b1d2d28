"""How often this process compiled, and how often a cache spared it that."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(slots=True)
class Stats:
    compiles: int = 0
    """Plans that the passes made."""
    kernel_compiles: int = 0
    """Runs of NVRTC."""
    signature_hits: int = 0
    """Calls with sizes that the definition had been called with before."""
    plan_hits: int = 0
    """Calls with new sizes that a plan in memory took."""
    disk_hits: int = 0
    """Plans read from the disk cache."""
    compile_seconds: float = 0.0
    """Spent in the passes, or waiting for NVRTC."""


COUNTERS = Stats()


def stats() -> Stats:
    """The counts so far, for all definitions."""
    return replace(COUNTERS)
