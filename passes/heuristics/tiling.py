"""The parameters that most heuristics choose, and the schedule that they stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from math import prod
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.expr import Expr, ExprLike, as_expr
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.mma import MmaOp
from fuser.dialects.sched.placement import PlaceOp, Scope
from fuser.dialects.sched.schedule import (
    Binding,
    BoundOp,
    LockstepOp,
    LoopsOp,
    Memory,
    MergeOp,
    OccupancyOp,
    PeelOp,
    PrefetchOp,
    SkipOp,
    SplitOp,
    UnrollRangesOp,
    UnswitchOp,
)
from fuser.passes.heuristics.problem import SCALAR, Problem, Vectorization


class Scheduler(StrEnum):
    """The label of a kernel in profiles and reports. It changes nothing in the kernel."""

    POINTWISE = "pointwise"
    TRANSPOSE = "transpose"
    INNER_REDUCTION = "inner_reduction"
    INNER_PERSISTENT = "inner_persistent"
    INNER_REREAD = "inner_reread"
    OUTER_REDUCTION = "outer_reduction"
    OUTER_PERSISTENT = "outer_persistent"
    OUTER_REREAD = "outer_reread"
    INNER_OUTER = "inner_outer"
    INNER_SCAN = "inner_scan"
    OUTER_SCAN = "outer_scan"
    SORT = "sort"
    BINS = "bins"
    RANGES = "ranges"

    def keeping_rows(self, keeps_rows: bool) -> Scheduler:
        """The label of the same kernel when it holds its rows, or else reads them again."""
        for persistent, reread in (
            (Scheduler.INNER_PERSISTENT, Scheduler.INNER_REREAD),
            (Scheduler.OUTER_PERSISTENT, Scheduler.OUTER_REREAD),
        ):
            if self in (persistent, reread):
                return persistent if keeps_rows else reread
        return self


class Digit(NamedTuple):
    """A loop whose extent an instruction dictates. `quad` and `lane` are the last thread loops."""

    name: str
    extent: int
    binding: Binding


class Mma(NamedTuple):
    """A sum for tensor cores, with the names of the digits that `sched.mma` asks for."""

    sum: Operation
    depth: str
    columns: Sequence[str] = ()


class Weave(NamedTuple):
    """Neighbouring threads take `lanes` points along an outer axis, or all, before they move on."""

    axis: str
    lanes: int | None


@dataclass(frozen=True)
class Dimension:
    """Axes, merged and split into `[rest, blocks, cluster, batch, unroll, threads, vector]`."""

    axes: Sequence[str] = ()
    vectorization: Vectorization = SCALAR
    _: KW_ONLY
    threads: int = 1
    unroll: int = 1
    batch: int = 1
    """A serial loop over the rows in a buffer, which lets it hold more than the registers do."""
    cluster: int = 1
    blocks: Expr | None = None
    rest: Binding | None = Binding.GRID
    """What takes the remaining iterations. None if a guard rules them out."""
    phases: int = 1
    """Rows this far apart have the same phase. A block takes rows of only one phase, so that it
    can peel them all alike."""
    is_blocked: bool = False
    """Swaps `unroll` and `threads`, so that a thread takes neighbouring vectors."""
    fragment: Sequence[Digit] = ()
    """Loops just outside the vector, from the innermost. With them, `threads` counts warps."""
    weave: Weave | None = None

    @property
    def width(self) -> int:
        return self.vectorization.width

    @property
    def fragment_vectors(self) -> int:
        return prod(digit.extent for digit in self.fragment)

    @property
    def span(self) -> int:
        """The points that each of `threads` covers at a time."""
        return self.width * self.fragment_vectors * self.unroll


@dataclass(frozen=True)
class Tiling:
    scheduler: Scheduler
    outer: Dimension
    inner: Dimension
    """The dimension whose threads are neighbours in a warp."""
    _: KW_ONLY
    sharing: Sequence[Dimension] = ()
    """Short dimensions whose iterations share the bulk loads, as the rows of a product do."""
    keep: Memory | None = None
    occupancy: int = 0
    is_buffered: bool = False
    keeps_weights: bool = False
    """Loads what later stages need along with the row, so that there is one wait for memory."""
    shares_weights: bool = False
    """Loads the weights into shared memory, once for all the rows of a block."""
    prefetches: bool = False
    is_unswitched: bool = False
    is_in_lockstep: bool = False
    mmas: Sequence[Mma] = ()
    skips_unless: SSAValue | None = None
    positions: int = 1
    """How many positions of a range a thread takes at once."""

    @property
    def row_axes(self) -> Sequence[str]:
        return self.outer.axes or self.inner.axes

    @property
    def threads(self) -> int:
        return self.outer.threads * self.inner.threads * (WARP if self.mmas else 1)

    def steps(self, problem: Problem) -> list[Operation]:
        writer = ScheduleWriter(problem)
        dimensions = self.outer, self.inner, *self.sharing
        loops = [loop for dimension in dimensions for loop in writer.tile(dimension)]
        in_warp = {writer.digits.get("quad"): 1, writer.digits.get("lane"): 2}
        order = sorted(loops, key=lambda k: (list(Binding).index(k[1]), in_warp.get(k[0], 0)))
        steps = [*writer.steps, LoopsOp.of(order=order)]
        for total, depth, columns in self.mmas:
            names = tuple(writer.digits[digit] for digit in columns) or None
            steps.append(MmaOp.of(total.results, depth=writer.digits[depth], columns=names))
        if self.skips_unless:
            steps.append(SkipOp.of([self.skips_unless]))
        if self.occupancy:
            steps.append(OccupancyOp.of(blocks=self.occupancy))
        if self.keep:
            # Loads reach shared memory without passing through registers; other values would.
            in_registers = [*problem.row_values, *problem.scanned_values]
            held = problem.row_loads if self.keep is Memory.SHARED else in_registers
            held = [*held, *problem.late_loads] if self.keeps_weights else held
            places = dict.fromkeys(held, self.keep)
            places |= dict.fromkeys(problem.weights if self.shares_weights else (), Memory.SHARED)
            steps += [
                PlaceOp.get(op.results[0], place, scope=Scope.ROW) for op, place in places.items()
            ]
        if self.prefetches:
            steps.append(PrefetchOp.of())
        if self.is_buffered:
            steps += [
                PlaceOp.get(run.argument, Memory.SHARED) for run in problem.runs(self.row_axes)
            ]
        if self.is_unswitched:
            steps.append(UnswitchOp.of())
        if self.is_in_lockstep:
            steps.append(LockstepOp.of())
        if self.positions > 1:
            steps.append(UnrollRangesOp.of(positions=self.positions))
        return steps


class _Level(NamedTuple):
    """One split of a dimension."""

    factor: ExprLike
    binding: Binding
    remainder: str
    """What the loop that is left over counts."""
    digit: str = ""


class ScheduleWriter:
    """Collects splits and merges, and names each loop after its axis and its purpose."""

    def __init__(self, problem: Problem) -> None:
        self._facts = problem.facts
        self._names = set(problem.axes)
        self.steps: list[Operation] = []
        self.digits: dict[str, str] = {}
        """The loop of each digit of a fragment."""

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

    def tile(self, dimension: Dimension) -> list[tuple[str, Binding]]:
        """The loops of `dimension`, from the outermost."""
        if not dimension.axes:
            return []
        loops: list[tuple[str, Binding]] = []
        if dimension.weave:
            stem, loops = self._woven(dimension, dimension.weave)
        else:
            stem = self.merge(dimension.axes)
        loop = stem
        phase = dimension.vectorization.phase
        if phase is not None:
            vectors, vector = self.name(f"{stem}_vecs"), self.name(f"{stem}_vector")
            peel = PeelOp.of(loop=loop, by=dimension.width, phase=phase, into=(vectors, vector))
            self.steps.append(peel)
            loop = vectors
            loops = [(vector, Binding.VECTOR)]
        if dimension.phases > 1:
            loop, inner = self.split(loop, dimension.phases, f"{stem}_alike", f"{stem}_phase")
            loops = [(inner, Binding.GRID)]
        in_block = [
            _Level(dimension.threads, Binding.THREAD, "trips"),
            _Level(dimension.unroll, Binding.UNROLL, "runs" if dimension.is_blocked else "tiles"),
        ]
        levels = [
            _Level(
                1 if phase is not None or dimension.weave else dimension.width,
                Binding.VECTOR,
                "vecs",
            ),
            *(_Level(size, how, f"by_{name}", name) for name, size, how in dimension.fragment),
            *(reversed(in_block) if dimension.is_blocked else in_block),
            _Level(dimension.batch, Binding.SERIAL, "batches"),
            _Level(dimension.cluster, Binding.CLUSTER, "spans"),
            _Level(1 if dimension.blocks is None else dimension.blocks, Binding.GRID, "rounds"),
        ]
        levels = [level for level in levels if level.factor != 1]
        # If nothing remains, the outermost level needs no split: a bound gives it its extent.
        is_bounded = dimension.rest is None
        outermost = levels.pop() if is_bounded and levels else _Level(1, Binding.UNROLL, "")
        for factor, binding, remainder, digit in levels:
            names = f"{stem}_{remainder}", f"{stem}_{digit or binding}"
            loop, self.digits[digit] = self.split(loop, factor, *names)
            loops.insert(0, (self.digits[digit], binding))
        if is_bounded:
            self.digits[outermost.digit] = loop
            self.steps.append(BoundOp.of(loop=loop, to=outermost.factor))
        return [(loop, dimension.rest or outermost.binding), *loops]

    def _woven(self, dimension: Dimension, weave: Weave) -> tuple[str, list[tuple[str, Binding]]]:
        """The loop over the vectors of `dimension`, and the one within a vector if it has any."""
        (*others, last), vector = dimension.axes, []
        if dimension.width > 1:
            last, within = self.split(last, dimension.width, f"{last}_vecs", f"{last}_vector")
            vector = [(within, Binding.VECTOR)]
        axis = low = weave.axis
        outer = [each for each in others if each != axis]
        if weave.lanes:
            high, low = self.split(axis, weave.lanes, f"{axis}_high", f"{axis}_low")
            outer.append(high)
        merged = self.name("".join(dimension.axes))
        self.steps.append(MergeOp.of(loops=(*outer, last, low), into=merged))
        return merged, vector


def ladder(limit: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, ... up to `limit`: no size wastes more than a third of its bucket."""
    sizes = (steps * power for power in powers_of_two(limit) for steps in (1, 3))
    return sorted(size for size in sizes if size <= limit)


def fine_ladder(limit: int) -> list[int]:
    """4, 5, 6, 7, 8, 10, 12, ... up to `limit`, for where an empty slot takes scarce room."""
    sizes = (steps * power for power in powers_of_two(limit) for steps in (4, 5, 6, 7))
    return [size for size in sizes if size <= limit]


def powers_of_two(limit: int, start: int = 1) -> list[int]:
    """Those from `start` to `limit`."""
    powers = (1 << exponent for exponent in range(limit.bit_length()))
    return [power for power in powers if power >= start]
