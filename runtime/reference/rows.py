"""Scans and selections in torch."""

from __future__ import annotations

import torch
from torch import Tensor

from fuser.dialects.fusion.rows import LocateOp, RowOp, ScanOp, SortOp
from fuser.runtime.library.torch_elementwise import from_order, in_order

_ACCUMULATING = {"sum": torch.cumsum, "prod": torch.cumprod, "logsumexp": torch.logcumsumexp}


def along_rows(op: RowOp, x: Tensor, count: int) -> list[Tensor]:
    """`count` is the size of a row of the results."""
    dim = op.dim.data
    if isinstance(op, ScanOp):
        return scan(op, x)
    if isinstance(op, SortOp):
        _, indices = torch.sort(in_order(x), dim=dim, descending=bool(op.descending), stable=True)
        indices = indices.narrow(dim, 0, count)
    else:
        assert isinstance(op, LocateOp)
        ordered = in_order(x)
        ordered = ordered.long() if ordered.dtype is torch.bool else ordered
        indices = getattr(ordered, op.kind.data)(dim, keepdim=True)
    return [from_order(in_order(x).gather(dim, indices), x.dtype), indices]


def scan(op: ScanOp, x: Tensor, kind: str | None = None) -> list[Tensor]:
    """`op`, or a scan of another `kind` that runs like it."""
    dim, kind = op.dim.data, kind or op.kind.data

    def turn(each: Tensor) -> Tensor:
        return each.flip(dim) if op.reverse else each

    if kind in _ACCUMULATING:
        wide = torch.float64 if x.is_floating_point() else torch.int64
        rows = turn(x.to(torch.complex128 if x.is_complex() else wide))
        return [turn(_ACCUMULATING[kind](rows, dim))]
    extreme = torch.cummax if kind.endswith("max") else torch.cummin
    values, indices = map(turn, extreme(turn(in_order(x)), dim))
    indices = x.shape[dim] - 1 - indices if op.reverse else indices
    return [from_order(values, x.dtype), indices][: 1 + kind.startswith("arg")]
