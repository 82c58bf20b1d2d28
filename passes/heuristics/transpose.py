"""Pointwise kernels whose operands disagree on the innermost axis.

A block takes a square tile. The tensors that run along the other axis are read or written along
that axis, and pass through shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.integers import previous_power_of_two
from fuser.dialects.common.tensor import ALIGNMENT, tensor
from fuser.dialects.sched.placement import PlaceOp
from fuser.dialects.sched.schedule import Binding, LoopsOp, UnswitchOp
from fuser.passes.heuristics.problem import REGISTER_BYTES, Problem, Vectorization
from fuser.passes.heuristics.tiling import Dimension, Scheduler, ScheduleWriter, Tiling, ladder

_TILE = 64  # A row of a tile of 16-bit elements fills a 128-byte line.
_MIN_EXTENT = 16  # Below this, most of a tile would idle, and the cache serves well enough.
_MAX_EXCHANGES = 3  # Each takes 16 KiB or more of shared memory.
# Up to these extents, a tile of half the size leaves fewer threads idle. Narrow vectors have more
# instructions for each byte, so idle threads cost them more.
_SMALL_EXTENT = _TILE // 2
_SMALL_EXTENT_IF_NARROW = _TILE + _TILE // 2
_LARGE_EXTENT = 16 * _TILE  # From here on, the partial tiles at the edges cost little.
_INTERLEAVED_THREADS = 128
_INTERLEAVED_BYTES = 32  # With less in flight for each thread, memory would idle.
_MAX_UNROLL = 8


class _AxisLoops(NamedTuple):
    """The loops of one of the two tiled axes, from the outermost."""

    tiles: str
    high: str
    low: str
    offset: str
    """The place within a vector."""


@dataclass(frozen=True)
class Transpose:
    across: str
    """The innermost axis of the operands that are exchanged."""
    width: int
    tile: int
    edge_threads: int
    """How many threads take neighbouring vectors along an edge of the tile."""
    is_unswitched: bool = False
    scheduler: Scheduler = Scheduler.TRANSPOSE

    def steps(self, problem: Problem) -> list[Operation]:
        writer, inner = ScheduleWriter(problem), problem.innermost
        loops: dict[str, _AxisLoops] = {}
        for axis in (self.across, inner):
            tiles, within = writer.split(axis, self.tile, f"{axis}_tiles", f"{axis}_within")
            vectors, offset = writer.split(within, self.width, f"{axis}_vecs", f"{axis}_offset")
            high, low = writer.split(vectors, self.edge_threads, f"{axis}_high", f"{axis}_low")
            loops[axis] = _AxisLoops(tiles, high, low, offset)

        def along(fast: str, slow: str) -> list[tuple[str, Binding]]:
            threads = loops[slow].low, loops[slow].offset, loops[fast].high, loops[fast].low
            return [
                (loops[slow].high, Binding.UNROLL),
                *((loop, Binding.THREAD) for loop in threads),
                (loops[fast].offset, Binding.VECTOR),
            ]

        # Tiles cut sectors at their edges. With the shorter axis fastest, a tile's neighbours on
        # both axes run soon after it, and find those sectors in the cache.
        order = list(problem.axes)
        if problem.at_least(problem.axes[inner] - problem.axes[self.across], 1):
            order.sort(key=lambda axis: axis == self.across)
        grid = [(loops[axis].tiles if axis in loops else axis, Binding.GRID) for axis in order]
        crossing = _crossing(problem, self.across)[:_MAX_EXCHANGES]
        return [
            *writer.steps,
            LoopsOp.of(order=grid + along(inner, self.across)),
            *(PlaceOp.exchange(value, along(self.across, inner)) for value in crossing),
            *([UnswitchOp.of()] if self.is_unswitched else []),
        ]


def transpose(problem: Problem) -> Transpose | Tiling | None:
    """None if the kernel has no operand that would gain."""
    for across in list(problem.axes)[-2::-1]:
        crossing, extent = _crossing(problem, across), problem.axes[across]
        if not crossing or not problem.at_least(problem.axes[problem.innermost], _MIN_EXTENT):
            continue
        if short := problem.bucket(extent, ladder(_MIN_EXTENT)):
            return _interleaved(problem, across, short)
        pair = across, problem.innermost
        width = min(problem.vectorization([axis]).width for axis in pair)
        tile, edge_threads = _tile(problem, pair, width, crossing)
        edge_threads = min(edge_threads, tile // width, problem.device.block_threads // tile)
        if not edge_threads:
            return None
        return Transpose(across, width, tile, edge_threads, is_unswitched=tile <= _TILE)
    return None


def _tile(
    problem: Problem, pair: Sequence[str], width: int, crossing: Sequence[SSAValue]
) -> tuple[int, int]:
    """The length of a tile's edge, and how many threads lie along it."""

    def both_reach(extent: int) -> bool:
        return all(problem.at_least(problem.axes[axis], extent) for axis in pair)

    itemsize = max(tensor(value).dtype.itemsize for value in crossing)
    is_narrow = width * itemsize < ALIGNMENT
    takes_too_much_shared = itemsize > REGISTER_BYTES
    small_extent = _SMALL_EXTENT_IF_NARROW if is_narrow else _SMALL_EXTENT
    if takes_too_much_shared or not both_reach(small_extent + 1):
        return _TILE // 2, 4
    if width >= 8 and len(crossing) == 1 and both_reach(_LARGE_EXTENT):
        return 2 * _TILE, 4
    return _TILE, 8 if is_narrow else 4


def _interleaved(problem: Problem, across: str, extent: int) -> Tiling:
    """A thread takes all of a short axis, as the channels of a pixel; the cache does the rest."""
    others = [axis for axis in problem.axes if axis != across]
    pairs = Vectorization(min(problem.vectorization(others).width, 2))
    threads = min(_INTERLEAVED_THREADS, problem.device.block_threads)
    outer = Dimension([across], unroll=extent, rest=None)
    unroll = previous_power_of_two(_INTERLEAVED_BYTES // (extent * problem.loaded_bytes(pairs)))
    unroll = 1 if unroll > 1 and problem.is_launch_bound() else min(unroll, _MAX_UNROLL)
    inner = Dimension(others, pairs, threads=threads, unroll=unroll)
    return Tiling(Scheduler.TRANSPOSE, outer, inner)


def _crossing(problem: Problem, axis: str) -> list[SSAValue]:
    """The loaded values and the outputs that run along `axis`, and not along the innermost."""
    flow, inner = problem.flow, problem.innermost
    return [
        access.op.buffer if access.is_store else access.op.results[0]
        for access in problem.accesses
        if access.runs_along(axis) and inner in access.axes and not access.runs_along(inner)
        if flow.is_plain_load(access.op) or (access.is_store and access.axes == flow.space)
    ]
