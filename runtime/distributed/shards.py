"""From a whole tensor to one rank's shard and back, in torch ops. Blocks are constants here."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.dialects.common.sharding import Partial, Sharding, Split, splits_of
from fuser.runtime.collectives.ops import all_gather, all_reduce
from fuser.runtime.collectives.world import Grid
from fuser.runtime.common.signature import InputError


def shard_of(whole: torch.Tensor, sharding: Sharding, grid: Grid, rank: int) -> torch.Tensor:
    """A view if it can be one. A rank outside the mesh gets the shard of the first."""
    coordinates = grid.coordinates(rank) or (0,) * len(grid.shape)
    for axis, split in reversed(_outermost_first(sharding)):
        dim, blocks, ranks = split.dim, split.blocks.evaluate({}), grid.shape[axis]
        length, rest = divmod(whole.shape[dim], blocks * ranks)
        if rest:
            raise InputError(
                f"dimension {dim} does not split evenly into {blocks * ranks} parts, since its "
                f"size is {whole.shape[dim]}; pad or replicate it"
            )
        parts = torch.unflatten(whole, dim, (blocks, ranks, length))
        whole = parts.select(dim + 1, coordinates[axis]).flatten(dim, dim + 1)
    return whole


def whole_of(shard: torch.Tensor, sharding: Sharding) -> torch.Tensor:
    """Calls collectives, so it needs the teams of a mesh."""
    for axis, each in enumerate(sharding):
        if isinstance(each, Partial):
            (shard,) = all_reduce(shard, over=[axis], kind=each.kind)
    for axis, split in _outermost_first(sharding):
        dim, blocks = split.dim, split.blocks.evaluate({})
        (stack,) = all_gather(
            torch.unflatten(shard, dim, (blocks, shard.shape[dim] // blocks)), over=[axis]
        )
        shard = stack.movedim(0, dim + 1).flatten(dim, dim + 2)
    return shard


def _outermost_first(sharding: Sharding) -> Sequence[tuple[int, Split]]:
    return sorted(splits_of(sharding), key=lambda pair: pair[1].blocks.evaluate({}))
