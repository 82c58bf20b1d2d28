"""Rewrites the few ops that have no kernel, so that segmentation relies on no earlier pass."""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fuser.dialects.common.expr import at_most
from fuser.dialects.fusion.ops import BoundaryOp, BroadcastOp, CatOp
from fuser.dialects.fusion.program import FuncOp, entry_of, named_sizes
from fuser.passes.analysis.facts import Facts, state_requirements
from fuser.passes.graph.concretize import ConcretizePass, extents_of
from fuser.passes.graph.contractions import ExpandContraction
from fuser.passes.graph.factors import lay_out_factors
from fuser.passes.graph.graph_pass import apply_patterns, erase_dead_ops, forward
from fuser.passes.graph.layouts import is_in_memory, lay_out_results
from fuser.passes.graph.remove_empty import RemoveEmpty
from fuser.passes.graph.sort_scatters import ExpandScatter
from fuser.passes.graph.trivial_reductions import SqueezeUnitDims

# A kernel tests each element against every part of a cat.
MAX_CAT_PARTS = 16


def legalize(ctx: Context, module: ModuleOp) -> Facts:
    facts, entry = Facts(module), entry_of(module)
    state_requirements(entry, facts)
    if named_sizes(module) or not _is_concrete(entry, facts):
        ConcretizePass().apply(ctx, module)
        facts = Facts(module)
    erase_dead_ops(entry)
    apply_patterns(
        entry,
        [
            ExpandContraction(),
            ExpandScatter(facts),
            RemoveEmpty(),
            SqueezeUnitDims(),
            LimitCatParts(),
            DropIdleBoundary(),
        ],
    )
    lay_out_results(entry, facts)
    apply_patterns(entry, [RemoveEmpty()])  # `lay_out_results` may have added empty copies
    erase_dead_ops(entry)
    lay_out_factors(entry, facts)
    return facts


def _is_concrete(func: FuncOp, facts: Facts) -> bool:
    """Whether the types show which tensors are empty and which dimensions a broadcast stretches."""
    for op in func.block.ops:
        if isinstance(op, BroadcastOp):
            pairs = zip(op.source.shape, (op.type.shape[dim] for dim in op.dims.data))
            if not all(a == 1 or facts.known.same(a, b) for a, b in pairs):
                return False
    return all(facts.holds(at_most(1, size)) for size in extents_of(func) if size.atoms)


class LimitCatParts(RewritePattern):
    """Turns a cat of too many parts into a cat of cats."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CatOp, rewriter: PatternRewriter, /) -> None:
        parts, dim = list(op.parts), op.dim.data
        if len(parts) > MAX_CAT_PARTS:
            starts = range(0, len(parts), MAX_CAT_PARTS)
            cats = [CatOp.get(parts[start : start + MAX_CAT_PARTS], dim) for start in starts]
            whole = CatOp.of([cat.result for cat in cats], [op.type], dim=dim)
            rewriter.replace(op, [*cats, whole])


class DropIdleBoundary(RewritePattern):
    """Drops a boundary on an input or on a call's result, which is in memory already."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: BoundaryOp, rewriter: PatternRewriter, /) -> None:
        if is_in_memory(op.input):
            forward(op, op.input, rewriter)
