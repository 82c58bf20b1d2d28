"""torch's DTensors in the terms of the `fusion` dialect, and back."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from fuser.dialects.common.expr import as_expr
from fuser.dialects.common.sharding import (
    REPLICATED,
    Partial,
    Placement,
    Sharding,
    Split,
    splits_of,
)
from fuser.runtime.common.signature import InputError
from fuser.runtime.common.torch_private import strided_shard, waited_for

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

_KINDS = {"sum": "sum", "avg": "mean", "product": "prod", "max": "max", "min": "min"}
_REDUCE_OPS = {kind: name for name, kind in _KINDS.items()}


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    """Does not import the class, which takes a second. Whoever has a DTensor has imported it."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def has_dtensors(inputs: Sequence[object]) -> bool:
    return any(map(is_dtensor, inputs))


def local_part(value: DTensor) -> torch.Tensor:
    with torch.no_grad():
        local = value.to_local()
    return waited_for(local)


def sharding_of(value: DTensor, position: int) -> Sharding:
    """torch's placements each cut what those before them leave. Ours each cut the whole."""
    from torch.distributed import tensor as torch_names

    sharding: list[Placement] = []
    shape = value.device_mesh.shape
    for placement in value.placements:
        found: Any = placement
        if placement.is_replicate():
            sharding.append(REPLICATED)
        elif type(placement) is torch_names.Partial and found.reduce_op in _KINDS:
            sharding.append(Partial(_KINDS[found.reduce_op]))
        elif placement.is_shard() or hasattr(placement, "split_factor"):
            dim, blocks = found.dim % value.ndim, int(getattr(placement, "split_factor", 1))
            for outer, ranks in _cuts(tuple(sharding), dim, shape):
                blocks *= ranks if outer <= blocks else 1
            sharding.append(Split(dim, as_expr(blocks)))
        else:
            raise InputError(
                f"input {position}: the placement {placement!r} is not supported; redistribute it"
            )
    return tuple(sharding)


def placements_of(sharding: Sharding, shape: Sequence[int]) -> tuple[Any, ...]:
    """The inverse of `sharding_of`, for constant blocks."""
    from torch.distributed.tensor import placement_types as names

    placements: list[Any] = []
    for axis, each in enumerate(sharding):
        if isinstance(each, Split):
            blocks = each.blocks.evaluate({})
            cuts = _cuts(sharding[:axis], each.dim, shape)
            factor = blocks // prod(ranks for outer, ranks in cuts if outer * ranks <= blocks)
            is_plain = factor == 1
            placements.append(
                names.Shard(each.dim) if is_plain else strided_shard(each.dim, factor)
            )
        elif isinstance(each, Partial):
            placements.append(names.Partial(_REDUCE_OPS[each.kind]))
        else:
            placements.append(names.Replicate())
    return tuple(placements)


def _cuts(sharding: Sharding, dim: int, shape: Sequence[int]) -> list[tuple[int, int]]:
    """The blocks and the ranks of each split of `dim`, from the outermost."""
    splits = splits_of(sharding)
    return sorted((s.blocks.evaluate({}), shape[axis]) for axis, s in splits if s.dim == dim)


def from_local(
    local: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Any], shape: Sequence[int]
) -> DTensor:
    from torch.distributed.tensor import DTensor

    if mesh.get_coordinate() is not None:
        return DTensor.from_local(local, mesh, placements)
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
