"""The `_foreach_` ops, as one op for each tensor.

The tensors' ops then fuse like any others, whether a program says `_foreach_` or has a loop, and
`batch-calls` makes one launch of the kernels that come out equal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

_NAMESAKES = """
    abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac
    lerp lgamma log log10 log1p log2 mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt
    sub tan tanh trunc
"""


def _powsum(x: Tensor, order: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    """A norm before its root is taken. Narrow powers would overflow."""
    magnitudes = x.to(dtype or x.dtype).abs()
    wide = magnitudes.to(torch.promote_types(magnitudes.dtype, torch.float32))
    return wide.pow(order).sum().to(magnitudes.dtype)


_PER_TENSOR: dict[str, Callable[..., Tensor]] = {
    **{f"_foreach_{name}": getattr(torch, name) for name in _NAMESAKES.split()},
    "_foreach_addcmul.Scalar _foreach_addcmul.ScalarList": (
        lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value)
    ),
    "_foreach_addcdiv.Scalar _foreach_addcdiv.ScalarList": (
        lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value)
    ),
    "_foreach_maximum": torch.clamp_min,  # unlike `maximum`, it takes a scalar too
    "_foreach_minimum": torch.clamp_max,
    "_foreach_max": torch.amax,
    "_foreach_norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "_foreach_powsum": _powsum,
    "_foreach_copy": torch.ops.aten.copy,
    "_foreach_zero": torch.zeros_like,
}


def _for_each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    """Calls `function` for each position in the lists. Other arguments go to every call."""
    count = next(len(arg) for arg in args if isinstance(arg, Sequence))
    columns = [arg if isinstance(arg, Sequence) else [arg] * count for arg in args]
    return [function(*row, **kwargs) for row in zip(*columns)]


FOREACH_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    names: partial(_for_each, function) for names, function in _PER_TENSOR.items()
}
