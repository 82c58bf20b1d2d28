"""The decisions that put a kernel's products on tensor cores, and the loops that they require."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import gcd
from typing import ClassVar, NamedTuple, Self

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import HasParent

from fuser.dialects.common.attributes import BindingsAttr, CountAttr, NameAttr, NamesAttr
from fuser.dialects.common.base import require
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ZERO, Expr, as_expr, total
from fuser.dialects.common.tensor import TensorType, tensor
from fuser.dialects.fusion.program import FuncOp
from fuser.dialects.sched.body import ContractOp, LoadOp, StoreOp
from fuser.dialects.sched.dataflow import Dataflow, producer
from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.groups import GroupOp, group_objection
from fuser.dialects.sched.nest import Loop, LoopNest, count, position
from fuser.dialects.sched.partners import LANE_COLUMNS, PartnerOp, stays_in_its_thread
from fuser.dialects.sched.placement import PlaceOp, Places
from fuser.dialects.sched.prologues import prologue_objection, tiles_of
from fuser.dialects.sched.schedule import Binding, ScheduleOp

FACTOR_DTYPES = DType.bf16, DType.f16, DType.f8e4m3, DType.f8e5m2, DType.f32
ROW_BYTES = 128
"""Of one row of a tile in shared memory."""
SLAB = 64
"""The rows that a warpgroup multiplies at once."""
PANEL = 64
"""The most columns that TMA moves at once after the products, which take 128 bytes."""
NARROWEST_PANEL = 16
MAX_COLUMNS = 256
"""The most that one `wgmma` gives."""
MAX_SUMS = 192
"""The most accumulators of one product that a thread can hold."""


def step_of(op: ContractOp) -> int:
    """How far the summed axis advances at a time: by one row of a tile in shared memory."""
    return ROW_BYTES // tensor(op.factors[0]).dtype.itemsize


def moves_as_fragments(op: LoadOp | StoreOp) -> bool:
    """Whether its elements have a size that TMA can move after the products."""
    return tensor(op.buffer).dtype.itemsize in ((1, 2, 4) if isinstance(op, StoreOp) else (2,))


PRODUCER_WARPS = 4


class Digit(NamedTuple):
    """One of the loops over a slab by a panel of accumulators."""

    name: str
    is_along_rows: bool
    extent: int
    step: int
    binding: Binding


ACCUMULATOR_LAYOUT = (
    Digit("warp", True, 4, 16, Binding.THREAD),
    Digit("quad", True, 8, 1, Binding.THREAD),
    Digit("lane", False, 4, 2, Binding.THREAD),
    Digit("group", False, 8, 8, Binding.UNROLL),
    Digit("half", True, 2, 8, Binding.UNROLL),
    Digit("pair", False, 2, 1, Binding.VECTOR),
)
"""Which thread holds each element of a product, and in which register."""


def panel_of(columns: int) -> int:
    """The width of the panels of a tile with so many columns."""
    return max(gcd(columns, PANEL), NARROWEST_PANEL)


def transposed_panel_of(columns: int) -> int:
    """The width of the panels in which TMA loads so many columns of a transposed factor. With
    narrower ones it would be too slow, so the last may be wider than needed."""
    return PANEL // 2 if panel_of(columns) == PANEL // 2 else PANEL


def accumulator_layout(panel: int) -> list[Digit]:
    """That of a panel which may be narrower than usual, and so has fewer groups."""
    return [
        digit._replace(extent=panel // digit.step) if digit.name == "group" else digit
        for digit in ACCUMULATOR_LAYOUT
    ]


class RegisterBudgets(NamedTuple):
    producer: int
    consumer: int

    @property
    def are_traded(self) -> bool:
        return self.producer != self.consumer


def register_budgets(consumer_warpgroups: int) -> RegisterBudgets:
    """For each thread. Together they are no more than the block starts with."""
    budgets = {1: (255, 255), 2: (40, 232), 3: (32, 160)}
    require(consumer_warpgroups in budgets, "a block has 1 to 3 warpgroups for its products")
    return RegisterBudgets(*budgets[consumer_warpgroups])


@irdl_op_definition
class TensorizeOp(ScheduleOp):
    """Computes the products on tensor cores. The innermost loops along `rows` and `columns` must be
    those of `ACCUMULATOR_LAYOUT`, so that each thread goes on with the elements that it holds.

    With `mma_sync`, the kernel uses neither `wgmma` nor TMA, so any card and any pitch will do.
    """

    name = "sched.tensorize"
    rows = prop_def(NameAttr)
    columns = prop_def(NameAttr)
    mma_sync = opt_prop_def(UnitAttr)


@irdl_op_definition
class PersistOp(ScheduleOp):
    """Launches at most so many blocks, which take the grid's iterations in turn. With `teams`, a
    block has that many copies of its threads, which share out its iterations likewise.

    With a `band`, the last two grid loops are walked in bands of that many iterations of the first,
    down each column of a band in turn. Blocks that run together then share more of their factors.
    """

    name = "sched.persist"
    LEADING: ClassVar = "blocks"
    blocks = prop_def(CountAttr)
    teams = opt_prop_def(CountAttr)
    band = opt_prop_def(CountAttr)

    @property
    def team_count(self) -> int:
        return self.teams.data if self.teams else 1

    def verify_(self) -> None:
        counts = filter(None, (self.blocks, self.teams, self.band))
        require(all(count.data for count in counts), "the counts must be positive")


@irdl_op_definition
class TilesOp(ScheduleOp):
    """The schedule of a whole graph that works tile by tile, from which its kernel's follows.

    The tile has `sides` along two axes, and along those of `cluster`, two blocks share their loads.
    TMA moves the operands, and a ring has `depth` stages or else as many as fit.
    """

    name = "sched.tiles"
    moved = var_operand_def(TensorType)
    sides = prop_def(BindingsAttr)
    cluster = opt_prop_def(NamesAttr)
    depth = opt_prop_def(CountAttr)
    traits = traits_def(HasParent(FuncOp))

    @classmethod
    def get(
        cls,
        moved: Sequence[SSAValue],
        sides: Mapping[str, int],
        cluster: Sequence[str],
        depth: int | None,
    ) -> Self:
        lengths = [(axis, as_expr(length)) for axis, length in sides.items()]
        return cls.of(moved, sides=lengths, cluster=cluster or None, depth=depth)

    def verify_(self) -> None:
        lengths = [length.constant or 0 for length in dict(self.sides.data).values()]
        require(len(lengths) == 2 and min(lengths) > 0, "expected two sides of constant length")


class BlockTile:
    """The part of a product that one block computes at a time, and the loops over it.

    Raises `VerifyException` unless the loops are those that `sched.tensorize` needs.
    """

    def __init__(self, op: TensorizeOp, nest: LoopNest) -> None:
        self.row_axis, self.column_axis = op.rows.data, op.columns.data
        require(len(nest.pieces()) == 1, "a kernel on tensor cores cannot peel")
        require(not nest.bound_to(Binding.SERIAL), "use sched.persist in place of serial loops")
        piece = nest.pieces()[0]
        axes = self.row_axis, self.column_axis
        require(set(axes) <= piece.index.keys() and len(set(axes)) == 2, "expected two of the axes")
        inside = nest.bound_to(Binding.THREAD, Binding.UNROLL, Binding.VECTOR)
        piece = piece.substitute({loop.name: ZERO for loop in inside if loop.count == 1})
        outer = [loop for loop in inside if loop.count > 1]
        self.layout: list[Loop] = []
        groups = count([loop for loop in outer if loop.binding is Binding.UNROLL][-2:-1])
        self.panel = panel_of(groups * LANE_COLUMNS)
        for digit in reversed(accumulator_layout(self.panel)):
            last = [loop for loop in outer if loop.binding is digit.binding][-1:]
            require([k.count for k in last] == [digit.extent], _complaint(digit))
            self.layout[:0] = last
            outer.remove(last[0])
        self.warpgroups = [loop for loop in outer if loop.binding is Binding.THREAD]
        unrolled = [loop for loop in outer if loop.binding is Binding.UNROLL]
        self.slabs = [loop for loop in unrolled if loop.axes == {self.row_axis}]
        self.panels = [loop for loop in unrolled if loop not in self.slabs]
        self.rows = SLAB * count([*self.warpgroups, *self.slabs])
        self.columns = self.panel * count(self.panels)
        sums = count(self.slabs) * self.columns // 2
        require(sums <= MAX_SUMS, f"a thread would hold {sums} accumulators; {MAX_SUMS} fit")
        self.first_row = SLAB * position([*self.warpgroups, *self.slabs])
        """That of the current slab, within the tile."""
        self.first_column = self.panel * position(self.panels)

        start = dict.fromkeys((loop.name for loop in inside), ZERO)
        expected = {
            self.row_axis: self.first_row + self._within(is_along_rows=True),
            self.column_axis: self.first_column + self._within(is_along_rows=False),
        }
        for axis, index in piece.index.items():
            found, wanted = index - index.substitute(start), expected.get(axis, ZERO)
            require(found == wanted, f"within a tile, {axis} must be {wanted}, and not {found}")

    def _within(self, is_along_rows: bool) -> Expr:
        pairs = zip(ACCUMULATOR_LAYOUT, self.layout)
        return total(k.variable * d.step for d, k in pairs if d.is_along_rows == is_along_rows)

    def factors_of(self, op: ContractOp, flow: Dataflow) -> tuple[Operation, LoadOp]:
        """The one that varies along the rows, and the one that varies along the columns."""
        pair = list(map(producer, op.factors))
        lhs, rhs = pair if self.row_axis in flow.domain[pair[0]] else reversed(pair)
        for factor, own in ((lhs, self.row_axis), (rhs, self.column_axis)):
            along = flow.domain[factor] & {self.row_axis, self.column_axis}
            require(along == {own}, "one factor must vary along the rows, and one the columns")
        require(isinstance(rhs, LoadOp), "the factor along the columns must be a load")
        assert isinstance(rhs, LoadOp)
        return lhs, rhs


def _complaint(digit: Digit) -> str:
    counts = [str(each.extent) for each in ACCUMULATOR_LAYOUT if each.binding is digit.binding]
    return f"on tensor cores, the last {digit.binding} loops have the extents {', '.join(counts)}"


def verify_tensor_cores(ops: Sequence[Operation], flow: Dataflow, nest: LoopNest) -> None:
    """`ops` are those of a kernel."""
    tensorize, persist = ([op for op in ops if isinstance(op, c)] for c in (TensorizeOp, PersistOp))
    places = Places(ops).tiles
    if not tensorize:
        require(not persist and not places, "sched.place and sched.persist need sched.tensorize")
        return
    require(len(tensorize) == len(persist) == 1, "expected one sched.tensorize and sched.persist")
    assert isinstance(tensorize[0], TensorizeOp) and isinstance(persist[0], PersistOp)
    block = BlockTile(tensorize[0], nest)
    register_budgets(count(block.warpgroups) * persist[0].team_count)
    cluster = nest.bound_to(Binding.CLUSTER)
    require(count(cluster) <= 2, "a cluster of a product has at most two blocks")
    require(persist[0].blocks.data >= count(cluster), "sched.persist must allow a whole cluster")
    has_loads = flow.contractions or any(op.ring for op in places)
    require(has_loads, "sched.tensorize needs a sched.contract, or a load in shared")
    require(not (reason := epilogue_objection(flow)), str(reason))
    require(not any(k.axes & flow.reduced for k in cluster), "a cluster cannot span a reduction")
    rings = {op.value.owner: op.ring.data for op in places if op.ring}
    steps: dict[str, int] = {}
    for op in flow.contractions:
        lhs, rhs = block.factors_of(op, flow)
        dtype, own = tensor(rhs.result).dtype, {rings.get(k) for k in tiles_of(op, flow)}
        require(dtype in FACTOR_DTYPES, f"tensor cores do not take {dtype}")
        is_alike = steps.setdefault(op.axis, step_of(op)) == step_of(op)
        require(is_alike, "products that share an axis need factors of one size")
        require(None not in own, "the factors must be placed in shared")
        require(len(own) == 1, "the factors of a product must share a ring")
        require(not (reason := prologue_objection(op, flow, block.row_axis)), str(reason))
        is_one = count(block.slabs) == 1 and block.columns <= MAX_COLUMNS
        is_loaded = isinstance(lhs, LoadOp)
        require(is_loaded or is_one, "with a prologue, a warpgroup's tile must be one instruction")
        require(is_loaded or not tensorize[0].mma_sync, "a prologue needs wgmma")
    require(not (reason := partner_objection(flow, block.column_axis, block.columns)), str(reason))
    require(not (reason := group_objection(flow, block.row_axis)), str(reason))
    require(not (reason := fold_objection(flow, block.row_axis, block.columns)), str(reason))
    depths = {(op.ring, op.depth) for op in places if op.ring}
    require(len(depths) == len(set(rings.values())), "a ring has one depth")
    if tensorize[0].mma_sync:
        is_plain = not cluster and persist[0].team_count == 1
        require(is_plain, "mma_sync goes with neither clusters nor teams")
        require(not any(isinstance(op, GroupOp) for op in ops), "groups need TMA")
        _verify_one_ring(flow, [op for op in places if op.depth])


def _verify_one_ring(flow: Dataflow, in_shared: Sequence[PlaceOp]) -> None:
    factors = {value for op in flow.contractions for value in op.factors}
    require(all(tensor(x).dtype.itemsize == 2 for x in factors), "mma_sync takes 16-bit factors")
    in_shared = [op for op in in_shared if op.ring]
    is_deep = all(op.value in factors and op.depth and op.depth.data > 1 for op in in_shared)
    require(
        is_deep and len({op.ring for op in in_shared}) == 1,
        "with mma_sync, shared memory takes no loads but factors, in one ring of at least 2 stages",
    )


def partner_objection(flow: Dataflow, column_axis: str, columns: int) -> str | None:
    """Why a thread does not hold the partners of its elements, in a tile of so many columns."""
    partners = [op for op in flow.ops if isinstance(op, PartnerOp)]
    for op in partners:
        if op.axis != column_axis or not stays_in_its_thread(op):
            return "it pairs elements of a product that different threads hold"
        if columns % op.within.data:
            return f"its columns must be a multiple of {op.within.data}, within which it pairs them"
    starts = (source for op in flow.contractions for source in flow.producers[op][2:])
    if not set(partners).isdisjoint(flow.needed_for(starts)):
        return "a product cannot start from the partner of another"
    return None


def fold_objection(flow: Dataflow, row_axis: str, columns: int) -> str | None:
    """The lanes of a warp share out the columns when they reduce along the rows."""
    if row_axis in flow.reduced and columns % WARP:
        return f"to reduce along the rows, its columns must be a multiple of {WARP}"
    return None


def epilogue_objection(flow: Dataflow) -> str | None:
    """Why the body cannot follow its products tile by tile, if it cannot."""
    if flow.carried:
        return "it reduces along two sets of axes"
    for op in flow.sinks:
        if flow.stage[op] and (op in flow.row_sinks or op in flow.reductions):
            return "it needs a whole row or column before it can go on"
        if not flow.stage[op] and flow.domain[op] != flow.space:
            return "one of its results is smaller than the product"
    if any(flow.domain[op] != flow.space for op in flow.contractions):
        return "a product would be computed several times"
    return None
