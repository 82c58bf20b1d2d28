"""The simulator cannot see what NVRTC's assembler gets wrong, but the machine code shows it."""

from pathlib import Path

import pytest

from fuser.runtime.compile import nvrtc, ptxas_fault

SOURCE = (Path(__file__).parents[1] / "fixtures" / "spilled_predicates.cu").read_text()
has_fault = pytest.mark.skipif(nvrtc._VERSION != (13, 0), reason="the kernel is for NVRTC 13.0")


@has_fault
def test_a_lost_predicate_is_found():
    assert ptxas_fault.may_be_miscompiled(nvrtc._compile(SOURCE, ["-arch=sm_90"]).cubin, 90)


@has_fault
def test_such_a_kernel_is_compiled_again_and_stays_optimised(caplog):
    with caplog.at_level("INFO", "fuser"):
        binary = nvrtc.compile_source(SOURCE, 90)
    assert not ptxas_fault.may_be_miscompiled(binary.cubin, 90)
    assert len(caplog.records) == 1
    assert binary.local_bytes == 0


def test_a_kernel_that_stays_suspect_is_refused(monkeypatch):
    monkeypatch.setattr(ptxas_fault, "FIXED_IN", (99, 0))
    monkeypatch.setattr(ptxas_fault, "may_be_miscompiled", lambda cubin, arch: True)
    with pytest.raises(nvrtc.CompileError, match=r"install 13\.3"):
        nvrtc.compile_source('extern "C" __global__ void nothing() {}', 90)


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_a_predicate_that_is_restored_after_both_sides_meet_is_no_fault(arch):
    source = """extern "C" __global__ void checks(const int* index, float* out) {
        bool is_valid[12];
        #pragma unroll
        for (int i = 0; i < 12; ++i) {
            is_valid[i] = index[i * 32 + threadIdx.x] < 50;
            if (!is_valid[i]) __assertfail("index", "file", 0, "checks", 1);
        }
        #pragma unroll
        for (int i = 0; i < 12; ++i) out[i * 32 + threadIdx.x] += is_valid[i] ? 1.0f : 2.0f;
    }"""
    cubin = nvrtc._compile(source, [f"-arch=sm_{arch}"]).cubin
    assert not ptxas_fault.may_be_miscompiled(cubin, arch)
