"""What `autotune` returns."""

from __future__ import annotations

from dataclasses import dataclass

from fuser.dialects.sched.params import Settings


@dataclass(frozen=True)
class Trial:
    kernel: str
    settings: Settings
    """The settings that were edited."""
    speedup: float | None = None
    """The speedup of the whole call, over the best settings of the kernels before this one."""
    failure: str | None = None


@dataclass(frozen=True)
class TuningReport:
    settings: dict[str, Settings]
    """The winning edits, by kernel. Empty if the heuristics' choice stays."""
    default_us: float | None = None
    tuned_us: float | None = None
    """The times of a whole call on the device. None if nothing was timed."""
    trials: tuple[Trial, ...] = ()

    @property
    def speedup(self) -> float:
        return self.default_us / self.tuned_us if self.default_us and self.tuned_us else 1.0

    def __str__(self) -> str:
        if self.default_us is None or self.tuned_us is None:
            return "nothing was timed"
        tried = f"{len(self.trials)} candidates"
        if not self.settings:
            return f"{self.default_us:.1f} us; none of {tried} is reliably faster"
        times = f"{self.default_us:.1f} us -> {self.tuned_us:.1f} us"
        lines = (f"\n  {kernel}: {spelled(edits)}" for kernel, edits in self.settings.items())
        return f"{times}, {self.speedup:.2f} times as fast, after {tried}{''.join(lines)}"


def spelled(settings: Settings) -> str:
    return ", ".join(f"{name} = {value}" for name, value in sorted(settings.items()))
