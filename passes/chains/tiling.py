"""A way to tile a chain, what it should cost, and the schedule that it stands for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod

from xdsl.ir import Operation

from fuser.dialects.common.expr import as_expr
from fuser.dialects.common.integers import ceil_div
from fuser.dialects.common.tensor import tensor
from fuser.dialects.ptx import ROW_BYTES, SWIZZLE_BYTES, WARPGROUP
from fuser.dialects.sched.body import LoadOp
from fuser.dialects.sched.chain_ops import WalkOp
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.placement import PlaceOp
from fuser.dialects.sched.schedule import Binding, DependentLaunchOp, LoopsOp, Memory, SplitOp
from fuser.dialects.sched.tensor_cores import (
    ACCUMULATOR_LAYOUT,
    PANEL,
    SLAB,
    PersistOp,
    TensorizeOp,
    register_budgets,
)
from fuser.dialects.tile import FRAGMENT_ROWS
from fuser.passes.analysis.facts import Facts
from fuser.passes.chains.problem import ChainProblem, align_pairs, block_width
from fuser.passes.kernels.segment import Unfusable

_WARPS = 4
_ITEMSIZE = 2
# Addresses, cursors, the state of a softmax and values on their way take about so many registers.
_OTHER_REGISTERS = 28
# With `mma.sync`, a thread also holds pieces of the factors, and the addresses of its copies.
_MMA_SYNC_REGISTERS = 24
# Cycles of an H100: for the waits of one step, and to start and finish a tile.
_STEP_CYCLES, _TILE_CYCLES = 150, 1500
_MACS_PER_CYCLE = 2048


@dataclass(frozen=True)
class Shape:
    warpgroups: int
    step: int
    overlap: bool

    @property
    def rows(self) -> int:
        return SLAB * self.warpgroups


@dataclass(frozen=True)
class Depths:
    """The stages of each ring, and the fragments that a warp can have on their way out."""

    resident: int
    walked: int
    staging: int
    tile_loads: int


# From the best to the smallest.
_DEPTHS = [
    Depths(*each)
    for each in (
        *((2, 4, 2, 2), (2, 3, 2, 2), (1, 3, 2, 2), (2, 2, 2, 2), (1, 2, 2, 2), (1, 2, 1, 2)),
        *((1, 2, 1, 1), (1, 2, 1, 0), (1, 1, 1, 0)),
    )
]
# With `mma.sync`, all the tiles of a step share a stage, and nothing is stored as a tile.
_MULTISTAGE_DEPTHS = [
    Depths(*each)
    for each in (
        (1, 3, 0, 3),
        (1, 2, 0, 2),
        (1, 2, 0, 0),
    )
]


def best_tiling(problem: ChainProblem) -> Tiling:
    """Raises `Unfusable` if none fits."""
    shapes = (Shape(*each) for each in product((2, 3, 1), (128, 64), (True, False)))
    tilings = [Tiling(problem, shape) for shape in shapes]
    if all(each.objection for each in tilings):
        raise Unfusable(f"even with the smallest tile, {tilings[-1].objection}")
    return min((each for each in tilings if not each.objection), key=lambda each: each.cycles)


class Tiling:
    def __init__(self, problem: ChainProblem, shape: Shape) -> None:
        self.problem, self.shape = problem, shape
        room = problem.device.block_shared - SWIZZLE_BYTES  # the mbarriers take less than that
        choices = _DEPTHS if problem.device.has_wgmma else _MULTISTAGE_DEPTHS
        self.depths = next((each for each in choices if self._shared_bytes(each) <= room), None)

    @cached_property
    def objection(self) -> str | None:
        problem, shape = self.problem, self.shape
        has_blocks = problem.chain.listed and problem.chain.listed.block.data != 0
        if has_blocks and (block_width(problem.chain) or 1) % shape.step:
            return "a step would not lie within one listed block"
        if not problem.has_one_list(shape.rows):
            return "its rows would have different lists of blocks"
        if self._spare_registers < 0:
            return "it needs too many registers"
        if shape.overlap and not problem.device.has_wgmma:
            return "mma.sync cannot overlap"
        is_deep = self.depths and self.depths.walked > shape.overlap
        return None if is_deep else "it needs too much shared memory"

    def _shared_bytes(self, depths: Depths) -> int:
        problem, shape = self.problem, self.shape
        elements = depths.resident * shape.rows * sum(problem.resident.values())
        elements += depths.walked * shape.step * sum((problem.keys | problem.values).values())
        elements += depths.tile_loads * shape.rows * shape.step * len(problem.tile_loads)
        fragments = depths.staging * shape.warpgroups * _WARPS * bool(problem.tile_stores)
        return elements * _ITEMSIZE + fragments * FRAGMENT_ROWS * ROW_BYTES

    @cached_property
    def _spare_registers(self) -> int:
        """Without overlap, the weights mostly take the registers of the products they come from."""
        problem, chain, step = self.problem, self.problem.chain, self.shape.step
        sums, scores = len(chain.outer) * problem.columns // 2, max(len(chain.inner), 1) * step // 2
        weights = len(chain.outer) * step // 4 if self.shape.overlap else 8
        loaded = sum(self._registers_of(op) for op in problem.loads if problem.spans_step(op))
        used = sums + scores + max(weights, loaded // 2) + _OTHER_REGISTERS
        if problem.device.has_wgmma:
            return register_budgets(self.shape.warpgroups).consumer - used
        threads = self.shape.warpgroups * WARPGROUP
        return min(problem.device.sm_registers // threads, 255) - used - _MMA_SYNC_REGISTERS

    def _registers_of(self, op: LoadOp) -> int:
        elements = self.shape.step // (2 if self.problem.spans_step(op) else 4)
        return elements * max(tensor(op.result).dtype.itemsize, 2) // 4

    def _early_loads(self) -> Iterator[LoadOp]:
        """What varies only along the walk is loaded under the inner products, if registers last."""
        spare = self._spare_registers
        for op in self.problem.loads:
            if not self.problem.spans_step(op) and (needed := self._registers_of(op)) <= spare:
                spare -= needed
                yield op

    @cached_property
    def _tiles(self) -> int:
        problem = self.problem
        down = ceil_div(problem.size(problem.row_axis), self.shape.rows)
        return down * prod(map(problem.size, problem.batch_axes))

    @cached_property
    def _is_folded(self) -> bool:
        """Not if pairs would leave more multiprocessors idle than uneven tiles do."""
        sms, has_several = (
            self.problem.device.sms,
            self.problem.size(self.problem.row_axis) > self.shape.rows,
        )
        is_even = 2 * ceil_div(self._tiles, 2 * sms) <= 1.34 * ceil_div(self._tiles, sms)
        return self.problem.is_triangular and has_several and is_even

    @cached_property
    def cycles(self) -> float:
        """A step takes as long as the tensor cores, or the other units, or one warpgroup does."""
        problem, shape, chain = self.problem, self.shape, self.problem.chain
        depth = sum(problem.keys.values()) + len(chain.outer) * problem.columns
        products = SLAB * shape.step * depth / _MACS_PER_CYCLE
        weights = (problem.instructions + 3 * bool(chain.softmax)) * shape.step / 2
        waits = _STEP_CYCLES * (1 if shape.overlap else 2)
        step = max(shape.warpgroups * max(products, weights) + waits, products + weights + waits)
        if self.depths and self.depths.walked == 1:  # nothing hides the loads
            step += _TILE_CYCLES
        steps = ceil_div(problem.size(chain.axis), shape.step)
        if problem.is_triangular:
            steps = min(steps, ceil_div(problem.size(chain.axis) + shape.rows, 2 * shape.step))
        return ceil_div(self._tiles, problem.device.sms) * (steps * step + _TILE_CYCLES)

    def steps(self) -> list[Operation]:
        problem, shape = self.problem, self.shape
        assert self.depths is not None
        problem.guard_sizes()
        align_pairs(problem.loads, problem.chain.axis, problem.chain.extents, problem.facts)
        sides = problem.row_axis, problem.column_axis
        return [
            *accumulator_loops(
                problem.kernel, sides, shape.warpgroups, problem.columns, problem.facts
            ),
            TensorizeOp.of(
                rows=problem.row_axis,
                columns=problem.column_axis,
                mma_sync=not problem.device.has_wgmma,
            ),
            PersistOp.of(blocks=problem.device.sms),
            WalkOp.of(
                axis=problem.chain.axis,
                by=shape.step,
                overlap=shape.overlap,
                turns=problem.device.has_wgmma and shape.warpgroups > 1 and self.depths.walked > 1,
                folded=self._is_folded,
            ),
            *self._places(),
            DependentLaunchOp.of(),
        ]

    def _places(self) -> Iterator[PlaceOp]:
        problem, depths = self.problem, self.depths
        assert depths is not None
        rings = (
            (problem.resident, depths.resident),
            (problem.keys, depths.walked),
            (problem.values, depths.walked),
            (problem.tile_loads, depths.tile_loads),
        )
        for ring, (loads, depth) in enumerate(each for each in rings if all(each)):
            yield from (PlaceOp.get(op.result, Memory.SHARED, ring, depth) for op in loads)
        yield from (PlaceOp.get(op.result, Memory.REGISTERS) for op in self._early_loads())
        for store in problem.tile_stores:
            yield PlaceOp.get(store.buffer, Memory.SHARED, depth=depths.staging)


def accumulator_loops(
    kernel: KernelOp, sides: tuple[str, str], warpgroups: int, columns: int, facts: Facts
) -> Iterator[Operation]:
    """The splits and the `sched.loops` that give each thread the elements of its accumulators."""
    loops: dict[str, tuple[str, Binding]] = {}
    tiles: list[str] = []
    digits = sorted(ACCUMULATOR_LAYOUT, key=lambda digit: digit.step)
    outermost = (
        ("warpgroup", warpgroups, Binding.THREAD),
        ("panel", columns // PANEL, Binding.UNROLL),
    )
    for axis, last in zip(sides, outermost):
        own = (each for each in digits if each.is_along_rows == (axis == sides[0]))
        parts, rest = [*((each.name, each.extent, each.binding) for each in own), last], axis
        for name, factor, binding in (part for part in parts if part[1] > 1):
            names = f"{axis}_above_{name}", f"{axis}_{name}"
            into = [facts.fresh(each, kernel.extents) for each in names]
            yield SplitOp.of(loop=rest, by=as_expr(factor), into=into)
            rest, loops[name] = into[0], (into[1], binding)
        tiles.insert(0, rest)
    grid = *(axis for axis in kernel.axes if axis not in sides), *tiles
    inside = "warpgroup", "panel", *(digit.name for digit in ACCUMULATOR_LAYOUT)
    order = *((name, Binding.GRID) for name in grid), *(loops[n] for n in inside if n in loops)
    yield LoopsOp.of(order=order)
