"""Loads and stores of global memory. Each gets its own width, from its address and the facts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from xdsl.dialects import memref, vector
from xdsl.dialects.builtin import (
    BFloat16Type,
    BoolAttr,
    Float16Type,
    FloatAttr,
    StringAttr,
    UnitAttr,
    VectorType,
)
from xdsl.ir import Operation, SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Condition, Expr, as_expr
from fuser.dialects.common.integers import largest_power_of_two_dividing
from fuser.dialects.common.tensor import ALIGNMENT, Tensor, tensor
from fuser.dialects.sched.body import LoadOp, StoreOp
from fuser.dialects.sched.nest import Loop
from fuser.lowering.emit.arithmetic import constant
from fuser.lowering.emit.emitter import Emitter
from fuser.lowering.emit.types import storage_type
from fuser.lowering.kernel.context import KernelContext

_NEVER = Condition(as_expr(-1))


@dataclass(frozen=True)
class MemoryAccess:
    """A load or a store, with its address written in the loop variables."""

    memory: SSAValue
    type_: Tensor
    address: Expr
    mask: tuple[Condition, ...]
    vector_loop: Loop | None
    width: int = 1
    is_shifted: bool = False
    may_collide: bool = False
    is_read_once: bool = False
    atomic_kind: str | None = None

    @staticmethod
    def of(
        op: LoadOp | StoreOp,
        memory: SSAValue,
        index: Mapping[str, Expr],
        vector_loop: Loop | None,
        context: KernelContext,
    ) -> MemoryAccess:
        known = context.out.known
        type_ = tensor(op.buffer)
        address = known.simplify(op.at.data.substitute(index))
        memory, address = context.buffers.places.get(op, (memory, address))
        mask = known.simplify_mask(c.map(lambda e: e.substitute(index)) for c in op.conditions)
        if mask is None:
            mask = (_NEVER,)
        scalar = MemoryAccess(memory, type_, address, mask, vector_loop)
        if isinstance(op, StoreOp) and op.by:
            return replace(scalar, atomic_kind=op.by.data)
        if not vector_loop or address.slope(vector_loop.name) != 1:
            return scalar
        if vector_loop.name in scalar.mask_names:
            return scalar
        full = ALIGNMENT // type_.dtype.itemsize
        widest = min(full, largest_power_of_two_dividing(vector_loop.count))
        width = known.alignment(address - vector_loop.variable, widest)
        # Two wide loads and a shift beat four or more narrow ones.
        is_global_load = isinstance(op, LoadOp) and not cuda.is_shared(memory)
        if is_global_load and widest == full and width * 4 <= full:
            return replace(scalar, width=full, is_shifted=True)
        is_read_once = is_global_load and width == full and op.results[0] in context.read_once
        return replace(scalar, width=width, is_read_once=is_read_once)

    @property
    def dtype(self) -> DType:
        return self.type_.dtype

    @property
    def names(self) -> frozenset[str]:
        return self.address.names | self.mask_names

    @property
    def mask_names(self) -> frozenset[str]:
        return frozenset[str]().union(*(condition.expr.names for condition in self.mask))

    def vector_starts(self) -> list[dict[str, Expr]]:
        """The value of the vector loop's variable at the start of each access."""
        assert self.vector_loop is not None
        starts = range(0, self.vector_loop.count, self.width)
        return [{self.vector_loop.name: as_expr(start)} for start in starts]

    def load(self, out: Emitter, start: Mapping[str, Expr] | None = None) -> SSAValue:
        """One element or, given the `start` of a vector, that vector."""
        width = self.width if start else 1
        type_ = storage_type(self.dtype, width)

        def read() -> SSAValue:
            if not start:
                return out.load(self.memory, self.address)
            at = out.index(self.address.substitute(start))
            if not self.is_shifted:
                load = vector.LoadOp.create(operands=[self.memory, at], result_types=[type_])
                load.nontemporal = BoolAttr.from_bool(self.is_read_once)
                return out.add(load)
            bounds = out.index(self.type_.offset), out.index(self.type_.end)
            return out.add(
                cuda.ShiftedLoadOp.create(operands=[self.memory, at, *bounds], result_types=[type_])
            )

        return out.either(out.test(self.mask), read, lambda: zero(out, self.dtype, width))

    def store_vector(self, out: Emitter, value: SSAValue, start: Mapping[str, Expr]) -> None:
        self._store(out, vector.StoreOp, value, self.address.substitute(start))

    def store(self, out: Emitter, value: SSAValue) -> None:
        self._store(out, memref.StoreOp, value, self.address)

    def _store(self, out: Emitter, op: type[Operation], value: SSAValue, address: Expr) -> None:
        marks = {cuda.MAY_COLLIDE: UnitAttr()} if self.may_collide else {}
        with out.when(out.test(self.mask)):
            operands = value, self.memory, out.index(address)
            if self.atomic_kind:
                out.op(cuda.AtomicOp, operands, kind=StringAttr(self.atomic_kind))
            else:
                out.append(op.create(operands=operands, attributes=marks))


def zero(out: Emitter, dtype: DType, width: int) -> SSAValue:
    type_ = storage_type(dtype)
    if isinstance(type_, Float16Type | BFloat16Type):  # these zeros need no conversion
        value = out.constant(FloatAttr(0.0, type_))
    else:
        value = constant(out, 0, dtype)
    return out.add(vector.BroadcastOp(value, VectorType(type_, [width]))) if width > 1 else value
