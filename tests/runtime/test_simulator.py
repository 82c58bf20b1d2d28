"""Faults are planted in hand-written GPU-level IR, and the simulator must catch each one."""

import pytest
import torch

from fuser.dialects.text import parse_module
from fuser.runtime.program import Program
from fuser.runtime.simulator import SimulationError, record_traffic

MODULE = """
fusion.func @main(%x: f32[64]) -> (f32[64]) {
  %y = fusion.alloc : f32[64]
  cuda.launch @kernel %x, %y blocks 2
  fusion.return %y
}
"gpu.module"() <{sym_name = "kernels"}> ({
  "gpu.func"() <{function_type = (GLOBAL, GLOBAL) -> (), kernel}> ({
  ^entry(%x: GLOBAL, %y: GLOBAL):
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c4 = arith.constant 4 : index
    %c16 = arith.constant 16 : index
    %c31 = arith.constant 31 : index
    %c32 = arith.constant 32 : index
    %block = "gpu.block_id"() <{dimension = #gpu<dim x>}> : () -> index
    %thread = "gpu.thread_id"() <{dimension = #gpu<dim x>}> : () -> index
    %first = arith.muli %block, %c32 : index
    %i = arith.addi %first, %thread : index
    %next = arith.addi %i, %c1 : index
    %mirror = arith.subi %c31, %thread : index
    %is_low = arith.cmpi slt, %thread, %c16 : index
    BODY
    "gpu.return"() : () -> ()
  }) {sym_name = "kernel", cuda.threads = 32, cuda.shared_bytes = 256} : () -> ()
}) : () -> ()
"""
BARRIER = '"gpu.barrier"() : () -> ()'
X = torch.arange(64.0)
REVERSED = X.view(2, 32).flip(1).flatten()

# Correct kernels, and what they compute.
KERNELS = {
    "copy": (
        """%v = memref.load %x[%i] : GLOBAL
        memref.store %v, %y[%i] : GLOBAL""",
        X,
    ),
    "vectors": (
        """%is_used = arith.cmpi slt, %i, %c16 : index
        scf.if %is_used {
          %at = arith.muli %i, %c4 : index
          %v = vector.load %x[%at] : GLOBAL, vector<4xf32>
          vector.store %v, %y[%at] : GLOBAL, vector<4xf32>
        }""",
        X,
    ),
    "reverse": (
        f"""%tile = cuda.shared 0 : SHARED
        %v = memref.load %x[%i] : GLOBAL
        memref.store %v, %tile[%thread] : SHARED
        {BARRIER}
        %w = memref.load %tile[%mirror] : SHARED
        memref.store %w, %y[%i] : GLOBAL""",
        REVERSED,
    ),
    "reverse in place": (
        f"""%v = memref.load %x[%i] : GLOBAL
        memref.store %v, %y[%i] : GLOBAL
        {BARRIER} // written
        %other = arith.addi %first, %mirror : index
        %w = memref.load %y[%other] : GLOBAL
        {BARRIER} // read
        memref.store %w, %y[%i] : GLOBAL""",
        REVERSED,
    ),
    "shuffle": (
        """%v = memref.load %x[%i] : GLOBAL
        %true = arith.constant true
        scf.if %true {
          %w = cuda.shuffle %v xor %c31 : f32
          memref.store %w, %y[%i] : GLOBAL
        }""",
        REVERSED,
    ),
    "registers": (
        """%held = memref.alloca() : memref<2xf32>
        %v = memref.load %x[%i] : GLOBAL
        memref.store %v, %held[%c0] : memref<2xf32>
        %w = memref.load %held[%c0] : memref<2xf32>
        memref.store %w, %y[%i] : GLOBAL""",
        X,
    ),
    "async copy": (
        """%tile = cuda.shared 0 : VECTORS
        %is_used = arith.cmpi slt, %i, %c16 : index
        scf.if %is_used {
          %at = arith.muli %i, %c4 : index
          cuda.async_copy %x[%at] to %tile[%i] : GLOBAL, VECTORS
          cuda.async_wait
          %v = memref.load %tile[%i] : VECTORS
          vector.store %v, %y[%at] : GLOBAL, vector<4xf32>
        }""",
        X,
    ),
}

