"""The processes of a job, and the groups that a mesh makes of them."""

from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fuser.runtime.common.signature import InputError
from fuser.runtime.common.torch_private import timeout_of

GroupRef = Callable[[], "dist.ProcessGroup | None"]


def weakly(group: dist.ProcessGroup | None) -> GroupRef:
    """A strong reference would keep a destroyed group's store open, and its keys would then
    mislead the next group."""
    return (lambda: None) if group is None else weakref.ref(group)


class RankError(RuntimeError):
    """Another rank has failed, is missing, or disagrees with this one."""


@dataclass(frozen=True)
class Grid:
    """The ranks of a mesh, in row-major order."""

    shape: tuple[int, ...]
    ranks: tuple[int, ...]

    @classmethod
    def of(cls, ranks: torch.Tensor) -> Grid:
        return cls(tuple(ranks.shape), tuple(ranks.flatten().tolist()))

    def __str__(self) -> str:
        return str(self.tolist())

    def tolist(self) -> list[Any]:
        return list(np.reshape(self.ranks, self.shape).tolist())

    def coordinates(self, rank: int) -> tuple[int, ...] | None:
        if rank not in self.ranks:
            return None
        return tuple(map(int, np.unravel_index(self.ranks.index(rank), self.shape)))

    def teams(self, axes: Sequence[int]) -> list[tuple[int, ...]]:
        """The sets of ranks that differ only along `axes`, each in the order of its coordinates."""
        array = np.moveaxis(np.reshape(self.ranks, self.shape), axes, range(-len(axes), 0))
        size = int(np.prod([self.shape[axis] for axis in axes]))
        return [tuple(row) for row in array.reshape(-1, size).tolist()]


class Team:
    """The ranks of one collective. A lone rank may have no process group."""

    def __init__(self, ranks: tuple[int, ...], group: dist.ProcessGroup | None) -> None:
        self.ranks, self._group = ranks, weakly(group)
        places = [dist.get_group_rank(group, rank) if group else 0 for rank in ranks]
        self.places = None if places == sorted(places) else places
        """For each rank, its number in the group, unless that is its coordinate."""

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self._group()


class World:
    """What belongs to one default process group. Without one, a process is alone."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._default, self._is_alone = weakly(group), group is None
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        self._groups: dict[frozenset[int], GroupRef] = {}

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self._default()

    def is_of(self, group: dist.ProcessGroup | None) -> bool:
        return self._is_alone if group is None else group is self.group

    def require(self, grid: Grid) -> None:
        if max(grid.ranks) >= self.size:
            advice = "" if self.group else "; start the processes with torchrun"
            raise InputError(f"the mesh is {grid}, but the world size is {self.size}{advice}")

    def group_along(self, grid: Grid, axis: int) -> dist.ProcessGroup | None:
        """This rank's group. All ranks must ask, since each takes part in making every group."""
        groups = {ranks: self._group(frozenset(ranks)) for ranks in grid.teams([axis])}
        return next((group for ranks, group in groups.items() if self.rank in ranks), None)

    def _group(self, ranks: frozenset[int]) -> dist.ProcessGroup | None:
        if len(ranks) in (1, self.size):
            return self.group if len(ranks) == self.size else None
        if ranks not in self._groups:
            group = dist.new_group(sorted(ranks), timeout_of(self.group))
            self._groups[ranks] = weakly(group if self.rank in ranks else None)
        return self._groups[ranks]()


_world = World(None)


def current_world() -> World:
    global _world
    group = dist.group.WORLD if dist.is_available() else None
    if not _world.is_of(group):
        _world = World(group)
    return _world


def joined_world() -> World:
    """Under torchrun, starts the default process group if the script has not."""
    if current_world().group is None and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        has_own_gpu = local_size() <= torch.cuda.device_count()
        if torch.cuda.is_available():
            torch.cuda.set_device(local_rank() % torch.cuda.device_count())
        # NCCL refuses two ranks on one GPU.
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_own_gpu else "gloo")
        atexit.register(_leave, weakly(dist.group.WORLD))
    return current_world()


def _leave(started: GroupRef) -> None:
    if dist.is_initialized() and dist.group.WORLD is started():
        dist.destroy_process_group()


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", current_world().rank))


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", current_world().size))
