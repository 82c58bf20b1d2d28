"""Resolves a schedule that uses TMA or tensor cores. It names a block's tile, and what TMA moves.

Those instructions fix which thread holds which element, so the loops within the tile follow.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.ir import Operation, SSAValue

from fuser.dialects.sched.placement import PlaceOp, Scope
from fuser.dialects.sched.schedule import Memory, SpaceOp
from fuser.dialects.sched.tensor_cores import TilesOp
from fuser.frontend.graph.handles import value_of
from fuser.frontend.scheduling.dim_maps import DimMaps
from fuser.frontend.scheduling.domains import Axis, Domain
from fuser.frontend.scheduling.terms import Dim, SplitPart, Term, dims_of
from fuser.frontend.scheduling.types import ParallelType

_TILE_TYPES = ParallelType.mma, ParallelType.tma
_GRID_TYPES = ParallelType.grid_x, ParallelType.grid_y, ParallelType.grid_z


def is_tiled(domains: Sequence[Domain]) -> bool:
    axes = (axis for domain in domains for axis in domain.loop)
    has_tile = any(axis.parallel_type in _TILE_TYPES for axis in axes)
    return has_tile or any(domain.by_tma or domain.stages for domain in domains)


def tile_schedule(
    domains: Sequence[Domain],
    maps: DimMaps,
    memories: Mapping[SSAValue, Memory],
    values: Mapping[SSAValue, SSAValue],
) -> list[Operation]:
    """`values` gives the module's value for each of the graph's."""
    sides: dict[Dim, int] = {}
    paired: set[Dim] = set()
    for axis in (axis for domain in domains for axis in domain.loop if axis.is_bound):
        term = maps.term(axis.meaning)
        if axis.parallel_type in _TILE_TYPES:
            dim, length = _side(axis, term)
            if sides.setdefault(dim, length) != length:
                raise _refusal(f"{axis.domain} has another tile than an earlier tensor")
        elif axis.parallel_type not in _GRID_TYPES:
            raise _refusal(f"the threads follow from it, so {axis.domain} cannot bind {axis}")
        elif axis.parallel_type is ParallelType.grid_z and (pair := _paired(term)):
            paired.add(pair)
    if len(sides) != 2:
        raise _refusal(f"it has two axes that are bound to mma or tma, and not {len(sides)}")
    depths = {domain.stages for domain in domains if domain.stages}
    if len(depths) > 1:
        raise _refusal("its loads share one ring, so they need one number of stages")

    names = {dim: f"axis{dim.index}" for dim in dims_of(maps.start)}
    moved = dict.fromkeys(value_of(domain.tensor) for domain in domains if domain.by_tma)
    tiles = TilesOp.get(
        [values[value] for value in moved],
        sides={name: sides[dim] for dim, name in names.items() if dim in sides},
        cluster=[name for dim, name in names.items() if dim in paired],
        depth=next(iter(depths), None),
    )
    kept = ((values[value], memory) for value, memory in memories.items() if value not in moved)
    keeps = (PlaceOp.get(value, memory, scope=Scope.ROW) for value, memory in kept)
    return [SpaceOp.of([values[maps.start]], over=[*names.values()]), tiles, *keeps]


def _inner_part(term: Term | None) -> tuple[Term, int] | None:
    """What was split and the factor, if `term` is the inner part of a split by a constant."""
    if isinstance(term, SplitPart) and term.is_inner and term.cut.is_inner_factor:
        return (term.cut.source, factor) if (factor := term.cut.factor.constant) else None
    return None


def _side(axis: Axis, term: Term | None) -> tuple[Dim, int]:
    match _inner_part(term):
        case Dim() as dim, length:
            return dim, length
    raise _refusal(
        f"axis {axis} of {axis.domain} must be a dimension of the result, split by a constant"
    )


def _paired(term: Term | None) -> Dim | None:
    """The dimension along which `term` takes two neighbouring tiles."""
    match _inner_part(term):
        case SplitPart(cut, False), 2 if isinstance(cut.source, Dim):
            return cut.source
    return None


def _refusal(reason: str) -> NotImplementedError:
    return NotImplementedError(f"a schedule with TMA or MMA describes one tile: {reason}")
