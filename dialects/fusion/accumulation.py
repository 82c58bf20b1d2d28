"""Ops that combine elements with those of another tensor, at places that data gives.

`sort-scatters` turns the first into the second, in which each element of the result has one owner.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar, Self

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def

from fuser.dialects.common.attributes import CountAttr, NameAttr
from fuser.dialects.common.base import require
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import at_most, minimum
from fuser.dialects.common.tensor import Tensor, TensorType, tensor
from fuser.dialects.fusion.ops import GraphOp, Requirement, same_sizes, verify_dims
from fuser.dialects.fusion.rows import verify_kind

COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
"""For each kind, the elementwise op that combines two elements."""


def verify_combiner(kind: str, dtype: DType) -> None:
    require(kind in COMBINERS, f"unknown kind {kind}; the kinds are {', '.join(COMBINERS)}")
    require(dtype.widened is dtype, f"{dtype} is too narrow to combine; cast it to {dtype.widened}")
    verify_kind(kind, dtype)


class CombiningOp(GraphOp):
    """Its result is `initial`, with each element combined with some of those of `update`."""

    LEADING: ClassVar = "kind"
    kind = prop_def(NameAttr)
    initial = operand_def(TensorType)
    update = operand_def(TensorType)
    result = result_def(TensorType)

    def _verify_update(self, dim: int) -> None:
        initial, update = tensor(self.initial), tensor(self.update)
        verify_combiner(self.kind.data, initial.dtype)
        verify_dims([dim], initial.rank)
        require(
            update.dtype is initial.dtype and update.rank == initial.rank,
            f"the update must be {initial.dtype} of rank {initial.rank}, got {update}",
        )
        self._expect(initial.dtype, initial.rank)

    def _alike_but_along(self, dim: int) -> Iterator[Requirement]:
        shape, given = tensor(self.initial).shape, tensor(self.update).shape
        yield from same_sizes(shape, self.type.shape, "the first operand and the result")
        wanted = *shape[:dim], given[dim], *shape[dim + 1 :]
        yield from same_sizes(wanted, given, "the first operand and the update")


@irdl_op_definition
class ScatterReduceOp(CombiningOp):
    """Element `i` of the update is combined with the element at index `i`, but along `dim` at the
    position that `index` holds at `i`. An index out of range is an error."""

    name = "fusion.scatter_reduce"
    # xDSL puts a subclass's operands and clauses first, so these are declared again.
    kind = prop_def(NameAttr)
    initial = operand_def(TensorType)
    update = operand_def(TensorType)
    index = operand_def(TensorType)
    dim = prop_def(CountAttr)

    @classmethod
    def get(cls, kind: str, initial: SSAValue, update: SSAValue, index: SSAValue, dim: int) -> Self:
        result = Tensor(tensor(initial).dtype, tensor(initial).shape)
        return cls.of([initial, update, index], [result], kind=kind, dim=dim)

    def verify_types(self) -> None:
        self._verify_update(self.dim.data)
        index = tensor(self.index)
        require(index.dtype.is_integer, f"the index must be an integer, got {index.dtype}")
        require(index.rank == self.type.rank, f"the index must have rank {self.type.rank}")

    def requirements(self) -> Iterator[Requirement]:
        dim, update = self.dim.data, tensor(self.update)
        yield from self._alike_but_along(dim)
        yield from same_sizes(tensor(self.index).shape, update.shape, "the index and the update")
        reason = f"no index is in range of the empty dimension {dim}"
        yield Requirement(at_most(minimum(update.numel, 1), self.type.shape[dim]), reason)


@irdl_op_definition
class ReduceRangesOp(CombiningOp):
    """Row `i` is combined, in order, with the update's rows from `starts[i]` up to `ends[i]`. A
    range may be empty, and otherwise it is an error if it leaves the update."""

    name = "fusion.reduce_ranges"
    initial = operand_def(TensorType)
    update = operand_def(TensorType)
    starts = operand_def(TensorType)
    ends = operand_def(TensorType)

    @classmethod
    def get(
        cls, kind: str, initial: SSAValue, update: SSAValue, starts: SSAValue, ends: SSAValue
    ) -> Self:
        result = Tensor(tensor(initial).dtype, tensor(initial).shape)
        return cls.of([initial, update, starts, ends], [result], kind=kind)

    def verify_types(self) -> None:
        self._verify_update(0)
        starts, ends = tensor(self.starts), tensor(self.ends)
        is_index = starts.dtype is ends.dtype and starts.dtype in (DType.i32, DType.i64)
        require(is_index, "the starts and the ends must both be i32, or both i64")
        require(starts.rank == ends.rank == 1, "the starts and the ends must have rank 1")

    def requirements(self) -> Iterator[Requirement]:
        yield from self._alike_but_along(0)
        for bounds in (self.starts, self.ends):
            yield from same_sizes(tensor(bounds).shape, self.type.shape, "the ranges and the rows")
