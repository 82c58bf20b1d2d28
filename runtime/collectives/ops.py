"""The collectives of the `fusion` dialect, for every dtype. None changes its operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fuser.runtime.collectives.world import RankError, Team

Teams = Callable[[Sequence[int]], Sequence[Team]]
"""Maps axes of the mesh to the teams that, one after the other, reach all ranks along them."""
TEAMS: ContextVar[Teams] = ContextVar("teams")
"""The teams of the running call. They are not in the plan, which serves any mesh of its shape."""

_OPS = {"sum": "SUM", "mean": "SUM", "prod": "PRODUCT", "max": "MAX", "min": "MIN"}
# torch 2.13 renamed these.
_OLD_NAMES = {
    "all_gather_single": "all_gather_into_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
}
_CARRIERS = {
    torch.bool: torch.uint8,
    torch.int16: torch.int32,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e5m2: torch.float32,
}


def all_reduce(*values: Tensor, over: Sequence[int], kind: str) -> list[Tensor]:
    rows = torch.cat([value.reshape(1, -1) for value in values], 1)  # copies even a single value
    for team in _teams(over):
        rows = _reduce(rows, kind, team, scatters=False)
    return _unpack(rows, [value.shape for value in values])


def reduce_scatter(*stacks: Tensor, over: Sequence[int], kind: str) -> list[Tensor]:
    (team,) = _teams(over)
    rows = _reduce(_to_group_order(_pack(stacks), team), kind, team, scatters=True)
    return _unpack(rows, [stack.shape[1:] for stack in stacks])


def all_gather(*values: Tensor, over: Sequence[int]) -> list[Tensor]:
    (team,) = _teams(over)
    rows = _from_group_order(_gather(_pack([value[None] for value in values]), team), team)
    return _unpack(rows, [(len(rows), *value.shape) for value in values])


def all_to_all(*stacks: Tensor, over: Sequence[int]) -> list[Tensor]:
    (team,) = _teams(over)
    sent = _to_group_order(_pack(stacks), team)
    rows = sent.new_empty(sent.shape)
    _call("all_to_all_single", team, _bytes(rows), _bytes(sent))
    return _unpack(_from_group_order(rows, team), [stack.shape for stack in stacks])


COLLECTIVES: dict[str, Callable[..., list[Tensor]]] = {
    each.__name__: each for each in (all_reduce, reduce_scatter, all_gather, all_to_all)
}


def _teams(axes: Sequence[int]) -> Sequence[Team]:
    teams = TEAMS.get(None)
    if teams is None:
        raise RuntimeError("one rank's part of a sharded fusion cannot run alone; run the whole")
    return teams(axes)


def _call(name: str, team: Team, *tensors: Tensor, **options: Any) -> None:
    """The first tensor takes the result, and the last is this rank's share."""
    if team.group is None or not tensors[0].numel():
        tensors[0].copy_(tensors[-1])
        return
    function = getattr(dist, name if hasattr(dist, name) else _OLD_NAMES[name])
    try:
        function(*tensors, group=team.group, **options)
    except RuntimeError as error:
        raise RankError(
            f"{name.removesuffix('_single')} among the ranks {list(team.ranks)} failed, perhaps "
            f"because one has died: {error}"
        ) from error


def _pack(stacks: Sequence[Tensor]) -> Tensor:
    """A dense matrix with one row for each entry of the stacks."""
    rows = [stack.reshape(len(stack), stack.numel() // len(stack)) for stack in stacks]
    return torch.cat(rows, 1) if len(rows) > 1 else rows[0].contiguous()


def _unpack(rows: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    widths = [torch.Size(shape).numel() // len(rows) for shape in shapes]
    return [part.reshape(shape) for part, shape in zip(rows.split_with_sizes(widths, 1), shapes)]


def _bytes(rows: Tensor) -> Tensor:
    return rows.as_strided((rows.numel(),), (1,)).view(torch.uint8)


def _to_group_order(rows: Tensor, team: Team) -> Tensor:
    places = team.places
    return rows if places is None else _pick(rows, map(places.index, range(len(places))))


def _from_group_order(rows: Tensor, team: Team) -> Tensor:
    return rows if team.places is None else _pick(rows, team.places)


def _pick(rows: Tensor, order: Iterable[int]) -> Tensor:
    return torch.stack([rows[place] for place in order])


def _gather(row: Tensor, team: Team) -> Tensor:
    rows = row.new_empty(len(team.ranks), row.shape[1])
    _call("all_gather_single", team, _bytes(rows), _bytes(row))
    return rows


def _reduce(rows: Tensor, kind: str, team: Team, scatters: bool) -> Tensor:
    """Reduces over the team to one row. With `scatters`, `rows` has a row for each rank, and this
    rank gets its own. Without, `rows` is a single row, and may be overwritten."""
    dtype, is_extreme = rows.dtype, kind in ("max", "min")

    def reduce(carried: Tensor, kind: str = kind) -> Tensor:
        return _reduce(carried, kind, team, scatters)

    if dtype in _CARRIERS:
        logical = {"sum": "max", "prod": "min"}.get(kind, kind) if dtype is torch.bool else kind
        return reduce(rows.to(_CARRIERS[dtype]), logical).to(dtype)
    if dtype is torch.uint64:
        flip = -(2**63) if is_extreme else 0  # gives the signed numbers the same order
        return (reduce(rows.view(torch.int64) ^ flip) ^ flip).view(dtype)
    if dtype.is_complex and kind == "prod":
        factors = _gather(rows.reshape(1, -1), team).view(len(team.ranks), *rows.shape)
        own = dist.get_rank(team.group) if scatters and team.group else 0
        return factors[:, own].prod(0, keepdim=True)
    if dtype.is_complex:
        parts = reduce(torch.view_as_real(rows).flatten(1))
        return torch.view_as_complex(parts.view(1, rows.shape[1], 2))
    if dtype.is_floating_point and is_extreme:
        # Neither NCCL nor gloo is sure to keep a NaN, so a mark for each travels along.
        marks = rows.isnan().to(dtype) * (1 if kind == "max" else -1)
        marked = _reduce_natively(torch.cat([rows, marks], 1), kind, team, scatters)
        values, marks = marked.tensor_split(2, 1)
        return values.masked_fill(marks != 0, torch.nan)
    result = _reduce_natively(rows, kind, team, scatters)
    return (result / len(team.ranks)).to(dtype) if kind == "mean" else result


def _reduce_natively(rows: Tensor, kind: str, team: Team, scatters: bool) -> Tensor:
    op = getattr(dist.ReduceOp, _OPS[kind])
    if not scatters:
        _call("all_reduce", team, rows, op=op)
        return rows
    result = rows.new_empty(1, rows.shape[1])
    _call("reduce_scatter_single", team, result, rows, op=op)
    return result
