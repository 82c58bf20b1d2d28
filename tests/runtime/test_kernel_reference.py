"""The evaluator of `sched` kernels agrees with that of the graphs which they come from."""

import pytest
import torch
from support import DEVICE, TOY_DEVICE, checked, define, randn
from support.products import integers, needs_wgmma
from workloads import WORKLOADS

import fuser
from fuser.passes.pipeline import graph_passes, kernel_passes
from fuser.passes.products.fuse import FuseProductsPass
from fuser.runtime.common.devices import choose_device
from fuser.runtime.compile.compiler import run_passes
from fuser.runtime.reference import error_bounds, kernel_reference
from fuser.runtime.reference.comparison import check_estimates


def scheduled_and_compared(fd, inputs, matmul="library"):
    program, device = fd._program(), choose_device(inputs, None)
    passes = [*graph_passes(), FuseProductsPass(matmul), *kernel_passes()]
    module = run_passes(program.specialize_call(inputs, device), passes, program.options)
    of_kernels = kernel_reference.estimate(module, inputs, device)
    of_graph = error_bounds.estimate(program.module, inputs, device)
    check_estimates([each.value for each in of_kernels], of_graph)
    check_estimates([each.value for each in of_graph], of_kernels)
    assert all(each.radius is None or each.radius.isfinite().all() for each in of_kernels)
    return str(module)


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.sweep
def test_workloads(name):
    workload = WORKLOADS[name]
    shape = (130, 67) if len(workload.shape) == 2 else (2, 32, 6, 8)
    inputs = workload.make_inputs(DEVICE, shape, workload.dtype)
    scheduled_and_compared(checked(workload.define(fuser, inputs), TOY_DEVICE), inputs)


def test_states_that_cross_the_grid():
    def statistics(ops, x):
        top = ops.max(x, [1], keepdim=True)
        return top, ops.sum(ops.exp(ops.sub(x, top)), [1]), *ops.var_mean(x, [0, 1])

    inputs = [randn(2, 20_000)]
    text = scheduled_and_compared(define(statistics, inputs, TOY_DEVICE), inputs)
    assert "resumes" in text and "reduce welford" in text and "reduce softmax" in text


@needs_wgmma
@pytest.mark.slow
def test_groups_and_partners_of_products():
    def function(ops, x, w, ends):
        y = ops.reshape(ops.grouped_mm(x, w, ends), [20, 2, 16])
        halves = ops.slice(y, [0, 0, 8], [20, 2, 16]), ops.slice(y, [0, 0, 0], [20, 2, 8])
        return ops.mul(y, ops.cat(halves, 2)), ops.grouped_mm(ops.permute(x, [1, 0]), x, ends)

    ends = torch.tensor([3, 17], dtype=torch.int32, device=DEVICE)
    inputs = [integers(20, 16), integers(2, 16, 32), ends]
    text = scheduled_and_compared(define(function, inputs), inputs, "generated")
    assert text.count("sched.group") == 2 and "sched.partner" in text


def test_views_masks_scalars_and_library_calls():
    def mixture(ops, x, rows, scale):
        picked = ops.pad(ops.index_select(x, rows, 0), [1, 2], scale)
        product = ops.matmul(ops.permute(picked, [1, 0]), ops.neg(picked))
        return ops.gt(product, 0), ops.cast(picked, fuser.DataType.Float8_e4m3fn), ops.exp(product)

    inputs = [randn(9, 12)[1:, 1::2] / 4, torch.tensor([3, 0, 7, 3], device=DEVICE), 0.5]
    scheduled_and_compared(define(mixture, inputs), inputs)
