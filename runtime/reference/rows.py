"""Scans and selections in torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor
from xdsl.ir import Operation

from fuser.dialects.fusion.combiners import combiner_of
from fuser.dialects.fusion.rows import LocateOp, RowOp, ScanOp, SortOp
from fuser.runtime.common.torch_private import tree_leaves, tree_map
from fuser.runtime.common.torch_types import DTYPES
from fuser.runtime.library.torch_elementwise import from_order, in_order

T = TypeVar("T")
_ACCUMULATING = {"sum": torch.cumsum, "prod": torch.cumprod, "logsumexp": torch.logcumsumexp}


def along_rows(op: RowOp, x: Tensor, count: int) -> list[Tensor]:
    """`count` is the size of a row of the results."""
    dim = op.dim.data
    if isinstance(op, ScanOp):
        return scan(op, x)
    if isinstance(op, SortOp):
        keys = in_order(x)
        if keys.is_floating_point():  # On a GPU, torch puts a NaN first if its sign is negative.
            keys = keys.masked_fill(keys.isnan(), torch.nan)
        _, indices = torch.sort(keys, dim=dim, descending=bool(op.descending), stable=True)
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


def scan_by(
    text: str,
    parts: Sequence[T],
    dim: int,
    run: Callable[[Operation, list[T]], T],
    reverse: bool = False,
) -> list[T]:
    """A scan with a combiner, in steps that double in length. Each part is a tensor, or a named
    tuple of tensors, and `run` computes an op of the combiner on such parts."""
    firsts = [tree_leaves(part)[0] for part in parts]
    combiner, length = (
        combiner_of(text, tuple(DTYPES[x.dtype] for x in firsts)),
        firsts[0].shape[dim],
    )
    state = tree_map(lambda x: x.flip(dim) if reverse else x, list(parts))
    for step in (1 << bit for bit in range((length - 1).bit_length())):
        sides = (
            tree_map(partial(torch.narrow, dim=dim, start=n, length=length - step), state)
            for n in (0, step)
        )
        merged = combiner([*chain(*sides)], run)
        state = tree_map(partial(_after_first, step, dim), state, merged)
    return list(tree_map(lambda x: x.flip(dim) if reverse else x, state))


def _after_first(count: int, dim: int, old: Tensor, new: Tensor) -> Tensor:
    first, rest = old.tensor_split([count], dim)
    return torch.cat([first, new.expand(rest.shape)], dim)
