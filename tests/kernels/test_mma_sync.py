"""Products on `mma.sync`: for cards without `wgmma`, and for rows that TMA cannot describe."""

from dataclasses import replace

import pytest
import torch
from support import DEVICE, define
from support.products import SMALL_HOPPER, integers, program_with, steps_of, tile

from fuser import DataType
from fuser.dialects import ptx
from fuser.lowering.tiles.editor import Editor
from fuser.runtime.compile.nvrtc import compile_source
from fuser.runtime.simulator import SimulationError

AMPERE = replace(SMALL_HOPPER, arch=80, block_shared=166912, sm_shared=167936, cluster_blocks=1)
# On a GPU, the same kernels are reached through their pitch.
SPEC = AMPERE if DEVICE == "cpu" else SMALL_HOPPER


def matrix(rows, columns, pitch=8, transposed=False, dtype=torch.bfloat16):
    """Its rows start at odd multiples of `pitch`."""
    if transposed:
        return matrix(columns, rows, pitch, dtype=dtype).T
    padded = (-(-columns // pitch) | 1) * pitch
    return integers(rows, padded, dtype=dtype).contiguous()[:, :columns]


def check(function, expected, inputs, spec=SPEC, **settings):
    program = program_with(define(function, inputs, spec, matmul="generated"), **settings)
    outputs = program(inputs)
    assert steps_of(program.last_plan)[0] == "matmul"
    assert "mma_sync(" in program.last_plan.kernels[0].source
    wanted = expected(*(x.float() for x in inputs))
    for output, want in zip(outputs, wanted if type(wanted) is tuple else [wanted], strict=True):
        torch.testing.assert_close(output, want.to(output.dtype), rtol=0, atol=0)
    return program.last_plan.kernels[0]


def matmul(ops, a, b):
    return ops.matmul(a, b)


@pytest.mark.parametrize("pitch", [4, 2, 1])
@pytest.mark.parametrize("majors", [(False, True), (True, False), (False, False), (True, True)])
@pytest.mark.sweep
def test_both_majors_at_each_alignment(majors, pitch):
    a, b = matrix(67, 75, pitch, majors[0]), matrix(75, 41, 8, majors[1])
    check(matmul, torch.matmul, [a, b], **tile(128, 64))


@pytest.mark.slow
@pytest.mark.parametrize("depth, shape", [(8, (256, 128)), (330, (128, 64))])
def test_fewer_steps_than_stages_or_several_laps_and_tiles(depth, shape):
    a, b = (matrix(*each, 2, True, torch.float16) for each in ((300, depth), (depth, 70)))
    kernel = check(matmul, torch.matmul, [a, b], **tile(*shape))
    assert compile_source(kernel.unit, SPEC.arch).local_bytes == 0


@pytest.mark.slow
def test_batches_shared_factors_added_products_and_a_reduction():
    def function(ops, x, gate, up, y, w):
        gated = ops.mul(ops.matmul(x, gate), ops.matmul(x, up))
        total = ops.add(gated, ops.matmul(y, w))
        return ops.cast(total, DataType.BFloat16), ops.sum(total, [1])

    def expected(x, gate, up, y, w):
        total = (x @ gate) * (x @ up) + y @ w
        return total, total.sum(1)

    shapes = (2, 21, 13), (13, 30), (13, 30), (2, 21, 70), (2, 70, 30)
    inputs = [integers(*shape).contiguous() for shape in shapes]
    check(function, expected, inputs, SMALL_HOPPER)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="only the simulator finds races")
@pytest.mark.parametrize("planted", ["no wait", "a wait for one group too few"])
def test_the_simulator_finds_a_wrong_wait(planted, monkeypatch):
    write = Editor.write

    def faulty(self, op_class, *operands, **clauses):
        if op_class is not ptx.CopyWaitOp:
            return write(self, op_class, *operands, **clauses)
        return planted == "no wait" or write(self, op_class, pending=clauses["pending"] + 1)

    monkeypatch.setattr(Editor, "write", faulty)
    with pytest.raises(SimulationError, match="does not wait for a copy"):
        check(matmul, torch.matmul, [matrix(20, 136), matrix(136, 24)], **tile(128, 64))
