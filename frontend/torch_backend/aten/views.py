"""Views, their gradients, and the ops that join, pad or mask tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate

from fuser.dialects.common.expr import ONE, ZERO, Expr, as_expr, maximum, minimum
from fuser.dialects.common.tensor import Shape
from fuser.dialects.fusion.values import Operand, Value, cat, where
from fuser.frontend.torch_backend.aten.rules import AnyFormula, Result, Untranslatable, rule


def _view(names: str) -> Callable[[AnyFormula], AnyFormula]:
    """Registers a rule for some views and for their `_copy` variants."""
    copies = (
        name.replace(".", "_copy.") if "." in name else f"{name}_copy" for name in names.split()
    )
    return rule(f"{names} {' '.join(copies)}", takes_complex=True)


@_view("view.default _unsafe_view _reshape_alias squeeze alias detach lift_fresh")
def _reshape(out: Result, x: Value, *_: object) -> Value:
    return x.reshape(out.shape)


@_view("unsqueeze")
def _unsqueeze(out: Result, x: Value, dim: int) -> Value:
    return x.unsqueeze(dim % (x.rank + 1))


@_view("expand")
def _expand(out: Result, x: Value, _: object) -> Value:
    return x.expand(out.shape)


@rule("prims::broadcast_in_dim", takes_complex=True)
def _broadcast(out: Result, x: Value, _: object, dims: Sequence[int]) -> Value:
    return x.broadcast(out.shape, dims)


@_view("permute")
def _permute(out: Result, x: Value, dims: Sequence[int]) -> Value:
    return x.permute([x.dim(dim) for dim in dims])


@_view("transpose t")
def _transpose(out: Result, x: Value, a: int = 0, b: int = -1) -> Value:
    swapped = {x.dim(a): x.dim(b), x.dim(b): x.dim(a)}
    return x.permute([swapped.get(dim, dim) for dim in range(x.rank)])


def slice_start(index: Expr | None, size: Expr) -> Expr:
    """A negative index counts from the end."""
    if index is None:
        return ZERO
    is_negative = minimum(maximum(-index, 0), 1)
    return maximum(index + is_negative * size, 0)


def slice_step(step: Expr) -> int:
    if step.constant is None:
        raise Untranslatable("step is symbolic")
    return step.constant


@_view("slice")
def _slice(out: Result, x: Value, dim: int, start: Expr | None, _: object, step: Expr) -> Value:
    dim = x.dim(dim)
    return x.narrow(dim, slice_start(start, x.shape[dim]), out.shape[dim], slice_step(step))


@_view("select")
def _select(out: Result, x: Value, dim: int, index: Expr) -> Value:
    dim = x.dim(dim)
    return x.narrow(dim, slice_start(index, x.shape[dim]), ONE).reshape(out.shape)


@_view("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(out: Result, x: Value, _: object, dim: int) -> list[Value]:
    lengths = [shape[dim] for shape in out.shapes if shape]
    starts = accumulate(lengths, initial=ZERO)
    return [x.narrow(x.dim(dim), start, length) for start, length in zip(starts, lengths)]


@_view("unbind")
def _unbind(out: Result, x: Value, dim: int) -> list[Value]:
    return [_select(out, x, dim, as_expr(index)) for index in range(len(out.shapes))]


@rule("repeat", takes_complex=True)
def _repeat(out: Result, x: Value, repeats: Sequence[Expr]) -> Value:
    x = x.expand((ONE,) * (len(repeats) - x.rank) + x.shape)
    tiles = [size for pair in zip(repeats, x.shape) for size in pair]
    return x.broadcast(tiles, range(1, len(tiles), 2)).reshape(out.shape)


@rule("cat", takes_complex=True)
def _cat(out: Result, parts: Sequence[Value], dim: int) -> Value:
    # torch skips an empty 1-dim part, whatever the rank of the others.
    return cat([out.of(part) for part in parts if ZERO not in part.shape], dim % len(out.shape))


@rule("stack", takes_complex=True)
def _stack(out: Result, parts: Sequence[Value], dim: int) -> Value:
    return _cat(out, [part.unsqueeze(dim % len(out.shape)) for part in parts], dim)


@rule("constant_pad_nd", takes_complex=True)
def _pad(out: Result, x: Value, widths: Sequence[Expr], fill: Operand) -> Value:
    low = [*[ZERO] * (x.rank - len(widths) // 2), *widths[::2][::-1]]
    return x.pad(low, out.shape, fill) if x.rank else x


def _spread(x: Value, shape: Shape, dim: int, start: Expr, step: int) -> Value:
    """Zeros of `shape`, with `x` at every `step`th index of `dim` from `start` on."""
    if step > 1:
        gaps = x.unsqueeze(dim + 1)
        gaps = gaps.pad([ZERO] * gaps.rank, gaps.with_size(dim + 1, as_expr(step)), 0)
        x = gaps.reshape(x.with_size(dim, x.shape[dim] * step))
    return x.pad([start if d == dim else ZERO for d in range(x.rank)], shape, 0)


@rule("slice_backward", takes_complex=True)
def _slice_backward(
    out: Result, grad: Value, _: object, dim: int, start: Expr, end: Expr, step: Expr
) -> Value:
    dim = grad.dim(dim)
    return _spread(grad, out.shape, dim, slice_start(start, out.shape[dim]), slice_step(step))


@rule("select_backward", takes_complex=True)
def _select_backward(out: Result, grad: Value, _: object, dim: int, index: Expr) -> Value:
    dim %= len(out.shape)
    size = out.shape[dim]
    is_chosen = out.body.iota(size, dim, len(out.shape)).eq(slice_start(index, size))
    return where(is_chosen, out.of(grad).unsqueeze(dim), 0)


def _above_diagonal(x: Value, row: int = -2, column: int = -1) -> Value:
    return x.positions(x.dim(column)) - x.positions(x.dim(row))


@rule("triu", takes_complex=True)
def _triu(out: Result, x: Value, diagonal: Operand) -> Value:
    return where(_above_diagonal(x) >= diagonal, x, 0)


@rule("tril", takes_complex=True)
def _tril(out: Result, x: Value, diagonal: Operand) -> Value:
    return where(_above_diagonal(x) <= diagonal, x, 0)


@_view("diagonal")
def _diagonal(out: Result, x: Value, offset: int, row: int, column: int) -> Value:
    pair, length = [x.dim(row), x.dim(column)], out.shape[-1]
    x = x.permute([*(dim for dim in range(x.rank) if dim not in pair), *pair])
    x = x.narrow(x.rank - 2, as_expr(max(-offset, 0)), length)
    columns = (x.positions(x.rank - 2) + max(offset, 0)).expand((*out.shape, ONE))
    return x.gather(x.rank - 1, columns).reshape(out.shape)


@rule("diagonal_scatter", takes_complex=True)
def _diagonal_scatter(
    out: Result, x: Value, source: Value, offset: int, row: int, column: int
) -> Value:
    row, column = x.dim(row), x.dim(column)
    # Each element of the diagonal is spread along its row.
    last, first_row = source.rank - 1, as_expr(max(-offset, 0))
    rows = _spread(out.of(source), source.with_size(last, x.shape[row]), last, first_row, 1)
    places = [*(dim for dim in range(x.rank) if dim not in (row, column)), row]
    rows = rows.permute(sorted(range(rows.rank), key=places.__getitem__)).unsqueeze(column)
    return where(_above_diagonal(x, row, column).eq(offset), rows, x)


@rule("diagonal_backward", takes_complex=True)
def _diagonal_backward(out: Result, grad: Value, _: object, *place: int) -> Value:
    return _diagonal_scatter(out, out.of(0).expand(out.shape), grad, *place)


@rule("diag_embed", takes_complex=True)
def _diag_embed(out: Result, x: Value, *place: int) -> Value:
    return _diagonal_backward(out, x, None, *place)
