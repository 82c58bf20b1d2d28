"""The parameters that most heuristics choose, and the schedule that they stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation

from fuser.dialects.common.expr import Expr, ExprLike, as_expr
from fuser.dialects.sched.schedule import (
    Binding,
    BoundOp,
    BufferOp,
    KeepOp,
    LockstepOp,
    LoopsOp,
    Memory,
    MergeOp,
    OccupancyOp,
    PeelOp,
    PrefetchOp,
    SplitOp,
    UnswitchOp,
)
from fuser.passes.heuristics.problem import Packing, Problem


@dataclass(frozen=True)
class Side:
    """Some axes, merged and split into `[rest, blocks, cluster, batch, unroll, threads, pack]`.
    Or, in place of the pack, `phases`: rows that far apart start at the same place in a pack, so a
    block that takes only those can peel them all alike.
    """

    axes: Sequence[str] = ()
    packing: Packing = field(default_factory=Packing)
    threads: int = 1
    unroll: int = 1
    cluster: int = 1
    blocks: Expr | None = None
    rest: Binding | None = Binding.GRID
    """What takes the remaining iterations. None if a guard rules them out."""
    phases: int = 1
    batch: int = 1
    """A serial loop over the rows in a buffer, which can so hold more than the registers."""


@dataclass(frozen=True)
class Tiling:
    scheduler: str
    outer: Side
    inner: Side
    """Its threads are neighbours in a warp."""
    keep: Memory | None = None
    occupancy: int = 0
    is_buffered: bool = False
    keeps_weights: bool = False
    """Loads what later stages need along with the row, so that there is one wait for memory."""
    prefetches: bool = False
    shares_weights: bool = False
    """Loads them once for all the rows of a block, into shared memory."""

    is_unswitched: bool = False
    is_in_lockstep: bool = False

    @property
    def row_axes(self) -> Sequence[str]:
        return self.outer.axes or self.inner.axes

    def steps(self, problem: Problem) -> list[Operation]:
        writer = Writer(problem)
        loops = [loop for side in (self.outer, self.inner) for loop in writer.tile(side)]
        order = sorted(loops, key=lambda loop: list(Binding).index(loop[1]))
        steps = [*writer.steps, LoopsOp.of(order=order)]
        if self.occupancy:
            steps.append(OccupancyOp.of(blocks=self.occupancy))
        if self.keep:
            # Loads reach shared memory without passing through registers; other values would.
            held = problem.row_loads if self.keep is Memory.SHARED else problem.row_values
            held = [*held, *problem.late_loads] if self.keeps_weights else held
            places = dict.fromkeys(held, self.keep)
            places |= dict.fromkeys(problem.weights if self.shares_weights else (), Memory.SHARED)
            steps += [KeepOp.get(op.results[0], place) for op, place in places.items()]
        if self.prefetches:
            steps.append(PrefetchOp.of())
        if self.is_buffered:
            steps += [BufferOp.of([run.argument]) for run in problem.runs(self.row_axes)]
        if self.is_unswitched:
            steps.append(UnswitchOp.of())
        if self.is_in_lockstep:
            steps.append(LockstepOp.of())
        return steps


class Writer:
    """Collects splits and merges, and names each loop after its axis and its purpose."""

    def __init__(self, problem: Problem) -> None:
        self._facts = problem.facts
        self._names = set(problem.axes)
        self.steps: list[Operation] = []

    def name(self, wish: str) -> str:
        name = self._facts.fresh(wish, self._names)
        self._names.add(name)
        return name

    def merge(self, axes: Sequence[str]) -> str:
        if len(axes) == 1:
            return axes[0]
        merged = self.name("".join(axes))
        self.steps.append(MergeOp.of(loops=tuple(axes), into=merged))
        return merged

    def split(self, loop: str, factor: ExprLike, outer: str, inner: str) -> tuple[str, str]:
        names = self.name(outer), self.name(inner)
        by = self._facts.known.compact(as_expr(factor))
        self.steps.append(SplitOp.of(loop=loop, by=by, into=names))
        return names

    def tile(self, side: Side) -> list[tuple[str, Binding]]:
        if not side.axes:
            return []
        stem = loop = self.merge(side.axes)
        loops: list[tuple[str, Binding]] = []
        width, phase = side.packing.width, side.packing.phase
        if phase is not None:
            names = self.name(f"{stem}_packs"), self.name(f"{stem}_vector")
            self.steps.append(PeelOp.of(loop=loop, by=width, phase=phase, into=names))
            loop, loops = names[0], [(names[1], Binding.VECTOR)]
        if side.phases > 1:
            loop, inner = self.split(loop, side.phases, f"{stem}_alike", f"{stem}_phase")
            loops = [(inner, Binding.GRID)]
        levels: list[tuple[ExprLike, Binding, str]] = [
            (width if phase is None else 1, Binding.VECTOR, "packs"),
            (side.threads, Binding.THREAD, "turns"),
            (side.unroll, Binding.UNROLL, "tiles"),
            (side.batch, Binding.SERIAL, "batches"),
            (side.cluster, Binding.CLUSTER, "spans"),
            (1 if side.blocks is None else side.blocks, Binding.GRID, "rounds"),
        ]
        levels = [level for level in levels if level[0] != 1]
        last = levels.pop() if side.rest is None and levels else (1, Binding.UNROLL, "")
        for factor, binding, remainder in levels:
            loop, inner = self.split(loop, factor, f"{stem}_{remainder}", f"{stem}_{binding}")
            loops.insert(0, (inner, binding))
        if side.rest is None:
            self.steps.append(BoundOp.of(loop=loop, to=last[0]))
        return [(loop, side.rest or last[1]), *loops]


def ladder(limit: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, ... up to `limit`: no size wastes more than a third of its bucket."""
    return sorted(n for k in range(limit.bit_length()) for n in (1 << k, 3 << k) if n <= limit)


def fine_ladder(limit: int) -> list[int]:
    """4, 5, 6, 7, 8, 10, 12, ... up to `limit`, for where an empty slot takes scarce room."""
    sizes = (steps << k for k in range(limit.bit_length()) for steps in (4, 5, 6, 7))
    return [size for size in sizes if size <= limit]


def powers_of_two(limit: int) -> list[int]:
    return [1 << k for k in range(limit.bit_length())]


def power_of_two_below(n: int) -> int:
    """The largest power of two that is at most `n`, and 1 if there is none."""
    return 1 << max(n.bit_length() - 1, 0)


def power_of_two_above(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()
