"""Arguments whose rows lie one after another, so that a block's rows are one run of memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from fuser.dialects.common.expr import Expr, at_most, less, linearize, product, symbol
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.common.tensor import tensor
from fuser.dialects.sched.body import LoadOp, StoreOp, SubscriptOp
from fuser.dialects.sched.kernel import KernelOp


@dataclass(frozen=True)
class Run:
    argument: SSAValue
    row_length: Expr
    accesses: tuple[LoadOp | StoreOp, ...]
    """The accesses that stay within their row."""


class Rows:
    """A kernel's space as rows. Its leading axes, `axes`, number the rows."""

    def __init__(self, kernel: KernelOp, axes: Sequence[str], known: Simplifier) -> None:
        extents = kernel.axes
        self.axes = tuple(axes)
        self.number = linearize(map(symbol, axes), (extents[axis] for axis in axes))
        self.count = product(extents[axis] for axis in axes)
        self.length = product(extent for axis, extent in extents.items() if axis not in axes)
        self._point = linearize(map(symbol, extents), extents.values())
        subscripts = {op.named.data: op.below.data for op in kernel.ops_of(SubscriptOp)}
        self._variables = extents | subscripts
        self._known = known.over(self._variables)

    def run_of(self, argument: SSAValue) -> Run | None:
        """None unless the kernel only reads `argument` row by row, or writes each point once."""
        type_ = tensor(argument)
        known = self._known
        users = (use.operation for use in argument.uses)
        accesses = [op for op in users if isinstance(op, LoadOp | StoreOp)]
        if any(isinstance(op, StoreOp) for op in accesses):
            is_dense = known.same(accesses[0].at.data, type_.offset + self._point)
            is_only = len(accesses) == 1
            return Run(argument, self.length, (*accesses,)) if is_dense and is_only else None
        for length in dict.fromkeys(op.at.data.slope(self.axes[-1]) for op in accesses):
            if length is None or length == 0 or not length.names.isdisjoint(self._variables):
                continue
            within = tuple(op for op in accesses if self._stays_in_row(op, length))
            if within and known.proves(at_most(type_.offset + self.count * length, type_.end)):
                return Run(argument, length, within)
        return None

    def place_in_row(self, op: LoadOp | StoreOp, length: Expr) -> Expr:
        return op.at.data - tensor(op.buffer).offset - self.number * length

    def _stays_in_row(self, op: LoadOp | StoreOp, length: Expr) -> bool:
        known = self._known.over({})
        for condition in op.conditions:
            known.assume(condition)
        place = self.place_in_row(op, length)
        return known.proves(at_most(0, place)) and known.proves(less(place, length))
