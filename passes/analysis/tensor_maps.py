"""Sees a load or a store as a strided tensor, which is what a tile can be cut from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from fuser.dialects.common.expr import ZERO, Atom, Expr, as_expr, at_most, less, symbol
from fuser.dialects.common.tensor import ALIGNMENT, tensor
from fuser.dialects.ptx import FAR, MAX_MAP_RANK, ROW_BYTES
from fuser.dialects.sched.body import ContractOp, LoadOp, StoreOp
from fuser.dialects.sched.groups import GroupOp, group_of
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
    coordinates: tuple[Expr, ...]
    """Those of a point. Each is the axis itself, unless that is a window or wraps around."""


def strided_view(
    op: LoadOp | StoreOp,
    tile: Sequence[str],
    extents: Mapping[str, Expr],
    facts: Facts,
    for_tma: bool = True,
    may_wrap: bool = False,
) -> StridedView:
    """`tile` names the two axes that a tile spans, and `extents` has all that `op` may name.
    Elements must be neighbours along the first, unless they have the 16 bits that tensor cores
    can transpose. A load of one panel at a time `may_wrap` around along the first."""
    if group := group_of(op.parent):
        extents = {**extents, group.named.data: group.count.data}
    address, sizes, first = op.at.data, dict(extents), symbol(tile[0])
    coordinate = first
    if window := _window(op, tile[0], extents, facts):
        start, sizes[tile[0]] = window
        address, coordinate = address.substitute({tile[0]: first - start}), first + start
    elif may_wrap and (wrapped := _wrapped(op, tile[0])):
        address, coordinate = address.replace(wrapped, first), wrapped.expr
        sizes[tile[0]] = wrapped.args[1]
    is_by_group = group and isinstance(op, LoadOp) and _is_masked_by(op, group)
    if (op.conditions and not (window or is_by_group)) or not address.names <= {
        *extents,
        *facts.symbols,
    }:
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
    offset = address.substitute(dict.fromkeys(extents, ZERO))
    pitches = tuple(strides[axis] for axis in axes[1:])
    vector = ALIGNMENT // tensor(op.buffer).dtype.itemsize
    while not all(facts.divides(vector, each) for each in (offset, *pitches)):
        if for_tma:
            raise NotStrided(f"its rows do not start on {ALIGNMENT}-byte boundaries")
        vector //= 2
    coordinates = tuple(coordinate if axis == tile[0] else symbol(axis) for axis in axes)
    view = StridedView(axes, tuple(sizes[a] for a in axes), pitches, offset, vector, coordinates)
    if group and group.axis == inner:
        raise NotStrided("a group may start anywhere in its rows")
    limits = *(at_most(1, s) for s in view.strides), *(at_most(s, _MAX_SIZE) for s in view.sizes)
    if not all(map(facts.holds, limits)):
        raise NotStrided("a stride is not positive, or a size is too large")
    if group and group.axis in axes and (is_by_group or isinstance(op, StoreOp)):
        view = _clipped(view, group.axis, group.end, facts)
    if len(view.axes) > MAX_MAP_RANK:
        raise NotStrided(f"it has more than {MAX_MAP_RANK} dimensions")
    return view


def stored_view(
    op: StoreOp, tile: Sequence[str], extents: Mapping[str, Expr], facts: Facts, has_tma: bool
) -> tuple[StridedView, bool]:
    """Also says whether TMA can store it. Otherwise threads do, in whole vectors along the rows."""
    if has_tma:
        with suppress(NotStrided):
            return strided_view(op, tile, extents, facts), True
    view = strided_view(op, tile, extents, facts, for_tma=False)
    if group_of(op.parent) or view.axes[0] != tile[0]:
        raise NotStrided("it is grouped or transposed, which only TMA can store")
    while not facts.divides(view.vector, view.sizes[0]):
        view = replace(view, vector=view.vector // 2)
    return view, False


def _is_masked_by(op: LoadOp, group: GroupOp) -> bool:
    return op.conditions == (group.exists,) or group.selected_by(op) is not None


def _clipped(view: StridedView, axis: str, end: Expr, facts: Facts) -> StridedView:
    """TMA checks only constant bounds. So the coordinate along `axis` is shifted until `end` falls
    on such a bound, and two more dimensions shift the address back.

    A lower start of the map would save one of them, but the load of an empty group, whose box is
    wholly out of bounds, faults if no memory is there.
    """
    dim = view.axes.index(axis)
    sizes, stride, coordinates = list(view.sizes), view.strides[dim - 1], list(view.coordinates)
    if not facts.holds(less(length := sizes[dim], FAR)):
        raise NotStrided("its groups are too long")
    sizes[dim], coordinates[dim] = as_expr(FAR), coordinates[dim] + FAR - end
    return replace(
        view,
        axes=(*view.axes, str(end), f"{end}.back"),
        sizes=(*sizes, length + 1, as_expr(FAR + 1)),
        strides=(*view.strides, stride, -stride),
        coordinates=(*coordinates, end, as_expr(FAR)),
    )


def _wrapped(op: LoadOp | StoreOp, axis: str) -> Atom | None:
    """`axis mod n`, if a load names the axis only so, and each row of a tile fits within `n`."""
    named = [atom for atom in op.at.data.atoms if axis in atom.names]
    if not isinstance(op, LoadOp) or len(named) != 1 or named[0].kind != "mod":
        return None
    inner, period = named[0].args
    is_whole = (
        period.constant and period.constant * tensor(op.buffer).dtype.itemsize % ROW_BYTES == 0
    )
    return named[0] if inner.name == axis and is_whole else None


def _is_factor(op: LoadOp | StoreOp, axis: str) -> bool:
    users = (use.operation for result in op.results for use in result.uses)
    return any(isinstance(user, ContractOp) and user.axis == axis for user in users)


def _window(
    op: LoadOp | StoreOp, axis: str, extents: Mapping[str, Expr], facts: Facts
) -> tuple[Expr, Expr] | None:
    """`start` and `size`, if `op` is a factor with the mask `start + axis < size`. Tiles are then
    cut from the longer tensor, past whose end they hold zeros. None may reach past the axis."""
    if not _is_factor(op, axis) or len(op.conditions) != 1 or op.conditions[0].is_equality:
        return None
    room = op.conditions[0].expr + symbol(axis) + 1
    size = room.substitute(dict.fromkeys(extents, ZERO))
    step = ROW_BYTES // tensor(op.buffer).dtype.itemsize
    is_window = axis not in room.names and room.names <= {*extents, *facts.symbols}
    is_whole = is_window and all(facts.divides(step, x) for x in (extents[axis], size - room))
    return (size - room, size) if is_whole else None
