"""What the tests of the ops share: awkward inputs, and a comparison with torch."""

import math

import torch

from fuser.dialects.sched.device import DeviceSpec
from fuser.runtime.compile.nvrtc import compile_source
from support import DEVICE, define

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
FLOATS = [*FP8, torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint64]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, math.inf, -math.inf, math.nan]


def sample(dtype, *shape):
    """Small values on the CPU, which every dtype holds."""
    if dtype is torch.bool:
        return torch.rand(shape) < 0.5
    if dtype in INTEGERS:
        return torch.randint(-9 if dtype.is_signed else 0, 10, shape).to(dtype)
    return torch.randn(shape, dtype=dtype if dtype.is_complex else torch.float64).to(dtype)


def wide(x):
    """In a dtype that torch computes in, without loss. The bits of uint64 become int64."""
    if x.is_complex() or x.is_floating_point():
        return x.to(torch.complex128 if x.is_complex() else torch.float64)
    return x.long()


def on_device(x):
    """With the same strides and offset."""
    if not isinstance(x, torch.Tensor):
        return x
    storage = torch.tensor([], dtype=torch.uint8).set_(x.untyped_storage()).to(DEVICE, copy=True)
    return storage.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def run(function, *inputs, device_spec=None, arch=None):
    """Runs `function(ops, *handles)` on CPU tensors, wherever the tests run, and validates it.
    With `arch`, NVRTC compiles its kernels too, which the simulator does not need."""
    device_spec = device_spec or (DeviceSpec(arch=80, cluster_blocks=1) if arch == 80 else None)
    fd, moved = define(function, inputs, device_spec), [on_device(x) for x in inputs]
    if arch:
        for kernel in fd.explain(inputs).kernels:
            # Unrolled, a kernel of sixty ops takes ten seconds.
            compile_source(kernel.source.replace("#pragma unroll\n", "#pragma unroll 1\n"), arch)
    return [output.cpu() for output in fd.validate(moved, device=DEVICE)]


def assert_matches(got, expected, label, dtype=None, ulps=8, atol=0.0):
    """`expected` is exact or in float64, and is rounded here to the dtype that `got` must have."""
    dtype = dtype or expected.dtype
    assert got.dtype is dtype, f"{label}: {got.dtype}"
    rtol = 0.0
    if dtype.is_floating_point or dtype.is_complex:
        info = torch.finfo(dtype)
        rtol = info.eps * (ulps if dtype.itemsize >= 4 else min(ulps, 1))
        atol += info.tiny * rtol
        if dtype is torch.float8_e4m3fn:
            expected = wide(expected).clamp(info.min, info.max)
    torch.testing.assert_close(
        wide(got),
        wide(expected.to(dtype)),
        rtol=rtol,
        atol=atol,
        equal_nan=True,
        msg=lambda text: f"{label}: {text}",
    )


def check_cases(cases, *inputs, device_spec=None, arch=None, special=(), **tolerance):
    """All cases share a fusion. Each is `label: (function(ops, *handles), expected[, dtype])`.
    `special` has other tolerances for some labels."""
    special = dict(special)

    def outputs(ops, *handles):
        return [case[0](ops, *handles) for case in cases.values()]

    for got, (label, case) in zip(
        run(outputs, *inputs, device_spec=device_spec, arch=arch), cases.items()
    ):
        assert_matches(got, case[1], label, *case[2:], **tolerance | special.get(label, {}))
