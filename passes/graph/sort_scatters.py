"""Gives an accumulating scatter equal bits on every run, mostly by one owner for each result.

    %y = fusion.scatter_reduce sum %x, %u, %index dim 0
    ->  sort the indices, and search them for where each row's run starts
        %y = fusion.reduce_ranges sum %x, (%u in that order), %starts, %ends

The owner computes the update's elements as it goes, so they are never stored. One run may hold
most of the indices, so the sorted order is cut into *chunks*. An owner goes only to the end of the
chunk in which its run starts. For each later chunk, an earlier kernel has reduced the part that
belongs to the run, and those partial results are a shorter problem of the same kind.

Where that is less work than a sort, each element of the result compares itself with each index.
Short slices go into bins or through atomics instead, in ways that no order can change.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, ZERO, Expr, as_expr, at_most, equal, less, product
from fuser.dialects.common.integers import next_power_of_two
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.accumulation import COMBINERS, ReduceRangesOp, ScatterReduceOp
from fuser.dialects.fusion.program import FuncOp
from fuser.dialects.fusion.rows import BIN_DTYPES, BIN_KINDS, ReduceBinsOp, SortOp
from fuser.dialects.fusion.searches import count_leading
from fuser.dialects.fusion.values import Body, Value, apply, where
from fuser.dialects.fusion.writes import is_atomic
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.atomic_scatters import (
    MAX_TERMS,
    fixed_point_sum,
    last_with_same_index,
    scatter,
)
from fuser.passes.graph.cse import CsePass
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns, replace_by_body
from fuser.passes.graph.scatter_sizes import (
    REDUCTIONS,
    ScatterSizes,
    checked_index,
    identity,
    reduce_where,
)
from fuser.passes.heuristics.bins import longest_binned_row
from fuser.passes.heuristics.tiling import powers_of_two

# With this few indices for each row of the result, the comparisons are pointwise work.
_MAX_UNROLLED = 8
# The device makes this many comparisons for each of its threads in the time of a short sort, and
# this many for each index in the time of a long one.
_COMPARISONS_PER_THREAD = 64
_COMPARISONS_PER_INDEX = 64
# While one thread takes a position, an SM moves about this much. A chunk of the length that follows
# delays a kernel by a fraction of its time.
_BYTES_PER_POSITION = 16384
_MIN_CHUNK, _MAX_CHUNK = 32, 256
_MIN_BINS = 8  # With fewer, the threads of a warp would wait for each other at the same bin.
# Each chunk stores its bins, which is little if it has this many elements for each.
_CHUNK_PER_BIN, _MIN_BINNED_CHUNK = 4, 2048
# The tables of a fixed-point sum then stay in the L2 cache. Beyond that, a sort is quicker.
_CACHED_PLACES_PER_SM = 20_000
# Sorting one of many indices takes less time than two atomics for each of this many elements.
_MIN_SORTED_SLICE = 8
_LONGEST = 2**62
_KEYS = (DType.i16, 0), (DType.i16, -(2**15)), (DType.i32, 0), (DType.i64, 0)
"""The dtypes in which rows are sorted, each with the key of the first row."""


@dataclass(frozen=True)
class SortScattersPass(GraphPass):
    """Turn each accumulating scatter into reductions or atomics that give equal bits."""

    name = "sort-scatters"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        scatters = sum(isinstance(op, ScatterReduceOp) for op in func.block.ops)
        if scatters:
            apply_patterns(func, [ExpandScatter(facts)])
        if scatters > 1:  # Equal sorts could not be merged once they are library calls.
            CsePass().rewrite(func, facts)


@dataclass
class ExpandScatter(RewritePattern):
    facts: Facts

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ScatterReduceOp, rewriter: PatternRewriter, /) -> None:
        if not tensor(op.update).is_empty:
            result = _Scatter(op, self.facts).expanded()
            replace_by_body(op, result.body, [result.ssa], rewriter)


class _Runs(NamedTuple):
    """The sorted indices, in which those that name one row form a run."""

    rows: Value
    edges: Value
    """Where the run of each row starts, and then the number of indices."""


class _Scatter:
    def __init__(self, op: ScatterReduceOp, facts: Facts) -> None:
        self.body, self._facts = Body(), facts
        self._kind, self._dim = op.kind.data, op.dim.data
        self._initial, self._update, index = (
            Value(self.body, value, tensor(value).dtype) for value in op.operands
        )
        self._size = self._initial.shape[self._dim]
        self._index = checked_index(index, self._dim, self._size)
        self._sizes = ScatterSizes(self._update, self._index, self._dim, self._size, facts)
        self._count, self._columns = self._sizes.count, self._sizes.columns

    def expanded(self) -> Value:
        facts, sizes, count = self._facts, self._sizes, self._count.constant
        dtype, threads = self._initial.dtype, facts.device.sms * facts.device.sm_threads
        comparisons = product(self._update.shape) * self._size
        is_quick = not facts.reaches(comparisons, threads * _COMPARISONS_PER_THREAD)
        if not is_quick and sizes.has_few_indices():
            return self._among_few_indices()
        if count is not None and count <= _MAX_UNROLLED:
            return self._by_unrolled_comparisons(count)
        if is_quick:
            return self._by_comparisons()
        can_bin = self._kind in BIN_KINDS and dtype in BIN_DTYPES and sizes.has_short_slices()
        if can_bin and facts.holds(at_most(_MIN_BINS, self._size)) and sizes.fits_bins(dtype):
            return self._by_bins()
        results = self._size * self._update.count(self._columns)
        if not facts.reaches(results, _COMPARISONS_PER_INDEX):
            return self._by_comparisons()
        if not sizes.has_short_slices() or not facts.holds(at_most(self._count, MAX_TERMS)):
            return self._by_sorting()
        if is_atomic(self._kind, dtype):
            return scatter(self._initial, self._update, self._index, self._dim, self._kind)
        if sizes.is_sparse() and self._is_cached(self._update):
            return self._among_indices()
        is_narrow = sizes.has_short_slices(_MIN_SORTED_SLICE) or self._is_cached(self._update)
        if (
            (self._kind, dtype) == ("sum", DType.f32)
            and is_narrow
            and self._is_cached(self._initial)
        ):
            return self._by_fixed_point()
        return self._by_sorting()

    def _is_cached(self, x: Value) -> bool:
        most = self._facts.device.sms * _CACHED_PLACES_PER_SM
        return not self._facts.reaches(product(x.shape), most)

    def _by_fixed_point(self) -> Value:
        terms = self._facts.bucket(self._count, powers_of_two(MAX_TERMS + 1)) or MAX_TERMS
        totals = fixed_point_sum(self._update, self._index, self._dim, self._size, terms)
        return self._combined(self._initial, totals)

    def _among_few_indices(self) -> Value:
        index = self._index
        return self._stored(reduce_where(self._kind, self._update, index, index, self._dim))

    def _among_indices(self) -> Value:
        """A scatter that is no longer than the update: the last of equal indices collects all."""
        dim, shape = self._dim, self._update.shape
        last = last_with_same_index(self._index, dim, self._size).stored().expand(shape)
        nothing = identity(self._kind, self._update).expand(shape)
        dense = ScatterReduceOp.get(self._kind, nothing.ssa, self._update.ssa, last.ssa, dim)
        return self._stored(self.body.add(dense).gather(dim, last))

    def _stored(self, totals: Value) -> Value:
        """Equal indices have equal totals, so it does not matter which of them is stored."""
        old = self._initial.gather(self._dim, self._index.expand(totals.shape))
        return scatter(self._initial, self._combined(old, totals), self._index, self._dim)

    def _by_unrolled_comparisons(self, count: int) -> Value:
        total, dim = self._initial, self._dim
        for position in map(as_expr, range(count)):
            index, update = (x.narrow(dim, position, ONE) for x in (self._index, self._update))
            combined = apply(COMBINERS[self._kind], total, update)
            total = where(index.eq(total.positions(dim)), combined, total)
        return total

    def _by_comparisons(self) -> Value:
        dim, initial = self._dim, self._initial
        totals = reduce_where(self._kind, self._update, self._index, initial.positions(dim), dim)
        return self._combined(initial, totals)

    def _by_bins(self) -> Value:
        """A long row is cut into chunks, each of which has bins of its own."""
        facts, dim, size = self._facts, self._dim, self._size
        longest = longest_binned_row(facts.device, self._initial.dtype)
        if facts.holds(at_most(self._count, longest)):
            length = self._count if facts.holds(at_most(size, self._count)) else size
            return self._combined(self._initial, self._into_bins([length]))
        chunk = next_power_of_two(facts.bound(size)) * _CHUNK_PER_BIN
        chunk = min(max(chunk, _MIN_BINNED_CHUNK), longest)
        parts = self._into_bins([self._count.ceil_div(chunk), as_expr(chunk)])
        return self._combined(
            self._initial, parts.reduce(REDUCTIONS[self._kind], [dim], keepdim=False)
        )

    def _into_bins(self, sizes: Sequence[Expr]) -> Value:
        """Pads the rows to fill dimensions of `sizes`, and reduces along the last of those."""
        dim, shape = self._dim, self._update.shape

        def shaped(x: Value, fill: int) -> SSAValue:
            if not self._facts.holds(equal(self._count, product(sizes))):
                x = x.pad([ZERO] * x.rank, x.with_size(dim, product(sizes)), fill)
            return x.reshape([*shape[:dim], *sizes, *shape[dim + 1 :]]).ssa

        # The padding gets the bin -1, which is none.
        elements, bins = (
            shaped(self._update, 0),
            shaped(self._index.to(DType.i32).expand(shape), -1),
        )
        last = dim + len(sizes) - 1
        return self.body.add(ReduceBinsOp.get(self._kind, elements, bins, last, self._size))

    def _combined(self, initial: Value, total: Value) -> Value:
        """A total of nothing leaves even the sign of a zero alone."""
        combined = apply(COMBINERS[self._kind], initial, total)
        return where(total.eq(0), initial, combined) if self._kind == "sum" else combined

    def _by_sorting(self) -> Value:
        """The dimensions along which the index varies become one, of rows."""
        initial, index, columns = self._initial, self._index, self._columns
        rows = [dim for dim in range(initial.rank) if dim not in columns]
        steps = {dim: initial.count([d for d in rows if d > dim]) for dim in rows}
        row = index * steps.pop(self._dim)
        for dim, step in steps.items():
            row += index.positions(dim) * step

        def by_rows(x: Value) -> Value:
            return x.permute([*rows, *columns]).reshape(
                [x.count(rows), *(x.shape[d] for d in columns)]
            )

        runs, order = self._sorted(row.reshape([row.count(rows)]), initial.count(rows))
        update = by_rows(self._update)
        update = update.gather(0, order.placed([0], update.rank).expand(update.shape))
        total = self._reduce_runs(by_rows(initial), update, runs)
        total = total.reshape([initial.shape[dim] for dim in (*rows, *columns)])
        return total.permute([[*rows, *columns].index(dim) for dim in range(initial.rank)])

    def _sorted(self, rows: Value, size: Expr) -> tuple[_Runs, Value]:
        """The runs, and for each of their indices its old position. Narrower keys sort faster."""
        holds, (length,) = self._facts.holds, rows.shape
        dtype, least = next(
            (dtype, least)
            for dtype, least in _KEYS
            if holds(less(size + least, int(dtype.limits[1].real)))
        )

        def as_key(x: Value) -> Value:
            return (x.to(DType.i32) + least if least else x).to(dtype)

        keys = as_key(rows)
        keys, order = keys.along_rows(SortOp.get(keys.ssa, 0, descending=False))
        wanted = as_key(self.body.iota(size + 1))
        longest = self._facts.bucket(length, powers_of_two(_LONGEST)) or _LONGEST
        edges = count_leading(keys, 0, wanted.shape, lambda key: key < wanted, longest)
        return _Runs(keys.to(DType.i32) - least if least else keys, edges.stored()), order

    def _reduce_runs(self, total: Value, update: Value, runs: _Runs) -> Value:
        """At each level, a row of `update` stands for `span` of the indices."""
        facts, size = self._facts, total.shape[0]
        work = facts.estimate(product(update.shape)) * update.dtype.itemsize // facts.device.sms
        chunk = min(max(next_power_of_two(work // _BYTES_PER_POSITION), _MIN_CHUNK), _MAX_CHUNK)
        for span in (chunk**level for level in count()):
            edges = _ceil_div(runs.edges, span)
            starts, ends = (edges.narrow(0, as_expr(first), size) for first in (0, 1))
            if not facts.reaches(update.shape[0], 2 * chunk + 1):
                break
            total = self._reduce(
                total, update, starts, ends.minimum(_ceil_div(starts, chunk) * chunk)
            )
            chunks = update.shape[0].ceil_div(chunk)
            firsts = self.body.iota(chunks).to(edges.dtype) * chunk
            lasts = ends.gather(0, runs.rows.gather(0, firsts * span)).minimum(firsts + chunk)
            nothing = identity(self._kind, total).expand(update.with_size(0, chunks))
            update = self._reduce(nothing, update, firsts, lasts)
        return self._reduce(total, update, starts, ends)

    def _reduce(self, *operands: Value) -> Value:
        return self.body.add(ReduceRangesOp.get(self._kind, *(each.ssa for each in operands)))


def _ceil_div(x: Value, divisor: int) -> Value:
    return x if divisor == 1 else (x + (divisor - 1)) / divisor
