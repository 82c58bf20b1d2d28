"""Turns values into parts of addresses, and checks their range.

A subscript that is out of range counts as 0, so loads can go ahead without a branch between them,
and are in flight together. The error comes before anything is stored.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.locations import place
from fuser.dialects.common.tensor import tensor
from fuser.dialects.sched.body import SubscriptOp
from fuser.dialects.sched.nest import Piece
from fuser.lowering.emit.arithmetic import Arithmetic, cast
from fuser.lowering.emit.emitter import INDEX
from fuser.lowering.kernel.context import KernelContext
from fuser.lowering.kernel.elements import mask_of
from fuser.lowering.kernel.tiles import Tile


class Subscripts:
    """Those among `ops`. An error names a line of the program, so each line has its own flag.
    That is an integer, since it lives long and the registers for predicates are few."""

    def __init__(self, context: KernelContext, piece: Piece, ops: Iterable[Operation]) -> None:
        self._context, self._piece, self._out = context, piece, context.out
        self._flag_values = Arithmetic(self._out, DType.i32)
        self._flags: dict[Hashable, Tile] = {}
        self._unchecked: dict[Hashable, SubscriptOp] = {}
        for line in dict.fromkeys(place(op) for op in ops if isinstance(op, SubscriptOp)):
            self._flags[line] = flag = Tile.in_registers(self._out, DType.i32, [], "is_bad")
            flag.write(self._out, self._flag_values.value(0))

    def bind(self, op: SubscriptOp, value: SSAValue) -> None:
        out, flag = self._out, self._flags[place(op)]
        value = cast(out, value, tensor(op.value).dtype, DType.i64)
        is_in_range = out.compare("ult", value, out.wide_integer(op.below.data))
        with out.when(mask_of(self._context, self._piece, op)):
            flag.write(out, self._flag_values.where(is_in_range, flag.read(out), 1))
        safe = Arithmetic(out, DType.i64).where(is_in_range, value, 0)
        out.bind(op.named.data, out.op(arith.IndexCastOp, (safe,), INDEX))
        self._unchecked[place(op)] = op

    def check(self) -> None:
        """Stops the kernel if one that was bound since the last check is out of range."""
        for line, op in self._unchecked.items():
            with self._out.at(op):
                is_good = self._flag_values.apply("eq", self._flags[line].read(self._out), 0)
                self._out.op(cuda.CheckIndexOp, (is_good,))
        self._unchecked.clear()
