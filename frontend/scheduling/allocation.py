"""`set_allocation_domain`: the order of a tensor's dimensions in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.frontend.graph.handles import type_of
from fuser.frontend.graph.unsupported import refusal
from fuser.frontend.scheduling.domains import Axis, Domain
from fuser.frontend.scheduling.terms import Dim, Term, merged, parts_of
from fuser.runtime.common.facade import state_of


def set_memory_order(domain: Domain, axes: Sequence[Axis]) -> None:
    """Lays an output out. An input has its layout already, and other tensors have none."""
    handle, order = domain.tensor, _dimensions(domain, axes)
    graph, type_ = domain.graph, type_of(handle)
    varying = [dim for dim in order if type_.stored_shape[dim] != 1]
    if handle in graph.inputs:
        # A stride is a multiple of those inside it, unless it was declared arbitrary.
        for at, outer in enumerate(varying):
            for inner in varying[at + 1 :]:
                quotient, rest = type_.layout[inner].split(type_.layout[outer])
                if rest == 0 and quotient != 1:
                    remedy = "declare it with define_tensor's stride_order"
                    raise refusal(f"another memory order for the input {domain.name}", remedy)
        return
    state_of(handle).stride_order = tuple(
        type_.rank - 1 - order.index(dim) for dim in range(type_.rank)
    )
    strides = type_.logical().dense_strides(order) or None
    graph.outputs[:] = [
        (output, replace(declared, strides=strides) if output is handle else declared)
        for output, declared in graph.outputs
    ]


def _dimensions(domain: Domain, axes: Sequence[Axis]) -> list[int]:
    """The tensor's dimensions in the order of `axes`, from the outermost."""
    terms = [axis.term for axis in axes if not axis.is_reduction]
    for axis in (axis for axis in axes if axis.parallel_type.is_mesh and not axis.is_reduction):
        _move_to_its_sibling(terms, axis.term)
    whole = merged(terms)
    parts = parts_of(whole) if whole else ()
    own = [axis.term for axis in domain.logical if not axis.is_reduction]
    if not all(isinstance(part, Dim) for part in parts) or domain.is_factored:
        remedy = "strides can only put whole dimensions in some order"
        raise refusal(f"the allocation domain {list(axes)}", remedy)
    if len(parts) != len(own) or set(parts) != set(own):
        raise RuntimeError(f"set_allocation_domain: {list(axes)} must cover {domain} exactly once")
    return [own.index(part) for part in parts]


def _move_to_its_sibling(terms: list[Term | None], outer: Term | None) -> None:
    """An axis that runs over devices takes no room, wherever it stands."""
    for inner in terms:
        if isinstance(merged([outer, inner]), Dim):
            terms.remove(outer)
            terms.insert(terms.index(inner), outer)
            return
