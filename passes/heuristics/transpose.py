"""Pointwise kernels whose operands disagree on the innermost axis.

A block takes a square tile. The tensors that run along the other axis are read or written along
that axis, and pass through shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.tensor import ALIGNMENT, tensor
from fuser.dialects.sched.body import StoreOp
from fuser.dialects.sched.schedule import Binding, ExchangeOp, LoopsOp, UnswitchOp
from fuser.passes.heuristics.problem import Packing, Problem
from fuser.passes.heuristics.tiling import Side, Tiling, Writer, ladder

_TILE = 64  # a row of a tile of 16-bit elements fills a 128-byte line
_MIN_EXTENT = 16  # below this most of a tile would idle, and the cache serves well enough
_MAX_EXCHANGES = 3  # each takes 16 KiB or more of shared memory


@dataclass(frozen=True)
class Transpose:
    across: str
    """The innermost axis of the operands that are exchanged."""
    width: int
    tile: int
    warps_across: int
    is_unswitched: bool = False
    scheduler: str = "transpose"

    def steps(self, problem: Problem) -> list[Operation]:
        writer, inner = Writer(problem), problem.innermost
        parts = {}
        for axis in (self.across, inner):
            tiles, within = writer.split(axis, self.tile, f"{axis}_tiles", f"{axis}_within")
            packs, pack = writer.split(within, self.width, f"{axis}_packs", f"{axis}_pack")
            high, low = writer.split(packs, self.warps_across, f"{axis}_high", f"{axis}_low")
            parts[axis] = tiles, high, low, pack

        def along(fast: str, slow: str) -> list[tuple[str, Binding]]:
            threads = (*parts[slow][2:], *parts[fast][1:3])
            return [
                (parts[slow][1], Binding.UNROLL),
                *((loop, Binding.THREAD) for loop in threads),
                (parts[fast][3], Binding.VECTOR),
            ]

        # Tiles cut sectors at their edges. With the shorter axis fastest, a tile's neighbours on
        # both axes run soon after it, and find those sectors in the cache.
        order = list(problem.axes)
        if problem.at_least(problem.axes[inner] - problem.axes[self.across], 1):
            order.sort(key=lambda axis: axis == self.across)
        grid = [(parts[a][0] if a in parts else a, Binding.GRID) for a in order]
        crossing = _crossing(problem, self.across)[:_MAX_EXCHANGES]
        return [
            *writer.steps,
            LoopsOp.of(order=grid + along(inner, self.across)),
            *(ExchangeOp.of([value], loops=along(self.across, inner)) for value in crossing),
            *([UnswitchOp.of()] if self.is_unswitched else []),
        ]


def transpose(problem: Problem) -> Transpose | Tiling | None:
    """None if the kernel has no operand that would gain."""
    for across in list(problem.axes)[-2::-1]:
        crossing, extent = _crossing(problem, across), problem.axes[across]
        if not crossing or not problem.at_least(problem.axes[problem.innermost], _MIN_EXTENT):
            continue
        if short := problem.facts.bucket(extent, ladder(_MIN_EXTENT)):
            return _interleaved(problem, across, short)
        pair = across, problem.innermost
        width = min(problem.packing([axis]).width for axis in pair)
        tile, lanes = _tile(problem, pair, width, crossing)
        lanes = min(lanes, tile // width, problem.device.block_threads // tile)
        return Transpose(across, width, tile, lanes, is_unswitched=tile <= _TILE) if lanes else None
    return None


def _tile(
    problem: Problem, pair: Sequence[str], width: int, crossing: Sequence[SSAValue]
) -> tuple[int, int]:
    """Its edge, and the threads side by side along it."""

    def both_reach(extent: int) -> bool:
        return all(problem.at_least(problem.axes[axis], extent) for axis in pair)

    itemsize = max(tensor(value).dtype.itemsize for value in crossing)
    is_narrow = width * itemsize < ALIGNMENT
    # Too much shared memory, or too many idle threads.
    if itemsize > 4 or not both_reach(_TILE * 3 // 2 + 1 if is_narrow else _TILE // 2 + 1):
        return _TILE // 2, 4
    if width >= 8 and len(crossing) == 1 and both_reach(16 * _TILE):
        return 2 * _TILE, 4
    return _TILE, 8 if is_narrow else 4


def _interleaved(problem: Problem, across: str, extent: int) -> Tiling:
    """A thread takes all of a short axis, as the channels of a pixel; the cache does the rest."""
    others = [axis for axis in problem.axes if axis != across]
    packing = Packing(min(problem.packing(others).width, 2))
    inner = Side(others, packing, min(128, problem.device.block_threads))
    return Tiling("transpose", Side([across], unroll=extent, rest=None), inner)


def _crossing(problem: Problem, axis: str) -> list[SSAValue]:
    """The loaded values and the outputs that run along `axis`, and not along the innermost."""
    flow, inner = problem.flow, problem.innermost
    return [
        access.op.buffer if isinstance(access.op, StoreOp) else access.op.result
        for access in problem.accesses
        if access.runs_along(axis) and inner in access.axes and not access.runs_along(inner)
        if flow.is_plain_load(access.op)
        or (isinstance(access.op, StoreOp) and access.axes == flow.space)
    ]
