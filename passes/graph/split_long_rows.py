"""Deals with the rows that are too long for our kernels to sort, or to scan well.

The first `k` of a long row lie in the `k` chunks of it whose own first elements come first:

    %v, %i = fusion.sort %x dim 1 descending : f32[m, k], ...
    ->  the maximum of each chunk; the k best chunks, in their old order; a sort of only those

So the row is read once, by a plain reduction. To sort all of a few long rows, each chunk is sorted,
and each element finds its place by a search in each chunk. Any other long sort becomes a library
call. So does the scan of one very long row with nothing to fuse, which the library reads once and
we twice.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from math import isqrt

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, ZERO, Expr, as_expr, at_most
from fuser.dialects.common.integers import next_power_of_two
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion.library import LibraryOp
from fuser.dialects.fusion.ops import GraphOp, MaxOp, MinOp, ReshapeOp, SliceOp
from fuser.dialects.fusion.program import AllocOp, FuncOp
from fuser.dialects.fusion.rows import ScanOp, SortOp
from fuser.dialects.fusion.searches import count_leading
from fuser.dialects.fusion.values import Body, Value, where
from fuser.dialects.fusion.writes import ScatterOp
from fuser.dialects.sched.device import DeviceSpec
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns, replace_by_body
from fuser.passes.graph.layouts import is_in_memory
from fuser.passes.heuristics.ordered import longest_sorted_row

MAX_SORTED = 4096
"""A network's work for each element grows with the number that it keeps, and a radix sort's does
not. Beyond this many, the library's is the safer choice."""
_MIN_CHUNK = 16  # A chunk fills a sector or more, and there are few maxima to store.
_MERGED_CHUNKS, _MIN_MERGED_CHUNK = 16, 1024
_SEARCHES_PER_THREAD = 8  # With more, the library's radix sort is faster.
_CACHED_BYTES = 2**24  # The second read of a shorter row finds it in the L2 cache.


def most_merged(device: DeviceSpec) -> int:
    """Rows are merged from chunks while their length times the number of elements is below this."""
    return device.sms * device.sm_threads * _SEARCHES_PER_THREAD * longest_sorted_row(device)


@dataclass(frozen=True)
class SplitLongRowsPass(GraphPass):
    """Take the first few of a long row in steps, and leave other long rows to the library."""

    name = "split-long-rows"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        apply_patterns(func, [SplitLongSort(facts), LeaveLoneScan(facts)])