# A kernel, the text to replace in it and with what, and the error.
FAULTS = [
    ("copy", "%x[%i]", "%x[%next]", r"out-of-bounds read of x\[64\] by thread 63"),
    ("copy", "%y[%i]", "%y[%next]", r"out-of-bounds write of y\[64\]"),
    ("copy", "%y[%i]", "%y[%thread]", r"race on y\[0\]"),
    ("copy", "%y[%i]", "%y[%block]", r"race on y\[0\]"),
    ("copy", "%x[%i]", "%y[%i]", "read of unwritten memory in y"),
    ("vectors", "%x[%at]", "%x[%i]", r"misaligned read of 4 elements at x\[1\]"),
    ("vectors", "%y[%at]", "%y[%i]", r"misaligned write of 4 elements at y\[1\]"),
    ("vectors", "slt", "sle", r"out-of-bounds read of x\[64\]"),
    ("vectors", "%c16", "%c4", "output 0 has unwritten elements"),
    ("reverse", BARRIER, "", "race on tile"),
    ("reverse", BARRIER, f"scf.if %is_low {{ {BARRIER} }}", "divergent barrier"),
    (
        "reverse",
        BARRIER,
        f"%is_first = arith.cmpi eq, %block, %c0 : index\n scf.if %is_first {{ {BARRIER} }}",
        "race on tile",
    ),
    ("reverse", "%tile[%mirror]", "%tile[%i]", r"out-of-bounds read of tile\[32\]"),
    ("reverse", "memref.store %v, %tile[%thread] : SHARED", "", "unwritten memory in tile"),
    ("reverse", "shared 0", "shared 144", "the block has 256 shared bytes"),
    ("reverse", "%v = ", "%other = cuda.shared 112 : SHARED\n %v = ", "other overlaps tile"),
    ("reverse in place", f"{BARRIER} // written", "", "race on y"),
    ("reverse in place", f"{BARRIER} // read", "", "race on y"),
    ("reverse in place", "%first, %mirror", "%c0, %mirror", "race on y"),  # of another block
    ("shuffle", "if %true", "if %is_low", "divergent shuffle"),
    ("registers", "load %held[%c0]", "load %held[%c1]", r"unwritten memory in held\[1\]"),
    ("registers", "%v, %held[%c0]", "%v, %held[%c4]", r"out-of-bounds write of held\[4\]"),
    ("copy", "%v = ", "scf.for %k = %c0 to %c4 step %c0 {}\n %v = ", "step must be positive"),
    ("async copy", "cuda.async_wait", "", "unwritten memory in tile"),
    (
        "async copy",
        "cuda.async_wait",
        "cuda.async_wait\n cuda.async_copy %x[%at] to %tile[%i] : GLOBAL, VECTORS",
        "an asynchronous copy to it is in flight",
    ),
]


def simulate(body):
    text = MODULE.replace("BODY", body).replace("GLOBAL", "memref<?xf32>")
    text = text.replace("SHARED", "memref<32xf32, 3>")
    text = text.replace("VECTORS", "memref<16xvector<4xf32>, 3>")
    # There is memory on both sides of the input, so only its declared bounds can stop an access.
    x = torch.cat([X, X, X])[64:128]
    return Program(parse_module(text))([x])[0]


@pytest.mark.parametrize("name", KERNELS)
def test_correct_kernel_runs(name):
    body, expected = KERNELS[name]
    assert torch.equal(simulate(body), expected)


@pytest.mark.parametrize("name, old, new, message", FAULTS, ids=[f[3] for f in FAULTS])
@pytest.mark.sweep
def test_planted_fault_is_caught(name, old, new, message):
    body, _ = KERNELS[name]
    assert body.count(old) == 1
    with pytest.raises(SimulationError, match=message):
        simulate(body.replace(old, new))


@pytest.mark.parametrize("name, width", [("copy", 4), ("vectors", 16), ("async copy", 16)])
def test_traffic_is_counted_by_argument_and_width(name, width):
    with record_traffic() as traffic:
        simulate(KERNELS[name][0])
    simulate(KERNELS[name][0])
    assert (traffic.loaded, traffic.stored) == ({("x", width): 256}, {("y", width): 256})
