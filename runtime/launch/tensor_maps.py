"""The tensor maps that a launch passes to TMA. Each names an address, and is kept for that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from fuser.dialects.ptx import FAR

MAP_BYTES = 128
# torch's allocator hands out the same few addresses step after step.
_MAX_ADDRESSES = 64


class TensorMaps(dict[int, bytes]):
    """Those of one parameter at one set of sizes, by the address of the tensor."""

    def __init__(
        self, encode: Callable[[int, Sequence[int]], bytes], shift: int, layout: Sequence[int]
    ) -> None:
        """The map starts `shift` bytes after the tensor does."""
        self._encode, self._shift, self._layout = encode, shift, layout

    def __missing__(self, address: int) -> bytes:
        if len(self) >= _MAX_ADDRESSES:
            self.clear()
        encoded = self[address] = self._encode(address + self._shift, self._layout)
        return encoded


def _unsigned(stride: int) -> int:
    """Addresses wrap around at 64 bits, which gives a negative stride at the coordinate `FAR`."""
    return stride if stride >= 0 else stride + 2**64 // FAR


def encode_tiled(
    itemsize: int, is_loaded: bool, box: Sequence[int], address: int, layout: Sequence[int]
) -> Any:
    """The driver's status and map. `layout` has the sizes, and then the strides."""
    # Loaded floats of 32 bits are factors. TMA rounds them, where wgmma would cut their bits off.
    element = "TFLOAT32" if is_loaded and itemsize == 4 else f"UINT{8 * itemsize}"
    types, rank = driver.CUtensorMapDataType, len(box)
    swizzle = f"{box[0] * itemsize}B" if box[0] * itemsize > 16 else "NONE"
    return driver.cuTensorMapEncodeTiled(
        getattr(types, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        rank,
        address,
        [driver.cuuint64_t(size) for size in layout[:rank]],
        [driver.cuuint64_t(_unsigned(stride * itemsize)) for stride in layout[rank:]],
        [driver.cuuint32_t(length) for length in box],
        [driver.cuuint32_t(1)] * rank,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
