"""Gives each element of an accumulating scatter's result one owner, so that it needs no atomics.

    %y = fusion.scatter_reduce sum %x, %u, %index dim 0
    ->  sort the indices, and search them for where each row's run starts
        %y = fusion.reduce_ranges sum %x, (%u in that order), %starts, %ends

The owner computes the update's elements as it goes, so they are never stored. One run may hold
most of the indices, so the sorted order is cut into *chunks*. An owner goes only to the end of the
chunk in which its run starts. For each later chunk, an earlier kernel has reduced the part that
belongs to the run, and those partial results are a shorter problem of the same kind.

Where that is less work than a sort, each element of the result compares itself with each index.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, Expr, as_expr, less, product
from fuser.dialects.common.integers import next_power_of_two
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion import ops
from fuser.dialects.fusion.accumulation import COMBINERS, ReduceRangesOp, ScatterReduceOp
from fuser.dialects.fusion.program import FuncOp
from fuser.dialects.fusion.rows import SortOp
from fuser.dialects.fusion.searches import count_leading
from fuser.dialects.fusion.values import Body, Value, apply, where
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.cse import CsePass
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns, replace_by_body
from fuser.passes.heuristics.tiling import powers_of_two

MAX_UNROLLED = 8
"""With this few indices for each row of the result, the comparisons are pointwise work."""
# The device makes this many comparisons for each of its threads in the time of a short sort, and
# this many for each index in the time of a long one.
_COMPARISONS_PER_THREAD = 64
_COMPARISONS_PER_INDEX = 64
# While one thread takes a position, an SM moves about this much. A chunk of the length that follows
# delays a kernel by a fraction of its time.
_BYTES_PER_POSITION = 16384
_MIN_CHUNK, _MAX_CHUNK = 32, 256
_LONGEST = 2**62
_REDUCTIONS = {op.KIND: op for op in (ops.SumOp, ops.ProdOp, ops.MaxOp, ops.MinOp)}


@dataclass(frozen=True)
class SortScattersPass(GraphPass):
    """Turn each accumulating scatter into reductions, by sorting or comparing its indices."""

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
            scatter = _Scatter(op, self.facts)
            replace_by_body(op, scatter.body, [scatter.expanded().ssa], rewriter)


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
        self._size, self._count = self._initial.shape[self._dim], index.shape[self._dim]
        index = index.unexpanded(keep=self._dim)
        self._columns = [d for d, size in enumerate(index.shape) if size == 1 and d != self._dim]
        """The dimensions along which whole slices go to the same place."""
        positions = self._initial.positions(self._dim).expand(
            index.with_size(self._dim, self._size)
        )
        self._index = positions.gather(self._dim, index)  # the gather checks the range

    def expanded(self) -> Value:
        facts, count = self._facts, self._count.constant
        if count is not None and count <= MAX_UNROLLED:
            return self._by_unrolled_comparisons(count)
        comparisons = self._update.count(range(self._update.rank)) * self._size
        threads = facts.device.sms * facts.device.sm_threads
        width = self._update.count(self._columns)
        if facts.reaches(comparisons, threads * _COMPARISONS_PER_THREAD) and facts.reaches(
            self._size * width, _COMPARISONS_PER_INDEX
        ):
            return self._by_sorting()
        return self._by_comparisons()

    def _identity(self) -> Value:
        """Adding 0.0 would turn -0.0 into 0.0."""
        dtype = self._initial.dtype
        is_signed_zero = self._kind == "sum" and dtype.is_float
        number = -0.0 if is_signed_zero else ops.reduction_identity(self._kind, dtype)
        return self.body.value(number, dtype)

    def _by_unrolled_comparisons(self, count: int) -> Value:
        total, dim = self._initial, self._dim
        for position in map(as_expr, range(count)):
            index, update = (x.narrow(dim, position, ONE) for x in (self._index, self._update))
            combined = apply(COMBINERS[self._kind], total, update)
            total = where(index.eq(total.positions(dim)), combined, total)
        return total

    def _by_comparisons(self) -> Value:
        dim, initial = self._dim, self._initial
        is_hit = self._index.unsqueeze(dim + 1).eq(initial.positions(dim).unsqueeze(dim))
        hits = where(is_hit, self._update.unsqueeze(dim + 1), self._identity())
        total = hits.reduce(_REDUCTIONS[self._kind], [dim], keepdim=False)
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
        dtypes = (DType.i16, DType.i32, DType.i64)
        keys = rows.to(next(each for each in dtypes if holds(less(size, int(each.limits[1].real)))))
        keys, order = keys.along_rows(SortOp.get(keys.ssa, 0, descending=False))
        wanted = self.body.iota(size + 1).to(keys.dtype)
        longest = self._facts.bucket(length, powers_of_two(_LONGEST)) or _LONGEST
        edges = count_leading(keys, 0, wanted.shape, lambda key: key < wanted, longest)
        return _Runs(keys, edges.stored()), order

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
            nothing = self._identity().expand(update.with_size(0, chunks))
            update = self._reduce(nothing, update, firsts, lasts)
        return self._reduce(total, update, starts, ends)

    def _reduce(self, *operands: Value) -> Value:
        return self.body.add(ReduceRangesOp.get(self._kind, *(each.ssa for each in operands)))


def _ceil_div(x: Value, divisor: int) -> Value:
    return x if divisor == 1 else (x + (divisor - 1)) / divisor
