"""Weights as views of storages, so that those which share memory still do after loading."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.dialects.common.integers import span
from fuser.dialects.common.tensor import ALIGNMENT
from fuser.runtime.common.torch_private import storage_key
from fuser.runtime.exported.manifest import Weight


class Storages:
    """The memory of some tensors. Of each storage, only the part that they span is kept."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        sharing: dict[int, list[torch.Tensor]] = {}
        for tensor in tensors:
            sharing.setdefault(storage_key(tensor), []).append(tensor)
        self.parts: list[torch.Tensor] = []
        self._places: dict[int, tuple[int, int]] = {}
        for key, views in sharing.items():
            starts, ends = zip(*map(_byte_range, views))
            start = min(starts) // ALIGNMENT * ALIGNMENT
            whole = torch.empty(0, dtype=torch.uint8, device=views[0].device)
            self._places[key] = len(self.parts), start
            self.parts.append(whole.set_(views[0].untyped_storage())[start : max(ends)])

    def describe(self, tensor: torch.Tensor, names: Sequence[str]) -> Weight:
        storage, start = self._places[storage_key(tensor)]
        offset = int(tensor.storage_offset()) - start // tensor.itemsize
        dtype = name_of_dtype(tensor.dtype)
        return Weight(tuple(names), storage, dtype, tuple(tensor.shape), tensor.stride(), offset)


def view_of(weight: Weight, storages: Sequence[torch.Tensor]) -> torch.Tensor:
    """torch refuses a view that reaches past its storage."""
    storage, dtype = storages[weight.storage], dtype_named(weight.dtype)
    elements = storage[: len(storage) // dtype.itemsize * dtype.itemsize].view(dtype)
    return elements.as_strided(weight.shape, weight.strides, weight.offset)


def name_of_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"torch has no dtype {name}")
    return dtype


def spans_meet(a: torch.Tensor, b: torch.Tensor) -> bool:
    (start, end), (other_start, other_end) = _byte_range(a), _byte_range(b)
    return storage_key(a) == storage_key(b) and max(start, other_start) < min(end, other_end)


def _byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    """Counted from the start of the storage."""
    first = int(tensor.storage_offset())
    end = first + span(tensor.shape, tensor.stride())
    return first * tensor.itemsize, end * tensor.itemsize
