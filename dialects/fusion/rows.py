"""Ops for which the order of the elements along one dimension matters: scans and selections."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    var_operand_def,
    var_result_def,
)

from fuser.dialects.common.attributes import CountAttr, NameAttr
from fuser.dialects.common.base import require
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, Expr, at_most
from fuser.dialects.common.tensor import Shape, Tensor, TensorType, tensor
from fuser.dialects.fusion.combiners import combiner_of
from fuser.dialects.fusion.ops import GraphOp, Requirement, same_sizes, verify_dims

LOCATING_KINDS = ("argmax", "argmin")
"""These give an extreme and its index. NaN counts as more extreme than any number."""
CUSTOM = "custom"
SCAN_KINDS = ("sum", "prod", "max", "min", "logsumexp", *LOCATING_KINDS, CUSTOM)


def verify_kind(kind: str, dtype: DType) -> None:
    require(kind != "logsumexp" or dtype.is_float, f"{kind} needs a float operand")
    require(
        kind in ("sum", "prod") or not dtype.is_complex,
        "complex numbers have no order; take abs or real first",
    )


def verify_custom(kind: str, by: StringAttr | None, dtypes: Sequence[DType]) -> None:
    require(
        (kind == CUSTOM) == (by is not None), f"the kind {CUSTOM}, and no other, needs a combiner"
    )
    if by is not None:
        require(all(each.widened is each for each in dtypes), "cast narrow dtypes to f32 or i32")
        require(not any(each.is_complex for each in dtypes), "a combiner takes no complex numbers")
        combiner_of(by.data, tuple(dtypes))


class RowOp(GraphOp):
    """Works on each *row* along `dim` by itself. The first result has the operand's dtype, and a
    second one says where in the row each of its elements came from. An op with further clauses
    declares `dim` again, so that it precedes them."""

    input = operand_def(TensorType)
    dim = prop_def(CountAttr)
    outputs = var_result_def(TensorType)

    @property
    def source(self) -> Tensor:
        return tensor(self.input)

    @property
    def length(self) -> Expr:
        """The size of a row of the operand."""
        return self.source.shape[self.dim.data]

    @property
    def count(self) -> Expr:
        """The size of a row of the results."""
        return self.type.shape[self.dim.data]

    @staticmethod
    def _results_for(value: SSAValue, dim: int, count: Expr) -> list[Tensor]:
        source = tensor(value)
        shape = _resized(source.shape, dim, count)
        return [Tensor(source.dtype, shape), Tensor(DType.i64, shape)]

    def _verify_results(self, has_indices: bool) -> None:
        verify_dims([self.dim.data], self.source.rank)
        dtypes: Sequence[DType] = (self.source.dtype, DType.i64)[: 1 + has_indices]
        found = [(result.dtype, result.rank) for result in map(tensor, self.results)]
        require(
            found == [(dtype, self.source.rank) for dtype in dtypes],
            f"expected results of rank {self.source.rank} in {' and '.join(map(str, dtypes))}",
        )

    def _rows_of(self, count: Expr) -> Iterator[Requirement]:
        shape = _resized(self.source.shape, self.dim.data, count)
        for result in self.results:
            yield from same_sizes(shape, tensor(result).shape, "the given and the declared sizes")


def _resized(shape: Shape, dim: int, size: Expr) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


@irdl_op_definition
class ScanOp(RowOp):
    """Element `i` is the reduction of the elements up to `i` or, with `reverse`, from `i` on. Of
    equal extremes, the one nearest to `i` gives the index. Narrow floats accumulate in f32.

    A `custom` scan has a result for each operand, and the combiner `by`, which must be associative.
    """

    name = "fusion.scan"
    LEADING: ClassVar = "kind"
    input = operand_def(TensorType)
    others = var_operand_def(TensorType)
    kind = prop_def(NameAttr)
    dim = prop_def(CountAttr)
    reverse = opt_prop_def(UnitAttr)
    by = opt_prop_def(StringAttr)

    @classmethod
    def get(cls, kind: str, value: SSAValue, dim: int, reverse: bool = False) -> Self:
        results = cls._results_for(value, dim, tensor(value).shape[dim])
        results = results[: 1 + (kind in LOCATING_KINDS)]
        return cls.of([value], results, kind=kind, dim=dim, reverse=reverse)

    @classmethod
    def get_custom(
        cls, by: str, parts: Sequence[SSAValue], dim: int, reverse: bool = False
    ) -> Self:
        results = [Tensor(tensor(part).dtype, tensor(part).shape) for part in parts]
        return cls.of(parts, results, kind=CUSTOM, dim=dim, reverse=reverse, by=by)

    def verify_types(self) -> None:
        kind = self.kind.data
        require(kind in SCAN_KINDS, f"unknown kind {kind}; the kinds are {', '.join(SCAN_KINDS)}")
        parts = [*map(tensor, self.operands)]
        verify_custom(kind, self.by, [part.dtype for part in parts])
        if kind != CUSTOM:
            require(not self.others, "expected one operand")
            verify_kind(kind, self.source.dtype)
            return self._verify_results(has_indices=kind in LOCATING_KINDS)
        verify_dims([self.dim.data], self.source.rank)
        wanted = [(part.dtype, self.source.rank) for part in parts]
        for types in (parts, map(tensor, self.results)):
            is_alike = [(each.dtype, each.rank) for each in types] == wanted
            require(is_alike, "expected operands of one rank, and a result like each")

    def requirements(self) -> Iterator[Requirement]:
        for other in self.others:
            yield from same_sizes(self.source.shape, tensor(other).shape, "the operands")
        yield from self._rows_of(self.length)


@irdl_op_definition
class LocateOp(RowOp):
    """The extreme of each row, and the first index that holds it. `dim` stays, with size 1."""

    name = "fusion.locate"
    LEADING: ClassVar = "kind"
    kind = prop_def(NameAttr)

    @classmethod
    def get(cls, kind: str, value: SSAValue, dim: int) -> Self:
        return cls.of([value], cls._results_for(value, dim, ONE), kind=kind, dim=dim)

    def verify_types(self) -> None:
        require(self.kind.data in LOCATING_KINDS, f"expected {' or '.join(LOCATING_KINDS)}")
        verify_kind(self.kind.data, self.source.dtype)
        self._verify_results(has_indices=True)

    def requirements(self) -> Iterator[Requirement]:
        yield Requirement(at_most(1, self.length), "an empty row has no extreme")
        yield from self._rows_of(ONE)


@irdl_op_definition
class SortOp(RowOp):
    """The first elements of each sorted row, as many as the results have room for. Equal elements
    keep their order unless it is `unstable`, and NaN is greater than any number."""

    name = "fusion.sort"
    dim = prop_def(CountAttr)
    descending = opt_prop_def(UnitAttr)
    unstable = opt_prop_def(UnitAttr)

    @classmethod
    def get(
        cls,
        value: SSAValue,
        dim: int,
        descending: bool,
        count: Expr | None = None,
        unstable: bool = False,
    ) -> Self:
        results = cls._results_for(value, dim, tensor(value).shape[dim] if count is None else count)
        return cls.of([value], results, dim=dim, descending=descending, unstable=unstable)

    def verify_types(self) -> None:
        verify_kind("sort", self.source.dtype)
        self._verify_results(has_indices=True)

    def requirements(self) -> Iterator[Requirement]:
        reason = f"a row of {self.length} has no first {self.count} elements"
        yield Requirement(at_most(self.count, self.length), reason)
        yield from self._rows_of(self.count)


BIN_KINDS = ("sum", "max", "min")
BIN_DTYPES = (DType.i32, DType.i64, DType.f32, DType.f64)


def verify_binned(kind: str, element: DType, bin_number: DType) -> None:
    require(kind in BIN_KINDS, f"unknown kind {kind}; the kinds are {', '.join(BIN_KINDS)}")
    require(element in BIN_DTYPES, f"the elements must be {' or '.join(map(str, BIN_DTYPES))}")
    require(bin_number is DType.i32, "the numbers of the bins must be i32")


@irdl_op_definition
class ReduceBinsOp(RowOp):
    """Element `j` of a row reduces the elements for which `bins` holds `j`. An element whose bin
    the result lacks is left out. The result does not depend on the order of the elements."""

    name = "fusion.reduce_bins"
    LEADING: ClassVar = "kind"
    input = operand_def(TensorType)
    bins = operand_def(TensorType)
    kind = prop_def(NameAttr)

    @classmethod
    def get(cls, kind: str, value: SSAValue, bins: SSAValue, dim: int, count: Expr) -> Self:
        return cls.of([value, bins], cls._results_for(value, dim, count)[:1], kind=kind, dim=dim)

    def verify_types(self) -> None:
        verify_binned(self.kind.data, self.source.dtype, tensor(self.bins).dtype)
        require(tensor(self.bins).rank == self.source.rank, "expected operands of one rank")
        self._verify_results(has_indices=False)

    def requirements(self) -> Iterator[Requirement]:
        yield from same_sizes(self.source.shape, tensor(self.bins).shape, "the operands")
        reason = f"a row of {self.length} takes from 2 to {self.length} bins, not {self.count}"
        yield Requirement(at_most(2, self.count), reason)
        yield Requirement(at_most(self.count, self.length), reason)
        yield from self._rows_of(self.count)
