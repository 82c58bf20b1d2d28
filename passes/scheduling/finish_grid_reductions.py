"""Ends a kernel at a reduction that spans the grid, and adds a launch that finishes it.

    %s = sched.reduce sum %x over [r]       %p = sched.reduce sum %x over [r] partial
    %y = fusion.sqrt %s                ->   sched.store %p, %partials at r_grid*n + i
    sched.store %y, %out at i               // and a kernel over [r_grid, i] with the rest

Each block writes its partial results to a workspace, and the second kernel folds them in a fixed
order. So equal inputs give equal bits, and nothing has to be zeroed or waited for.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.expr import Expr, linearize, product, symbol
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import Tensor, TensorType, tensor
from fuser.dialects.sched.body import LoadOp, ReduceOp, StoreOp
from fuser.dialects.sched.dataflow import Dataflow
from fuser.dialects.sched.kernel import KernelOp, kernels_of
from fuser.dialects.sched.mma import MmaOp
from fuser.dialects.sched.nest import Loop, position
from fuser.dialects.sched.schedule import Binding
from fuser.passes.analysis.facts import Facts
from fuser.passes.scheduling.grid import Companion, add_launches, split_whole_axes
from fuser.passes.scheduling.schedule import schedule


@dataclass(frozen=True)
class FinishGridReductionsPass(ModulePass):
    """Give each reduction across the grid a workspace and a finishing launch."""

    name = "finish-grid-reductions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        facts = Facts(op)
        for kernel in kernels_of(op):
            split_whole_axes(kernel, facts)
            for is_carried in (True, False):
                flow = kernel.dataflow()
                axes = flow.carried if is_carried else flow.reduced
                grid = [loop for loop in kernel.nest().bound_to(Binding.GRID) if loop.axes <= axes]
                reductions = [r for r in flow.reductions if r.axes == axes and not r.partial]
                if grid and reductions:
                    _FinishingKernel(kernel, flow, reductions, grid, facts).apply()


class _FinishingKernel:
    """Moves the end of `reductions`, and all that depends on them, into a second kernel."""

    def __init__(
        self,
        kernel: KernelOp,
        flow: Dataflow,
        reductions: list[ReduceOp],
        grid: list[Loop],
        facts: Facts,
    ) -> None:
        self._kernel = kernel
        self._flow = flow
        self._reductions = reductions
        self._facts = facts
        self._grid = grid
        self._blocks = facts.known.compact(facts.known.simplify(product(g.extent for g in grid)))
        self._block_axis = facts.fresh("block", kernel.axes)

    def apply(self) -> None:
        kernel, flow = self._kernel, self._flow
        waiting: dict[Operation, None] = dict.fromkeys(self._reductions)
        for op in flow.ops:
            if any(source in waiting for source in flow.producers[op]):
                waiting[op] = None
        stores = [op for op in waiting if isinstance(op, StoreOp)]
        rest = flow.needed_for(stores)

        original_count = len(kernel.block.args)
        body, mapping = Block(), dict[SSAValue, SSAValue]()
        for argument in self._supplied_arguments():  # They stay in the lead.
            if any(use.operation in rest for use in argument.uses):
                self._argument(argument, body, mapping)
        for reduction in self._reductions:
            self._hand_over(reduction, body, mapping)
        for op in rest:
            for operand in op.operands:
                if operand.owner is kernel.block:
                    self._argument(operand, body, mapping)
            body.add_op(op.clone(mapping))
        for op in reversed(flow.ops):
            is_unused = op in rest and op.results and not any(r.uses for r in op.results)
            if op in waiting or is_unused:
                kernel.block.erase_op(op)

        spanned = frozenset[str]().union(*(flow.axes(op) for op in (*self._reductions, *stores)))
        axes = {axis: extent for axis, extent in kernel.axes.items() if axis in spanned}
        suffix = "finish_columns" if self._reductions[0].carried else "finish"
        name = f"{kernel.sym_name.data}_{suffix}"
        finish = KernelOp.get(
            name, {self._block_axis: self._blocks, **axes}, body, kernel.index_bits.data
        )
        Rewriter.insert_op(finish, InsertPoint.after(kernel))
        schedule(finish, self._facts)
        taken = [value for value in mapping if value.owner is kernel.block]
        add_launches(kernel, original_count, self._facts, after=[Companion(finish, taken)])

    def _supplied_arguments(self) -> Sequence[SSAValue]:
        """Those for which the entries of a batch have constants."""
        batches = self._facts.batches.by_callee.get(self._kernel.sym_name.data)
        return self._kernel.block.args[: batches[0].constant_count] if batches else ()

    def _hand_over(self, op: ReduceOp, body: Block, mapping: dict[SSAValue, SSAValue]) -> None:
        """Stores the reduction's running state in the first kernel, and resumes it in `body`."""
        kernel, elements = self._kernel, [*map(Tensor, op.state_dtypes)]
        axes = {axis: extent for axis, extent in kernel.axes.items() if axis in self._flow.axes(op)}
        shape = self._blocks, *axes.values()

        def address(block: Expr) -> Expr:
            return linearize((block, *map(symbol, axes)), shape)

        partial = ReduceOp.of(op.operands, elements, partial=True, **op.properties)
        kernel.block.insert_op_before(inherit(partial, op), op)
        for mma in (each for each in kernel.ops_of(MmaOp) if each.value.owner is op):
            mma.operands = partial.results
        loads = []
        for state, element in zip(partial.results, elements):
            workspace = Tensor(element.dtype, shape)
            buffer = kernel.block.insert_arg(TensorType(workspace), len(kernel.block.args))
            buffer.name_hint = "partials"
            at = self._facts.known.compact(address(position(self._grid)))
            kernel.block.insert_op_before(inherit(StoreOp.of([state, buffer], at=at), op), op)
            argument = self._argument(buffer, body, mapping)
            loads.append(LoadOp.of([argument], [element], at=address(symbol(self._block_axis))))
        states, results = [load.result for load in loads], [*map(tensor, op.results)]
        resumed = ReduceOp.of(states, results, kind=op.kind, over=[self._block_axis], resumes=True)
        body.add_ops(inherit(new, op) for new in (*loads, resumed))
        mapping.update(zip(op.results, resumed.results))

    def _argument(
        self, value: SSAValue, body: Block, mapping: dict[SSAValue, SSAValue]
    ) -> SSAValue:
        if value not in mapping:
            mapping[value] = body.insert_arg(value.type, len(body.args))
            mapping[value].name_hint = value.name_hint
        return mapping[value]
