"""The simulator catches faults that are planted in a warp-specialised product."""

from functools import cache

import pytest
import torch
from support.products import generated, program_with, tile
from xdsl.dialects import arith, gpu
from xdsl.dialects.builtin import IndexType, i64
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects import ptx
from fuser.dialects.common.attributes import CountAttr
from fuser.runtime.program import Program
from fuser.runtime.simulator import SimulationError

KERNELS = {
    "plain": (tile(128, 64), (8, 128, 584)),
    "teams": (tile(64, 64, teams=2), (8, 256, 584)),
    "cluster": (tile(128, 64, cluster=(2, 1)), (136, 8, 8)),
    "stores": (tile(128, 192), (8, 192, 8)),
}


def residual(ops, a, b, c):
    return ops.cast(ops.add(ops.matmul(a, b), c), a.dtype())


@cache
def lowered(name):
    settings, (m, n, k) = KERNELS[name]
    shapes = (m, k), (k, n), (m, n)
    inputs = [torch.randint(-1, 2, shape).bfloat16() for shape in shapes]
    program = program_with(generated(residual, inputs), **settings)
    return program.lower(program.specialize_call(inputs, torch.device("cpu"))), inputs


def run(name, kind, plant, position=0):
    module, inputs = lowered(name)
    module = module.clone()
    plant([op for op in module.walk() if isinstance(op, kind)][position])
    (output,) = Program(module)(inputs)
    return torch.equal(output, inputs[0] @ inputs[1] + inputs[2])


def flip_parity(op):
    one = arith.ConstantOp.from_int_and_width(1, IndexType())
    flipped = arith.XOrIOp(op.parity, one)
    Rewriter.insert_op([one, flipped], InsertPoint.before(op))
    op.operands[2] = flipped.result


def move_descriptor(op):
    step = arith.ConstantOp.from_int_and_width(8, i64)
    moved = arith.AddiOp(op.lhs, step)
    Rewriter.insert_op([step, moved], InsertPoint.before(op))
    op.operands[2] = moved.result


def change(clause, by):
    def plant(op):
        op.properties[clause] = CountAttr(op.properties[clause].data + by)

    return plant


erase = Rewriter.erase_op


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_the_kernels_are_right_without_a_fault(name):
    assert run(name, ptx.WgmmaOp, lambda op: None)


# The producer's waits come first, for the factors and for the residual, and then the consumers'.
QUICK_FAULTS = [
    ("plain", ptx.MbarrierWaitOp, 0, flip_parity, "deadlock"),
    ("plain", ptx.MbarrierWaitOp, 2, flip_parity, "deadlock|does not wait for the write"),
    ("plain", ptx.MbarrierWaitOp, 2, erase, "does not wait for the write"),
    ("plain", ptx.WgmmaFenceOp, 0, erase, "needs a wgmma_fence"),
    ("stores", ptx.ProxyFenceOp, -1, erase, "without a proxy fence"),
]
FAULTS = [
    ("plain", ptx.MbarrierWaitOp, 0, erase, "a write does not wait|more arrivals"),
    ("plain", ptx.WgmmaWaitOp, 0, erase, "wgmma still reads it|does not wait for a read"),
    ("plain", ptx.WgmmaWaitOp, 1, erase, "a wgmma on it is still running"),
    ("plain", ptx.WgmmaCommitOp, 0, erase, "wgmma"),
    ("plain", ptx.WgmmaOp, 0, move_descriptor, "must name the start"),
    ("plain", ptx.MbarrierExpectOp, 0, change("bytes", 128), "deadlock.*128 bytes"),
    ("plain", ptx.MbarrierInitOp, 1, change("arrivals", 1), "deadlock.*1 arrivals"),
    ("plain", ptx.MbarrierInitOp, 1, change("arrivals", -4), "race|deadlock"),
    ("plain", gpu.BarrierOp, 0, erase, "before it is initialized"),
    ("plain", ptx.SetMaxRegistersOp, 1, change("count", 8), "deadlock.*registers"),
    ("stores", ptx.TmaStoreWaitOp, 0, erase, "TMA or wgmma still reads it"),
    ("stores", ptx.TmaStoreWaitOp, -1, erase, "may exit while its TMA stores"),
    ("stores", ptx.WarpSyncOp, -1, erase, "without a proxy fence and a synchronisation"),
    ("teams", ptx.BarrierOp, 0, erase, "deadlock.*barrier"),
    ("cluster", ptx.ClusterSyncOp, 0, erase, "before it is initialized"),
    ("cluster", ptx.MbarrierWaitOp, 2, erase, "may exit while another still signals it"),
]


@pytest.mark.parametrize(
    "name, kind, position, plant, message",
    [*QUICK_FAULTS, *(pytest.param(*fault, marks=pytest.mark.slow) for fault in FAULTS)],
)
@pytest.mark.sweep
def test_fault_is_caught(name, kind, position, plant, message):
    with pytest.raises(SimulationError, match=message):
        run(name, kind, plant, position)
