"""Ops that give a tensor with some of its elements replaced.

Both are pure: the destination keeps its value. The `bufferize` pass decides whether the result
takes over the destination's memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Self

from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    var_operand_def,
)

from fuser.dialects.common.attributes import CountsAttr, ExprsAttr, NameAttr
from fuser.dialects.common.base import require
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, at_most, less, minimum
from fuser.dialects.common.tensor import Passing, Tensor, TensorType, tensor
from fuser.dialects.fusion.ops import GraphOp, Requirement, same_sizes, verify_dims

_INTEGERS, _FLOATS = (DType.i32, DType.i64), (DType.f32, DType.f64)
ATOMIC_DTYPES = {"sum": _INTEGERS, "max": _INTEGERS + _FLOATS, "min": _INTEGERS + _FLOATS}
"""For each kind of reduction, the dtypes in which the order of the elements does not matter."""


def is_atomic(kind: str, dtype: DType) -> bool:
    return dtype in ATOMIC_DTYPES.get(kind, ())


def verify_atomic(kind: NameAttr | None, dtype: DType) -> None:
    if kind:
        require(is_atomic(kind.data, dtype), f"there is no atomic {kind.data} of {dtype}")


class WriteOp(GraphOp):
    """Its result is `destination`, but for the elements that come from `update`."""

    destination = operand_def(TensorType)
    update = operand_def(TensorType)
    result = result_def(TensorType)

    def _verify_update(self, rank: int) -> None:
        destination, update = tensor(self.destination), tensor(self.update)
        require(
            update.dtype is destination.dtype and update.rank == rank,
            f"the update must be {destination.dtype} of rank {rank}, got {update}",
        )
        self._expect(destination.dtype, destination.rank)

    def requirements(self) -> Iterator[Requirement]:
        shape = tensor(self.destination).shape
        return same_sizes(shape, self.type.shape, "the destination and the result")


@irdl_op_definition
class InsertSliceOp(WriteOp):
    """Element `i` of the update replaces element `start + i * step` of the destination.

    A kernel can compute any one element of the result, so it fuses like a pad.
    """

    name = "fusion.insert_slice"
    start = prop_def(ExprsAttr)
    step = prop_def(CountsAttr)

    @classmethod
    def get(
        cls, destination: SSAValue, update: SSAValue, start: Sequence[Expr], step: Sequence[int]
    ) -> Self:
        result = Tensor(tensor(destination).dtype, tensor(destination).shape)
        return cls.of([destination, update], [result], start=tuple(start), step=tuple(step))

    def verify_types(self) -> None:
        rank = tensor(self.destination).rank
        require(len(self.start.data) == len(self.step.data) == rank, f"expected {rank} bounds")
        require(all(self.step.data), "steps must be positive")
        self._verify_update(rank)

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        update = tensor(self.update)
        bounds = zip(self.start.data, self.step.data, update.shape, self.type.shape)
        for dim, (start, step, count, size) in enumerate(bounds):
            if start != 0 or step != 1 or count != size:
                reason = f"the update leaves dimension {dim} of size {size}"
                yield Requirement(at_most(0, start), reason)
                yield Requirement(less(start + (count - 1) * step, size), reason)


@irdl_op_definition
class ScatterOp(WriteOp):
    """Element `i` of the update goes to index `i`, but along each of `dims` to the position that
    the matching one of `indices` holds at `i`.

    An index out of range is an error. Of several elements with the same indices, any one is kept.
    With `view`, the elements go to that layout of the destination's memory, as if through a
    `fusion.alias`. A kernel visits only the update's elements, so it cannot read the result.

    With `by`, each place gets that reduction of its old element and all those that go there.
    """

    name = "fusion.scatter"
    # xDSL puts a subclass's operands first, so these two are declared again.
    destination = operand_def(TensorType)
    update = operand_def(TensorType)
    indices = var_operand_def(TensorType)
    dims = prop_def(CountsAttr)
    view = opt_prop_def(TensorType)
    by = opt_prop_def(NameAttr)

    @classmethod
    def get(
        cls,
        destination: SSAValue,
        update: SSAValue,
        indices: Sequence[SSAValue],
        dims: Sequence[int],
        by: str | None = None,
    ) -> Self:
        result = Tensor(tensor(destination).dtype, tensor(destination).shape)
        operands = [destination, update, *indices]
        return cls.of(operands, [result], dims=tuple(dims), by=by)

    def window(self, destination: Tensor) -> Tensor:
        """What the indices refer to, for a destination of that layout."""
        return self.view.data if self.view else destination

    def verify_types(self) -> None:
        destination = tensor(self.destination)
        window, count = self.window(destination), len(self.dims.data)
        self._verify_update(window.rank)
        verify_dims(self.dims.data, window.rank)
        require(len(self.indices) == count, f"expected {count} indices, one for each of the dims")
        for index in map(tensor, self.indices):
            require(index.dtype.is_integer, f"an index must be an integer, got {index.dtype}")
            require(index.rank == window.rank, f"an index must have rank {window.rank}")
        verify_atomic(self.by, window.dtype)
        if self.view:
            require(window.dtype is destination.dtype, f"the view must be {destination.dtype}")
            owner = self.destination.owner
            has_layout = not isinstance(owner, GraphOp) or isinstance(owner, ScatterOp)
            require(
                has_layout and destination.passing is Passing.MEMORY,
                "with a view, the destination must be in memory",
            )

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        destination, update = tensor(self.destination), tensor(self.update)
        for index in map(tensor, self.indices):
            yield from same_sizes(index.shape, update.shape, "an index and the update")
        window = self.window(destination)
        for dim, (count, size) in enumerate(zip(update.shape, window.shape)):
            if dim in self.dims.data:
                reason = f"no index is in range of the empty dimension {dim}"
                yield Requirement(at_most(minimum(update.numel, 1), size), reason)
            elif count != size:
                reason = f"the update is larger than the destination in dimension {dim}"
                yield Requirement(at_most(count, size), reason)
        if self.view and not window.is_empty:
            reason = "the view leaves the destination's memory"
            yield Requirement(at_most(destination.offset, window.offset), reason)
            yield Requirement(at_most(window.end, destination.end), reason)
