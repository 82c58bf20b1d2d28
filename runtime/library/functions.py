"""The functions that `fusion.library` can name. Their signatures are in the dialect's table."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor

from fuser.dialects.fusion.library import KEYWORDS
from fuser.runtime.collectives.ops import COLLECTIVES
from fuser.runtime.common import torch_private
from fuser.runtime.common.torch_types import BITS, is_narrow
from fuser.runtime.library import attention
from fuser.runtime.library.philox import take_state
from fuser.runtime.library.torch_elementwise import from_order, in_order


def call_library(
    function: str, args: Sequence[Any], sizes: Sequence[int], options: str, device: torch.device
) -> Sequence[Tensor]:
    """The results, in whatever layout torch gives them. A scalar input is a Python number."""
    names, constants = _parse(options)
    count = len(args) - len(names)
    # Only a 0-dim operand can be elsewhere. Keywords stay there, to be read without a wait.
    operands: list[object] = [torch.as_tensor(arg, device=device) for arg in args[:count]]
    is_autocast = torch.is_autocast_enabled(device.type)
    with (
        torch.no_grad(),
        torch.autocast(device.type, enabled=False) if is_autocast else nullcontext(),
    ):
        results = _FUNCTIONS[function](
            *(operands or [device]), *sizes, **constants, **dict(zip(names, args[count:]))
        )
    return [results] if isinstance(results, Tensor) else results


@cache
def _parse(options: str) -> tuple[list[str], dict[str, Any]]:
    constants = json.loads(options or "{}")
    return constants.pop(KEYWORDS, []), constants


def _product(function: Callable[..., Tensor], *operands: Tensor, **extra: Tensor) -> Tensor:
    """torch multiplies no matrices of fp8, whose values are all those of bfloat16 too."""
    dtype = operands[0].dtype
    if dtype.itemsize > 1 or not dtype.is_floating_point:
        return function(*operands, **extra)
    return function(*(x.bfloat16() for x in (*operands, *extra.values()))).to(dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None or (weight.ndim == 2 and bias.shape == weight.shape[:1]):
        return torch.nn.functional.linear(x, weight, bias)
    return torch.nn.functional.linear(x, weight).add_(bias)


def _grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    if _suits_grouped_kernel(a, b):
        return torch_private.grouped_mm(a, b, offsets)
    ends, length = offsets.tolist(), a.shape[0] if b.ndim == 3 else b.shape[a.ndim - 2]
    if any(start > end for start, end in pairwise([0, *ends, length])):
        raise RuntimeError(f"grouped_mm: offsets must ascend from 0 to at most {length}: {ends}")
    stack = [len(ends)] if a.ndim == b.ndim else []
    result, multiply = a.new_zeros(*stack, a.shape[-2], b.shape[-1]), partial(_product, torch.mm)
    for group, span in enumerate(slice(*pair) for pair in pairwise([0, *ends])):
        if stack:
            result[group] = multiply(a[:, span], b[span])
        elif b.ndim == 3:
            result[span] = multiply(a[span], b[group])
        else:
            result[:, span] = multiply(a[group], b[:, span])
    return result


def _suits_grouped_kernel(a: Tensor, b: Tensor) -> bool:
    """torch's kernel reads the offsets on the GPU, but wants each group on a 16-byte boundary.
    Only groups of whole rows are sure to be."""
    return (
        a.is_cuda
        and a.dtype is torch.bfloat16
        and b.ndim == 3
        and a.is_contiguous()
        and (b.is_contiguous() or b.mT.is_contiguous())
        and min(*a.shape, *b.shape) > 0
        and all(size % 8 == 0 for size in b.shape[1:])
        and all(x.data_ptr() % 16 == 0 for x in (a, b))
        and torch.cuda.get_device_capability(a.device)[0] in (9, 10)
    )


def _sort(x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    values, indices = torch.sort(in_order(x), dim=dim, descending=descending, stable=True)
    return [from_order(values, x.dtype), indices]


def _argsort(x: Tensor, dim: int, descending: bool, stable: bool) -> Tensor:
    return torch.argsort(in_order(x), dim=dim, descending=descending, stable=stable)


def _topk(x: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> list[Tensor]:
    values, indices = torch.topk(in_order(x), k, dim, largest, sorted)
    return [from_order(values, x.dtype), indices]


def _accumulate(function: Callable[..., Tensor], x: Tensor, dim: int) -> Tensor:
    """Like all scans, it gives float32 for a narrow float."""
    if x.dtype is torch.uint64:
        return function(x.view(torch.int64), dim).view(x.dtype)
    if x.dtype is torch.bool:
        return function(x, dim).bool()
    return function(x, dim, dtype=torch.float32 if is_narrow(x.dtype) else x.dtype)


def _running_extreme(function: Callable[..., Any], x: Tensor, dim: int) -> Tensor:
    dtype = torch.float32 if is_narrow(x.dtype) else x.dtype
    return from_order(function(in_order(x), dim).values, dtype)


def _dense_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _scatter(x: Tensor, index: Tensor, source: Tensor, dim: int) -> Tensor:
    result, bits = _dense_copy(x), BITS.get(x.itemsize, x.dtype)
    result.view(bits).scatter_(dim, index.long(), source.view(bits))
    return result


def _index_put_accumulate(x: Tensor, index: Tensor, value: Tensor) -> Tensor:
    dtype = {torch.uint64: torch.int64}.get(
        x.dtype, torch.float32 if is_narrow(x.dtype) else x.dtype
    )
    result = x.to(dtype, memory_format=torch.contiguous_format, copy=True)
    return result.index_put_((index.long(),), value.to(dtype), accumulate=True).to(x.dtype)


def _refuse(device: torch.device, message: str) -> NoReturn:
    raise RuntimeError(message)


# A function without operands is given the device.
_FUNCTIONS: dict[str, Callable[..., Tensor | Sequence[Tensor]]] = {
    "matmul": partial(_product, torch.matmul),
    "linear": partial(_product, _linear),
    "grouped_mm": _grouped_mm,
    "sdpfa_fwd": attention.forward,
    "sdpfa_bwd": attention.backward,
    "sort": _sort,
    "argsort": _argsort,
    "topk": _topk,
    "cumsum": partial(_accumulate, torch.cumsum),
    "cumprod": partial(_accumulate, torch.cumprod),
    "cummin": partial(_running_extreme, torch.cummin),
    "cummax": partial(_running_extreme, torch.cummax),
    "scatter": _scatter,
    "index_put_accumulate": _index_put_accumulate,
    "philox_state": take_state,
    "refuse": _refuse,
    **COLLECTIVES,
}
