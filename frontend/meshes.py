"""A mesh of devices, and how the outputs of a call lie on it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from fuser.dialects.common import sharding as placements
from fuser.frontend.graph.handles import wrap_dim
from fuser.frontend.scheduling.meshes import grid_of, mesh_axis
from fuser.frontend.scheduling.types import ParallelType, member
from fuser.runtime.collectives.world import Grid, joined_world
from fuser.runtime.common.facade import Facade, state_of
from fuser.runtime.distributed.shards import shard_of
from fuser.runtime.program import Program


class DeviceMesh(Facade[Grid]):
    """A grid of ranks, from a list or a tensor of them, or from torch's `DeviceMesh`."""

    def __init__(self, devices: Any) -> None:
        self._state = grid_of(devices)

    @property
    def size(self) -> int:
        return len(self._state.ranks)

    @property
    def shape(self) -> list[int]:
        return list(self._state.shape)

    def tolist(self) -> list[Any]:
        return self._state.tolist()

    def shard_tensor(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        """This rank's part of dimension `axis`, split over `mesh_x`. As in `Sharding`, an `axis`
        of -1 means that the tensor is replicated."""
        whole = (placements.REPLICATED,) * len(self._state.shape)
        if axis == -1:
            return own_shard(tensor, whole, self._state)
        split = placements.Split(wrap_dim(axis, tensor.ndim, "shard_tensor"))
        return own_shard(tensor, (*whole[:-1], split), self._state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceMesh) and self._state == state_of(other)

    def __hash__(self) -> int:
        return hash(self._state)

    def __repr__(self) -> str:
        return f"DeviceMesh({self._state})"


@dataclass(frozen=True)
class Sharding:
    """How an output lies on its mesh."""

    mesh: DeviceMesh
    _placements: placements.Sharding

    def axis_sharded_on(self, parallel_type: ParallelType) -> int:
        """The dimension that is split over that axis of the mesh, or -1 if none is."""
        chosen = member(ParallelType, parallel_type, "axis_sharded_on")
        axis = mesh_axis(chosen, state_of(self.mesh)) if chosen.is_mesh else None
        placement = None if axis is None else self._placements[axis]
        return placement.dim if isinstance(placement, placements.Split) else -1

    def __repr__(self) -> str:
        return f"Sharding({self.mesh}, [{', '.join(map(str, self._placements))}])"


def own_shard(tensor: torch.Tensor, sharding: placements.Sharding, grid: Grid) -> torch.Tensor:
    return shard_of(tensor, sharding, grid, joined_world().rank).contiguous()


def output_shardings(program: Program) -> list[Sharding]:
    """The shardings of the latest call on a mesh. Without such a call, the list is empty."""
    if (call := program.sharded.last) is None:
        return []
    return [Sharding(DeviceMesh(call.seat.grid.tolist()), each) for each in call.outputs]
