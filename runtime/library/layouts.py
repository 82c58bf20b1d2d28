"""Brings a tensor that torch made into the layout that kernels were compiled for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fuser.dialects.common.tensor import Passing, Tensor
from fuser.runtime.common.signature import misalignment
from fuser.runtime.common.torch_private import is_lazy_zero


def conform(
    result: torch.Tensor,
    sizes: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    function: str,
) -> torch.Tensor:
    """`result` of `function`, copied if need be. Other sizes or another dtype are an error."""
    if (list(result.shape), result.dtype) != (list(sizes), dtype):
        raise RuntimeError(
            f"{function}: expected a result of size {list(sizes)} and dtype {dtype}, as declared, "
            f"got one of size {list(result.shape)} and dtype {result.dtype}"
        )
    result = with_plain_memory(result)
    return _copy(result, strides) if misalignment(result) else with_strides(result, strides)


def in_declared_layouts(declared: Sequence[Tensor], inputs: Sequence[Any]) -> list[Any]:
    """`inputs`, with a copy for each tensor whose strides are not those that its sizes imply."""
    pairs = list(zip(declared, inputs, strict=True))
    values = {kind.binds.name: value for kind, value in pairs if kind.binds is not None}
    tensors = [(n, *pair) for n, pair in enumerate(pairs) if pair[0].passing is Passing.MEMORY]
    for _, kind, value in tensors:
        for expr, number in zip((*kind.shape, *kind.layout), (*value.shape, *value.stride())):
            values.setdefault(expr.name, number)
    conformed = list(inputs)
    for position, kind, value in tensors:
        strides = [stride.evaluate(values) for stride in kind.layout]  # type: ignore[arg-type]
        conformed[position] = with_strides(with_plain_memory(value), strides)
    return conformed


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """`tensor`, copied if it steps through memory otherwise."""
    steps = zip(tensor.shape, tensor.stride(), strides)
    is_alike = not tensor.numel() or all(size == 1 or own == wanted for size, own, wanted in steps)
    return tensor if is_alike else _copy(tensor, strides)


def with_plain_memory(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, copied if it is lazily conjugated, negated or zero, which tracing does not see."""
    is_lazy = tensor.is_conj() or tensor.is_neg() or is_lazy_zero(tensor)
    return tensor.clone() if is_lazy else tensor


def _copy(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    copy = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct].copy_(tensor[distinct])
    return copy
