"""A function's ops, and what a set of them amounts to as a kernel.

Some ops are roots: their results may go to memory, and each belongs to one group. Any other op is
computed again by every group that needs it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple, cast

from xdsl.ir import Operation, OpResult, SSAValue

from fuser.dialects.common.base import exprs_of
from fuser.dialects.common.expr import Expr, Monomial
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.ops import BoundaryOp, CatOp, CopyOp, GraphOp
from fuser.dialects.fusion.program import FuncOp
from fuser.dialects.sched.dataflow import producer
from fuser.dialects.sched.kernel import KernelOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.chains import schedule as chains
from fuser.passes.chains.worth import MAX_SCORES
from fuser.passes.graph.layouts import Layouts
from fuser.passes.graph.written_memory import first_version
from fuser.passes.heuristics.choose import objection, reads_rows_again
from fuser.passes.heuristics.matvec import repeats_prologue
from fuser.passes.heuristics.problem import Problem
from fuser.passes.kernels.build import build_kernel
from fuser.passes.kernels.chains import needs_chain_body
from fuser.passes.kernels.segment import Segment, Unfusable
from fuser.passes.kernels.ties import Hazards
from fuser.passes.products.choose import ranked
from fuser.passes.products.merge import merge_products
from fuser.passes.products.problem import ProductProblem, Unsuited
from fuser.passes.segmentation.old_values import OldValues
from fuser.passes.segmentation.structure import Structures

# Bounds the time that the CUDA compiler takes for a kernel, and that a trial merge takes here.
MAX_OPS = 384
MAX_TENSORS = 64
# A kernel has 4 KiB of parameters, of 8 bytes each. A schedule may double those that are counted.
MAX_PARAMETERS = 4096 // 8 // 2


class Verdict(NamedTuple):
    objection: str | None = None
    """Why the ops cannot make one good kernel, if they cannot."""
    reads_rows_again: bool = False


def is_call(op: Operation) -> bool:
    """Whether `op` keeps its place among the others of its kind. The terminator is one too."""
    return isinstance(op, OpaqueOp) or not op.results


def is_fence(op: Operation) -> bool:
    return op.fence is not None if isinstance(op, OpaqueOp) else not op.results


class RootedGraph:
    def __init__(
        self, func: FuncOp, layouts: Layouts, facts: Facts, survives_trials: bool = False
    ) -> None:
        self.facts, self.layouts, self._survives_trials = facts, layouts, survives_trials
        self.ops = list(func.block.ops)
        self.position = {op: position for position, op in enumerate(self.ops)}
        self.roots: set[Operation] = set()
        self._readers: dict[SSAValue, set[Operation]] = {}
        self.structures = Structures()
        self._verdicts: dict[Hashable, Verdict] = {}
        self._bytes: dict[SSAValue, int] = {}
        self.old_values = OldValues(self.ops, self.bytes_of)
        updates = (op for op in self.ops if isinstance(op, UpdateOp))
        self._updated = {first_version(update): update.target for update in updates}

    def bytes_of(self, value: SSAValue) -> int:
        if (size := self._bytes.get(value)) is None:
            size = self._bytes[value] = self.facts.estimate(tensor(value).stored_bytes)
        return size

    def is_inlined(self, value: SSAValue) -> bool:
        return isinstance(value.owner, GraphOp) and value.owner not in self.roots

    def body(self, roots: Iterable[Operation]) -> list[Operation]:
        """`roots` and the ops that they compute for themselves, in order."""
        found = set(roots)
        pending = list(found)
        while pending:
            for operand in pending.pop().operands:
                if self.is_inlined(operand) and operand.owner not in found:
                    found.add(cast(Operation, operand.owner))
                    pending.append(cast(Operation, operand.owner))
        return sorted(found, key=self.position.__getitem__)

    def inputs(self, body: list[Operation]) -> list[SSAValue]:
        inside = set(body)
        operands = (operand for op in body for operand in op.operands)
        return list(dict.fromkeys(value for value in operands if value.owner not in inside))

    def note_readers(self) -> None:
        """Notes which of the present roots, and which host ops, read each value."""
        self._readers.clear()
        for op in self.ops:
            if op in self.roots or not isinstance(op, GraphOp):
                for value in self.inputs(self.body([op])):
                    self._readers.setdefault(value, set()).add(op)

    def readers(self, value: SSAValue) -> set[Operation]:
        return self._readers.get(value, set())

    def segment(self, roots: Iterable[Operation]) -> Segment:
        members = set(roots)
        body = self.body(members)
        outputs: list[OpResult] = [
            result
            for op in body
            if op in members
            for result in op.results
            if result.uses and (len(members) == 1 or not self.readers(result) <= members)
        ]
        storage = self.layouts.storage
        return Segment(
            cast(list[GraphOp], body),
            {value: storage(value) for value in self.inputs(body)},
            [(value, storage(value)) for value in outputs],
        )

    def objection(self, roots: Iterable[Operation]) -> str | None:
        return self.verdict(roots).objection

    def verdict(self, roots: Iterable[Operation]) -> Verdict:
        """Equal segments are tried once. A trial leaves no guard, as a kernel is right for any
        sizes, and its schedule asks again what made it a good one."""
        if len(roots := list(roots)) > 1 and self.old_values.forbid(roots):
            return Verdict("it would need a tensor both before and after a write to it")
        segment = self.segment(roots)
        overwritten = self._overwritten(segment, is_merged=len(roots) > 1)
        structure = self.structures.of(segment)
        key = structure.key, *((n, structure.inputs.index(old)) for n, old in overwritten.items())
        if key not in self._verdicts:
            with self.facts.trial():
                self._verdicts[key] = self._judge(segment, overwritten)
        return self._verdicts[key]

    def _overwritten(self, segment: Segment, is_merged: bool) -> dict[int, SSAValue]:
        """By the position of an output, the input whose memory it is meant to take. If one root
        alone cannot update its input in place, no cut is cheaper than the copy."""
        found: dict[int, SSAValue] = {}
        for position, (value, _) in enumerate(segment.outputs):
            if scatter := segment.scatter_of(value):
                found[position] = scatter.destination
            elif is_merged and value in self._updated:
                found[position] = self._updated[value]
        return {position: old for position, old in found.items() if old in segment.inputs}

    def _judge(self, segment: Segment, overwritten: Mapping[int, SSAValue]) -> Verdict:
        try:
            outcome = self._problem_of(segment, overwritten)
            if isinstance(outcome, str):
                return Verdict(objection=outcome)
            return Verdict(reads_rows_again=outcome is not None and reads_rows_again(outcome))
        except Exception as error:
            if not self._survives_trials:
                raise
            return Verdict(objection=f"the trial failed: {error!r}")

    def trial(self, roots: Iterable[Operation]) -> Problem | str:
        """The kernel that `roots` would make, or else the objection to it."""
        return self._problem_of(self.segment(roots), {}) or "it runs on tensor cores"

    def _problem_of(
        self, segment: Segment, overwritten: Mapping[int, SSAValue]
    ) -> Problem | str | None:
        """None for a good kernel on tensor cores, which the heuristics do not see."""
        if len(segment.ops) > MAX_OPS or len(segment.inputs) + len(segment.outputs) > MAX_TENSORS:
            return "the kernel would be too large"
        cats = [op for op in segment.ops if isinstance(op, CatOp)]
        if len(cats) > 1 and any(
            len(op.type.shape[op.dim.data].terms) > MAX_TENSORS for op in cats
        ):
            return "the offsets of the inner cat's parts would be too long"
        boundaries = {op for op in segment.ops if isinstance(op, BoundaryOp)}
        if any(operand.owner in boundaries for op in segment.ops for operand in op.operands):
            return "a boundary was asked for"
        layouts = {position: segment.inputs[old] for position, old in overwritten.items()}
        outputs = [(v, layouts.get(n, stored)) for n, (v, stored) in enumerate(segment.outputs)]
        try:
            kernel = build_kernel("trial", replace(segment, outputs=outputs), self.facts)
        except Unfusable as reason:
            return str(reason)
        hazards, inputs = Hazards(kernel, segment, self.facts), list(segment.inputs)
        for position, old in overwritten.items():
            if hazard := hazards.of(position, inputs.index(old)):
                return f"a tensor could not be written in place, since {hazard}"
        if _parameter_count(kernel, self.facts) > MAX_PARAMETERS:
            return "the kernel would have too many parameters"
        if needs_chain_body(segment):
            against = chains.objection if chains.is_nested(kernel) else _against_stored_scores
            return against(kernel, self.facts)
        problem = Problem(kernel, self.facts)
        copies = {op for op in segment.ops if isinstance(op, CopyOp)}
        reads_a_copy = any(operand.owner in copies for op in segment.ops for operand in op.operands)
        if reads_a_copy and repeats_prologue(problem):
            return "one factor of a product would be computed again too often"
        return objection(problem) or problem


def _against_stored_scores(kernel: KernelOp, facts: Facts) -> str | None:
    """They are ordinary products, and all else is their epilogue."""
    flow = kernel.dataflow()
    if flow.reduced:
        return "it would sum its scores in a workspace as large as they are"
    if len(flow.contractions) > MAX_SCORES:
        return "it needs too many registers"
    factors = (producer(each) for op in flow.contractions for each in op.factors)
    if not all(map(flow.is_plain_load, factors)):
        return "a factor is computed, and not loaded"
    merge_products(kernel)
    try:
        ranked(ProductProblem(kernel, facts))
    except Unsuited as reason:
        return str(reason)
    return None


def _parameter_count(kernel: KernelOp, facts: Facts) -> int:
    """The tensors, and the factors in the indices that the host works out."""
    exprs = {expr for op in kernel.block.ops for expr in exprs_of(op)}
    divisions = {atom for expr in exprs for atom in expr.nested_atoms() if atom.args}
    symbols, sizes = facts.hints.keys(), set[Expr]()
    for expr in exprs.union(*(atom.args for atom in divisions)):
        factors: dict[Monomial, dict[Monomial, int]] = {}
        for monomial, coefficient in expr.terms.items():
            varying = tuple(atom for atom in monomial if not atom.names <= symbols)
            fixed = tuple(atom for atom in monomial if atom not in varying)
            factors.setdefault(varying, {})[fixed] = coefficient
        sizes.update(Expr(terms) for terms in factors.values() if any(terms))
    return len(kernel.block.args) + len(sizes) + 2 * len({atom.args[1] for atom in divisions})
