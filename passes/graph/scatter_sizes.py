"""What the passes that rewrite scatters ask about their sizes, and the steps that they share."""

from __future__ import annotations

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, at_most
from fuser.dialects.fusion import ops
from fuser.dialects.fusion.values import Value, where
from fuser.passes.analysis.facts import Facts
from fuser.passes.heuristics.bins import longest_binned_row

REDUCTIONS = {op.KIND: op for op in (ops.SumOp, ops.ProdOp, ops.MaxOp, ops.MinOp)}
SPARSE = 4
"""A scatter leaves most of its destination alone if that is this many times larger."""
# Sorting an index takes about as long as moving a slice of this many elements.
_MIN_LONG_SLICE = 16
# Comparing an index with this many others takes about as long as a scattered write.
_FEW_INDICES = 128
_VERY_SPARSE = 32
_MIN_SPARSE_SIZE = 512  # A shorter row is cheap to visit, and then fuses with its readers.


class ScatterSizes:
    """`count` indices lie along `dim`, and each is below `size`. `index` has size 1 in the other
    dimensions along which whole slices go to the same place."""

    def __init__(self, update: Value, index: Value, dim: int, size: Expr, facts: Facts) -> None:
        self.count, self.size, self._facts = index.shape[dim], size, facts
        self.columns = [d for d, extent in enumerate(index.shape) if extent == 1 and d != dim]
        self._slice = update.count([d for d in self.columns if d > dim])

    def has_short_slices(self, below: int = _MIN_LONG_SLICE) -> bool:
        return not self._facts.reaches(self._slice, below)

    def is_sparse(self, ratio: int = SPARSE) -> bool:
        reaches = self._facts.reaches
        return reaches(self.size, _MIN_SPARSE_SIZE) and reaches(self.size // self.count, ratio)

    def has_few_indices(self) -> bool:
        return self.is_sparse(_VERY_SPARSE) and not self._facts.reaches(
            self.count, _FEW_INDICES + 1
        )

    def fits_bins(self, dtype: DType) -> bool:
        return self._facts.holds(at_most(self.size, longest_binned_row(self._facts.device, dtype)))


def checked_index(index: Value, dim: int, size: Expr) -> Value:
    """`index` as an i64, with size 1 where it is expanded. Using it checks its range."""
    index = index.unexpanded(keep=dim)
    positions = index.body.iota(size, dim, index.rank).expand(index.with_size(dim, size))
    return positions.gather(dim, index)


def identity(kind: str, like: Value) -> Value:
    """Adding 0.0 would turn -0.0 into 0.0."""
    is_signed_zero = kind == "sum" and like.dtype.is_float
    number = -0.0 if is_signed_zero else ops.reduction_identity(kind, like.dtype)
    return like.body.value(number, like.dtype)


def reduce_where(kind: str, update: Value, index: Value, wanted: Value, dim: int) -> Value:
    """For each of the `wanted` along `dim`, reduces the elements of `update` with that index."""
    is_hit = index.unsqueeze(dim + 1).eq(wanted.unsqueeze(dim))
    hits = where(is_hit, update.unsqueeze(dim + 1), identity(kind, update))
    return hits.reduce(REDUCTIONS[kind], [dim], keepdim=False)
