"""Turns a scan between two flips, as in the gradient of a scan, into one that runs backwards.

    %a = fusion.gather %x, %mirror dim 1
    %s = fusion.scan sum %a dim 1            ->   %y = fusion.scan sum %x dim 1 reverse
    %y = fusion.gather %s, %mirror dim 1

A flip is a gather at `size - 1 - i`. It could not follow the scan in its kernel, and would take
its elements one by one.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, as_expr, symbol
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import (
    BroadcastOp,
    CastOp,
    ConstantOp,
    ElementwiseOp,
    GatherOp,
    IotaOp,
    SizeOp,
)
from fuser.dialects.fusion.program import FuncOp
from fuser.dialects.fusion.rows import LOCATING_KINDS, ScanOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.fold_casts import before_casts
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns

_PLACE = symbol("place.")
_MAX_DEPTH = 8  # No flip is spelled with more steps.


@dataclass(frozen=True)
class ReverseScansPass(GraphPass):
    """Replace flip, scan, flip by a scan in the other direction."""

    name = "reverse-scans"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        apply_patterns(func, [ReverseScan(facts)])


@dataclass
class ReverseScan(RewritePattern):
    facts: Facts

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: GatherOp, rewriter: PatternRewriter, /) -> None:
        scanned, later_casts = before_casts(op.input)
        scan = scanned.owner
        if not isinstance(scan, ScanOp) or scan.kind.data in LOCATING_KINDS:
            return
        dim, operands = scan.dim.data, [*map(before_casts, scan.operands)]
        flips = [first for value, _ in operands if isinstance(first := value.owner, GatherOp)]
        if len(flips) < len(operands) or not all(self._flips(each, dim) for each in (*flips, op)):
            return
        parts = []
        for flip, (_, earlier_casts) in zip(flips, operands):
            parts.append(flip.input)
            for dtype in earlier_casts:
                parts[-1] = rewriter.insert(CastOp.get(parts[-1], dtype)).result
        # Each result gets a scan of its own, and those are merged later.
        clauses = {**scan.properties, "reverse": not scan.reverse}
        turned = rewriter.insert(ScanOp.of(parts, [*map(tensor, scan.results)], **clauses))
        value = turned.results[scan.results.index(scanned)]
        for dtype in later_casts:
            value = rewriter.insert(CastOp.get(value, dtype)).result
        rewriter.replace(op, (), [value])

    def _flips(self, op: GatherOp, dim: int) -> bool:
        same, shape = self.facts.known.same, op.type.shape
        if op.dim.data != dim or not all(map(same, shape, tensor(op.input).shape)):
            return False
        index = _formula(op.index, dim, _MAX_DEPTH)
        return index is not None and same(index + _PLACE, shape[dim] - 1)


def _formula(value: SSAValue, dim: int | None, depth: int) -> Expr | None:
    """An element of `value` in terms of its place along `dim`, if that is all it depends on."""
    if not depth or tensor(value).dtype is not DType.i64:
        return None
    match op := value.owner:
        case ConstantOp():
            return as_expr(int(op.number.real))
        case SizeOp():
            return op.value.data
        case IotaOp() if dim == 0:
            return _PLACE
        case BroadcastOp():
            pairs = enumerate(zip(op.dims.data, op.source.shape))
            old = next((n for n, (new, size) in pairs if new == dim and size != 1), None)
            return _formula(op.input, old, depth - 1)
        case ElementwiseOp() if op.ROW.name in ("neg", "add", "sub"):
            terms = [_formula(operand, dim, depth - 1) for operand in op.operands]
            first, last = (as_expr(0) if op.ROW.name == "neg" else terms[0]), terms[-1]
            if first is not None and last is not None:
                return first + last if op.ROW.name == "add" else first - last
    return None
