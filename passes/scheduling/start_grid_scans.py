"""Gives each block of a scan that spans the grid the state that it starts from.

    %p = sched.scan sum %x over [r]   ->   %start = sched.load %starts at r_grid*n + i
                                           %p = sched.scan sum %x, %start over [r]

Two launches come first. One reduces each block's part of the row, under the same schedule, and the
other scans those totals. So the operands are read twice, but no block waits for another, and equal
inputs give equal bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.expr import Expr, linearize, symbol
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import Tensor, TensorType, tensor
from fuser.dialects.sched.body import LoadOp, ReduceOp, ScanOp, StoreOp
from fuser.dialects.sched.kernel import KernelOp, kernels_of
from fuser.dialects.sched.nest import Loop
from fuser.dialects.sched.schedule import Binding, ScheduleOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.scheduling.grid import Companion, add_launches, split_whole_axes
from fuser.passes.scheduling.schedule import schedule

SUFFIXES = _TOTALS, _STARTS = "_totals", "_starts"
"""They end the names of the two kernels that come first."""


@dataclass(frozen=True)
class StartGridScansPass(ModulePass):
    """Precede each scan across the grid by a reduction of its blocks and a scan of their totals."""

    name = "start-grid-scans"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        facts = Facts(op)
        for kernel in kernels_of(op):
            for scan in (each for each in kernel.ops_of(ScanOp) if not each.start):
                split_whole_axes(kernel, facts)
                for loop in kernel.nest().bound_to(Binding.GRID):
                    if loop.axes == scan.axes and loop.extent != 1:
                        _GridScan(kernel, scan, loop, facts).apply()


class _GridScan:
    def __init__(self, kernel: KernelOp, scan: ScanOp, grid: Loop, facts: Facts) -> None:
        self._kernel, self._scan, self._grid, self._facts = kernel, scan, grid, facts
        self._flow = kernel.dataflow()
        blocks = facts.known.compact(facts.known.simplify(grid.extent))
        # The workspaces have the order of the kernel's axes, so they are read as the operands are.
        self._axes = {
            axis: blocks if axis in scan.axes else extent
            for axis, extent in kernel.axes.items()
            if axis in self._flow.axes(scan)
        }

    def apply(self) -> None:
        kernel, scan = self._kernel, self._scan
        arguments = list(kernel.block.args)
        totals, starts = (self._workspaces(kernel.block, name) for name in ("totals", "starts"))
        before = [self._reduce_blocks(arguments, totals), self._scan_totals(totals, starts)]
        loads = [self._load(buffer, self._grid.variable) for buffer in starts]
        kernel.block.insert_ops_before(loads, scan)
        scan.operands = [*scan.operands, *(load.result for load in loads)]
        add_launches(kernel, len(arguments), self._facts, before=before, drops=totals)

    def _reduce_blocks(self, arguments: Sequence[SSAValue], totals: list[SSAValue]) -> Companion:
        scan, copies = self._scan, dict[SSAValue, SSAValue]()
        *needed, _ = self._flow.needed_for([scan])
        used = {operand for op in (*needed, scan) for operand in op.operands}
        taken = [*(each for each in arguments if each in used), *totals]
        body = _block_with(taken, copies)
        body.add_ops(op.clone(copies) for op in needed)
        operands = [copies[operand] for operand in scan.operands]
        states = list(map(Tensor, scan.state_dtypes))
        total = ReduceOp.of(operands, states, kind=scan.kind, over=scan.over, partial=True)
        body.add_op(inherit(total, scan))
        for state, buffer in zip(total.results, totals):
            body.add_op(self._store(state, copies[buffer], self._grid.variable))
        body.add_ops(op.clone() for op in self._kernel.ops_of(ScheduleOp) if not op.operands)
        first = self._new_kernel(_TOTALS, self._kernel.axes, body)
        first.scheduler = self._kernel.scheduler
        return Companion(first, taken)

    def _scan_totals(self, totals: list[SSAValue], starts: list[SSAValue]) -> Companion:
        scan, copies = self._scan, dict[SSAValue, SSAValue]()
        body, block = _block_with([*totals, *starts], copies), symbol(*scan.axes)
        loads = [self._load(copies[buffer], block) for buffer in totals]
        states = list(map(Tensor, scan.state_dtypes))
        clauses = {**scan.properties, "exclusive": True}
        prefixes = ScanOp.of([load.result for load in loads], states, **clauses)
        body.add_ops([*loads, inherit(prefixes, scan)])
        for state, buffer in zip(prefixes.results, starts):
            body.add_op(self._store(state, copies[buffer], block))
        second = self._new_kernel(_STARTS, self._axes, body)
        schedule(second, self._facts)
        return Companion(second, [*totals, *starts])

    def _new_kernel(self, suffix: str, axes: dict[str, Expr], body: Block) -> KernelOp:
        name = f"{self._kernel.sym_name.data}{suffix}"
        kernel = KernelOp.get(name, axes, body, self._kernel.index_bits.data)
        Rewriter.insert_op(kernel, InsertPoint.before(self._kernel))
        return kernel

    def _workspaces(self, block: Block, name: str) -> list[SSAValue]:
        buffers: list[SSAValue] = []
        for dtype in self._scan.state_dtypes:
            type_ = TensorType(Tensor(dtype, tuple(self._axes.values())))
            buffers.append(block.insert_arg(type_, len(block.args)))
            buffers[-1].name_hint = name
        return buffers

    def _address(self, block: Expr) -> Expr:
        index = (block if axis in self._scan.axes else symbol(axis) for axis in self._axes)
        return self._facts.known.compact(linearize(index, self._axes.values()))

    def _load(self, buffer: SSAValue, block: Expr) -> LoadOp:
        load = LoadOp.of([buffer], [Tensor(tensor(buffer).dtype)], at=self._address(block))
        return inherit(load, self._scan)

    def _store(self, value: SSAValue, buffer: SSAValue, block: Expr) -> StoreOp:
        return inherit(StoreOp.of([value, buffer], at=self._address(block)), self._scan)


def _block_with(arguments: Sequence[SSAValue], copies: dict[SSAValue, SSAValue]) -> Block:
    block = Block(arg_types=[argument.type for argument in arguments])
    for argument, copy in zip(arguments, block.args):
        copies[argument], copy.name_hint = copy, argument.name_hint
    return block
