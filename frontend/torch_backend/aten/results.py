"""Gives the results of a decomposition the dtype, the layout and the fresh memory of eager's.

A decomposition computes the right values, but the rest follows from the ops that it happens to
call. `channel_shuffle` may even return a view of its input. torch's meta functions cannot tell what
is right, since most of them run the same decomposition. So each op names its layout here, and a
result that differs is copied. The copy costs nothing, as it fuses with the op that feeds it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.traceback import get_current_meta

from fuser.frontend.torch_backend.graphs.nodes import inverse, overlaps_itself
from fuser.runtime.common.torch_private import OpOverload

Decomposition = Callable[..., Any]
Layout = Callable[[Tensor, Sequence[Tensor]], Sequence[int] | None]
"""From a result and the op's tensor operands, the result's dimensions from outermost to innermost.
None accepts any layout."""

_is_tracing_whole: ContextVar[bool] = ContextVar("is_tracing_whole", default=False)


def contiguous(result: Tensor, operands: Sequence[Tensor]) -> Sequence[int]:
    return range(result.ndim)


def any_layout(result: Tensor, operands: Sequence[Tensor]) -> None:
    return None


def like_input(result: Tensor, operands: Sequence[Tensor]) -> Sequence[int]:
    """As `empty_like` lays out its result."""
    x = operands[0]
    return range(result.ndim) if x.ndim != result.ndim or _is_contiguous(x) else x.dim_order()


def elementwise(result: Tensor, operands: Sequence[Tensor]) -> Sequence[int]:
    """As `TensorIterator` does: the first operand that orders two dimensions decides."""
    if len(operands) == 1 or not result.ndim or all(map(_is_contiguous, operands)):
        return like_input(result, operands)
    order: Sequence[int] = torch.eq(operands[0], operands[1]).dim_order()
    return order


def memory_format(result: Tensor, operands: Sequence[Tensor]) -> Sequence[int]:
    """Channels last if the input is, and otherwise contiguous."""
    channels_last = (0, *range(2, result.ndim), 1)
    is_last = result.ndim in (4, 5) and like_input(result, operands) == channels_last
    return channels_last if is_last else range(result.ndim)


def by_device(*, cpu: Layout, gpu: Layout) -> Layout:
    return lambda result, operands: (cpu if result.is_cpu else gpu)(result, operands)


def like_input_if_in_place(result: Tensor, operands: Sequence[Tensor]) -> Sequence[int]:
    """`x.tril_()` arrives as `x.tril()`, which is contiguous. Only the source tells them apart."""
    sources = get_current_meta().get("source_fn_stack") or [("", "")]
    called = sources[-1][1]
    is_in_place = str(getattr(called, "__name__", called)).partition(".")[0].endswith("_")
    return (like_input if is_in_place else contiguous)(result, operands)


def conforming(decomposition: Decomposition, layout: Layout, dtype_of: int | None) -> Decomposition:
    """`dtype_of` is the position of the argument whose dtype the results have. With None they keep
    the dtype that promotion gave them."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        returned = decomposition(*args, **kwargs)
        if returned is NotImplemented:
            return returned
        operands = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        results: list[Tensor] = []
        for result in [returned] if isinstance(returned, Tensor) else returned:
            dtype = result.dtype if dtype_of is None else args[dtype_of].dtype
            if not torch.can_cast(result.dtype, dtype):
                return NotImplemented  # ATen raises torch's error
            order = layout(result, operands)
            is_fresh = not any(_share_memory(result, other) for other in (*operands, *results))
            if not is_fresh or result.dtype != dtype or not _has_order(result, order):
                result = _copy(result, dtype, result.dim_order() if order is None else order)
            results.append(result)
        return results[0] if isinstance(returned, Tensor) else tuple(results)

    return decompose


def whole(op: OpOverload) -> Decomposition:
    """Decomposes `op` into itself, for an op with a rule whose meta function has a wrong layout."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        tensors = (arg for arg in args if isinstance(arg, Tensor))
        if _is_tracing_whole.get() or all(map(_is_contiguous, tensors)):
            return NotImplemented
        token = _is_tracing_whole.set(True)
        try:
            return op(*args, **kwargs)
        finally:
            _is_tracing_whole.reset(token)

    return decompose


def unexpanded(op: OpOverload) -> Decomposition:
    """Eager copies an expanded first operand, but torch 2.11 infers an expanded result."""

    def decompose(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return op(x.clone(), *args, **kwargs) if overlaps_itself(x) else NotImplemented

    return decompose


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return b.layout is torch.strided and a.untyped_storage() is b.untyped_storage()


def _is_contiguous(x: Tensor) -> bool:
    return _has_order(x, range(x.ndim))


def _has_order(x: Tensor, order: Sequence[int] | None) -> bool:
    """Whether `x` is dense in that order. This adds no guard on a symbolic size."""
    sizes, strides, expected = x.shape, x.stride(), 1
    for dim in reversed(order or ()):
        if not (
            statically_known_true(strides[dim] == expected)
            or statically_known_true(sizes[dim] == 1)
        ):
            return False
        expected *= sizes[dim]
    return True


def _copy(x: Tensor, dtype: torch.dtype, order: Sequence[int]) -> Tensor:
    """Only the layout of the zeros is used."""
    zeros = torch.zeros([x.shape[dim] for dim in order], dtype=dtype, device=x.device)
    model = zeros.permute(inverse(order))
    copy: Tensor = torch.ops.aten.copy.default(model, x)
    return copy
