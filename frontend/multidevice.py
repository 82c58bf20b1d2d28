"""nvFuser's interface for several devices, on `torch.distributed`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist

from fuser.dialects.common import sharding as placements
from fuser.dialects.common.expr import as_expr
from fuser.frontend.graph.handles import TensorView, wrap_dim
from fuser.frontend.scheduling.shardings import declared_grid, declared_sharding, grid_of, mesh_axis
from fuser.frontend.scheduling.types import ParallelType, member
from fuser.runtime.collectives import world
from fuser.runtime.collectives.world import Grid, joined_world
from fuser.runtime.distributed.dtensors import has_dtensors
from fuser.runtime.distributed.shards import shard_of

if TYPE_CHECKING:
    from fuser.frontend.definition import FusionDefinition
    from fuser.frontend.executor import Inputs
    from fuser.frontend.fusion import Fusion
    from fuser.runtime.program import Program

__all__ = [
    "Communicator",
    "DeviceMesh",
    "MultiDeviceExecutor",
    "MultiDeviceExecutorParams",
    "Sharding",
    "execute_with_dtensors",
    "shard_tensor",
]


class Communicator:
    """The default process group. Under torchrun, it is started here if the script has not."""

    _instance: ClassVar[Communicator | None] = None

    @staticmethod
    def instance() -> Communicator:
        joined_world()
        Communicator._instance = Communicator._instance or Communicator()
        return Communicator._instance

    def size(self) -> int:
        return joined_world().size

    def rank(self) -> int:
        return joined_world().rank

    def local_size(self) -> int:
        return world.local_size()

    def local_rank(self) -> int:
        return world.local_rank()

    def barrier(self) -> None:
        if joined_world().group is not None:
            dist.barrier()


class DeviceMesh:
    """A grid of ranks, from a list or a tensor of them, or from torch's `DeviceMesh`."""

    def __init__(self, devices: Any) -> None:
        ranks = getattr(devices, "mesh", devices)
        self._grid = grid_of(ranks.tolist() if hasattr(ranks, "tolist") else ranks)

    @property
    def size(self) -> int:
        return len(self._grid.ranks)

    @property
    def shape(self) -> list[int]:
        return list(self._grid.shape)

    def tolist(self) -> list[Any]:
        return self._grid.tolist()

    def shard_tensor(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        """This rank's part of dimension `axis`, split over `mesh_x`. As in `Sharding`, an `axis`
        of -1 means that the tensor is replicated."""
        whole = (placements.REPLICATED,) * len(self._grid.shape)
        if axis == -1:
            return _own_shard(tensor, whole, self._grid)
        split = placements.Split(wrap_dim(axis, tensor.ndim, "shard_tensor"))
        return _own_shard(tensor, (*whole[:-1], split), self._grid)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceMesh) and self._grid == other._grid

    def __hash__(self) -> int:
        return hash(self._grid)

    def __repr__(self) -> str:
        return f"DeviceMesh({self._grid})"


@dataclass(frozen=True)
class Sharding:
    """How an output lies on its mesh."""

    mesh: DeviceMesh
    _placements: placements.Sharding

    def axis_sharded_on(self, parallel_type: ParallelType) -> int:
        """The dimension that is split over that axis of the mesh, or -1 if none is."""
        kind = member(ParallelType, parallel_type, "axis_sharded_on")
        axis = mesh_axis(kind, self.mesh._grid) if kind.is_mesh else None
        placement = None if axis is None else self._placements[axis]
        return placement.dim if isinstance(placement, placements.Split) else -1

    def __repr__(self) -> str:
        return f"Sharding({self.mesh}, [{', '.join(map(str, self._placements))}])"


class MultiDeviceExecutorParams:
    """nvFuser's settings choose among its own transports. Here they are accepted and unused."""


class MultiDeviceExecutor:
    def __init__(self, fusion: Fusion, params: MultiDeviceExecutorParams | None = None) -> None:
        from fuser.frontend.executor import FusionExecutorCache

        self._executor = FusionExecutorCache(fusion)

    def run(self, args: Inputs) -> list[torch.Tensor]:
        return self._executor.execute(args)


def shard_tensor(tensor: torch.Tensor, tv: TensorView) -> torch.Tensor:
    """This rank's part of a whole tensor, under the sharding that `tv` was given."""
    if not isinstance(tensor, torch.Tensor) or not isinstance(tv, TensorView):
        raise TypeError("shard_tensor: expected a tensor, and a tensor of a definition")
    if tensor.ndim != tv.ndim:
        raise RuntimeError(f"shard_tensor: expected rank {tv.ndim}, like {tv}, got {tensor.ndim}")
    grid, domain = declared_grid(tv._graph), tv._graph.recording.domains.get(tv)
    if grid is None or domain is None:
        return tensor
    sizes = {size.name: n for size, n in zip(tv._type.shape, tensor.shape) if size.name}
    sharding = declared_sharding(domain, grid)
    constant = placements.map_blocks(sharding, lambda blocks: as_expr(blocks.evaluate(sizes)))
    return _own_shard(tensor, constant, grid)


def _own_shard(tensor: torch.Tensor, sharding: placements.Sharding, grid: Grid) -> torch.Tensor:
    return shard_of(tensor, sharding, grid, joined_world().rank).contiguous()


def execute_with_dtensors(fd: FusionDefinition, in_dtensors: Sequence[Any]) -> list[Any]:
    """Runs on the local shards, and gives DTensors. `fd.execute` does the same."""
    if isinstance(in_dtensors, torch.Tensor) or not has_dtensors(inputs := list(in_dtensors)):
        raise TypeError("execute_with_dtensors: expected a list with at least one DTensor")
    return fd.execute(inputs)


def output_shardings(program: Program) -> list[Sharding]:
    """Those of the latest call on a mesh. Without one, the list is empty."""
    if (call := program.sharded.last) is None:
        return []
    return [Sharding(DeviceMesh(call.seat.grid.tolist()), each) for each in call.outputs]
