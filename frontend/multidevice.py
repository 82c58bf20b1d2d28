"""nvFuser's interface for several devices, on `torch.distributed`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from fuser.dialects.common import sharding as placements
from fuser.dialects.common.expr import as_expr
from fuser.frontend.definition import FusionDefinition
from fuser.frontend.executor import FusionExecutorCache
from fuser.frontend.fusion import Fusion
from fuser.frontend.graph.handles import type_of
from fuser.frontend.inputs import Inputs
from fuser.frontend.meshes import DeviceMesh, Sharding, own_shard
from fuser.frontend.scheduling.graph import graph_of
from fuser.frontend.scheduling.handles import TensorView
from fuser.frontend.scheduling.shardings import declared_grid, declared_sharding
from fuser.runtime.collectives import world
from fuser.runtime.collectives.world import joined_world
from fuser.runtime.distributed.dtensors import has_dtensors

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


class MultiDeviceExecutorParams:
    """nvFuser's settings choose among its own transports. Here they are accepted and unused."""


class MultiDeviceExecutor:
    def __init__(self, fusion: Fusion, params: MultiDeviceExecutorParams | None = None) -> None:
        self._executor = FusionExecutorCache(fusion)

    def run(self, args: Inputs) -> list[torch.Tensor]:
        return self._executor.execute(args)


def shard_tensor(tensor: torch.Tensor, tv: TensorView) -> torch.Tensor:
    """This rank's part of a whole tensor, under the sharding that `tv` was given."""
    if not isinstance(tensor, torch.Tensor) or not isinstance(tv, TensorView):
        raise TypeError("shard_tensor: expected a tensor, and a tensor of a definition")
    if tensor.ndim != tv.ndim:
        raise RuntimeError(f"shard_tensor: expected rank {tv.ndim}, like {tv}, got {tensor.ndim}")
    graph = graph_of(tv)
    grid, domain = declared_grid(graph), graph.domains.get(tv)
    if grid is None or domain is None:
        return tensor
    sizes = {size.name: n for size, n in zip(type_of(tv).shape, tensor.shape) if size.name}
    sharding = declared_sharding(domain, grid)
    constant = placements.map_blocks(sharding, lambda blocks: as_expr(blocks.evaluate(sizes)))
    return own_shard(tensor, constant, grid)


def execute_with_dtensors(fd: FusionDefinition, in_dtensors: Sequence[Any]) -> list[Any]:
    """Runs on the local shards, and gives DTensors. `fd.execute` does the same."""
    if isinstance(in_dtensors, torch.Tensor) or not has_dtensors(inputs := list(in_dtensors)):
        raise TypeError("execute_with_dtensors: expected a list with at least one DTensor")
    return fd.execute(inputs)
