"""Carries the transforms and the parallel types of one tensor over to others."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from functools import reduce

from fuser.frontend.scheduling.dim_maps import DimMaps
from fuser.frontend.scheduling.domains import Axis, Domain, merge_axes, split_axis
from fuser.frontend.scheduling.terms import Dim, Nest, Term, TermSplit, dims_in, merged
from fuser.frontend.scheduling.types import ParallelType


def transform_like(reference: Domain, targets: Iterable[Domain], count: int) -> None:
    """Gives each target the first `count` loops of the reference, as far as it has their axes."""
    maps = _maps(reference)
    for target in targets:
        if target is not reference:
            seen = [(maps.seen_from(target.value, a.term), a) for a in reference.loop[:count]]
            _replay({term: axis for term, axis in seen if term is not None}, target)


def parallelize_like(
    reference: Domain,
    targets: Iterable[Domain],
    count: int,
    types: Container[ParallelType],
) -> None:
    maps = _maps(reference)
    given = {maps.term(axis.meaning): axis.parallel_type for axis in reference.loop[:count]}
    given.pop(None, None)
    for target in targets:
        for axis in target.loop:
            if (parallel_type := given.get(maps.term(axis.meaning))) and parallel_type in types:
                axis.parallel_type = parallel_type


def _maps(reference: Domain) -> DimMaps:
    return DimMaps(reference.value, reference.graph.known)


def _replay(wanted: dict[Term, Axis], target: Domain) -> None:
    """`wanted` has the reference's loops, by their terms in the target."""
    kept = _untouched(target.loop, dims_in(*wanted))
    kept_dims = dims_in(*(axis.term for axis in kept))
    axes = {a.term: a for a in target.logical if a.term and not dims_in(a.term) & kept_dims}
    nest = Nest(axes)
    for term in wanted:
        nest.add(term)
    for step in nest.steps:
        if isinstance(step, TermSplit):
            parts = split_axis(axes[step.source], step.factor, step.is_inner_factor)
            axes.update(zip(step.parts, parts))
        elif whole := merged(step):
            axes[whole] = reduce(merge_axes, (axes[source] for source in step))

    types = {axis.term: axis.parallel_type for axis in target.loop}
    leading = [term for term in wanted if term in nest.loops]
    rest = [term for term in nest.loops if term not in leading]
    for term in (*leading, *rest):
        axes[term].parallel_type = types.get(term, ParallelType.serial)
        if term in wanted:
            axes[term].meaning = wanted[term].meaning
        elif isinstance(term, Dim):
            axes[term].meaning = term
    loop = [*(axes[term] for term in (*leading, *rest)), *kept]
    if [axis.term for axis in loop] != [axis.term for axis in target.loop]:
        target.is_reordered, target.inlined = False, None
    target.loop = loop


def _untouched(loop: Sequence[Axis], dims: set[Dim]) -> list[Axis]:
    """The axes that are tied to none of `dims`, either directly or through merges."""
    rest = [axis for axis in loop if not dims_in(axis.term) & dims]
    tied = dims.union(*(dims_in(axis.term) for axis in loop if axis not in rest))
    return rest if tied == dims else _untouched(rest, tied)
