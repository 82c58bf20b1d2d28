"""Lowers a kernel with a grouped product, whose tiles each stay within one group."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.expr import ZERO, Expr, less, maximum, product
from fuser.dialects.sched.body import ContractOp, LoadOp
from fuser.dialects.sched.groups import GroupOp
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.nest import Limit, Loop, Piece, count
from fuser.dialects.sched.schedule import Binding
from fuser.dialects.sched.tensor_cores import step_of
from fuser.lowering.kernel.group_table import GroupTable, Run
from fuser.lowering.kernel.product import ProductLowering
from fuser.passes.analysis.facts import Facts


class GroupedLowering(ProductLowering):
    _table: GroupTable
    _run: Run
    """What the present tile covers of the grouped axis."""

    def __init__(self, kernel: KernelOp, facts: Facts, is_exact: bool) -> None:
        (self._group,) = kernel.ops_of(GroupOp)
        self._most_groups = facts.bound(self._group.count.data)
        super().__init__(kernel, facts, is_exact)
        self._down: Loop | None = None
        """If the rows are grouped, the loop over their tiles."""

    def _grid(self) -> tuple[list[Loop], Expr]:
        out, op, block = self._out, self._group, self._tile
        ends, length = self._arguments[op.ends], self._kernel.extents[op.axis]
        assert isinstance(ends, SSAValue)
        rows = block.rows * count(loop for loop in self._cluster if op.axis in loop.axes)
        with out.at(op):
            self._table = GroupTable(out, op, ends, length, self._most_groups, rows)
        grid, tiles = super()._grid()
        if op.axis != block.row_axis:
            return grid, tiles
        # Each group starts a new tile, so only the table knows how many there are.
        axes, row_tiles = frozenset([op.axis]), self._table.count_tiles()
        self._down = Loop(out.new_variable("row_tile", row_tiles), row_tiles, axes, Binding.GRID)
        across = [loop for loop in grid if block.column_axis in loop.axes]
        batch = [loop for loop in grid if loop.axes != axes and loop not in across]
        most = self._table.most_tiles * product(loop.extent for loop in (*batch, *across))
        return [*batch, self._down, *across], most

    @contextmanager
    def _each_tile(self, grid: Sequence[Loop], resident: int) -> Iterator[Loop]:
        with super()._each_tile(grid, resident) as turn:
            if self._down:
                self._run = self._table.run_from(self._down.variable)
                self._move_rows_to_run(self._down)
            else:
                loads = self._kernel.ops_of(LoadOp)
                selected = next(k for k in map(self._group.selected_by, loads) if k is not None)
                self._run = self._table.run_of(selected.substitute(self._body.index))
            yield turn

    def _move_rows_to_run(self, down: Loop) -> None:
        body, axis = self._body, self._group.axis
        replaced = [loop for loop in body.bound_to(Binding.GRID) if loop.axes == down.axes]
        row = body.index[axis].substitute({loop.name: ZERO for loop in replaced}) + self._run.start
        limits = [limit for limit in body.limits if limit.axes != down.axes]
        limits.append(Limit(down.axes, less(row, self._run.end)))
        loops = tuple(loop for loop in body.loops if loop not in replaced)
        self._body = Piece(loops, {**body.index, axis: row}, tuple(limits))
        self._pieces, self._unmasked = [self._body], self._clamped(self._body)

    def _coordinates(self, op: Operation, within: Mapping[str, Expr]) -> list[SSAValue]:
        known = {self._group.named.data: self._run.group, str(self._group.end): self._run.end}
        return super()._coordinates(op, {**within, **known})

    def _steps_of(self, op: ContractOp) -> tuple[Expr, Expr]:
        if op.axis != self._group.axis:
            return super()._steps_of(op)
        # An empty group takes one step too, whose tiles hold only zeros.
        length = maximum(self._run.end - self._run.start, 1)
        return self._run.start, self._named(self._out.index(length.ceil_div(step_of(op))))
