"""Takes products with few rows from the library, before anything is segmented.

    %w = fusion.cast %packed : bf16[n, k]            %w = fusion.cast %packed : bf16[n, k]
    %y = fusion.library linear %x, %w        ->      %t = fusion.permute %w dims [1, 0]
                                                     %p = fusion.contract %x, %t
                                                     %y = fusion.cast %p : bf16[1, n]

Such a product is bound by the bytes of its weights, so it needs no tiles in shared memory. As a sum
of a multiply it fuses like any reduction: with a norm before it, with the decoding of its weights,
and with what follows it. Attention with few queries is two such products.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, product
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import CatOp, CopyOp, GraphOp, PointwiseOp, ViewOp
from fuser.dialects.fusion.products import ContractOp
from fuser.dialects.fusion.program import AliasOp, FuncOp
from fuser.dialects.fusion.values import Body, Value
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass
from fuser.passes.graph.unpin import replace_call, unpinned
from fuser.passes.heuristics import mma, nested
from fuser.passes.heuristics.matvec import MAX_ROWS
from fuser.passes.products.attention import as_attention
from fuser.passes.products.calls import LibraryProduct, as_product
from fuser.passes.products.few_queries import FewQueries
from fuser.passes.products.modes import TakesMode
from fuser.passes.products.siblings import join, siblings_among

# An H100 issues 10 instructions for each byte that its memory delivers, if nothing ever stalls.
_INSTRUCTIONS_PER_BYTE = 7
# A weight takes a multiply-add for each row, and about as much again to fetch and sum the rows.
_INSTRUCTIONS_PER_ROW = 2
# A smaller product takes no longer than its launch, so it would not repay compiling a kernel.
_MIN_BYTES_PER_SM = 1024
# With more rows, or with sums that do not run along memory, cuBLAS is faster on stored weights.
_MAX_PLAIN_ROWS = 16
# Twice as many pay if the weights are smaller than this, where launches count for more.
_SHORT_BYTES_PER_SM = 256 * 1024


@dataclass(frozen=True)
class StreamProductsPass(TakesMode, GraphPass):
    """Write products with few rows as ops of the graph. `matmul` is auto, library or generated."""

    name = "stream-products"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        if self.matmul == "library":
            return
        streamed = {call.op: call for call in _worth_streaming(func, facts)}
        by_rows = [call for call in streamed.values() if not _takes_a_column(call)]
        for siblings in list(siblings_among(by_rows, func.block)):
            # Joining earlier ones may have replaced their operands.
            join([call for each in siblings if (call := as_product(each.op))], facts)
        for op in list(func.block.ops):
            body = Body()
            body.location = op.location
            if op in streamed and (call := as_product(op)):
                replace_call(op, _written_out(call, body, facts))
            elif attention := as_attention(op):
                few = FewQueries(attention, facts, _repeats(attention.keys, facts))
                if _is_worth_writing_out(few, facts):
                    replace_call(op, few.write(body))


def _worth_streaming(func: FuncOp, facts: Facts) -> list[LibraryProduct]:
    """A small product comes along with large ones, as the router of experts does. The library's
    kernel for it would keep theirs from overlapping."""
    calls = filter(None, map(as_product, func.block.ops))
    suited = [call for call in calls if not call.is_convolution and call.dtype.widened is DType.f32]
    deep = [call for call in suited if call.depth != 1]  # A rotary embedding's table sums nothing.
    has_large = any(_is_large(_weights(k), facts) and _has_few_rows(k, facts) for k in deep)
    return [k for k in suited if k.depth == 1 or (has_large and _has_few_rows(k, facts))]


def _takes_a_column(call: LibraryProduct) -> bool:
    """Whether it is a matrix times a column, which is streamed as a row times the transpose."""
    *_, rows, columns = tensor(call.result).shape
    return columns == 1 and rows != 1 and not call.is_linear


def _weights(call: LibraryProduct) -> SSAValue:
    return call.lhs if _takes_a_column(call) else call.rhs


def _has_few_rows(call: LibraryProduct, facts: Facts) -> bool:
    most_rows = 1 if _takes_a_column(call) else _most_rows(call, facts)
    return most_rows > 0 and facts.bucket(_rows_for_each_weight(call), [most_rows]) is not None


def _most_rows(call: LibraryProduct, facts: Facts) -> int:
    is_narrow, is_computed = call.dtype.itemsize == 2, _computes(_computed_only_for(call.rhs))
    if not is_narrow or not facts.reaches(call.depth, mma.MIN_DEPTH):
        return (
            1 if is_narrow and not is_computed else min(_affordable_rows(call.rhs, facts), MAX_ROWS)
        )
    if is_computed:
        return mma.MAX_ROWS  # The library would need the weights stored first.
    *_, pitch, step = tensor(call.rhs).layout
    pitch, step = (pitch, step) if call.is_linear else (step, pitch)
    if step != 1 or tensor(call.lhs).layout[-1] != 1:
        return 1
    # Rows that start in the middle of a 32-byte sector slow us down, but not cuBLAS.
    is_straddling = facts.keeps_dividing(8, pitch) and not facts.keeps_dividing(16, pitch)
    if is_straddling:
        return 1
    is_long = facts.reaches(tensor(call.rhs).stored_bytes, facts.device.sms * _SHORT_BYTES_PER_SM)
    return _MAX_PLAIN_ROWS if is_long else 2 * _MAX_PLAIN_ROWS


def _rows_for_each_weight(call: LibraryProduct) -> Expr:
    """Those of one batch, times the batches along which the weights are broadcast."""
    (*batches, rows, columns), weights = tensor(call.result).shape, tensor(_weights(call))
    rows = columns if _takes_a_column(call) else rows
    own = [size != 1 and step != 0 for size, step in zip(weights.stored_shape, weights.layout)][:-2]
    is_own = [False] * (len(batches) - len(own)) + own
    return rows * product(size for size, differs in zip(batches, is_own) if not differs)


def _is_worth_writing_out(attention: FewQueries, facts: Facts) -> bool:
    """The library would need copies of the keys for the heads that share them, would read what a
    mask hides, and takes longer to start. On a large cache that is all visible, it is faster."""
    call, is_repeated = attention.call, attention.repeats > 1
    keys = tensor(call.keys)
    most_rows = nested.MAX_QUERIES if is_repeated and keys.dtype.itemsize == 2 else MAX_ROWS
    is_few = facts.bucket(attention.rows, [most_rows])
    if not (is_few and facts.bucket(keys.shape[3], [nested.MAX_SIDE])):
        return False
    if is_repeated:
        return True
    return _is_large(call.keys, facts) and (bool(call.bias) or not attention.has_large_cache)


def _repeats(value: SSAValue, facts: Facts) -> int:
    read_bytes = _source_bytes(value, _computed_only_for(value), facts)
    return max(round(facts.estimate(tensor(value).stored_bytes) / max(read_bytes, 1)), 1)


def _is_large(value: SSAValue, facts: Facts) -> bool:
    return facts.reaches(tensor(value).stored_bytes, facts.device.sms * _MIN_BYTES_PER_SM)


def _affordable_rows(weights: SSAValue, facts: Facts) -> int:
    """Up to this many rows, plain multiply-adds take no longer than the library's traffic."""
    decoding = _computed_only_for(weights)
    size = facts.estimate(tensor(weights).stored_bytes)
    steps = _instructions(decoding, facts)
    traffic = _source_bytes(weights, decoding, facts) + 2 * size if _computes(decoding) else size
    count = size // tensor(weights).dtype.itemsize
    spare = (traffic * _INSTRUCTIONS_PER_BYTE - steps) // count - 1  # one widens the weight
    return spare // _INSTRUCTIONS_PER_ROW


