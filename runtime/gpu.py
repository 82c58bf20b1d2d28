"""Loads kernels and launches them, through the CUDA driver, on torch's current stream."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver

from fuser.dialects.dtypes import DType
from fuser.dialects.tensor import Passing, Tensor
from fuser.runtime.nvrtc import compile_source
from fuser.runtime.plan import Kernel, Launch
from fuser.runtime.torch_types import TORCH_DTYPES

_SLOT_BYTES = 16  # room for any parameter
_PORTABLE_CLUSTER = 8
_DEFAULT_SHARED_BYTES = 48 * 1024
_FORMATS = {DType.i1: "?", DType.i32: "i", DType.i64: "q", DType.f64: "d"}


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA error: {result[0].name}")
    return result[-1]


@cache
def _primary_context(index: int) -> Any:
    _checked(driver.cuInit(0))
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))


@cache
def _load(kernel: Kernel, arch: int, index: int) -> Any:
    cubin, config = compile_source(kernel.source, arch).cubin, kernel.config
    _checked(driver.cuCtxPushCurrent(_primary_context(index)))
    try:
        module = _checked(driver.cuModuleLoadData(cubin))
        function = _checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
        attributes = driver.CUfunction_attribute
        if config.shared_bytes > _DEFAULT_SHARED_BYTES:
            attribute = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(function, attribute, config.shared_bytes))
        if config.cluster > _PORTABLE_CLUSTER:
            attribute = attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            _checked(driver.cuFuncSetAttribute(function, attribute, 1))
        return function
    finally:
        _checked(driver.cuCtxPopCurrent())


def pack_size(value: int, type_name: str, index_bits: int) -> bytes:
    if type_name == "Divisor":
        shift = (max(value, 1) - 1).bit_length()
        multiplier = ((1 << shift) - value << index_bits) // value + 1 if value else 0
        return struct.pack("II" if index_bits == 32 else "QQ", multiplier, shift)
    bits = index_bits if type_name == "Index" else 64
    return (value % (1 << bits)).to_bytes(bits // 8, "little")


def pack_scalar(value: Any, dtype: DType) -> bytes:
    if dtype in _FORMATS:
        return struct.pack(
            _FORMATS[dtype], value.item() if isinstance(value, torch.Tensor) else value
        )
    element = torch.as_tensor(value, dtype=TORCH_DTYPES[dtype], device="cpu").detach()
    return element.reshape(1).view(torch.uint8).numpy().tobytes()


class GpuLaunch:
    """One launch for one set of sizes. A call only patches in the pointers and the scalars."""

    def __init__(
        self,
        step: Launch,
        slots: Sequence[Tensor],
        values: Mapping[str, int],
        arch: int,
        index: int,
    ) -> None:
        kernel, config = step.kernel, step.kernel.config
        self._index, self._lock = index, threading.Lock()
        count = len(step.args) + len(step.sizes)
        self._buffer = ctypes.create_string_buffer(_SLOT_BYTES * count)
        places = [_SLOT_BYTES * position for position in range(count)]
        self._pointers = (ctypes.c_void_p * count)(
            *(ctypes.addressof(self._buffer) + p for p in places)
        )
        for place, size, name in zip(places[len(step.args) :], step.sizes, kernel.size_types):
            self._write(place, pack_size(size.evaluate(values), name, config.index_bits))
        self._tensors: list[tuple[int, int, int]] = []
        self._scalars: list[tuple[int, int, DType]] = []
        for place, slot in zip(places, step.args):
            kind = slots[slot]
            if kind.passing is Passing.MEMORY:
                self._tensors.append(
                    (place, slot, kind.offset.evaluate(values) * kind.dtype.itemsize)
                )
            else:
                self._scalars.append((place, slot, kind.dtype))
        grid, block = (step.blocks.evaluate(values), 1, 1), (config.threads, 1, 1)
        self._launch = _load(kernel, arch, index), *grid, *block, config.shared_bytes

    def _write(self, place: int, data: bytes) -> None:
        self._buffer[place : place + len(data)] = data  # type: ignore[call-overload]

    def __call__(self, slots: list[Any]) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        with self._lock:
            for place, slot, offset in self._tensors:
                struct.pack_into("Q", self._buffer, place, slots[slot].data_ptr() - offset)
            for place, slot, dtype in self._scalars:
                self._write(place, pack_scalar(slots[slot], dtype))
            _checked(driver.cuCtxPushCurrent(_primary_context(self._index)))
            try:
                _checked(
                    driver.cuLaunchKernel(
                        *self._launch, stream, ctypes.addressof(self._pointers), 0
                    )
                )
            finally:
                driver.cuCtxPopCurrent()
