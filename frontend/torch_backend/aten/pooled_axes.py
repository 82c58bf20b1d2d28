"""The windows that a pooling lays along each of its dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import Shape
from fuser.frontend.torch_backend.aten.taps import Walk, Windows, slides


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
    axes = []
    each = slides(rank, kernel, stride or kernel, padding, dilation)
    for dim, slide in enumerate(each, len(shape) - rank):
        windows = Windows.of(Walk.of(-slide.padding, slide.stride), slide.span)
        margin = slide.padding if counts_padding else 0
        axes.append(Axis(dim, shape[dim], pooled[dim], windows, slide.dilation, margin))
    return axes


def adaptive_axes(rank: int, shape: Shape, pooled: Shape) -> list[Axis]:
    return [
        Axis(dim, shape[dim], pooled[dim], Windows.adaptive(shape[dim], pooled[dim]))
        for dim in range(len(shape) - rank, len(shape))
    ]
