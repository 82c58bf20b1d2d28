"""This process in one mesh: its coordinates, and the ranks that it shares collectives with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, cached_property
from math import prod
from typing import TYPE_CHECKING

import torch.distributed as dist

from fuser.runtime.collectives.ops import TEAMS
from fuser.runtime.collectives.world import Grid, GroupRef, Team, World, weakly
from fuser.runtime.common.torch_private import timeout_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Seat:
    """The place of this rank in a mesh, with the process groups along each of its axes."""

    def __init__(self, world: World, grid: Grid, mesh: DeviceMesh | None) -> None:
        """`mesh` is the mesh of the DTensor inputs, if any. It brings its own process groups."""
        self.world, self.grid, self.mesh = world, grid, mesh
        self.coordinates = grid.coordinates(world.rank)
        self._groups: list[GroupRef] = []
        self._teams = cache(self._find_teams)

    def connect(self) -> None:
        """Without DTensors this makes process groups, in which all ranks of the world take part."""
        axes, mesh = range(len(self.grid.shape)), self.mesh
        if not self._groups and mesh is None:
            self._groups = [weakly(self.world.group_along(self.grid, axis)) for axis in axes]
        elif not self._groups and mesh and self.coordinates is not None:
            self._groups = [weakly(mesh.get_group(axis)) for axis in axes]

    @contextmanager
    def communicating(self) -> Iterator[None]:
        token = TEAMS.set(lambda axes: self._teams(tuple(axes)))
        try:
            yield
        finally:
            TEAMS.reset(token)

    @cached_property
    def timeout(self) -> timedelta:
        groups = [self.world.group, *(self.mesh.get_all_groups() if self.mesh else ())]
        return min((timeout_of(group) for group in groups if group), default=timedelta(0))

    def _find_teams(self, axes: Sequence[int]) -> list[Team]:
        """Several axes take one collective if they span the world, which has a group already."""
        groups, everyone = [self._groups[axis]() for axis in axes], self.world.group
        spans_world = prod(self.grid.shape[axis] for axis in axes) == self.world.size
        if everyone and len(axes) > 1 and spans_world:
            backends = {dist.get_backend(group) for group in (everyone, *groups) if group}
            if len(backends) == 1:
                return [self._team(axes, everyone)]
        return [self._team([axis], group) for axis, group in zip(axes, groups)]

    def _team(self, axes: Sequence[int], group: dist.ProcessGroup | None) -> Team:
        return Team(next(row for row in self.grid.teams(axes) if self.world.rank in row), group)
