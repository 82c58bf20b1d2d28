"""Writes the schedule of a kernel for which a graph names only the tile, and what TMA moves.

sched.tiles %x, %w sides [i = 128, j = 256]   ->   sched.split ..., sched.loops ...
                                                   sched.tensorize rows i columns j
                                                   sched.place %a in shared ring 0 depth 4
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.base import require
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import CastOp, CopyOp
from fuser.dialects.fusion.program import FuncOp
from fuser.dialects.sched.body import LoadOp, StoreOp
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.placement import Places
from fuser.dialects.sched.schedule import Memory, ScheduleOp
from fuser.dialects.sched.tensor_cores import TilesOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.kernels.softmax import merge_softmax
from fuser.passes.products.calls import as_any_product
from fuser.passes.products.merge import merge_products
from fuser.passes.products.problem import ProductProblem, Unsuited
from fuser.passes.products.tiling import Shape, Tiling


def write_out_products(entry: FuncOp) -> None:
    """Replaces each call of a product by the ops that it stands for."""
    for product in list(filter(None, map(as_any_product, entry.block.ops))):

        def add(op: Operation, call: Operation = product.op) -> SSAValue:
            Rewriter.insert_op(inherit(op, call), InsertPoint.before(call))
            return op.results[0]

        result = tensor(product.result)
        wide = product.write(add, {value: value for value in product.op.operands})
        rounded = add(CastOp.get(wide, result.dtype))
        Rewriter.replace_op(product.op, CopyOp.of([rounded], [result]))


def apply_tiles(
    kernel: KernelOp,
    steps: Sequence[ScheduleOp],
    axes: Mapping[str, str | None],
    buffers: Mapping[SSAValue, SSAValue],
    facts: Facts,
) -> None:
    """`axes` and `buffers` give the kernel's names for the graph's axes, and its arguments for the
    graph's tensors. Raises `VerifyException` for a schedule that cannot run."""
    tiles, keeps = steps[0], Places(steps).rows
    is_alone = isinstance(tiles, TilesOp) and len(keeps) == len(steps) - 1
    require(is_alone, "only places for a row may follow sched.tiles")
    assert isinstance(tiles, TilesOp)
    sides = {axes.get(name): length.constant or 0 for name, length in tiles.sides.data}
    require(None not in sides, "each side of a tile needs an axis that is longer than 1")
    require(buffers.keys() >= set(tiles.moved), "TMA moves only inputs and outputs")
    merge_products(kernel)
    merge_softmax(kernel)
    rows, columns = (axis for axis in kernel.axes if axis in sides)
    cluster = {axes.get(name) for name in tiles.cluster.data} if tiles.cluster else set()
    shape = Shape(sides[rows], sides[columns], 1, 1 + (rows in cluster), 1 + (columns in cluster))
    moved = {buffers[value] for value in tiles.moved}
    try:
        problem = _GivenProblem(kernel, facts, (rows, columns), moved)
    except Unsuited as reason:
        return require(False, str(reason))
    factors = {load.buffer for load in problem.factors}
    in_shared = {buffers.get(keep.value) for keep in keeps if keep.memory is Memory.SHARED}
    require(in_shared <= factors, "only factors, and what TMA moves, can be in shared memory")
    tiling = Tiling(problem, shape, depth=tiles.depth.data if tiles.depth else None)
    require(not tiling.objection, f"a tile of {shape} does not fit: {tiling.objection}")
    has_room = all(op in tiling.tile_loads for op in problem.by_tma if isinstance(op, LoadOp))
    require(has_room, "a stage has no room for all the tiles that TMA is to load")
    kernel.block.add_ops(tiling.steps())


class _GivenProblem(ProductProblem):
    """Raises `Unsuited` unless TMA can move all that it is to."""

    def __init__(
        self, kernel: KernelOp, facts: Facts, sides: tuple[str, str], moved: Collection[SSAValue]
    ) -> None:
        self._given_sides, self._moved = sides, moved
        super().__init__(kernel, facts)
        if any(tensor(load.result).dtype is DType.f32 for load in self.factors):
            raise Unsuited("tensor cores would round factors of Float; cast them to 16 bits first")
        by_tma = {load.buffer in moved for load in self.factors}
        if len(by_tma) > 1:
            raise Unsuited("TMA must load all factors or none")
        if not self.factors and not any(isinstance(op, LoadOp) for op in self._asked):
            raise Unsuited("without a product, TMA must load at least one input")
        if by_tma == {False}:
            self.against_wgmma = "the factors do not come by TMA"
        self._check_prologues()
        if self.against_wgmma and moved:
            raise Unsuited(f"TMA cannot be used, since {self.against_wgmma}")
        if not all(self.spans_tile(op) and self._suits_tma(op) for op in self._asked):
            raise Unsuited(
                "apart from factors, TMA loads tensors of 16 bits and stores those of 8 to 32. "
                "They must span the tile, with rows that start on 16-byte boundaries"
            )

    @property
    def _asked(self) -> list[LoadOp | StoreOp]:
        return [op for op in self.accesses if op.buffer in self._moved]

    @cached_property
    def by_tma(self) -> list[LoadOp | StoreOp]:
        return self._asked

    @cached_property
    def by_rows(self) -> dict[StoreOp, int]:
        return {}

    def _sides(self) -> tuple[str, str]:
        rows, columns = self._given_sides
        for op in self.flow.contractions:
            own = [domain & {rows, columns} for domain in self.domains_of(op)]
            if own not in ([{rows}, {columns}], [{columns}, {rows}]):
                raise Unsuited("each side of the tile must run along one factor of a product")
        return rows, columns

    def guard_sizes(self) -> None:
        """The tile was chosen for all sizes."""
