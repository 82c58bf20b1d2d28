"""Accumulating scatters and reductions over ranges, in torch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fuser.dialects.fusion.accumulation import CombiningOp, ScatterReduceOp
from fuser.dialects.fusion.ops import reduction_identity
from fuser.dialects.fusion.rows import ReduceBinsOp
from fuser.runtime.common.torch_types import DTYPES
from fuser.runtime.library.torch_elementwise import from_order, in_order


def combine(op: CombiningOp, args: Sequence[Tensor], kind: str | None = None) -> Tensor:
    """`op`, or one of another `kind` that takes the same elements to the same places."""
    kind, (initial, update, *places) = kind or op.kind.data, args
    if isinstance(op, ScatterReduceOp):
        dim, index = op.dim.data, places[0].long()
        check_range(index, initial.shape[dim])
    else:
        starts, ends = (each.long() for each in places)
        lengths = (ends - starts).clamp(min=0)
        rows = torch.repeat_interleave(lengths)
        positions = torch.arange(len(rows), device=rows.device) + (ends - lengths.cumsum(0))[rows]
        check_range(positions, len(update))
        update = from_order(in_order(update)[positions], update.dtype)
        dim, index = 0, rows.view(-1, *[1] * (update.ndim - 1)).expand(update.shape)
    return scatter_reduce(kind, initial, dim, index, update)


def into_bins(
    op: ReduceBinsOp, x: Tensor, bins: Tensor, count: int, kind: str | None = None
) -> Tensor:
    """`op`, or one of another `kind`. One more bin takes the elements that have none."""
    kind, dim = kind or op.kind.data, op.dim.data
    shape = *x.shape[:dim], count + 1, *x.shape[dim + 1 :]
    empty = x.new_full(shape, reduction_identity(kind, DTYPES[x.dtype]))
    index = bins.long().where((bins >= 0) & (bins < count), count)
    return scatter_reduce(kind, empty, dim, index, x).narrow(dim, 0, count)


def scatter_reduce(kind: str, initial: Tensor, dim: int, index: Tensor, update: Tensor) -> Tensor:
    if kind in ("max", "min"):
        extremes = in_order(initial).scatter_reduce(dim, index, in_order(update), f"a{kind}")
        return from_order(extremes, initial.dtype)
    wide = torch.float64 if initial.is_floating_point() else torch.int64
    wide = torch.complex128 if initial.is_complex() else wide
    # Only on a CPU does torch combine complex numbers, and in a fixed order.
    total = initial.to("cpu", wide).scatter_reduce(dim, index.cpu(), update.to("cpu", wide), kind)
    return total.to(initial.device)


def check_range(index: Tensor, size: int) -> None:
    if ((index < 0) | (index >= size)).any():
        raise IndexError(f"an index is out of range for a dimension of size {size}")