def _computes(ops: Iterable[Operation]) -> bool:
    return any(not isinstance(op, AliasOp | ViewOp) for op in ops)


def _source_bytes(value: SSAValue, ops: set[Operation], facts: Facts) -> int:
    """What a kernel would read that computed `value` for itself, with `ops`."""
    sources = {v for op in ops for v in op.operands if v.owner not in ops} if ops else {value}
    return sum(facts.estimate(tensor(source).stored_bytes) for source in sources)


def _computed_only_for(value: SSAValue) -> set[Operation]:
    """The ops before `value` that could run inside its one user, and serve nothing else."""
    found: set[Operation] = set()
    pending = [value] if value.has_one_use() else []
    while pending:
        op = pending.pop().owner
        if isinstance(op, PointwiseOp | ViewOp | CatOp | CopyOp | AliasOp) and op not in found:
            found.add(op)
            pending += (v for v in op.operands if all(use.operation in found for use in v.uses))
    return found


def _instructions(ops: Iterable[Operation], facts: Facts) -> int:
    computing = (op for op in ops if isinstance(op, PointwiseOp))
    return sum(facts.estimate(product(op.type.stored_shape)) for op in computing)


def _written_out(call: LibraryProduct, body: Body, facts: Facts) -> Value:
    def add(op: Operation) -> SSAValue:
        assert isinstance(op, GraphOp)
        return body.add(op).ssa

    result = tensor(call.result)
    inside = {operand: unpinned(operand, body, facts) for operand in call.op.operands}
    if not _takes_a_column(call):
        return Value(body, call.write(add, {k: v.ssa for k, v in inside.items()}), result.dtype)
    *batches, _, _ = result.shape
    swapped = [*range(len(batches)), len(batches) + 1, len(batches)]
    row, matrix = (
        x.expand([*batches, *x.shape[-2:]]).permute(swapped)
        for x in (inside[call.rhs], inside[call.lhs])
    )
    sums = body.add(ContractOp.get(row.ssa, matrix.ssa)).permute(swapped)
    return Value(body, (sums + inside[call.addend] if call.addend else sums).ssa, result.dtype)
