"""Other versions of NVRTC and of the driver, and no NVRTC at all."""

import json
import os
import subprocess
import sys

import pytest
import torch
from support import DEVICE, needs_gpu, randn
from support.console import ROOT
from workloads import WORKLOADS

import fuser
from fuser.runtime.common.facade import state_of
from fuser.runtime.compile import binaries, nvrtc
from fuser.runtime.launch import gpu

CUDA_12 = ROOT / ".venv/cuda12/bin/python"
EMPTY = 'extern "C" __global__ void nothing() {}'

COMPILE = """
import json, sys
from fuser.runtime.compile import nvrtc

assert nvrtc._VERSION[0] == 12, nvrtc._VERSION
for name, source in json.load(sys.stdin):
    binary = nvrtc.compile_source(source, 90)
    assert binary.registers and not binary.is_serialized, name
    print(name)
"""

WITHOUT_NVRTC = """
import pytest, torch
from cuda.bindings import nvrtc

def absent():
    raise RuntimeError("no libnvrtc")

for name in ("nvrtcVersion", "nvrtcCreateProgram", "nvrtcGetSupportedArchs"):
    setattr(nvrtc, name, lambda *args: absent())

import fuser
from fuser.tools import run

x = torch.randn(4, 8)
with fuser.FusionDefinition() as fd:
    fd.add_output(fd.ops.sum(fd.from_pytorch(x), [1]))
with fuser.PythonProfiler() as profiler:
    fd.validate([x])
assert len(profiler.profile.kernel_profiles) == 1
assert "segment0" in str(fd.explain([x]))
fd.save(PATH)
torch.testing.assert_close(fuser.load(PATH).execute([x]), [x.sum(1)])
assert run.main([EXAMPLE, "--size=m=2", "--size=n=3", "--device=cpu", "--bench"]) == 0
with pytest.raises(RuntimeError, match="needs NVRTC, and none was found"):
    fd.explain([x]).kernels[0].registers
"""


def kernels_of_workloads():
    """Those of the benchmark's sizes, and a generated product."""
    for name, workload in WORKLOADS.items():
        inputs = workload.make_inputs("meta")
        for kernel in workload.define(fuser, inputs).explain(inputs).kernels:
            yield name, kernel.source
    a = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    with fuser.FusionDefinition(matmul="generated") as fd:
        fd.add_output(fd.ops.relu(fd.ops.matmul(fd.from_pytorch(a), fd.from_pytorch(a))))
    (kernel,) = fd.explain([a, a]).kernels
    assert "wgmma" in kernel.source
    yield "product", kernel.source


@pytest.mark.slow
@pytest.mark.skipif(not CUDA_12.exists(), reason="`make test-integration` makes the environment")
def test_cuda_12_compiles_the_workloads_and_a_product():
    output = subprocess.check_output(
        [CUDA_12, "-c", COMPILE],
        input=json.dumps(list(kernels_of_workloads())),
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        text=True,
    )
    assert set(output.split()) == {*WORKLOADS, "product"}


@pytest.mark.slow
def test_the_simulator_needs_no_nvrtc(tmp_path):
    paths = str(tmp_path / "saved"), str(ROOT / "examples/softmax.mlir")
    subprocess.run([sys.executable, "-c", f"PATH, EXAMPLE = {paths}{WITHOUT_NVRTC}"], check=True)


@pytest.mark.parametrize(
    "compiler, driver, message",
    [
        ((13, 0), 13000, None),
        ((13, 3), 13000, None),
        ((12, 8), 12020, None),
        ((12, 6), 13010, None),
        ((13, 0), 12080, r"for CUDA 12\.8, and the kernels are for CUDA 13.* NVRTC for CUDA 12$"),
        ((12, 8), 11080, r"too old: it is for CUDA 11\.8.* Update the driver$"),
    ],
)
def test_the_driver_needs_nvrtcs_major_version(monkeypatch, compiler, driver, message):
    monkeypatch.setattr(nvrtc, "_VERSION", compiler)
    if message is None:
        assert nvrtc.require_driver(driver) is None
    else:
        with pytest.raises(RuntimeError, match=message):
            nvrtc.require_driver(driver)


@needs_gpu
def test_an_old_driver_is_reported_before_a_kernel_is_loaded(monkeypatch):
    success = gpu.driver.CUresult.CUDA_SUCCESS
    monkeypatch.setattr(gpu.driver, "cuDriverGetVersion", lambda: (success, 11080))
    gpu._primary_context.cache_clear()
    x = randn(5)
    with fuser.FusionDefinition() as fd:
        fd.add_output(fd.ops.mul(fd.from_pytorch(x), 11080.5))
    with pytest.raises(RuntimeError, match="driver is too old"):
        fd.execute([x], device=DEVICE)


def test_a_missing_nvrtc_is_no_internal_error(monkeypatch):
    x = torch.randn(5)
    with fuser.FusionDefinition() as fd:
        fd.add_output(fd.ops.mul(fd.from_pytorch(x), 12060.5))
    plan, _ = state_of(fd).executor().program().plan([x], x.device)
    monkeypatch.setattr(nvrtc, "HAS_NVRTC", False)
    with pytest.raises(nvrtc.SetupError, match=r"^compiling for a GPU needs NVRTC"):
        binaries.wait_for(plan.kernels, 90)


def test_an_old_nvrtc_is_named(monkeypatch):
    with pytest.raises(nvrtc.CompileError, match=r"cannot compile for compute capability 99\.0"):
        nvrtc.compile_source(EMPTY, 990)
    monkeypatch.setattr(nvrtc, "_VERSION", (12, 1))
    with pytest.raises(nvrtc.CompileError, match=r"NVRTC 12\.1 is older than 12\.6"):
        nvrtc.compile_source(EMPTY, 90)
