"""The windows that a pooling lays along each of its dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuser.dialects.common.expr import ZERO, Expr, as_expr, product
from fuser.dialects.common.tensor import Shape
from fuser.dialects.fusion.values import Value
from fuser.frontend.torch_backend.aten.taps import Walk, Windows, is_at_most, slides


class Axis(NamedTuple):
    dim: int
    size: Expr
    pooled_size: Expr
    windows: Windows
    dilation: int = 1
    margin: int | None = None
    """How many elements past each edge count towards an average. None if no window gets there."""

    @property
    def tile(self) -> int | None:
        """The length of the windows, if they lie end to end from the first element on."""
        first, length = self.windows.first, self.windows.end(0)
        is_regular = first(0) == 0 and self.windows.end == first + length and self.dilation == 1
        adjoin = self.pooled_size == 1 or first == Walk.of(0, length)
        fit = is_at_most(self.pooled_size * length, self.size)
        return length.constant if is_regular and adjoin and fit else None


def as_tiles(x: Value, axes: Sequence[Axis], lengths: Sequence[int]) -> Value:
    """The pooled shape, and one more dimension for the elements of each window."""
    outer, sizes = x.shape[: axes[0].dim], [*map(as_expr, lengths)]
    for axis, length in zip(axes, sizes):
        x = x.narrow(axis.dim, ZERO, axis.pooled_size * length)
    counts, first = [axis.pooled_size for axis in axes], len(outer)
    x = x.reshape([*outer, *(size for pair in zip(counts, sizes) for size in pair)])
    x = x.permute([*range(first), *range(first, x.rank, 2), *range(first + 1, x.rank, 2)])
    return x.reshape([*outer, *counts, product(sizes)])


def tile_lengths(axes: Sequence[Axis]) -> list[int]:
    """Empty unless the windows are tiles along each axis."""
    lengths = [length for axis in axes if (length := axis.tile)]
    return lengths if len(lengths) == len(axes) else []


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
