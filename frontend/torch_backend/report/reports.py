"""What `fuser.report` returns."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from fuser.runtime.explain import Explanation
from fuser.runtime.explain.reports import KernelReport
from fuser.runtime.explain.wording import size


@dataclass(frozen=True)
class RegionReport:
    count: int
    """How often the graph runs it. The other figures are for one run."""
    ops: tuple[str, ...]
    kernels: tuple[str, ...]
    """Their schedulers. Empty if sizes depend on data, since then nothing is compiled ahead."""
    unfused_bytes: int
    fused_bytes: int
    steps: tuple[KernelReport, ...] = field(default=(), repr=False, compare=False)
    """What `explain` says of each kernel, its CUDA included."""

    def __str__(self) -> str:
        names = Counter(name.removeprefix("aten.") for name in self.ops)
        listing = ", ".join(f"{name} x{n}" if n > 1 else name for name, n in names.items())
        traffic = f"{size(self.unfused_bytes)} -> {size(self.fused_bytes)}"
        made = " + ".join(self.kernels) or "compiled at its first run"
        return f"fused {self.count:3} x {made} ({traffic}): {listing or 'a copy'}"


@dataclass(frozen=True)
class AtenReport:
    count: int
    op: str
    reason: str

    def __str__(self) -> str:
        return f"ATen  {self.count:3} x {self.op}: {self.reason}"


@dataclass(frozen=True)
class GraphReport:
    kind: str
    """One of forward, backward, inference and body."""
    regions: tuple[RegionReport, ...]
    left_to_aten: tuple[AtenReport, ...]
    copied_bytes: int = 0
    """Moved by copies that eager does not make, apart from those within the regions."""
    explanation: Explanation | None = field(default=None, repr=False, compare=False)
    """None if sizes depend on data."""

    @property
    def bytes_saved(self) -> int:
        saved = sum(each.count * (each.unfused_bytes - each.fused_bytes) for each in self.regions)
        return saved - self.copied_bytes

    def __str__(self) -> str:
        ops = sum(each.count * len(each.ops) for each in self.regions)
        kernels = sum(each.count * len(each.kernels) for each in self.regions)
        calls = sum(each.count for each in self.left_to_aten)
        head = (
            f"{self.kind} graph: {_counted(ops, 'op')} fused into {_counted(kernels, 'kernel')}, "
            f"{calls} left to ATen, {size(self.bytes_saved)} of memory traffic saved"
        )
        copies = [f"copies move {size(self.copied_bytes)}"] if self.copied_bytes else []
        return "\n  ".join(map(str, (head, *self.regions, *self.left_to_aten, *copies)))


@dataclass(frozen=True, repr=False)
class Report:
    graphs: tuple[GraphReport, ...]

    @property
    def bytes_saved(self) -> int:
        return sum(graph.bytes_saved for graph in self.graphs)

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.graphs)) or "Dynamo captured no graph"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
