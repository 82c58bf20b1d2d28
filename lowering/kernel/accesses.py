"""Loads and stores of global memory. Each gets its own width, from its address and the facts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.dialects import vector
from xdsl.dialects.builtin import BFloat16Type, Float16Type, FloatAttr, VectorType
from xdsl.ir import SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Condition, Expr, as_expr
from fuser.dialects.common.tensor import ALIGNMENT, Tensor, tensor
from fuser.dialects.sched.body import LoadOp, StoreOp
from fuser.dialects.sched.nest import Loop
from fuser.lowering.emit.arithmetic import constant
from fuser.lowering.emit.emitter import Emitter
from fuser.lowering.emit.types import storage_type
from fuser.lowering.kernel.context import Context


@dataclass(frozen=True)
class Access:
    """A load or a store, with its address written in the loop variables."""

    memory: SSAValue
    kind: Tensor
    address: Expr
    mask: tuple[Condition, ...]
    lane: Loop | None
    width: int = 1
    is_shifted: bool = False

    @staticmethod
    def of(
        op: LoadOp | StoreOp,
        memory: SSAValue,
        index: Mapping[str, Expr],
        lane: Loop | None,
        context: Context,
    ) -> Access:
        known, kind = context.out.known, tensor(op.buffer)
        address = known.simplify(op.at.data.substitute(index))
        memory, address = context.buffers.places.get(op, (memory, address))
        mask = known.simplify_mask(c.map(lambda e: e.substitute(index)) for c in op.conditions)
        mask = (Condition(as_expr(-1)),) if mask is None else mask
        if (
            not lane
            or address.slope(lane.name) != 1
            or any(lane.name in c.expr.names for c in mask)
        ):
            return Access(memory, kind, address, mask, lane)
        full = ALIGNMENT // kind.dtype.itemsize
        widest = min(full, lane.count & -lane.count)
        width = known.alignment(address - lane.variable, widest)
        # Two wide loads and a shift beat four or more narrow ones.
        can_shift = isinstance(op, LoadOp) and not cuda.is_shared(memory)
        if can_shift and widest == full and width * 4 <= full:
            return Access(memory, kind, address, mask, lane, full, is_shifted=True)
        return Access(memory, kind, address, mask, lane, width)

    @property
    def dtype(self) -> DType:
        return self.kind.dtype

    @property
    def names(self) -> frozenset[str]:
        return self.address.names | self.mask_names

    @property
    def mask_names(self) -> frozenset[str]:
        return frozenset[str]().union(*(condition.expr.names for condition in self.mask))

    def packs(self) -> list[dict[str, Expr]]:
        """The value of the vector loop's variable at the start of each access."""
        assert self.lane is not None
        return [{self.lane.name: as_expr(start)} for start in range(0, self.lane.count, self.width)]

    def load(self, out: Emitter, start: Mapping[str, Expr] | None = None) -> SSAValue:
        """One element or, given the `start` of a pack, that pack."""
        kind = storage_type(self.dtype, self.width if start else 1)

        def read() -> SSAValue:
            if not start:
                return out.load(self.memory, self.address)
            at = out.index(self.address.substitute(start))
            if not self.is_shifted:
                return out.add(
                    vector.LoadOp.create(operands=[self.memory, at], result_types=[kind])
                )
            bounds = out.index(self.kind.offset), out.index(self.kind.end)
            return out.add(
                cuda.ShiftedLoadOp.create(operands=[self.memory, at, *bounds], result_types=[kind])
            )

        width = self.width if start else 1
        return out.either(out.test(self.mask), read, lambda: zero(out, self.dtype, width))

    def store_pack(self, out: Emitter, pack: SSAValue, start: Mapping[str, Expr]) -> None:
        out.op(vector.StoreOp, (pack, self.memory, out.index(self.address.substitute(start))))


def zero(out: Emitter, dtype: DType, width: int) -> SSAValue:
    kind = storage_type(dtype)
    if isinstance(kind, Float16Type | BFloat16Type):  # these zeros need no conversion
        value = out.constant(FloatAttr(0.0, kind))
    else:
        value = constant(out, 0, dtype)
    return out.add(vector.BroadcastOp(value, VectorType(kind, [width]))) if width > 1 else value
