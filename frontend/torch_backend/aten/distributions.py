"""More random ops, made from the fractions that `torch.rand` gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fuser.frontend.torch_backend.aten.random import unless_eager

# A fraction has 53 bits, so up to here no integer is a millionth likelier than another. The draws
# of keys have a wider range, and so stay with ATen.
_MAX_RANGE = 2**32


def _randint_between(low: int, high: int, size: Sequence[int], **settings: Any) -> Any:
    dtype = settings.pop("dtype", None) or torch.int64
    if dtype not in (torch.int32, torch.int64) or type(low) is not int or type(high) is not int:
        return NotImplemented
    limits = torch.iinfo(dtype)
    if not limits.min <= low < high <= min(limits.max, low + _MAX_RANGE):
        return NotImplemented
    fractions = torch.rand(size, dtype=torch.float64, **settings)
    return ((fractions * (high - low)).long() + low).to(dtype)


def _randint(high: int, size: Sequence[int], **settings: Any) -> Any:
    return _randint_between(0, high, size, **settings)


def _exponential(x: Tensor, rate: float = 1, *, generator: object = None) -> Any:
    if generator is not None or not x.is_floating_point() or not rate > 0:
        return NotImplemented
    wide = torch.promote_types(x.dtype, torch.float32)
    # Samplers divide by the result, so it must not be zero.
    fractions = torch.rand_like(x, dtype=wide).clamp_min(torch.finfo(wide).eps / 2)
    return ((1 - fractions).log() * (-1 / rate)).to(x.dtype)


DISTRIBUTIONS = {
    name: unless_eager(name, decomposition)
    for name, decomposition in (
        ("randint.default", _randint),
        ("randint.low", _randint_between),
        ("exponential.default", _exponential),
    )
}
