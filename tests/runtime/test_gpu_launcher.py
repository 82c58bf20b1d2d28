"""The generated GPU launcher, against a mock driver that decodes each launch and simulates it.

The mock reads the parameters as the driver would: through the array of pointers, at the widths
that the kernel's C++ signature gives.
"""

import ctypes
import re
import struct
import threading
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver
from hypothesis import given
from hypothesis import strategies as st
from support import TOY_DEVICE, define
from support.products import generated, program_with, tile
from support.programs import centered, check_centered, program_of

import fuser
from fuser.dialects.common.tensor import Passing
from fuser.runtime.common.torch_types import TORCH_DTYPES
from fuser.runtime.compile.plan import Launch
from fuser.runtime.launch import gpu
from fuser.runtime.launch.executable import BoundPlan, Executable
from fuser.runtime.simulator import Simulator

OK = driver.CUresult.CUDA_SUCCESS
INDEX = 3


class MockGpu:
    def __init__(self, patch):
        self.thread = threading.local()
        self.device, self.stream, self.failure = 0, 77, OK
        self.launches, self.loads, self.attributes, self.tensors = [], 0, [], []
        self.maps = []
        for name in dir(self):
            if name.startswith("cu"):
                patch.setattr(driver, name, getattr(self, name))
        patch.setattr(torch.cuda, "_exchange_device", self.exchange)
        patch.setattr(torch.cuda, "_maybe_exchange_device", self.exchange)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream, raising=False)
        patch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", self.empty)
        patch.setattr(gpu, "_functions", {})
        patch.setattr(gpu, "_primary_context", lambda index: 100 + index)

    def bind(self, program, inputs):
        plan, self.values = program.plan(inputs, torch.device("cpu"))
        self.plan, self.steps = plan, [step for step in plan.steps if isinstance(step, Launch)]
        self.tensors += [value for value in inputs if isinstance(value, torch.Tensor)]
        return BoundPlan(Executable(plan), self.values, torch.device("cuda", INDEX))

    def exchange(self, device):
        previous, self.device = self.device, device
        return previous

    def empty(self, sizes, strides, dtype):
        assert self.device == INDEX and type(sizes) is type(strides) is tuple
        self.tensors.append(torch.empty_strided(sizes, strides, dtype=dtype))
        return self.tensors[-1]

    @property
    def contexts(self):
        return self.thread.__dict__.setdefault("contexts", [0])

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuCtxGetCurrent(self):
        return OK, driver.CUcontext(self.contexts[-1])

    def cuCtxSetCurrent(self, context):
        self.contexts[-1] = context
        return (OK,)

    def cuModuleLoadData(self, cubin):
        assert self.contexts[-1] == 100 + INDEX and cubin.startswith(b"\x7fELF")
        self.loads += 1
        return OK, cubin

    def cuModuleGetFunction(self, cubin, name):
        assert b".text.%s\0" % name in cubin
        return OK, name

    def cuFuncSetAttribute(self, function, attribute, value):
        self.attributes.append((attribute.name, value))
        return (OK,)

    def cuTensorMapEncodeTiled(self, dtype, rank, address, sizes, strides, box, *modes):
        """The map holds the number of this call."""
        assert self.contexts[-1] == 100 + INDEX and dtype.name.endswith("UINT16")
        encoded = driver.CUtensorMap()
        ctypes.memmove(encoded.getPtr(), len(self.maps).to_bytes(128, "little"), 128)
        self.maps.append((address, *([int(n) for n in each] for each in (sizes, strides, box))))
        return OK, encoded

    def cuLaunchKernelEx(self, c, function, pointers, extra):
        assert c.numAttrs == c.attrs[0].value.programmaticStreamSerializationAllowed == 1
        shape = c.gridDimX, c.gridDimY, c.gridDimZ, c.blockDimX, c.blockDimY, c.blockDimZ
        rest = c.sharedMemBytes, int(c.hStream), pointers, extra
        return self.cuLaunchKernel(function, *shape, *rest, is_early=True)

    def cuLaunchKernel(self, function, *args, is_early=False):
        if self.contexts[-1] != 100 + INDEX:
            return (driver.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
        if self.failure != OK:
            return (self.failure,)
        *shape, shared, stream, pointers, extra = args
        step = self.steps[len(self.launches) % len(self.steps)]
        config = step.kernel.config
        assert shape == [step.blocks.evaluate(self.values), 1, 1, config.threads, 1, 1]
        assert (shared, extra, is_early) == (config.shared_bytes, 0, config.starts_early)
        self.launches.append(SimpleNamespace(stream=stream, device=self.device))

        head = re.search(rf"{function.decode()}\(\n(.*?)\) {{", step.kernel.unit, re.DOTALL)[1]
        columns = re.findall(r"Column<(.*), \d+>", head)
        types = columns or [parameter.split()[0] for parameter in head.split(",\n")]
        addresses = list((ctypes.c_void_p * len(types)).from_address(pointers))
        for _ in step.kernel.tensor_maps:
            types.pop()
        passed = (ctypes.string_at(at, 128) for at in addresses[len(types) :])
        self.launches[-1].maps = [self.maps[int.from_bytes(each, "little")] for each in passed]
        index_bytes = config.index_bits // 8
        widths = {"Index": index_bytes, "Divisor": 2 * index_bytes, "float": 4}
        slots = {}
        for entry, (constants, args, sizes) in enumerate(step.rows):
            assert len(types) == len(constants) + len(args) + len(sizes)
            cells = ((name, at + entry * widths.get(name, 8)) for name, at in zip(types, addresses))
            for constant, (_, at) in zip(constants, cells):
                assert ctypes.string_at(at, 4) == struct.pack("f", constant.number)
            slots |= {slot: self.argument(slot, at) for slot, (_, at) in zip(args, cells)}
            for size, (name, at) in zip(sizes, cells):
                self.check_size(size.evaluate(self.values), name, at, config.index_bits)
        for unused in range(len(step.rows), config.table_entries):
            at = addresses[-1] + unused * index_bytes
            self.check_size(shape[0], "Index", at, config.index_bits)
        Simulator(self.plan.slots, self.values).launch(step, slots)
        return (OK,)

    def check_size(self, value, name, address, bits):
        if name == "Divisor":
            layout = "II" if bits == 32 else "QQ"
            pair = struct.unpack(layout, ctypes.string_at(address, bits // 4))
            assert divide(1000003, *pair, bits) == 1000003 // value
        else:
            data = ctypes.string_at(address, {"Index": bits // 8, "i64": 8}[name])
            assert int.from_bytes(data, "little", signed=True) == value

    def argument(self, slot, address):
        kind = self.plan.slots[slot]
        dtype = TORCH_DTYPES[kind.dtype]
        if kind.passing is not Passing.MEMORY:
            data = bytearray(ctypes.string_at(address, dtype.itemsize))
            return torch.frombuffer(data, dtype=dtype)[0]
        base = ctypes.c_uint64.from_address(address).value
        assert base % 16 == 0
        first = base + kind.offset.evaluate(self.values) * dtype.itemsize
        for pool in (tensor for tensor in self.tensors if tensor.dtype is torch.uint8):
            if 0 <= (start := first - pool.data_ptr()) < len(pool):
                return pool[start:].view(dtype)
        return next(tensor for tensor in self.tensors if tensor.data_ptr() == first)


def divide(n, multiplier, shift, bits):
    """As `divide` of the prelude."""
    assert multiplier < 1 << bits and shift < bits
    return ((n * multiplier >> bits) + n) % (1 << bits) >> shift


@pytest.fixture
def mock(monkeypatch):
    return MockGpu(monkeypatch)


def bound_on(mock, function, inputs, **options):
    return mock.bind(program_of(define(function, inputs), **options), inputs)


@pytest.mark.slow
def test_passes_tensor_maps_and_keeps_them_for_each_address(mock):
    a, b = torch.ones(2, 24, 64, dtype=torch.bfloat16)[1, :, 8:48], torch.ones(40, 16).bfloat16()
    program = program_with(generated(lambda ops, a, b: ops.matmul(a, b), [a, b]), **tile(128, 64))
    bound = mock.bind(program, [a, b])
    outputs = [bound([a, b])[0] for _ in range(2)]
    for launch, output in zip(mock.launches, outputs, strict=True):
        assert torch.equal(output, a @ b)
        assert launch.maps == [
            (a.data_ptr(), [40, 24], [128], [64, 32]),  # a ragged edge moves in small boxes
            (b.data_ptr(), [16, 40], [32], [64, 64]),
            (output.data_ptr(), [16, 24], [32], [64, 16]),
        ]
    assert len(mock.maps) == 4


@pytest.mark.parametrize("index_bits", [32, 64])
def test_passes_pointers_sizes_and_divisors(mock, index_bits):
    x, y = torch.randn(5 * 7 * 9 + 3)[3:].view(5, 7, 9), torch.randn(7)

    def function(ops, x, y):
        return ops.add(x, ops.broadcast_in_dim(y, x.shape(), [1]))

    (output,) = bound_on(mock, function, [x, y], index_bits=index_bits)([x, y])
    assert torch.equal(output, x + y[:, None])
    assert "Divisor" in mock.plan.kernels[0].size_types


@pytest.mark.parametrize(
    "name, value, dtype",
    [
        ("Double", 0.1, torch.float64),
        ("Double", 3, torch.float64),
        ("Float", 1e300, torch.float32),
        ("BFloat16", 0.3, torch.bfloat16),
        ("Int", -(2**40), torch.int64),
        ("Int32", -7, torch.int32),
        ("Bool", True, torch.bool),
        ("ComplexDouble", 1 - 2j, torch.complex128),
    ],
)
def test_passes_scalars_by_value(mock, name, value, dtype):
    kind, x = getattr(fuser.DataType, name), torch.ones(5, dtype=dtype)
    with fuser.FusionDefinition() as fd:
        tensor = fd.from_pytorch(x)
        fd.add_output(fd.ops.mul(tensor, fd.define_scalar(dtype=kind)))
        fd.add_output(fd.ops.mul(tensor, fd.define_tensor([], dtype=kind, is_cpu=True)))
    inputs = [x, value, torch.tensor(value, dtype=dtype)]
    for output in mock.bind(program_of(fd), inputs)(inputs):
        assert torch.equal(output.to(dtype), x * inputs[2])


@pytest.mark.parametrize("index_bits", [32, 64])
@pytest.mark.sweep
def test_passes_a_table_and_pools_its_workspaces(mock, index_bits):
    inputs = [torch.randn(length) for length in (9001, 700, *range(3, 19))]
    with fuser.FusionDefinition() as fd:
        for number, x in enumerate(inputs):
            tensor = fd.define_tensor(x.shape, contiguity=True)
            fd.add_output(fd.ops.mul(fd.ops.sum(tensor, [0]), number + 1.1))
    program = program_of(fd, index_bits=index_bits, device_spec=TOY_DEVICE)
    outputs = mock.bind(program, inputs)(inputs)
    expected = [x.sum() * (number + 1.1) for number, x in enumerate(inputs)]
    torch.testing.assert_close(outputs, expected, atol=1e-3, rtol=1e-4)
    assert len(mock.launches) == 2 and len(mock.tensors) == len(inputs) + len(outputs) + 1


def test_pools_workspaces_that_die_together(mock):
    x = torch.randint(4, (1024, 1024)).float()
    with fuser.FusionDefinition() as fd:
        ops, t = fd.ops, fd.define_tensor(x.shape, contiguity=True)
        fd.add_output(ops.add(ops.sum(t, [0]), ops.sum(ops.mul(t, t), [0])))
    bound = mock.bind(program_of(fd), [x])
    assert torch.equal(bound([x])[0], (x + x * x).sum(0))
    (pool,) = (each for each in mock.tensors if each.dtype is torch.uint8)
    assert len(mock.launches) == 2 and pool.nbytes > 2 * 16 * 1024


@pytest.mark.slow
def test_runs_both_launches_of_a_grid_reduction(mock):
    x = torch.randn(40000)
    device_spec = replace(TOY_DEVICE, cluster_blocks=1)
    (output,) = bound_on(mock, lambda ops, x: ops.sum(x, [0]), [x], device_spec=device_spec)([x])
    assert len(mock.launches) == 2
    torch.testing.assert_close(output, x.sum(), atol=1e-2, rtol=1e-4)


def test_takes_the_current_stream_and_restores_the_device(mock):
    x = torch.randn(4, 40)
    bound = bound_on(mock, centered, [x])
    bound([x])
    mock.stream = 0
    check_centered(bound([x]), x)
    assert [(each.stream, each.device) for each in mock.launches] == [(77, INDEX), (0, INDEX)]
    assert (mock.device, mock.loads) == (0, 1)


@pytest.mark.parametrize("context, afterwards", [(0, 100 + INDEX), (55, 55)])
def test_launches_without_a_context_or_under_a_foreign_one(mock, context, afterwards):
    x = torch.randn(4, 40)
    bound = bound_on(mock, centered, [x])
    mock.contexts[:] = [context]
    check_centered(bound([x]), x)
    assert mock.contexts == [afterwards]


@pytest.mark.parametrize(
    "name, error",
    [("CUDA_ERROR_OUT_OF_MEMORY", torch.OutOfMemoryError), ("CUDA_ERROR_UNKNOWN", RuntimeError)],
)
def test_works_again_after_a_failed_launch(mock, name, error):
    x = torch.randn(4, 40)
    bound = bound_on(mock, centered, [x])
    for failure, outcome in (getattr(driver.CUresult, name), pytest.raises(error)), (OK, None):
        mock.failure = failure
        with outcome or nullcontext():
            check_centered(bound([x]), x)
        assert mock.device == 0


@pytest.mark.slow
def test_threads_do_not_mix_up_their_parameters(mock):
    inputs = [torch.randn(4, 40) for _ in range(4)]
    bound = bound_on(mock, centered, inputs[:1])
    mock.tensors += inputs
    mock.device, results = INDEX, {}

    def work(number):
        results[number] = [bound([inputs[number]]) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number, x in enumerate(inputs):
        for outputs in results[number]:
            check_centered(outputs, x)


@given(st.sampled_from([32, 64]), st.data())
def test_a_prepared_divisor_divides(bits, data):
    n = data.draw(st.integers(0, 2 ** (bits - 1) - 1))
    divisor = data.draw(st.integers(0, 2**bits))
    assert divide(n, *gpu.prepare_divisor(divisor, bits), bits) == (n // divisor if divisor else 0)
