"""torch's example values as our types."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.tensor import OBJECT, Passing, Tensor
from fuser.frontend.torch_backend.aten.rules import Untranslatable, refuse_if
from fuser.frontend.torch_backend.aten.sizes import Sizes
from fuser.frontend.torch_backend.graphs.nodes import is_dense, overlaps_itself
from fuser.runtime.common.torch_types import DTYPES

_SCALAR_TYPES: dict[type, DType] = {
    bool: DType.i1,
    int: DType.i64,
    float: DType.f64,
    torch.SymBool: DType.i1,
    torch.SymInt: DType.i64,
    torch.SymFloat: DType.f64,
}


class Types:
    """For a function that runs on `device`."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self._sizes, self._device = sizes, device
        self._known: dict[int, tuple[Any, Tensor | Untranslatable]] = {}

    def declare(self, example: Any) -> Tensor:
        """With the traced layout. Raises `Untranslatable`."""
        if id(example) not in self._known:
            try:
                self._known[id(example)] = example, self._declare(example)
            except Untranslatable as reason:
                self._known[id(example)] = example, reason
        if isinstance(found := self._known[id(example)][1], Untranslatable):
            raise Untranslatable(*found.args)
        return found

    def of(self, example: Any) -> Tensor:
        try:
            return self.declare(example)
        except Untranslatable:
            return OBJECT

    def of_result(self, example: Any, is_unreliable: bool) -> Tensor:
        """Tracing can give a new tensor its operand's overlap, which the real one will not have."""
        declared = self.of(example)
        if is_unreliable and declared.passing is Passing.MEMORY and overlaps_itself(example):
            dense = Tensor(declared.dtype, declared.shape)
            return replace(dense, strides=dense.layout)
        return declared

    def is_known(self, example: Any) -> bool:
        return self.of(example) is not OBJECT

    def is_in_memory(self, example: Any) -> bool:
        return self.of(example).passing is Passing.MEMORY

    def _declare(self, example: Any) -> Tensor:
        if type(example) in _SCALAR_TYPES:
            return Tensor(_SCALAR_TYPES[type(example)], passing=Passing.SCALAR)
        refuse_if(
            not isinstance(example, torch.Tensor), "an operand is neither a tensor nor a number"
        )
        dtype = DTYPES.get(example.dtype)
        if dtype is None or dtype is DType.u64:
            raise Untranslatable(f"{example.dtype} is not supported")
        refuse_if(not is_dense(example), "a tensor is not dense")
        refuse_if(example.is_conj() or example.is_neg(), "a tensor is lazily conjugated or negated")
        if (place := example.device) != self._device:
            is_by_value = place.type == "cpu" and not example.ndim
            refuse_if(not is_by_value, f"a tensor is on {place}")
            return Tensor(dtype, passing=Passing.HOST)
        shape, strides = (
            tuple(map(self._sizes, each)) for each in (example.shape, example.stride())
        )
        expanded = frozenset(d for d, stride in enumerate(strides) if stride == 0 and shape[d] != 1)
        return Tensor(dtype, shape, expanded, strides or None)
