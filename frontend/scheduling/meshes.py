"""Meshes of ranks, as the user gives them."""

from __future__ import annotations

from typing import Any

import numpy as np

from fuser.frontend.scheduling.types import ParallelType
from fuser.runtime.collectives.world import Grid

_FROM_LAST_AXIS = ParallelType.mesh_x, ParallelType.mesh_y, ParallelType.mesh_z


def mesh_axis(parallel_type: ParallelType, grid: Grid) -> int | None:
    """As in nvFuser, `mesh_x` is the last axis of a mesh."""
    axis = len(grid.shape) - 1 - _FROM_LAST_AXIS.index(parallel_type)
    return axis if axis >= 0 else None


def grid_of(mesh: Any) -> Grid:
    """Takes a list or a tensor of ranks, our `DeviceMesh`, or torch's."""
    ranks = getattr(mesh, "mesh", mesh)
    if hasattr(ranks, "tolist"):
        ranks = ranks.tolist()
    try:
        array = np.asarray(ranks)
    except ValueError:
        raise RuntimeError(f"the rows of a mesh must be equally long, got {ranks!r}") from None
    if not array.size or not array.ndim:
        raise RuntimeError(f"a mesh needs a list of at least one rank, got {ranks!r}")
    if array.dtype.kind not in "iu":
        raise TypeError(f"the ranks of a mesh must be ints, got {ranks!r}")
    if array.min() < 0 or len(np.unique(array)) < array.size:
        raise RuntimeError(f"the ranks of a mesh must differ and not be negative, got {ranks!r}")
    return Grid(array.shape, tuple(array.flatten().tolist()))
