"""What a kernel computes at one point of its iteration space.

Values are of rank 0, and the arithmetic on them is the `fusion` dialect's. The ops here connect it
to memory and to the axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle
from typing import ClassVar

from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import BlockArgument, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    var_operand_def,
    var_result_def,
)

from fuser.dialects.common.attributes import (
    BindingsAttr,
    CountAttr,
    ExprAttr,
    MaskAttr,
    NameAttr,
    NamesAttr,
)
from fuser.dialects.common.base import ClauseOp, require
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Condition, Expr
from fuser.dialects.common.tensor import Passing, Tensor, TensorType, tensor
from fuser.dialects.fusion.ops import ELEMENTWISE_OPS
from fuser.dialects.fusion.products import can_multiply
from fuser.dialects.fusion.rows import (
    CUSTOM,
    LOCATING_KINDS,
    SCAN_KINDS,
    verify_binned,
    verify_custom,
    verify_kind,
)
from fuser.dialects.fusion.writes import verify_atomic


class MaskedOp(ClauseOp):
    """Acts only where its property `mask`, if it has one, holds."""

    @property
    def conditions(self) -> tuple[Condition, ...]:
        mask = self.properties.get("mask")
        return mask.data if isinstance(mask, MaskAttr) else ()


def _verify_access(buffer: SSAValue, value: SSAValue) -> None:
    memory = tensor(buffer)
    require(
        isinstance(buffer, BlockArgument) and memory.passing is Passing.MEMORY,
        "the buffer must be a kernel argument in memory",
    )
    require(tensor(value).dtype is memory.dtype, f"the buffer holds {memory.dtype}")


@irdl_op_definition
class LoadOp(MaskedOp):
    """Gives zero where the mask is false."""

    name = "sched.load"
    buffer = operand_def(TensorType)
    at = prop_def(ExprAttr)
    mask = opt_prop_def(MaskAttr)
    result = result_def(TensorType)

    def verify_(self) -> None:
        _verify_access(self.buffer, self.result)


@irdl_op_definition
class StoreOp(MaskedOp):
    """Happens once for each point of the axes that the address names, where the mask holds.

    With `by`, it combines the value with the element there, atomically. Equal values may go to one
    address, so `term` numbers the values, and the store happens for each point of its axes too.
    """

    name = "sched.store"
    value = operand_def(TensorType)
    buffer = operand_def(TensorType)
    at = prop_def(ExprAttr)
    mask = opt_prop_def(MaskAttr)
    by = opt_prop_def(NameAttr)
    term = opt_prop_def(ExprAttr)

    def verify_(self) -> None:
        _verify_access(self.buffer, self.value)
        require((self.by is None) == (self.term is None), "`by` and `term` go together")
        verify_atomic(self.by, tensor(self.value).dtype)


@irdl_op_definition
class IndexOp(ClauseOp):
    name = "sched.index"
    LEADING: ClassVar = "value"
    value = prop_def(ExprAttr)
    result = result_def(TensorType)

    def verify_(self) -> None:
        require(tensor(self.result).dtype is DType.i64, "expected an i64 result")


@irdl_op_definition
class HoldsOp(MaskedOp):
    name = "sched.holds"
    LEADING: ClassVar = "mask"
    mask = prop_def(MaskAttr)
    result = result_def(TensorType)

    def verify_(self) -> None:
        require(tensor(self.result).dtype is DType.i1, "expected an i1 result")


@irdl_op_definition
class SubscriptOp(MaskedOp):
    """Names a value for use in later addresses. It is an error if it is outside `[0, below)`."""

    name = "sched.subscript"
    value = operand_def(TensorType)
    named = prop_def(NameAttr)
    below = prop_def(ExprAttr)
    mask = opt_prop_def(MaskAttr)

    def verify_(self) -> None:
        require(tensor(self.value).dtype.is_integer, "a subscript must be an integer")


@irdl_op_definition
class ContractOp(ClauseOp):
    """The sum in f32 of the product of two factors over an axis, added onto a third operand if any.

    The axis is the op's own and no part of the iteration space, so the rest of the body takes the
    result as it would a load's. Products that name the same axis share a loop. Unless it is
    `precise`, a product of 8-bit floats may be summed with fewer bits.
    """

    name = "sched.contract"
    args = var_operand_def(TensorType)
    over = prop_def(BindingsAttr)
    precise = opt_prop_def(UnitAttr)
    result = result_def(TensorType)

    @property
    def factors(self) -> Sequence[SSAValue]:
        return self.args[:2]

    @property
    def onto(self) -> SSAValue | None:
        return next(iter(self.args[2:]), None)

    @property
    def axis(self) -> str:
        return self.over.data[0][0]

    @property
    def length(self) -> Expr:
        return self.over.data[0][1]

    def verify_(self) -> None:
        require(len(self.args) in (2, 3), "expected two factors, and at most one more operand")
        require(len(self.over.data) == 1, "expected one axis")
        lhs, rhs = (tensor(factor).dtype for factor in self.factors)
        require(can_multiply(lhs, rhs), "the factors must be floats of one dtype")
        sums = (tensor(value).dtype for value in (*self.args[2:], self.result))
        require(all(dtype is DType.f32 for dtype in sums), "the sum must be f32")


# For each kind of reduction, how many values its running state has and how many it gives.
_ARITIES = {
    "sum": (1, 1),
    "prod": (1, 1),
    "max": (1, 1),
    "min": (1, 1),
    "logsumexp": (1, 1),
    **dict.fromkeys(LOCATING_KINDS, (2, 2)),  # the extreme, and the least index that it came with
    "welford": (4, 2),  # the mean in two parts, sum of squared deviations, count
    "softmax": (2, 2),  # maximum, sum of exp(x - maximum)
}


class RowOp(ClauseOp):
    """Relates the points that differ only along the axes `over`. Each op declares that clause
    again, so that it precedes the op's own."""

    values = var_operand_def(TensorType)
    over = prop_def(NamesAttr)
    outputs = var_result_def(TensorType)

    @property
    def axes(self) -> frozenset[str]:
        return frozenset(self.over.data)

    @property
    def dtype(self) -> DType:
        return tensor(self.operands[0]).dtype

    @property
    def gives_one_value(self) -> bool:
        """Whether the results are the same all along the row."""
        return False


