"""Sees a load or a store as a strided tensor, which is what a tile can be cut from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fuser.dialects.common.expr import ZERO, Expr, at_most, symbol
from fuser.dialects.common.tensor import ALIGNMENT, tensor
from fuser.dialects.ptx import MAX_MAP_RANK, ROW_BYTES
from fuser.dialects.sched.body import ContractOp, LoadOp, StoreOp
from fuser.passes.analysis.facts import Facts

# Coordinates are signed 32-bit numbers, and the last tile reaches past the end.
_MAX_SIZE = 2**31 - 2**20


class NotStrided(Exception):
    """Says why an access cannot move as tiles."""


@dataclass(frozen=True)
class StridedView:
    axes: tuple[str, ...]
    """From the one along which elements are neighbours. The first two span a tile."""
    sizes: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    """Of all axes but the first."""
    offset: Expr
    vector: int
    """Each row starts at a multiple of this many elements, which take at most 16 bytes."""
    starts: Mapping[str, Expr]
    """The coordinate at which an axis starts, where that is not 0."""


def strided_view(
    op: LoadOp | StoreOp,
    tile: Sequence[str],
    extents: Mapping[str, Expr],
    facts: Facts,
    for_tma: bool = True,
) -> StridedView:
    """`tile` names the two axes that a tile spans, and `extents` has all that `op` may name.
    Elements must be neighbours along the first, unless they have the 16 bits that tensor cores
    can transpose."""
    address, sizes, starts = op.at.data, dict(extents), {}
    if window := _window(op, tile[0], extents, facts):
        starts[tile[0]], sizes[tile[0]] = window
        address = address.substitute({tile[0]: symbol(tile[0]) - starts[tile[0]]})
    if (op.conditions and not window) or not address.names <= {*extents, *facts.symbols}:
        raise NotStrided("it is masked, or its address depends on data")
    slopes = {axis: address.slope(axis) for axis in extents if axis in address.names}
    strides = {a: s for a, s in slopes.items() if s is not None and s.names.isdisjoint(extents)}
    if strides.keys() != slopes.keys() or not strides.keys() >= set(tile):
        raise NotStrided("its address is no sum of strides")
    inner = next((axis for axis in tile if facts.known.same(strides[axis], ZERO + 1)), None)
    if inner is None:
        raise NotStrided("its elements are not neighbours along either side")
    if inner != tile[0] and tensor(op.buffer).dtype.itemsize != 2:
        raise NotStrided("only 16-bit elements can be transposed")
    axes = tuple(dict.fromkeys((inner, *tile, *reversed(strides))))
    if len(axes) > MAX_MAP_RANK:
        raise NotStrided(f"it has more than {MAX_MAP_RANK} dimensions")
    offset = address.substitute(dict.fromkeys(extents, ZERO))
    pitches = tuple(strides[axis] for axis in axes[1:])
    vector = ALIGNMENT // tensor(op.buffer).dtype.itemsize
    while not all(facts.divides(vector, each) for each in (offset, *pitches)):
        if for_tma:
            raise NotStrided(f"its rows do not start on {ALIGNMENT}-byte boundaries")
        vector //= 2
    view = StridedView(axes, tuple(sizes[axis] for axis in axes), pitches, offset, vector, starts)
    limits = *(at_most(1, s) for s in view.strides), *(at_most(s, _MAX_SIZE) for s in view.sizes)
    if not all(map(facts.holds, limits)):
        raise NotStrided("a stride is not positive, or a size is too large")
    return view


def _window(
    op: LoadOp | StoreOp, axis: str, extents: Mapping[str, Expr], facts: Facts
) -> tuple[Expr, Expr] | None:
    """`start` and `size`, if `op` is a factor with the mask `start + axis < size`. Tiles are then
    cut from the longer tensor, past whose end they hold zeros. None may reach past the axis."""
    users = [use.operation for result in op.results for use in result.uses]
    is_factor = any(isinstance(user, ContractOp) and user.axis == axis for user in users)
    if not is_factor or len(op.conditions) != 1 or op.conditions[0].is_equality:
        return None
    room = op.conditions[0].expr + symbol(axis) + 1
    size = room.substitute(dict.fromkeys(extents, ZERO))
    step = ROW_BYTES // tensor(op.buffer).dtype.itemsize
    is_window = axis not in room.names and room.names <= {*extents, *facts.symbols}
    is_whole = is_window and all(facts.divides(step, x) for x in (extents[axis], size - room))
    return (size - room, size) if is_whole else None