@dataclass
class SplitLongSort(RewritePattern):
    facts: Facts

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: SortOp, rewriter: PatternRewriter, /) -> None:
        facts, longest = self.facts, longest_sorted_row(self.facts.device)
        if not facts.holds(at_most(op.count, min(MAX_SORTED, longest))):
            return self._merge_or_call(op, rewriter)
        if facts.holds(at_most(op.length, longest)):
            return
        count = facts.bound(op.count)
        widest = longest // next_power_of_two(count)
        if widest < _MIN_CHUNK:
            return _call_library(op, rewriter)
        # At this width, the two sorts have rows of equal length.
        chunk = min(
            max(next_power_of_two(isqrt(facts.estimate(op.length) // count)), _MIN_CHUNK), widest
        )
        body = Body()
        results = self._by_chunks(op, Value(body, op.input, op.source.dtype), as_expr(chunk))
        replace_by_body(op, body, results, rewriter)

    def _merge_or_call(self, op: SortOp, rewriter: PatternRewriter) -> None:
        device = self.facts.device
        chunk = next_power_of_two(self.facts.estimate(op.length) // _MERGED_CHUNKS)
        chunk = min(max(chunk, _MIN_MERGED_CHUNK), longest_sorted_row(device))
        is_long = self.facts.reaches(op.source.numel * op.length, most_merged(device))
        if is_long or op.count != op.length or op.source.dtype is DType.i1:
            return _call_library(op, rewriter)
        body = Body()
        results = self._by_merging(op, Value(body, op.input, op.source.dtype), chunk)
        replace_by_body(op, body, results, rewriter)

    def _by_merging(self, op: SortOp, x: Value, chunk: int) -> list[SSAValue]:
        dim, is_descending = op.dim.data, bool(op.descending)
        x = self._in_chunks(op, x, as_expr(chunk))
        values, places = x.along_rows(SortOp.get(x.ssa, dim + 1, is_descending))
        values, places = (each.stored() for each in (values, places.to(DType.i32)))
        # The dimensions from `dim` on are the searched chunk, the element's own, and its place.
        own = values.unsqueeze(dim).expand(values.unsqueeze(dim).with_size(dim, x.shape[dim]))
        wins_ties = own.positions(dim) < own.positions(dim + 1)

        def precedes(other: Value) -> Value:
            a, b = (own, other) if is_descending else (other, own)
            return where(wins_ties, ~_is_below(b, a), _is_below(a, b))

        searched = values.unsqueeze(dim + 1).expand(own.shape)
        counts = count_leading(searched, dim + 2, own.shape, precedes, chunk)
        counts = where(own.positions(dim).eq(own.positions(dim + 1)), 0, counts)
        ranks = counts.sum([dim], keepdim=False) + x.positions(dim + 1)
        shape = *x.shape[:dim], x.shape[dim] * chunk, *x.shape[dim + 2 :]
        results = []
        for each in (values, places.to(DType.i64) + x.positions(dim) * chunk):
            x.body.block.add_op(memory := AllocOp.of((), [Tensor(each.dtype, shape)]))
            update, index = each.reshape(shape).ssa, ranks.reshape(shape).ssa
            merged = x.body.add(ScatterOp.get(memory.result, update, [index], [dim]))
            results.append(merged.narrow(dim, ZERO, op.length).ssa)
        return results

    def _in_chunks(self, op: SortOp, x: Value, chunk: Expr) -> Value:
        dim, is_descending = op.dim.data, bool(op.descending)
        chunks = op.length.ceil_div(chunk)
        if self.facts.keeps_dividing(chunk.constant or 1, op.length):
            chunks = op.length // chunk
        else:  # The padding loses every tie, since it comes last.
            lowest, highest = x.dtype.limits
            last = lowest if is_descending else float("nan") if x.dtype.is_float else highest
            x = x.pad([ZERO] * x.rank, x.with_size(dim, chunks * chunk), last)
        return x.reshape([*x.shape[:dim], chunks, chunk, *x.shape[dim + 1 :]])

    def _by_chunks(self, op: SortOp, x: Value, chunk: Expr) -> list[SSAValue]:
        dim, is_descending = op.dim.data, bool(op.descending)
        x = self._in_chunks(op, x, chunk)
        if is_descending or not x.dtype.is_float:
            firsts = x.reduce(MaxOp if is_descending else MinOp, [dim + 1], keepdim=False)
        else:  # A minimum would give NaN, which is to come last.
            firsts, _ = x.along_rows(SortOp.get(x.ssa, dim + 1, False, ONE))
            firsts = firsts.reshape([*x.shape[: dim + 1], *x.shape[dim + 2 :]])
        _, best = firsts.along_rows(SortOp.get(firsts.ssa, dim, is_descending, op.count))
        best, _ = best.along_rows(SortOp.get(best.to(DType.i32).ssa, dim, False))
        left = x.gather(dim, best.unsqueeze(dim + 1).expand(x.with_size(dim, op.count)))
        left = left.reshape(best.with_size(dim, op.count * chunk))
        values, places = left.along_rows(SortOp.get(left.ssa, dim, is_descending, op.count))
        starts = best.gather(dim, places / chunk).to(DType.i64) * chunk
        return [values.ssa, (starts + places.fmod(chunk)).ssa]


def _is_below(a: Value, b: Value) -> Value:
    """In the order of a sort, where NaN is the greatest."""
    return (a < b) | (b.isnan() & ~a.isnan()) if a.dtype.is_float else a < b


def _call_library(op: SortOp, rewriter: PatternRewriter) -> None:
    dim, is_descending, results = op.dim.data, bool(op.descending), [*map(tensor, op.results)]
    if op.unstable and op.count != op.length:
        options = json.dumps({"dim": dim, "largest": is_descending, "sorted": True})
        call = LibraryOp.of([op.input], results, function="topk", sizes=[op.count], options=options)
        rewriter.replace(op, call)
        return
    options = json.dumps({"dim": dim, "descending": is_descending})
    whole = [Tensor(result.dtype, op.source.shape) for result in results]
    call = LibraryOp.of([op.input], whole, function="sort", options=options)
    if op.count == op.length:
        rewriter.replace(op, call)
        return
    rank = op.source.rank
    firsts = [SliceOp.get(each, [ZERO] * rank, op.type.shape, [1] * rank) for each in call.results]
    rewriter.replace(op, [call, *firsts], [first.result for first in firsts])


@dataclass
class LeaveLoneScan(RewritePattern):
    facts: Facts

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ScanOp, rewriter: PatternRewriter, /) -> None:
        source, dtype = op.input, op.type.dtype
        while isinstance(source.owner, ReshapeOp):
            source = source.owner.input
        users = (use.operation for use in op.results[0].uses)
        if not is_in_memory(source) or any(isinstance(user, GraphOp) for user in users):
            return
        is_plain = op.kind.data in ("sum", "prod") and not op.reverse and dtype.widened is dtype
        is_one_row = op.length == op.source.numel
        if (
            is_plain
            and is_one_row
            and self.facts.reaches(op.length * dtype.itemsize, _CACHED_BYTES)
        ):
            name, options = f"cum{op.kind.data}", json.dumps({"dim": op.dim.data})
            rewriter.replace(
                op, LibraryOp.of([op.input], [op.type], function=name, options=options)
            )