class FoldOp(RowOp):
    """Carries a running state along the row. `argmax` and `argmin` take a value and its index."""

    LEADING: ClassVar = "kind"
    kind = prop_def(NameAttr)

    @property
    def state_size(self) -> int:
        return len(self.operands) if self.kind.data == CUSTOM else _ARITIES[self.kind.data][0]

    @property
    def state_dtypes(self) -> list[DType]:
        if self.kind.data in (*LOCATING_KINDS, CUSTOM):
            return [tensor(operand).dtype for operand in self.operands[: self.state_size]]
        return [self.dtype] * self.state_size

    @property
    def state_bytes(self) -> int:
        return sum(dtype.itemsize for dtype in self.state_dtypes)

    def _verify_dtypes(self) -> None:
        kind, dtypes = self.kind.data, [dtype.widened for dtype in self.state_dtypes]
        is_locating = kind in LOCATING_KINDS
        wanted = f"{dtypes[0]} and {dtypes[1]}" if is_locating else f"all be {dtypes[0]}"
        for values in (self.operands, self.results):
            require(
                all(tensor(v).logical() == Tensor(d) for v, d in zip(values, cycle(dtypes))),
                f"operands and results must {'be ' * is_locating}{wanted}",
            )
        if is_locating:
            require(dtypes[1] in (DType.i32, DType.i64), "an index must be i32 or i64")
        else:
            require(len(dtypes) == 1 or self.dtype.is_float, f"{kind} needs a float operand")
        verify_kind(kind, self.dtype)


