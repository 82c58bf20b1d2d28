"""The phrases and the rows that the table and the page share."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from fuser.dialects.common.locations import Place
from fuser.runtime.common.facade import state_of
from fuser.runtime.compile.nvrtc import HAS_NVRTC
from fuser.runtime.explain.analysis import Analysis
from fuser.runtime.explain.reports import AccessReport, KernelReport, StepReport

if TYPE_CHECKING:
    from fuser.runtime.explain.explanation import Explanation

Row = dict[str, str]
NUMERIC = frozenset(
    {
        "ops",
        "registers",
        "shared memory",
        "bytes moved",
        "floor",
        "flops",
        "time",
        "bandwidth",
        "width",
    }
)
_NOUNS = {
    "kernel": ("kernel", "kernels"),
    "library": ("library call", "library calls"),
    "alias": ("alias", "aliases"),
    "update": ("update", "updates"),
}


def printable(text: str) -> str:
    """The user's text, without what a terminal would obey or a file could not hold."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size(count: int, unit: str = "B") -> str:
    for power, prefix in ((4, "T"), (3, "G"), (2, "M"), (1, "k")):
        if (value := abs(count) / 1000**power) >= 0.9995:
            decimals = 2 if value < 9.995 else 1 if value < 99.95 else 0  # three digits in all
            return f"{count / 1000**power:.{decimals}f} {prefix}{unit}"
    return f"{count} {unit}"


def duration(microseconds: float) -> str:
    return f"{microseconds:.1f} us" if microseconds < 1e4 else f"{microseconds / 1e3:.1f} ms"


def short(where: Place) -> str:
    return f"{printable(os.path.basename(where.file))}:{where.line}"


def line_ranges(places: Iterable[Place | None]) -> str:
    """As in `model.py:3-5, 9`."""
    files: dict[str, list[list[int]]] = {}
    for file, line in sorted({where[:2] for where in places if where}):
        runs = files.setdefault(file, [])
        if runs and runs[-1][-1] == line - 1:
            runs[-1][1:] = [line]
        else:
            runs.append([line])
    return "; ".join(
        f"{printable(os.path.basename(file))}:" + ", ".join("-".join(map(str, r)) for r in runs)
        for file, runs in files.items()
    )


def census(explanation: Explanation) -> str:
    counts = Counter({"kernel": 0})
    counts.update(step.kind for step in explanation.steps)
    phrases = []
    for kind, count in counts.items():
        singular, plural = _NOUNS[kind]
        phrases.append(f"{count} {singular if count == 1 else plural}")
    return ", ".join(phrases)


def device(explanation: Explanation) -> str:
    analysis = state_of(explanation)
    limits = f"sm_{analysis.plan.device_spec.arch}, {analysis.plan.device_spec.sms} SMs"
    is_gpu = analysis.device.type == "cuda"
    return f"{torch.cuda.get_device_name(analysis.device)}, {limits}" if is_gpu else limits


def against_floor(moved: int, floor: int) -> str:
    return f"{moved / floor:.2f}x the floor of {size(floor)}" if floor else "the floor is 0 B"


def launch(kernel: KernelReport) -> str:
    shape = f"{kernel.blocks} x {kernel.threads}"
    return shape if kernel.cluster == 1 else f"{shape}, clusters of {kernel.cluster}"


def overview(analysis: Analysis, step: StepReport) -> Row:
    """The step's row in the overview. A cell that does not apply is empty."""
    row = {"step": step.name, "scheduler": step.kind, "ops": str(len(step.ops))}
    row |= dict.fromkeys(("blocks x threads", "registers", "shared memory"), "")
    if isinstance(step, KernelReport):
        row["scheduler"], row["blocks x threads"] = printable(step.scheduler), launch(step)
        if HAS_NVRTC:
            spilled = f" + {step.local_bytes} B local" if step.local_bytes else ""
            row["registers"] = f"{step.registers}{spilled}"
        row["shared memory"] = size(step.shared_bytes)
    row |= {"bytes moved": size(step.bytes_moved), "floor": size(step.floor_bytes)}
    row |= {"flops": size(step.flops, "FLOP") if step.flops else "", "time": "", "bandwidth": ""}
    if (timing := analysis.timing(state_of(step))) and timing.microseconds:
        rate = step.bytes_moved / timing.microseconds / 1e3
        share = f" ({rate / timing.peak_gbs:.0%})" if timing.peak_gbs else ""
        row |= {"time": duration(timing.microseconds), "bandwidth": f"{rate:.0f} GB/s{share}"}
        if step.flops:
            row["flops"] += f" at {step.flops / timing.microseconds / 1e6:.0f} T/s"
    return row


def access_row(access: AccessReport) -> Row:
    widths = " and ".join(map(str, access.widths))
    walks = access.bytes_moved / max(access.floor_bytes, 1)
    return {
        "access": "writes" if access.is_write else "reads",
        "tensor": access.tensor,
        "type": access.type,
        "width": f"{widths} B" if widths else "",
        "bytes moved": size(access.bytes_moved),
        "note": f"read {walks:.2g} times" if walks > 1 else "",
    }


def heading(column: str) -> str:
    return "" if column == "note" else column


def filled_columns(rows: list[Row]) -> list[str]:
    return [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
