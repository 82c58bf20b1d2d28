"""How the dimensions of one tensor correspond to those of the others in its graph.

The correspondence spreads from op to op, along the ways that keep the most dimensions. A broadcast
dimension corresponds to the one that it is stretched to.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.expr import product
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import (
    BroadcastOp,
    GatherOp,
    GraphOp,
    PermuteOp,
    ReductionOp,
    ReshapeOp,
)
from fuser.frontend.scheduling.terms import (
    Dim,
    Term,
    dims_in,
    dims_of,
    merged,
    split,
    substitute,
    subterms,
)
from fuser.passes.analysis.index_maps import reshape_groups

Terms = tuple[Term | None, ...]

# Each reshape after a permute can double a term. No kernel could index by a larger one.
_MAX_TERM_SIZE = 200


@dataclass(frozen=True)
class DimMap:
    """Relates the dimensions of a tensor to those of the tensor that the search started from."""

    dims: Terms
    """Its dimensions, in terms of those of the start."""
    start: Terms
    """The dimensions of the start, in terms of its own."""


class DimMaps(dict[SSAValue, DimMap]):
    """Has a map for each tensor that is connected to `start`, restricted to its `dims` if given."""

    def __init__(
        self, start: SSAValue, known: Simplifier, dims: Sequence[Dim] | None = None
    ) -> None:
        self.start, self._known = start, known
        self.dims = dims_of(start) if dims is None else dims
        own = tuple(dim if dim in self.dims else None for dim in dims_of(start))
        self._spread(start, DimMap(own, own))

    def term(self, term: Term | None) -> Term | None:
        """A term over the dimensions of any tensors, as one over those of the start."""
        return substitute(term, lambda d: self[d.value].dims[d.index] if d.value in self else None)

    def seen_from(self, value: SSAValue, term: Term | None) -> Term | None:
        """A term over the dimensions of the start, as one over those of `value`."""
        return substitute(term, lambda dim: self[value].start[dim.index] if value in self else None)

    def open_dims(self, value: SSAValue) -> list[Dim]:
        """The dimensions along which `value` varies, and which match none of the start."""
        return [dim for dim in dims_of(value) if not dim.is_uniform and self.term(dim) is None]

    def guess(self, value: SSAValue) -> None:
        """Pairs the open dimensions with unused ones of the start, as the kernel's body does."""
        dims = list(map(self.term, dims_of(value)))
        unused = [dim for dim in self.dims if dim not in dims_in(*dims)]
        for dim in reversed(self.open_dims(value)):
            if fits := [each for each in unused if not (each.extent - dim.extent).constant]:
                dims[dim.index] = fits[-1]
                unused.remove(fits[-1])
        self[value] = replace(self.get(value, DimMap((), ())), dims=tuple(dims))

    def _spread(self, value: SSAValue, dim_map: DimMap) -> None:
        order = count()
        queue = [(0, next(order), value, dim_map)]
        while queue:
            *_, value, dim_map = heapq.heappop(queue)
            if value in self:
                continue
            self[value] = dim_map
            for other, there, back in self._neighbours(value):
                if other not in self:
                    found = DimMap(_compose(there, dim_map.dims), _compose(dim_map.start, back))
                    heapq.heappush(queue, (-len(dims_in(*found.dims)), next(order), other, found))

    def _neighbours(self, value: SSAValue) -> Iterator[tuple[SSAValue, Terms, Terms]]:
        """Each tensor one op away, its dimensions in terms of `value`'s, and the reverse."""
        if isinstance(op := value.owner, GraphOp):
            for operand in op.operands:
                if tensor(operand).rank:
                    yield operand, *self._across(op, operand, value)
        for user in (use.operation for use in value.uses):
            if isinstance(user, GraphOp) and tensor(value).rank:
                for result in user.results:
                    forward, backward = self._across(user, value, result)
                    yield result, backward, forward

    def _across(self, op: Operation, operand: SSAValue, result: SSAValue) -> tuple[Terms, Terms]:
        """The operand's dimensions in terms of the result's, and the result's in the operand's."""
        before, after = dims_of(operand), dims_of(result)
        sources: dict[Dim, Term | None] = {}
        for old, new in groups_of(op, operand, result, self._known):
            sources |= _regroup([before[d] for d in old], [after[d] for d in new])
            sources |= _regroup([after[d] for d in new], [before[d] for d in old])
        return tuple(map(sources.get, before)), tuple(map(sources.get, after))


def groups_of(
    op: Operation, operand: SSAValue, result: SSAValue, known: Simplifier
) -> list[tuple[list[int], list[int]]]:
    """Runs of the operand's dimensions, each with the run of the result's that it becomes."""
    own = range(tensor(operand).rank)
    match op:
        case ReshapeOp():
            return reshape_groups(op.source.shape, op.type.shape, known)
        case BroadcastOp():
            return [([old], [new]) for old, new in enumerate(op.dims.data)]
        case PermuteOp():
            return [([old], [new]) for new, old in enumerate(op.dims.data)]
        case ReductionOp():
            return [([old], [new]) for new, old in enumerate(op.kept_dims)]
        case GatherOp() if operand is op.input:
            return [([dim], [dim]) for dim in own if dim != op.dim.data]
    return [([dim], [dim]) for dim in own]


def _regroup(sources: Sequence[Dim], targets: Sequence[Dim]) -> dict[Dim, Term | None]:
    terms: dict[Dim, Term | None] = {}
    rest = merged(sources)
    for at, target in enumerate(targets[:-1], 1):
        terms[target], rest = split(rest, product(dim.extent for dim in targets[at:]))
    return terms | dict.fromkeys(targets[-1:], rest)


def _compose(outer: Terms, inner: Terms) -> Terms:
    terms = (substitute(term, lambda dim: inner[dim.index]) for term in outer)
    return tuple(term if len(list(subterms(term))) <= _MAX_TERM_SIZE else None for term in terms)


def upstream(values: Iterable[SSAValue]) -> set[SSAValue]:
    """`values`, and all that they are computed from."""
    found = set(pending := list(values))
    while pending:
        if isinstance(op := pending.pop().owner, Operation):
            pending += (new := set(op.operands) - found)
            found |= new
    return found
