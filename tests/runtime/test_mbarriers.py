"""The simulator catches faults that are planted in a cluster's exchange."""

import pytest
import torch
from xdsl.dialects import arith
from xdsl.dialects.builtin import IndexType
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects import cuda
from fuser.dialects.text import make_context, parse_module
from fuser.lowering.lower_to_gpu import LowerToGpuPass
from fuser.runtime.program import Program
from fuser.runtime.simulator import SimulationError

CLUSTER_SUM = """
fusion.func @main(%x: f32[128]) -> (f32) {
  %y = fusion.alloc : f32
  sched.launch @kernel %x, %y
  fusion.return %y
}
sched.kernel @kernel(%x: f32[128], %y: f32) over [r = 128] {
  %v = sched.load %x at r : f32
  %s = sched.reduce sum %v over [r] : f32
  sched.store %s, %y at 0
  sched.split r by 32 into [blocks, lanes]
  sched.loops [blocks: cluster, lanes: thread]
}
"""


def run(kind, plant):
    module = parse_module(CLUSTER_SUM)
    LowerToGpuPass().apply(make_context(), module)
    plant(next(op for op in module.walk() if isinstance(op, kind)))
    return Program(module)([torch.arange(128.0)])[0]


def with_operand(position, number):
    def plant(op):
        constant = arith.ConstantOp.from_int_and_width(number, IndexType())
        Rewriter.insert_op(constant, InsertPoint.before(op))
        op.operands[position] = constant.result

    return plant


def test_the_exchange_is_right_without_a_fault():
    assert run(cuda.AsyncStoreOp, lambda op: None) == sum(range(128))


@pytest.mark.parametrize(
    "kind, plant, message",
    [
        (cuda.ClusterWaitOp, Rewriter.erase_op, "before the whole cluster has initialized it"),
        (cuda.MbarrierWaitOp, Rewriter.erase_op, "unwritten memory"),
        (cuda.MbarrierWaitOp, with_operand(2, 12), "waits for 12 bytes, but gets 16"),
        (cuda.MbarrierWaitOp, with_operand(3, 1), "not in phase 1"),
        (cuda.AsyncStoreOp, with_operand(2, 0), "two stores go to one slot"),
        (cuda.AsyncStoreOp, with_operand(3, 4), "out-of-bounds st.async"),
    ],
)
def test_fault_is_caught(kind, plant, message):
    with pytest.raises(SimulationError, match=message):
        run(kind, plant)
