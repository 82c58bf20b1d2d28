"""The layouts of the `ptx` dialect's instructions, as the hardware defines them.

They are written from the PTX manual's formulas and share nothing with the lowering's tables, so
that one mistake cannot pass both. All addresses are bytes of shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fuser.runtime.simulator.memory import CheckedMemory, SimulationError
from fuser.runtime.simulator.scalars import Array

_LANES = np.arange(32)
_SWIZZLE_MODES = {128: 1, 64: -2}
"""The top two bits of a descriptor for each length of a row, as a signed number."""


def swizzled(addresses: Array, row_bytes: int = 128) -> Array:
    return addresses ^ ((addresses >> 7 & row_bytes // 16 - 1) << 4)


def rounded_to_tf32(values: Array) -> Array:
    """To the nearest number with 10 bits after the point, and to the even one of two."""
    bits = values.view(np.uint32)
    rounded = (bits + 0xFFF + (bits >> 13 & 1)) >> 13 << 13
    return np.where(np.isnan(values), values, rounded.view(np.float32))


def descriptor(address: int, leading: int, row_bytes: int) -> int:
    if address % 16:
        raise SimulationError("misaligned matrix: a descriptor counts in 16 bytes")
    layout = _SWIZZLE_MODES[row_bytes] << 62 | 8 * row_bytes >> 4 << 32
    return layout | max(leading >> 4, 1) << 16 | address >> 4


@lru_cache(maxsize=256)
def factor_addresses(bits: int, count: int, is_transposed: bool, itemsize: int) -> Array:
    """Those of a factor of one `wgmma`: `count` rows or columns, by 32 bytes of the shared axis."""
    start, leading, stride = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    row = next((row for row, mode in _SWIZZLE_MODES.items() if mode == bits >> 62), None)
    if not row or start % (8 * row) >= (16 if is_transposed else row):
        raise SimulationError("a descriptor must name the start of a swizzle of 64 or 128 bytes")
    mn, k = np.ogrid[:count, : 32 // itemsize]
    if is_transposed:
        width = row // itemsize
        offsets = mn // width * leading + mn % width * itemsize + k // 8 * stride + k % 8 * row
    else:
        offsets = mn // 8 * stride + mn % 8 * row + k * itemsize
    return swizzled(start + offsets, row)


def accumulator_places(columns: int) -> tuple[Array, Array]:
    """For each register and lane of a warp, the row of its 16 and the column."""
    register = np.arange(columns // 2)[:, None]
    rows = _LANES // 4 + 8 * (register // 2 % 2)
    return rows, 8 * (register // 4) + 2 * (_LANES % 4) + register % 2


def mma_factors(lhs: Array, rhs: Array) -> tuple[Array, Array]:
    """The two matrices of an `mma.sync`, from their values by warp, register, lane and half."""
    a, b = (np.empty((*lhs.shape[:-3], 16, columns), lhs.dtype) for columns in (16, 8))
    register, lane, half = np.ogrid[:4, :32, :2]
    group, k = lane // 4, 2 * (lane % 4) + half
    a[..., group + 8 * (register % 2), k + 8 * (register // 2)] = lhs
    b[..., k + 8 * register[:2], group] = rhs
    return a, b


def matrix_addresses(rows: Array, is_transposed: bool = False) -> Array:
    """For `ldmatrix` and `stmatrix`, given each lane's row: those by register, lane and half."""
    if (rows % 16).any():
        raise SimulationError("misaligned row of ldmatrix or stmatrix")
    if is_transposed:
        matrix, lane, half = np.ogrid[:4, :32, :2]
        return rows[8 * matrix + 2 * (lane % 4) + half] + 2 * (lane // 4)
    starts = rows[8 * np.arange(4)[:, None] + _LANES // 4] + 4 * (_LANES % 4)
    return starts[..., None] + np.array([0, 2])


@dataclass(frozen=True)
class TensorMap:
    memory: CheckedMemory
    offset: int
    sizes: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]

    def __post_init__(self) -> None:
        vector = 16 // self.memory.data.itemsize
        if any(each % vector for each in (self.offset, *self.strides[1:])):
            raise SimulationError(f"misaligned tensor map of {self.memory.name}")

    def elements(self, coordinates: Sequence[int]) -> tuple[Array, Array]:
        """The indices of a box's elements in order, and which of them lie inside the tensor."""
        if coordinates[0] * self.memory.data.itemsize % 16:
            raise SimulationError(f"misaligned box of {self.memory.name}")
        at, is_inside = np.asarray(self.offset), np.asarray(True)
        dims = zip(coordinates, self.box, self.sizes, self.strides)
        for first, length, size, stride in reversed(list(dims)):
            positions = first + np.arange(length)
            at = at[..., None] + positions * stride
            is_inside = is_inside[..., None] & (positions >= 0) & (positions < size)
        return at.ravel(), is_inside.ravel()
