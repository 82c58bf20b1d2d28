"""The windows that a pooling lays along each of its dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import Shape
from fuser.frontend.torch_backend.aten.taps import Walk, Windows, constants


class Axis(NamedTuple):
    dim: int
    size: Expr
    pooled_size: Expr
    windows: Windows
    dilation: int = 1
    margin: int | None = None
    """How many elements past each edge count towards an average. None if no window gets there."""


def fixed_axes(
    rank: int,
    shape: Shape,
    pooled: Shape,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1,),
    *,
    counts_padding: bool = False,
) -> list[Axis]:
    lengths, steps = constants(kernel, rank, 1), constants(stride or kernel, rank, 1)
    settings = zip(lengths, steps, constants(padding, rank, 0), constants(dilation, rank, 1))
    axes = []
    for dim, (length, step, pad, gap) in enumerate(settings, len(shape) - rank):
        windows = Windows.of(Walk.of(-pad, step), (length - 1) * gap + 1)
        axes.append(Axis(dim, shape[dim], pooled[dim], windows, gap, pad if counts_padding else 0))
    return axes


def adaptive_axes(rank: int, shape: Shape, pooled: Shape) -> list[Axis]:
    return [
        Axis(dim, shape[dim], pooled[dim], Windows.adaptive(shape[dim], pooled[dim]))
        for dim in range(len(shape) - rank, len(shape))
    ]
