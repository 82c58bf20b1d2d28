"""Loads kernels and launches them, through the CUDA driver, on torch's current stream."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from cuda.bindings import driver

from fuser.dialects.common.batch import BatchConstant
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import Passing
from fuser.runtime.common import torch_private
from fuser.runtime.common.devices import ClusterTooLarge
from fuser.runtime.common.diagnostics import traced
from fuser.runtime.common.python_source import integer
from fuser.runtime.common.torch_types import TORCH_DTYPES
from fuser.runtime.compile.nvrtc import Binary, require_driver
from fuser.runtime.compile.plan import Kernel, Launch, Plan, Row
from fuser.runtime.compile.tensor_maps import TensorMap
from fuser.runtime.launch.host import LauncherWriter, variable
from fuser.runtime.launch.pools import pooled_slots
from fuser.runtime.launch.tensor_maps import MAP_BYTES, TensorMaps, encode_tiled

_PORTABLE_CLUSTER = 8
_DEFAULT_SHARED_BYTES = 48 * 1024
_NO_CONTEXT = driver.CUresult.CUDA_ERROR_INVALID_CONTEXT, driver.CUresult.CUDA_ERROR_INVALID_HANDLE
_FORMATS = {DType.i1: "?", DType.i32: "i", DType.i64: "q", DType.u64: "Q", DType.f64: "d"}

Parameter = tuple[str, str]
"""A `struct` format, and the code for its values."""


class GpuWriter(LauncherWriter):
    """Its launcher packs a kernel's parameters into a buffer that the driver's array of pointers
    already points into, which is much faster than handing the bindings a tuple."""

    def __init__(
        self, plan: Plan, device: torch.device, is_timed: bool, binaries: Mapping[str, Binary]
    ) -> None:
        super().__init__(plan, device, is_timed)
        self._index, self._binaries = device.index, binaries
        self._pooled = pooled_slots(plan)

    def body(self) -> None:
        source, index = self.source, integer(self._index)
        enter, leave = (source.constant("switch", f) for f in torch_private.device_switches())
        source.line(f"previous = {enter}({index})")
        with source.block("try"):
            self.after_fence()
            super().body()
        with source.block("finally"):
            source.line(f"if previous != {index}: {leave}(previous)")

    def after_fence(self) -> None:
        current_stream = self.source.constant("stream", torch_private.raw_stream_getter())
        self.source.line(f"stream = {current_stream}({integer(self._index)})")

    def allocator(self) -> str:
        return self.source.constant("empty", torch_private.cuda_allocator())

    def allocate(self, slot: int) -> None:
        """The variable of a pooled slot holds the whole pool, and so keeps it alive."""
        if not (share := self._pooled.get(slot)):
            super().allocate(slot)
        elif share.first != slot:
            self.source.line(f"{variable(slot)} = {variable(share.first)}")
        else:
            size, dtype = integer(share.pool_bytes), self.source.constant("dtype", torch.uint8)
            self.source.line(f"{variable(slot)} = {self.allocator()}(({size}, ), (1, ), {dtype})")

    def launch(self, step: Launch) -> None:
        source, kernel, config = self.source, step.kernel, step.kernel.config
        parameters = self._table(step) if step.batch else self._parameters(kernel, *step.rows)
        parameters += (self._tensor_map(step, each) for each in kernel.tensor_maps)
        block = _ParameterBlock([layout for layout, _ in parameters])
        function = _load(kernel, self._binaries[kernel.name], self._index)
        if config.cluster > 1:
            _require_room(kernel, function, self._index)
        name, blocks = source.constant("function", function), self.sizes.value(step.blocks)
        pointers = integer(block.address)
        if config.starts_early and not self.is_timed:
            launch = _early_launcher(config.threads, config.shared_bytes)
            args = f"{name}, {blocks}, stream, {pointers}"
        else:
            launch = driver.cuLaunchKernel
            shape = f"{blocks}, 1, 1, {integer(config.threads)}, 1, 1"
            args = f"{name}, {shape}, {integer(config.shared_bytes)}, stream, {pointers}, 0"
        values = "".join(f", {code}" for _, code in parameters)
        pack, buffer = source.constant("pack", block.pack), source.constant("buffer", block.buffer)
        recover = source.constant("recover", _recovery(launch, kernel.name, self._index))
        source.constant("block", block)  # keeps the pointers alive
        # The bindings release the GIL before the driver has copied the parameters.
        with source.block(f"with {source.constant('lock', threading.Lock())}"):
            source.line(f"{pack}({buffer}, 0{values})")
            source.line(f"status = {source.constant('launch', launch)}({args})[0]")
            source.line(f"if status: {recover}(status, {args})")

    def _parameters(self, kernel: Kernel, row: Row) -> list[Parameter]:
        bits = kernel.config.index_bits
        return [
            *map(self._constant, row.constants),
            *map(self._parameter, row.args),
            *(self._size(*pair, bits) for pair in zip(row.sizes, kernel.size_types)),
        ]

    def _table(self, step: Launch) -> list[Parameter]:
        """A column for each parameter. The unused entries start past the last block."""
        kernel, config = step.kernel, step.kernel.config
        unused = config.table_entries - len(step.batch)
        *columns, first_blocks = zip(*(self._parameters(kernel, row) for row in step.rows))
        past_the_end = self._size(step.blocks, kernel.size_types[-1], config.index_bits)
        padded = [_column(column, unused) for column in columns]
        return [*padded, _column([*first_blocks, *[past_the_end] * unused], 0)]

    def _constant(self, constant: BatchConstant) -> Parameter:
        packed = _scalar_bytes(constant.dtype)(constant.number)
        return f"{len(packed)}s", self.source.constant("number", packed)

    def _parameter(self, slot: int) -> Parameter:
        kind, name = self.plan.slots[slot], variable(slot)
        if share := self._pooled.get(slot):
            return "Q", f"{name}.data_ptr() + {integer(share.offset)}"
        if kind.passing is Passing.MEMORY:
            if kind.offset == 0:
                return "Q", f"{name}.data_ptr()"
            shift = self.sizes.value(kind.offset * kind.dtype.itemsize)
            return "q", f"{name}.data_ptr() - {shift}"  # an empty tensor's pointer may be null
        if kind.dtype in _FORMATS:
            return _FORMATS[kind.dtype], f"{name}.item()" if kind.passing is Passing.HOST else name
        convert = self.source.constant("convert", _scalar_bytes(kind.dtype))
        return f"{kind.dtype.itemsize}s", f"{convert}({name})"

    def _tensor_map(self, step: Launch, described: TensorMap) -> Parameter:
        slot = step.args[described.argument]
        offset, *layout = described.layout_in(step.sizes)
        type_ = self.plan.slots[slot]
        elements = type_.dtype.itemsize, slot not in step.written
        encode = partial(_encode_tensor_map, self._index, *elements, described.box)
        in_pool = self._pooled[slot].offset if slot in self._pooled else 0
        shift = self.sizes.value((offset - type_.offset) * type_.dtype.itemsize + in_pool)
        maps = self.source.constant("maps", partial(TensorMaps, encode))
        by_address = self.sizes.local(f"{maps}({shift}, {self.sizes.values(layout)})")
        return f"{MAP_BYTES}s", f"{by_address}[{variable(slot)}.data_ptr()]"

    def _size(self, size: Expr, type_name: str, index_bits: int) -> Parameter:
        value, bits = self.sizes.value(size), index_bits if type_name != "i64" else 64
        layout = "I" if bits == 32 else "Q"
        if type_name == "Divisor":
            prepare = self.source.constant("divisor", prepare_divisor)
            pair = self.sizes.local(f"{prepare}({value}, {integer(bits)})")
            return 2 * layout, f"{self.sizes.local(f'{pair}[0]')}, {self.sizes.local(f'{pair}[1]')}"
        return layout, self.sizes.local(f"{value} % {integer(1 << bits)}")


def _column(values: Sequence[Parameter], unused: int) -> Parameter:
    layouts, codes = zip(*values)
    return f"{''.join(layouts)}{unused * struct.calcsize(f'={layouts[0]}')}x", ", ".join(codes)


class _ParameterBlock:
    def __init__(self, layouts: list[str]) -> None:
        offsets, padded, size = [], "=", 0
        for layout in layouts:
            width = struct.calcsize(f"={layout}")
            offsets.append(size)
            padded += f"{layout}{-width % 8}x"
            size += width + -width % 8
        self.pack = struct.Struct(padded).pack_into
        self.buffer = (ctypes.c_uint64 * (size // 8))()
        start = ctypes.addressof(self.buffer)
        self._pointers = (ctypes.c_void_p * len(offsets))(*(start + each for each in offsets))
        self.address = ctypes.addressof(self._pointers)


def prepare_divisor(value: int, bits: int) -> tuple[int, int]:
    """The multiplier and the shift that `divide` of the prelude takes."""
    if not 0 < value < 1 << bits - 1:  # no index reaches such a divisor, so the quotient is 0
        return 0, bits - 1
    shift = (value - 1).bit_length()
    return (((1 << shift) - value) << bits) // value + 1, shift


def _scalar_bytes(dtype: DType) -> Callable[[Any], bytes]:
    def convert(value: Any) -> bytes:
        element = torch.as_tensor(value, dtype=TORCH_DTYPES[dtype], device="cpu")
        return ctypes.string_at(element.data_ptr(), dtype.itemsize)

    return convert


def _encode_tensor_map(
    index: int,
    itemsize: int,
    is_loaded: bool,
    box: Sequence[int],
    address: int,
    layout: Sequence[int],
) -> bytes:
    with _context(index):
        encoded = _checked(
            encode_tiled(itemsize, is_loaded, box, address, layout), " in a tensor map"
        )
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)


def _early_launcher(threads: int, shared_bytes: int) -> Callable[..., Any]:
    """Launches a kernel that may start before the one ahead of it in the stream has ended."""
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.sharedMemBytes = threads, shared_bytes
    config.attrs, config.numAttrs = [attribute], 1

    def launch(function: Any, blocks: int, stream: int, pointers: int) -> Any:
        config.gridDimX, config.hStream = blocks, stream
        return driver.cuLaunchKernelEx(config, function, pointers, 0)

    return launch


def _recovery(launch: Callable[..., Any], name: str, index: int) -> Callable[..., None]:
    def recover(status: Any, *args: Any) -> None:
        """A thread that has made no CUDA call yet has no context, and another library may have
        left one of its own."""
        if status in _NO_CONTEXT:
            if not int(_checked(driver.cuCtxGetCurrent())):
                _checked(driver.cuCtxSetCurrent(_primary_context(index)))
            with _context(index):
                (status,) = launch(*args)
        _checked((status,), f" at the launch of {name}")

    return recover


def _checked(result: tuple[Any, ...], where: str = "") -> Any:
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA out of memory{where}")
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA error{where}: {result[0].name}")
    return result[-1]


@cache
def _primary_context(index: int) -> Any:
    require_driver(_checked(driver.cuDriverGetVersion()))
    _checked(driver.cuInit(0))
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))


@contextmanager
def _context(index: int) -> Iterator[None]:
    _checked(driver.cuCtxPushCurrent(_primary_context(index)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


# Nothing is ever unloaded, since a captured CUDA graph may still launch it.
_functions: dict[tuple[int, bytes, int], Any] = {}


def _load(kernel: Kernel, binary: Binary, index: int) -> Any:
    config, attributes = kernel.config, driver.CUfunction_attribute
    key = index, binary.cubin, config.shared_bytes
    if key not in _functions:
        where = f" while loading {kernel.name}"
        with traced(f"loading {kernel.name} on cuda:{index}"), _context(index):
            module = _checked(driver.cuModuleLoadData(binary.cubin), where)
            function = _checked(driver.cuModuleGetFunction(module, kernel.symbol.encode()), where)
            if config.shared_bytes > _DEFAULT_SHARED_BYTES:
                attribute = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _checked(driver.cuFuncSetAttribute(function, attribute, config.shared_bytes), where)
            if config.cluster > _PORTABLE_CLUSTER:
                attribute = attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                _checked(driver.cuFuncSetAttribute(function, attribute, 1), where)
        _functions[key] = function
    return _functions[key]


def _require_room(kernel: Kernel, function: Any, index: int) -> None:
    """Asks for the current stream, which may have only some of the device's SMs."""
    blocks, config = kernel.config.cluster, driver.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.gridDimX, config.blockDimX = blocks, kernel.config.threads
    config.sharedMemBytes = kernel.config.shared_bytes
    config.hStream = torch_private.raw_stream_getter()(index)
    status, clusters = driver.cuOccupancyMaxActiveClusters(function, config)
    if status in _NO_CONTEXT:
        with _context(index):
            status, clusters = driver.cuOccupancyMaxActiveClusters(function, config)
    is_refused = status == driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE
    if is_refused or not _checked((status, clusters), f" while loading {kernel.name}"):
        message = f"cuda:{index} has no room for a cluster of {blocks} blocks of {kernel.name}"
        raise ClusterTooLarge(message, blocks)


def restart_broken_capture(stream: int) -> bool:
    """If an error has invalidated the capture on `stream`, puts an empty one in its place. torch
    resets its allocator and its generators only at the end of a capture that is valid."""
    status = _checked(driver.cuStreamIsCapturing(stream))
    if is_broken := status == driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_INVALIDATED:
        driver.cuStreamEndCapture(stream)
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _checked(driver.cuStreamBeginCapture(stream, mode))
    return bool(is_broken)


@cache
def peak_bandwidth(index: int) -> float:
    """In bytes a second, as the memory's clock and bus give it."""
    attributes, device = driver.CUdevice_attribute, _checked(driver.cuDeviceGet(index))
    kilohertz, bits = (
        int(_checked(driver.cuDeviceGetAttribute(attribute, device)))
        for attribute in (
            attributes.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
            attributes.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
        )
    )
    return 2 * 1e3 * kilohertz * bits / 8
