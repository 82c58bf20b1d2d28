"""The simulator cannot see what NVRTC's assembler gets wrong, but the machine code shows it."""

from pathlib import Path

import pytest

from fuser.runtime import nvrtc, ptxas_fault

SOURCE = (Path(__file__).parent / "fixtures" / "spilled_predicates.cu").read_text()
has_fault = pytest.mark.skipif(nvrtc._VERSION != (13, 0), reason="the kernel is for NVRTC 13.0")


@has_fault
def test_a_lost_predicate_is_found():
    assert ptxas_fault.may_be_miscompiled(nvrtc._compile(SOURCE, ["-arch=sm_90"]).cubin)


@has_fault
def test_such_a_kernel_is_compiled_again_and_stays_optimised(caplog):
    with caplog.at_level("INFO", "fuser"):
        binary = nvrtc.compile_source(SOURCE, 90)
    assert not ptxas_fault.may_be_miscompiled(binary.cubin)
    assert len(caplog.records) == 1
    assert binary.local_bytes == 0


def test_a_kernel_that_stays_suspect_is_refused(monkeypatch):
    monkeypatch.setattr(ptxas_fault, "FIXED_IN", (99, 0))
    monkeypatch.setattr(ptxas_fault, "may_be_miscompiled", lambda cubin: True)
    with pytest.raises(nvrtc.CompileError, match=r"install 13\.3"):
        nvrtc.compile_source('extern "C" __global__ void nothing() {}', 90)
