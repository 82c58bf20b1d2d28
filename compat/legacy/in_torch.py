"""`torch._C._nvfuser`, the generation of 2022."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.compat.legacy import definition
from fuser.compat.legacy.cache import FusionCache
from fuser.compat.legacy.definition import Fusion
from fuser.compat.legacy.handles import Scalar, Tensor
from fuser.frontend.graph.data_type import DataType
from fuser.frontend.graph.layouts import check_strides

__all__ = [
    "DataType",
    "Fusion",
    "FusionCache",
    "FusionDefinition",
    "Scalar",
    "Tensor",
    "compute_contiguity",
]


class FusionDefinition(definition.FusionDefinition):
    def __init__(self, fusion: Fusion, max_length: int = 1024) -> None:
        if not isinstance(fusion, Fusion):
            raise TypeError(f"expected the Fusion to define, got {type(fusion).__name__}")
        super().__init__(fusion, max_length)


def compute_contiguity(sizes: Sequence[int], strides: Sequence[int]) -> list[bool]:
    """Whether each dimension directly follows the next one in memory."""
    check_strides(sizes, strides)
    dense = [size * stride for size, stride in zip(sizes[1:], strides[1:])]
    return [stride == expected for stride, expected in zip(strides, [*dense, 1])]
