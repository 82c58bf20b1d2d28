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
from fuser.dialects.ptx import ROW_BYTES, SWIZZLE_BYTES
from fuser.dialects.sched.body import LoadOp
from fuser.dialects.sched.chain_ops import WalkOp
from fuser.dialects.sched.schedule import Binding, DependentLaunchOp, LoopsOp, Memory, SplitOp
from fuser.dialects.sched.tensor_cores import (
    ACCUMULATOR_LAYOUT,
    PANEL,
    SLAB,
    PersistOp,
    PlaceOp,
    TensorizeOp,
    register_budgets,
)
from fuser.dialects.tile import FRAGMENT_ROWS
from fuser.passes.chains.problem import ChainProblem, block_width
from fuser.passes.kernels.segment import Unfusable

_WARPS = 4
_ITEMSIZE = 2
# Addresses, cursors, the state of a softmax and values on their way take about so many registers.
_OTHER_REGISTERS = 28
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
        *((1, 2, 1, 1), (1, 2, 1, 0)),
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
        self.depths = next((each for each in _DEPTHS if self._shared_bytes(each) <= room), None)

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
        return None if self.depths else "it needs too much shared memory"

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
        return register_budgets(self.shape.warpgroups).consumer - used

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
        steps = ceil_div(problem.size(chain.axis), shape.step)
        if problem.is_triangular:
            steps = min(steps, ceil_div(problem.size(chain.axis) + shape.rows, 2 * shape.step))
        return ceil_div(self._tiles, problem.device.sms) * (steps * step + _TILE_CYCLES)

    def steps(self) -> list[Operation]:
        problem, shape = self.problem, self.shape
        problem.guard_sizes()
        problem.align_pairs()
        splits: list[Operation] = []
        loops: dict[str, tuple[str, Binding]] = {}
        digits = sorted(ACCUMULATOR_LAYOUT, key=lambda digit: digit.step)
        for axis, last in (
            (problem.row_axis, ("warpgroup", shape.warpgroups, Binding.THREAD)),
            (problem.column_axis, ("panel", problem.columns // PANEL, Binding.UNROLL)),
        ):
            own = (d for d in digits if d.is_along_rows == (axis == problem.row_axis))
            parts, rest = [*((d.name, d.extent, d.binding) for d in own), last], axis
            for name, factor, binding in (part for part in parts if part[1] > 1):
                names = f"{axis}_above_{name}", f"{axis}_{name}"
                into = [problem.facts.fresh(each, problem.chain.extents) for each in names]
                splits.append(SplitOp.of(loop=rest, by=as_expr(factor), into=into))
                rest, loops[name] = into[0], (into[1], binding)
            loops[f"{axis}.tiles"] = rest, Binding.GRID
        names_in_order = (
            *(f"{axis}.tiles" for axis in (problem.column_axis, problem.row_axis)),
            *("warpgroup", "panel", *(digit.name for digit in ACCUMULATOR_LAYOUT)),
        )
        order = [(axis, Binding.GRID) for axis in problem.batch_axes]
        order += (loops[name] for name in names_in_order if name in loops)
        return [
            *splits,
            LoopsOp.of(order=order),
            TensorizeOp.of(rows=problem.row_axis, columns=problem.column_axis),
            PersistOp.of(blocks=problem.device.sms),
            WalkOp.of(
                axis=problem.chain.axis,
                by=shape.step,
                overlap=shape.overlap,
                turns=shape.overlap and shape.warpgroups > 1,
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