@irdl_op_definition
class ReduceOp(FoldOp):
    """Folds its operand over some axes.

    A kernel's reductions share their axes, except those marked `carried`, which may span others:
    they accumulate across a block's rows and are known only after the last. One that is `nested`
    folds other axes for each point of the row. A `partial` reduction stops at the edge of a block
    and gives its running state; one that `resumes` takes such states.
    """

    name = "sched.reduce"
    over = prop_def(NamesAttr)
    carried = opt_prop_def(UnitAttr)
    nested = opt_prop_def(UnitAttr)
    partial = opt_prop_def(UnitAttr)
    resumes = opt_prop_def(UnitAttr)

    @property
    def gives_one_value(self) -> bool:
        return True

    @property
    def is_product(self) -> bool:
        """Whether it sums a multiply of two different values."""
        term = self.operands[0].owner
        is_multiply = isinstance(term, ELEMENTWISE_OPS["mul"]) and len(set(term.operands)) == 2
        return self.kind.data == "sum" and is_multiply

    def verify_(self) -> None:
        kind = self.kind.data
        require(kind in _ARITIES, f"unknown kind {kind}; the kinds are {', '.join(_ARITIES)}")
        operands = self.state_size if self.resumes or kind in LOCATING_KINDS else 1
        results = _ARITIES[kind][0 if self.partial else 1]
        require(len(self.operands) == operands, f"expected {operands} operands")
        require(len(self.results) == results, f"expected {results} results")
        require(self.over.data, "expected at least one axis")
        self._verify_dtypes()


@irdl_op_definition
class ScanOp(FoldOp):
    """A reduction that keeps its prefixes, which are known in the same stage as its operands.

    An `exclusive` prefix leaves out the point's own element. A scan stops at the edge of a block,
    so one that spans the grid has further operands: the state that its block starts from.
    """

    name = "sched.scan"
    over = prop_def(NamesAttr)
    reverse = opt_prop_def(UnitAttr)
    exclusive = opt_prop_def(UnitAttr)
    by = opt_prop_def(StringAttr)

    @property
    def elements(self) -> Sequence[SSAValue]:
        return self.operands[: self.state_size]

    @property
    def start(self) -> Sequence[SSAValue]:
        return self.operands[self.state_size :]

    def verify_(self) -> None:
        kind = self.kind.data
        require(kind in SCAN_KINDS, f"unknown kind {kind}; the kinds are {', '.join(SCAN_KINDS)}")
        size = self.state_size
        require(len(self.operands) in (size, 2 * size), f"expected {size} or {2 * size} operands")
        require(len(self.results) == size, f"expected {size} results")
        require(len(self.over.data) == 1, "expected one axis")
        verify_custom(kind, self.by, self.state_dtypes)
        if kind != CUSTOM:
            return self._verify_dtypes()
        require(
            not self.exclusive, "a combiner has no identity for an exclusive scan to start from"
        )
        dtypes = [tensor(result).dtype for result in self.results]
        require(dtypes == self.state_dtypes, "expected a result like each operand")


@irdl_op_definition
class SortOp(RowOp):
    """The element that a stable sort puts at this point of the row, and where it was before. Like
    a reduction's, the results are known one stage later. With `first`, they mean nothing beyond
    that many points."""

    name = "sched.sort"
    over = prop_def(NamesAttr)
    descending = opt_prop_def(UnitAttr)
    first = opt_prop_def(CountAttr)

    @property
    def gives_one_value(self) -> bool:
        return self.first is not None and self.first.data == 1

    def verify_(self) -> None:
        require(len(self.operands) == len(self.over.data) == 1, "expected one operand and one axis")
        verify_kind("sort", self.dtype)
        dtypes = [tensor(result).dtype for result in self.results]
        require(dtypes == [self.dtype, DType.i32], f"expected results of {self.dtype} and i32")
        require(self.first is None or self.first.data > 0, "first must be positive")


@irdl_op_definition
class ReduceBinsOp(RowOp):
    """The reduction of the row's elements whose bin, the second operand, is this point's place in
    the row. It is known one stage later, and means nothing beyond the first `bins` points."""

    name = "sched.reduce_bins"
    LEADING: ClassVar = "kind"
    kind = prop_def(NameAttr)
    over = prop_def(NamesAttr)
    bins = prop_def(ExprAttr)

    def verify_(self) -> None:
        require(len(self.operands) == 2, "expected an element and its bin")
        require(len(self.over.data) == 1, "expected one axis")
        verify_binned(self.kind.data, self.dtype, tensor(self.operands[1]).dtype)
        dtypes = [tensor(result).dtype for result in self.results]
        require(dtypes == [self.dtype], f"expected a result of {self.dtype}")
