"""The decision that leaves a sum of products to `mma.sync`, in a kernel that is otherwise ordinary.

The instruction multiplies 16 rows by 8 columns, to a depth of 16. A warp is 8 *quads* of 4 *lanes*,
which are the kernel's last two thread loops. Each quad holds rows of one factor and one column of
the other, and its lanes share their depth. In the result, each lane holds two of the columns.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def

from fuser.dialects.common.attributes import NameAttr, NamesAttr
from fuser.dialects.common.base import require
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.tensor import TensorType, tensor
from fuser.dialects.fusion.ops import CastOp
from fuser.dialects.sched.body import ReduceOp
from fuser.dialects.sched.dataflow import Axes, Dataflow, producer
from fuser.dialects.sched.nest import Loop, LoopNest, count
from fuser.dialects.sched.schedule import Binding, ScheduleOp

QUADS = 8
LANES = 4
PAIR = 2
LANE_DEPTH = 4
"""The elements of each row and column that a lane gives to one instruction."""


@irdl_op_definition
class MmaOp(ScheduleOp):
    """Computes a sum of products on tensor cores. The lanes share out the loop `depth`, and the
    quads the two loops `columns`. One of these is the lanes' own loop, and the others are unrolled.

    The result stays where the instruction leaves it. So if a `nested` sum has the lanes as its
    depth, they share out its first column loop in all that follows from it along the row.
    """

    name = "sched.mma"
    value = operand_def(TensorType)
    depth = prop_def(NameAttr)
    columns = opt_prop_def(NamesAttr)


def factor_dtype(op: Operation) -> DType | None:
    """If `op` sums products, the type of 16 bits that holds both factors exactly."""
    if not (isinstance(op, ReduceOp) and op.is_product and op.dtype is DType.f32):
        return None
    factors = producer(op.operands[0]).operands
    casts = [factor.owner for factor in factors if isinstance(factor.owner, CastOp)]
    wide = {dtype for cast in casts if (dtype := tensor(cast.input).dtype).itemsize > 1}
    is_exact = len(casts) == 2 and wide in (set(), {DType.bf16}, {DType.f16})
    return next(iter(wide), DType.bf16) if is_exact else None


@dataclass(frozen=True)
class MmaLayout:
    """The part that each loop and each factor plays in a `sched.mma`."""

    sum: ReduceOp
    dtype: DType
    row_factor: SSAValue
    column_factor: SSAValue
    lane: Loop
    quad: Loop
    depth: Loop
    columns: Sequence[Loop]
    row_axes: Axes
    """Those that only the row factor varies along."""

    @staticmethod
    def of(op: MmaOp, flow: Dataflow, nest: LoopNest) -> MmaLayout:
        """Raises `VerifyException` if the loops do not fit the instruction."""
        total, threads = producer(op.value), nest.bound_to(Binding.THREAD)
        dtype = factor_dtype(total)
        require(dtype, "sched.mma needs a sum of products of values that are widened from 16 bits")
        assert dtype and isinstance(total, ReduceOp)
        require(
            [loop.count for loop in threads[-2:]] == [QUADS, LANES],
            f"for sched.mma, the last thread loops have {QUADS} and {LANES} iterations",
        )
        quad, lane = threads[-2:]
        loops = {k.name: k for k in (lane, *nest.bound_to(Binding.UNROLL))}
        names = [op.depth.data, *(op.columns.data if op.columns else ())]
        require(
            len(set(names) & loops.keys()) == len(names) and lane.name in names[:2],
            "sched.mma names unrolled loops, and the last thread loop as its depth or first column",
        )
        depth, *columns = (loops[name] for name in names)
        require(
            [k.count for k in (depth, *columns)] in ([LANES], [LANES, QUADS // PAIR, PAIR]),
            f"the depth of sched.mma has {LANES} iterations, and its columns 4 and {PAIR}",
        )
        factors = producer(total.operands[0]).operands
        axes = {factor: nest.closure(flow.axes(producer(factor))) for factor in factors}
        column, row = sorted(factors, key=lambda factor: bool(axes[factor] & quad.axes))
        across = frozenset[str]().union(*(loop.axes for loop in columns))
        row_axes = axes[row] - axes[column] - total.axes
        require(
            depth.axes <= total.axes
            and quad.axes <= row_axes
            and across <= axes[column] - axes[row] - total.axes,
            "in sched.mma, the depth is summed, one factor varies along the quads, "
            "and the other along the columns",
        )
        return MmaLayout(total, dtype, row, column, lane, quad, depth, columns, row_axes)

    def own_loops(self, loops: Sequence[Loop]) -> tuple[list[Loop], list[Loop]]:
        """Of a thread's other unrolled `loops`, those along the rows and those along the depth."""
        others = [loop for loop in loops if loop != self.depth]
        rows = [loop for loop in others if loop.axes <= self.row_axes]
        return rows, [loop for loop in others if loop.axes <= self.sum.axes]


def verify_mmas(ops: Sequence[MmaOp], flow: Dataflow, nest: LoopNest) -> None:
    layouts = {(layout := MmaLayout.of(op, flow, nest)).sum: layout for op in ops}
    require(len(layouts) == len(ops), "sched.mma is given twice for one sum")
    is_plain = not (nest.peeled_axes or flow.carried or flow.is_ordered)
    require(is_plain, "sched.mma excludes peels, carried reductions, scans and sorts")
    shared = {each.columns[0] for each in layouts.values() if each.sum.nested and each.columns}
    for total, layout in layouts.items():
        rows, depths = layout.own_loops(nest.bound_to(Binding.UNROLL, Binding.VECTOR))
        require(
            count(depths) % LANE_DEPTH == 0 and (count(rows) == 1 or count(rows) % PAIR == 0),
            f"for sched.mma, a thread unrolls a multiple of {LANE_DEPTH} more along the depth, "
            "and one row or an even number",
        )
        require(
            bool(total.nested) == (layout.depth == layout.lane and bool(layout.columns)),
            "a nested sched.mma, and no other, has both columns and the lanes as its depth",
        )
        row_stage, column_stage = (
            flow.stage[producer(each)] for each in (layout.row_factor, layout.column_factor)
        )
        require(
            not layout.columns or not (column_stage or (row_stage and shared != {layout.depth})),
            "a factor of sched.mma follows from a reduction that other threads hold",
        )
    if shared:
        wide = (op for op in flow.sinks if flow.domain[op] >= flow.nested | flow.reduced)
        along = (k for k in nest.bound_to(Binding.THREAD) if k.axes & flow.nested)
        held = (producer(each.row_factor) for each in layouts.values() if not each.sum.nested)
        require(
            len(shared) == 1
            and layouts.keys() >= set(wide)
            and count(along) == LANES
            and not any(flow.axes(op) & flow.nested for op in held),
            "after a nested sched.mma, only the lanes run along its axis, and only for sched.mma",
        )
