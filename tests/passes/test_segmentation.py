"""Where graphs are cut into kernels."""

import pytest
import torch
from support import DEVICE, checked, define, randn, schedulers
from workloads import WORKLOADS

import fuser
from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.text import make_context
from fuser.passes.segmentation.segment import SegmentPass
from fuser.runtime.program import Program


def kernel_count(function, *shapes):
    inputs = [torch.empty(shape, device="meta") for shape in shapes]
    return len(schedulers(define(function, inputs), inputs))


def test_rope_is_one_kernel():
    inputs = WORKLOADS["rope"].make_inputs("meta")
    assert len(schedulers(WORKLOADS["rope"].define(fuser, inputs), inputs)) == 1


def test_siblings_share_a_kernel_and_strangers_do_not():
    shape = 4096, 512
    assert kernel_count(lambda ops, x: (ops.sum(x, [1]), ops.max(x, [1]), ops.neg(x)), shape) == 1
    assert kernel_count(lambda ops, x, y: (ops.neg(x), ops.neg(y)), shape, (7,)) == 2


def test_a_cheap_producer_is_computed_again():
    def graph(ops, x):
        y = ops.exp(x)
        return ops.div(y, ops.sum(y))

    x = torch.empty(4096, 4096, device="meta")
    *reduction, division = define(graph, [x]).explain([x]).kernels
    assert "exp" in reduction[0].source and "exp" in division.source


def test_a_boundary_cuts_through_views():
    def graph(ops, x):
        return ops.neg(ops.reshape(ops.permute(ops.segment_set(ops.exp(x)), [1, 0]), [-1]))

    assert kernel_count(graph, (8, 16)) == 2


def test_a_boundary_beside_memory_costs_no_kernel():
    def around_matmul(ops, x):
        return ops.neg(ops.segment_set(ops.matmul(ops.segment_set(ops.exp(x)), x)))

    def before_view(ops, x):
        return ops.permute(ops.segment_set(ops.exp(x)), [1, 0])

    assert kernel_count(around_matmul, (8, 8)) == 2
    assert kernel_count(before_view, (8, 16)) == 1


@pytest.mark.slow
def test_parameters_stay_within_4_kib():
    rank, count = 8, 60
    with fuser.FusionDefinition() as fd:
        total, *rest = [fd.define_tensor([-1] * rank) for _ in range(count)]
        for term in rest:
            total = fd.ops.add(total, term)
        fd.add_output(total)
    x = torch.empty([3] * rank, device="meta")[(slice(2),) * rank]
    plan, _ = checked(fd, index_bits=64)._program().plan([x] * count, torch.device("cpu"))
    launches = [step for step in plan.steps if hasattr(step, "kernel")]
    assert all(8 * (len(step.args) + len(step.sizes)) <= 4096 for step in launches)


def unprepared(ops, x, single, empty):
    stretched = ops.expand(ops.slice(single, [0, 0], [3, 1]), ops.shape(x))
    joined = ops.cat([empty, *[x] * 20], 1)
    return ops.sum(single, [1]), ops.sum(empty, [1]), ops.add(x, stretched), joined, ops.neg(empty)


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.sweep
def test_segmentation_needs_no_pass_before_it(is_static):
    x, single, _ = inputs = [randn(3, 4), randn(3, 1), randn(3, 0)]
    with fuser.FusionDefinition() as fd:
        handles = [fd.define_tensor(list(v.shape) if is_static else [-1, -1]) for v in inputs]
        for output in unprepared(fd.ops, *handles):
            fd.add_output(output)
    module = fd._program().specialize(inputs, DeviceSpec())
    SegmentPass().apply(make_context(), module)
    zeros = torch.zeros(3, device=DEVICE)
    want = [single[:, 0], zeros, x + single, x.repeat(1, 20), inputs[2]]
    torch.testing.assert_close(Program(module)(inputs), want)


def test_a_mean_of_row_results_is_a_kernel_of_its_own():
    x = torch.empty(8192, 128256, device="meta")
    fd = define(lambda ops, x: ops.sum(ops.log(ops.sum(ops.exp(x), [1]))), [x])
    assert "inner_outer" not in schedulers(fd, [x])


def test_rows_too_long_to_hold_are_read_twice_and_not_three_times():
    workload = WORKLOADS["layernorm_bwd"]
    inputs = workload.make_inputs("meta", (1100, 1 << 20))
    assert schedulers(workload.define(fuser, inputs), inputs)[0] == "inner_reduction"
