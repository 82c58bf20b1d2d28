"""A way to tile a kernel with products, and the schedule that it stands for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import sqrt

from xdsl.ir import Operation

from fuser.dialects.common.expr import as_expr
from fuser.dialects.common.integers import round_up
from fuser.dialects.common.tensor import tensor
from fuser.dialects.ptx import ROW_BYTES, SWIZZLE_BYTES
from fuser.dialects.sched.body import LoadOp, StoreOp
from fuser.dialects.sched.placement import PlaceOp
from fuser.dialects.sched.schedule import Binding, DependentLaunchOp, LoopsOp, Memory, SplitOp
from fuser.dialects.sched.tensor_cores import (
    MAX_COLUMNS,
    NARROWEST_PANEL,
    PANEL,
    SLAB,
    PersistOp,
    TensorizeOp,
    accumulator_layout,
    fold_objection,
    panel_of,
    partner_objection,
    register_budgets,
    transposed_panel_of,
)
from fuser.dialects.tile import FRAGMENT_ROWS
from fuser.passes.products.problem import ProductProblem

_WARPS = 4
_MAX_DEPTH = 8
# With fewer stages than this, the tensor cores wait for their factors.
_GOOD_DEPTH = 4
_MIN_DEPTH = 3
# Addresses, cursors and a fragment on its way out take about this many registers.
_OTHER_REGISTERS = 36
_FRAGMENT_REGISTERS = 16
# With `mma.sync`, a thread also holds pieces of the factors, and the addresses of its copies.
_MMA_SYNC_REGISTERS = 48


@dataclass(frozen=True)
class Shape:
    """With one team, two or three warpgroups *cooperate* on each tile. With two teams, each is one
    warpgroup, and they play *ping-pong*."""

    rows: int
    columns: int
    teams: int = 1
    cluster_rows: int = 1
    cluster_columns: int = 1

    @property
    def warpgroups(self) -> int:
        """Those of one team."""
        return 1 if self.teams > 1 else 3 if self.rows == 3 * SLAB else 2

    @property
    def slabs(self) -> int:
        return self.rows // (SLAB * self.warpgroups)

    @property
    def panel(self) -> int:
        return panel_of(self.columns)

    @property
    def cluster(self) -> int:
        return self.cluster_rows * self.cluster_columns

    def __str__(self) -> str:
        kind = "cooperative" if self.teams == 1 else "ping-pong"
        cluster = f" in clusters of {self.cluster_rows}x{self.cluster_columns}"
        return f"{self.rows}x{self.columns} {kind}{cluster if self.cluster > 1 else ''}"


class Tiling:
    """Shares out the registers and the shared memory of a block whose tile has some shape."""

    def __init__(
        self,
        problem: ProductProblem,
        shape: Shape,
        starts_early: bool = True,
        depth: int | None = None,
    ) -> None:
        """Without a `depth`, the ring is as deep as is useful and fits."""
        self._least_depth, self._most_depth = depth or _MIN_DEPTH, depth or _MAX_DEPTH
        if problem.against_wgmma and not depth:
            self._most_depth = _GOOD_DEPTH
        self.problem, self.shape, self.starts_early = problem, shape, starts_early
        self._stores = [op for op in (*problem.by_tma, *problem.by_rows) if isinstance(op, StoreOp)]
        stages = [sum(map(self.factor_bytes, problem.factors_of(loop))) for loop in problem.loops]
        self._panel_bytes = shape.rows * shape.panel * ROW_BYTES // PANEL
        panels = sum(isinstance(op, LoadOp) for op in problem.by_tma) * self._panel_bytes
        self.stage_bytes = max(stages, default=panels)
        self.tile_loads, self._own_depth = self._place_tile_loads()
        has_room = self._depth_with(2) >= min(self._depth_with(1), _GOOD_DEPTH + 1)
        self._staging = 2 if has_room and len(self._stores) > len(problem.by_rows) else 1
        self.depth = self._depth_with(self._staging)

    def factor_bytes(self, load: LoadOp) -> int:
        """Those of one step along the summed axis."""
        side = self.shape.rows if self.problem.is_along_rows(load) else self.shape.columns
        side = round_up(side, self.panel_of(load)) if load in self.problem.transposed else side
        return side * self.problem.steps[load] * tensor(load.result).dtype.itemsize

    def panel_of(self, load: LoadOp) -> int:
        """The width of the panels of a transposed factor."""
        is_whole = self.problem.is_along_rows(load) or self.problem.against_wgmma
        return PANEL if is_whole else transposed_panel_of(self.shape.columns)

    def senders(self, load: LoadOp) -> int:
        """The blocks of a cluster that want the same tile of a factor, and share its load."""
        is_along_rows = self.problem.is_along_rows(load)
        return self.shape.cluster_columns if is_along_rows else self.shape.cluster_rows

    @property
    def objection(self) -> str | None:
        problem, shape = self.problem, self.shape
        sides = (shape.cluster_rows, problem.row_axis), (shape.cluster_columns, problem.column_axis)
        if problem.against_epilogue:
            return problem.against_epilogue
        if shape.rows % (SLAB * shape.warpgroups) or shape.columns % NARROWEST_PANEL:
            return f"its sides must be multiples of {SLAB * shape.warpgroups} and {NARROWEST_PANEL}"
        if reason := partner_objection(problem.flow, problem.column_axis, shape.columns):
            return reason
        if reason := fold_objection(problem.flow, problem.row_axis, shape.columns):
            return reason
        if problem.against_wgmma and (shape.cluster > 1 or shape.teams > 1):
            return "mma.sync goes with neither clusters nor teams"
        if shape.teams > 1 and (
            problem.prologue or any(k.precise for k in problem.flow.contractions)
        ):
            return "it waits for each step, so a lone warpgroup would leave gaps"
        if problem.prologue and (shape.slabs > 1 or shape.columns > MAX_COLUMNS):
            return "with a prologue, a warpgroup's tile must be one instruction"
        if shape.cluster > min(2, problem.device.cluster_blocks, problem.device.sms):
            return "its cluster is too large"
        if any(blocks > 1 and axis in problem.flow.reduced for blocks, axis in sides):
            return "its cluster would span a reduction"
        if self.spare_registers < 0:
            return "it needs too many registers"
        return "it needs too much shared memory" if self.depth < self._least_depth else None

    # Shared memory

    def _place_tile_loads(self) -> tuple[list[LoadOp], int]:
        """The loads after the products that TMA does, and the depth of their own ring. They share
        that of the factors, unless another team's factors would then queue behind them."""
        loads = [op for op in self.problem.by_tma if isinstance(op, LoadOp)]
        panel_bytes = self._panel_bytes
        if self.shape.teams == 1:
            return loads[: self.stage_bytes // panel_bytes], 0
        room = self._room(staging=1) - _GOOD_DEPTH * self.stage_bytes
        loads = loads[: max(room, 0) // panel_bytes]
        depth = room // (len(loads) * panel_bytes) if loads else 0
        return loads, min(depth, self.shape.columns // self.shape.panel)

    def _room(self, staging: int) -> int:
        """What is left for the rings. The mbarriers and the rounding take under a swizzle each."""
        problem, shape = self.problem, self.shape
        is_staged = self._stores and not problem.against_wgmma  # mma.sync stages them in its ring
        fragments = shape.warpgroups * shape.teams * _WARPS * staging if is_staged else 0
        states = sum(op.state_size * op.dtype.itemsize for op in problem.flow.reductions)
        by_column = problem.row_axis in problem.flow.reduced
        partials = 2 * states * _WARPS * shape.warpgroups * shape.columns if by_column else 0
        taken = fragments * FRAGMENT_ROWS * ROW_BYTES + partials + 2 * SWIZZLE_BYTES
        if problem.group:  # the table of the groups has two numbers for each
            taken += 8 * problem.facts.bound(problem.group.count.data)
        return problem.device.block_shared - taken

    def _depth_with(self, staging: int) -> int:
        own_ring = self._own_depth * len(self.tile_loads) * self._panel_bytes
        return min((self._room(staging) - own_ring) // self.stage_bytes, self._most_depth)

    # Registers

    @cached_property
    def spare_registers(self) -> int:
        problem, shape = self.problem, self.shape
        sums = problem.accumulators * shape.slabs * shape.columns // 2
        loads = (op for op in problem.accesses if isinstance(op, LoadOp) and problem.spans_tile(op))
        fragments = sum(
            shape.slabs if op in self.tile_loads else max(tensor(op.result).dtype.itemsize // 2, 1)
            for op in loads
        )
        states = sum(op.state_size * self._held(op) for op in problem.flow.reductions)
        used = sums + _FRAGMENT_REGISTERS * fragments + states // 2 + _OTHER_REGISTERS
        sources = sum(load in problem.prologue for load in problem.factors)
        used += _FRAGMENT_REGISTERS * max(sources + bool(sources) - fragments, 0)
        used += _MMA_SYNC_REGISTERS if problem.against_wgmma else 0
        return register_budgets(shape.warpgroups * shape.teams).consumer - used

    def _held(self, op: Operation) -> int:
        """How many values of `op` a thread has for the whole tile."""
        axes = self.problem.flow.axes(op)
        rows = 2 * self.shape.slabs if self.problem.row_axis in axes else 1
        return rows * (self.shape.columns // 4 if self.problem.column_axis in axes else 1)

    def _early_loads(self) -> Iterator[LoadOp]:
        """Rows, columns and scalars are loaded ahead of the products while registers last."""
        problem, spare = self.problem, self.spare_registers - _FRAGMENT_REGISTERS
        for op in problem.accesses:
            if isinstance(op, LoadOp) and problem.flow.is_plain_load(op):
                size = max(tensor(op.result).dtype.itemsize, 2 if problem.is_paired(op) else 4)
                if not problem.spans_tile(op) and (needed := self._held(op) * size // 4) <= spare:
                    spare -= needed
                    yield op

    # The schedule

    def steps(self) -> list[Operation]:
        problem, shape = self.problem, self.shape
        problem.guard_sizes()
        problem.align_pairs()
        splits: list[Operation] = []
        taken = {*problem.axes, *(op.axis for op in problem.flow.contractions)}

        def split(
            axis: str, parts: list[tuple[str, int, Binding]]
        ) -> dict[str, tuple[str, Binding]]:
            """`parts` go from the innermost, and what is left is bound to the grid."""
            loops, rest = {}, axis
            parts = [part for part in parts if part[1] > 1]
            for number, (name, factor, binding) in enumerate(parts, 1):
                outer = "tiles" if number == len(parts) else f"above_{name}"
                into = [problem.facts.fresh(f"{axis}_{each}", taken) for each in (outer, name)]
                splits.append(SplitOp.of(loop=rest, by=as_expr(factor), into=into))
                loops[name], rest = (into[1], binding), into[0]
            return {**loops, "tiles": (rest, Binding.GRID)}

        layout = accumulator_layout(shape.panel)
        digits = sorted(layout, key=lambda digit: digit.step)
        rows = split(
            problem.row_axis,
            [
                *((d.name, d.extent, d.binding) for d in digits if d.is_along_rows),
                ("slab", shape.slabs, Binding.UNROLL),
                ("warpgroup", shape.warpgroups, Binding.THREAD),
                ("cluster", shape.cluster_rows, Binding.CLUSTER),
            ],
        )
        columns = split(
            problem.column_axis,
            [
                *((d.name, d.extent, d.binding) for d in digits if not d.is_along_rows),
                ("panel", shape.columns // shape.panel, Binding.UNROLL),
                ("cluster", shape.cluster_columns, Binding.CLUSTER),
            ],
        )
        outer = ("tiles", "cluster", "warpgroup", "slab", "panel")
        order = [
            *((axis, Binding.GRID) for axis in problem.batch_axes),
            *(side[name] for name in outer for side in (rows, columns) if name in side),
            *((rows | columns)[digit.name] for digit in layout),
        ]
        teams = shape.teams if shape.teams > 1 else None
        return [
            *splits,
            LoopsOp.of(order=order),
            TensorizeOp.of(
                rows=problem.row_axis,
                columns=problem.column_axis,
                mma_sync=bool(problem.against_wgmma),
            ),
            PersistOp.of(blocks=problem.device.sms, teams=teams, band=self._band()),
            *self._places(),
            *([DependentLaunchOp.of()] if self.starts_early else []),
        ]

    def _band(self) -> int:
        """The tiles that run at one time should make a square, which shares the most in L2."""
        shape = self.shape
        tiles = sqrt(self.problem.device.sms * shape.columns / shape.rows)
        return max(round(tiles / shape.cluster_rows), 1)

    def _places(self) -> Iterator[PlaceOp]:
        for load in self.problem.factors:
            yield PlaceOp.get(load.result, Memory.SHARED, ring=0, depth=self.depth)
        ring, depth = (1, self._own_depth) if self._own_depth else (0, self.depth)
        for load in self.tile_loads:
            yield PlaceOp.get(load.result, Memory.SHARED, ring=ring, depth=depth)
        for load in self._early_loads():
            yield PlaceOp.get(load.result, Memory.REGISTERS)
        for store in self._stores:
            yield PlaceOp.get(store.buffer, Memory.SHARED, depth=self._staging)
