"""The pads that reflect or repeat the elements at an edge, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from fuser.dialects.common.expr import Expr, ExprLike
from fuser.dialects.fusion.values import Value
from fuser.frontend.torch_backend.aten.rules import Result, refuse_if, rule
from fuser.frontend.torch_backend.aten.taps import MAX_TAPS, Walk, sum_where

_Copies = Iterator[tuple[Walk, ExprLike, ExprLike]]
"""Where elements appear again in the padding, with the first and the last element that do."""


def _replication_pad(out: Result, x: Value, widths: Sequence[Expr]) -> Value:
    for dim, low in zip(reversed(range(x.rank)), widths[::2]):
        x = Walk.of(-low, 1).read(x, dim, out.shape[dim])
    return x


def _reflection_pad(out: Result, x: Value, widths: Sequence[Expr]) -> Value:
    for dim, low in zip(reversed(range(x.rank)), widths[::2]):
        positions, last = x.body.iota(out.shape[dim], dim, x.rank), x.shape[dim] - 1
        from_last = ((positions - low).abs() - last).abs()
        x = x.gather(dim, (-from_last + last).expand(x.with_size(dim, out.shape[dim])))
    return x


def _reflected(size: Expr, low: int, high: int) -> _Copies:
    if low > 0:
        yield Walk.of(low, -1), 1, low
    if high > 0:
        yield Walk.of(low + 2 * (size - 1), -1), size - 1 - high, size - 2


def _replicated(size: Expr, low: int, high: int) -> _Copies:
    refuse_if(low + high > MAX_TAPS, "its padding is too wide to unroll")
    yield from ((Walk.of(n, 0), 0, 0) for n in range(low))
    yield from ((Walk.of(low + size + n, 0), size - 1, size - 1) for n in range(high))


def _pad_backward(
    copies: Callable[[Expr, int, int], _Copies],
    out: Result,
    grad: Value,
    _: object,
    pads: Sequence[Expr],
) -> Value:
    refuse_if(not grad.dtype.is_float, "no translation for integers")
    widths, grad = [width for pad in pads if (width := pad.constant) is not None], grad.rounded()
    refuse_if(len(widths) < len(pads) or min(widths) < 0, "its padding is symbolic or negative")
    for dim, low, high in zip(reversed(range(grad.rank)), widths[::2], widths[1::2]):
        size = out.shape[dim]
        positions = grad.body.iota(size, dim, grad.rank)
        others = (
            ((positions >= first) & (positions <= last), walk.read(grad, dim, size).wide())
            for walk, first, last in copies(size, low, high)
        )
        grad = sum_where([(None, Walk.of(low, 1).read(grad, dim, size).wide()), *others])
    return grad


for _rank in (1, 2, 3):
    rule(f"reflection_pad{_rank}d", takes_complex=True)(_reflection_pad)
    rule(f"replication_pad{_rank}d", takes_complex=True)(_replication_pad)
    rule(f"reflection_pad{_rank}d_backward")(partial(_pad_backward, _reflected))
    rule(f"replication_pad{_rank}d_backward")(partial(_pad_backward, _replicated))
