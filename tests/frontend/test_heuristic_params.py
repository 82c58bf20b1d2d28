"""nvFuser's questions to its schedulers, and edits to what they choose."""

import copy
import random

import numpy as np
import pytest
from support import DEVICE, TOY_DEVICE, checked, define, randn, slow_except
from workloads import WORKLOADS

import fuser
from fuser import DataType
from fuser.dialects.sched.params import SETTINGS
from fuser.frontend.tuning import CompileParams, LaunchParams, PointwiseParams, SchedulerType
from fuser.runtime.common.facade import state_of


def softmax(ops, x, dim=1):
    e = ops.exp(ops.sub(x, ops.max(x, [dim], keepdim=True)))
    return ops.div(e, ops.sum(e, [dim], keepdim=True))


def both_ways(ops, x):
    return ops.sub(x, ops.sum(x, [1], keepdim=True)), ops.sum(x, [0])


FUSIONS = {
    "pointwise": (lambda ops, x: ops.exp(x), ["pointwise"]),
    "random": (lambda ops, x: ops.mul(x, ops.rand_like(x)), ["pointwise"]),
    "transposed": (lambda ops, x: ops.add(x, ops.permute(x, [1, 0])), ["pointwise", "transpose"]),
    "padded": (lambda ops, x: ops.pad(x, [0, 4]), ["pointwise", "resize"]),
    "rows": (lambda ops, x: ops.sum(x, [1]), ["reduction"]),
    "columns": (lambda ops, x: ops.sum(x, [0]), ["reduction"]),
    "softmax": (softmax, ["inner_persistent"]),
    "softmax down": (lambda ops, x: softmax(ops, x, 0), ["outer_persistent"]),
    "both ways": (both_ways, ["inner_outer_persistent"]),
    "view": (lambda ops, x: ops.permute(x, [1, 0]), ["expr_eval"]),
    "product": (lambda ops, x: ops.matmul(x, x), ["expr_eval"]),
    "empty": (lambda ops, x: ops.exp(ops.slice(x, [0, 0], [0, 4])), ["no_op"]),
}


def start(name, shape=(64, 64)):
    """A definition, its inputs, and the parameters of the first scheduler that takes it."""
    function, takers = FUSIONS[name]
    fd = define(function, inputs := [randn(*shape)])
    return fd, inputs, fd.sched.compute_heuristics(fd.fusion, SchedulerType[takers[0]], inputs)


def applied(fd, params, inputs):
    """The first kernel, once the results are checked."""
    fd.sched.schedule(fd.fusion, params.scheduler_type, params)
    fd.manual_validate(inputs)
    return state_of(fd.fusion).program_with(params).last_plan.kernels[0]


@pytest.mark.parametrize("name", FUSIONS)
@pytest.mark.sweep
def test_each_compatible_scheduler_runs_the_fusion(name):
    function, takers = FUSIONS[name]
    fd = define(function, inputs := [randn(64, 64)])
    assert [each.name for each in fd.sched.find_compatible_schedulers(fd.fusion, inputs)] == takers
    for taker in takers:
        fd = define(function, inputs)
        assert fd.sched.can_schedule(fd.fusion, SchedulerType[taker], inputs) == (True, "")
        params = fd.sched.schedule(fd.fusion, SchedulerType[taker], inputs)
        assert params.scheduler_type.name == taker and taker in repr(params)
        fd.manual_validate(inputs)
        if name == "transposed":
            (kernel,) = state_of(fd.fusion).program_with(params).last_plan.kernels
            assert kernel.scheduler == taker


@pytest.mark.parametrize(
    ("function", "scheduler", "reason"),
    [
        (lambda ops, x, y: ops.exp(x), "reduction", "this has a kernel without reductions"),
        (lambda ops, x, y: softmax(ops, x), "reduction", "do not go back along"),
        (lambda ops, x, y: ops.matmul(x, y), "matmul", "says which products are generated"),
        (lambda ops, x, y: ops.exp(ops.matmul(x, y)), "pointwise", "matmul is a call into torch"),
        (
            lambda ops, x, y: ops.exp(ops.segment_set(ops.neg(x))),
            "pointwise",
            "2 kernels.*boundary",
        ),
        (lambda ops, x, y: (ops.exp(x), ops.exp(y)), "pointwise", "2 kernels.*does not fit"),
        (lambda ops, x, y: ops.exp(x), "none", "no scheduler"),
    ],
)
@pytest.mark.sweep
def test_a_scheduler_that_declines_says_why(function, scheduler, reason):
    fd = define(function, inputs := [randn(16, 16), randn(16, 16)])
    accepts, text = fd.sched.can_schedule(fd.fusion, SchedulerType[scheduler], inputs)
    assert not accepts
    with pytest.raises(RuntimeError, match=reason) as caught:
        fd.sched.compute_heuristics(fd.fusion, SchedulerType[scheduler], inputs)
    assert str(caught.value) == text


def test_asking_leaves_the_definition_open_and_unscheduled():
    inputs = [randn(8, 32)]
    with fuser.FusionDefinition() as fd:
        x = fd.from_pytorch(inputs[0])
        fd.add_output(fd.ops.exp(x))
        params = fd.sched.compute_heuristics(fd.fusion, SchedulerType.pointwise, inputs)
        fd.add_output(fd.ops.neg(x))
    assert len(fd.validate(inputs)) == 2
    with pytest.raises(RuntimeError, match="another fusion"):
        fd.sched.schedule(fd.fusion, SchedulerType.pointwise, params)


def test_pointwise_edits_reach_the_kernel():
    fd, inputs, params = start("pointwise")
    assert (params.vectorization_factor, params.lparams.bdimx) == (4, 256)
    assert params.cparams.index_type is DataType.Int32 and not params.is_edited
    params.vectorization_factor, params.unroll_factor_inner = 2, 5
    params.lparams.bdimx, params.lparams.gdimx = 96, 3
    params.cparams.index_type, params.cparams.maxrregcount = DataType.Int, 64
    assert (params.pack, params.inner_threads) == (2, 96)
    kernel = applied(fd, params, inputs)
    assert (kernel.config.threads, kernel.config.index_bits) == (96, 64)
    assert 56 < 65536 / (96 * kernel.config.min_blocks) <= 64
    assert "vector<2xf32>" in kernel.ir.text and "vector<4xf32>" not in kernel.ir.text
    with fuser.PythonProfiler(auto_scheduled=False) as profiler:
        fd.manual_execute([randn(300, 70)])
    assert profiler.profile.kernel_profiles[0].grid_str == "[3, 1, 1]"


def test_an_edit_after_scheduling_counts_too():
    fd, inputs, params = start("rows")
    applied(fd, params, inputs)
    params.lparams = LaunchParams(bdimx=4, bdimy=8)
    fd.manual_validate(inputs)
    assert state_of(fd.fusion).program_with(params).last_plan.kernels[0].config.threads == 32
    params.lparams, params.cparams = LaunchParams(), CompileParams()
    assert not params.is_edited


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_has_its_own_edits(duplicate):
    fd, inputs, params = start("pointwise")
    params.pack = np.int64(2)
    other = duplicate(params)
    assert other == params
    other.lparams.bdimx = 64
    assert other != params and (other.pack, params.inner_threads) == (2, 256)
    assert applied(fd, other, inputs).config.threads == 64


@pytest.mark.slow
def test_a_prefetch_goes_with_the_loop_over_rows():
    fd, inputs, params = start("both ways")
    assert params.prefetch and "prefetch" in applied(fd, params, inputs).ir.text
    params.outer_blocks = 0
    assert "prefetch" not in applied(fd, params, inputs).ir.text
    params.prefetch = True
    with pytest.raises(RuntimeError, match="needs one serial loop"):
        applied(fd, params, inputs)


@pytest.mark.slow
def test_fewer_threads_hold_more_of_a_row():
    fd, inputs, params = start("softmax", (3, 1000))
    assert params.fastest_dim and params.persistent_kernel and params.keep == "registers"
    params.lparams.bdimx = 32
    assert applied(fd, params, inputs).config.threads == 32
    fd.manual_validate([randn(3, 3000)])  # which is past the guard of the first kernel
    params.batches_per_block_inner_reduction = 2
    with pytest.raises(RuntimeError, match="32 threads need inner_unroll 8, got 2"):
        applied(fd, params, inputs)
    params.keep = "none"
    assert applied(fd, params, inputs).scheduler == "inner_reread"


@pytest.mark.parametrize(
    ("name", "edit", "error", "message"),
    [
        ("pointwise", "p.vectorisation = 2", AttributeError, "fields to edit are pack"),
        ("pointwise", "p.vectorization_factor = 3", ValueError, "one of 1, 2, 4, 8, 16, got 3"),
        ("pointwise", "p.unroll_factor_inner = 2.0", ValueError, "must be an integer"),
        ("pointwise", "p.unroll_factor_inner = 10**6", RuntimeError, "256 is the most"),
        ("pointwise", "p.unroll_factor_outer = 2", NotImplementedError, "can only be 1"),
        ("pointwise", "p.flip_grid_binding = True", NotImplementedError, "can only be False"),
        ("pointwise", "p.lparams.bdimy = 2", ValueError, "no setting outer_threads"),
        ("pointwise", "p.lparams.bdimz = 2", NotImplementedError, "can only be 1"),
        ("pointwise", "p.lparams.bdimx = 2048", RuntimeError, "the device allows 1024"),
        ("pointwise", "p.lparams = 3", TypeError, "expected LaunchParams"),
        ("pointwise", "p.cparams.index_type = 32", ValueError, "DataType.Int32 or"),
        ("pointwise", "p.cparams.enable_magic_zero = True", NotImplementedError, "only be False"),
        ("pointwise", "p.cparams.maxrregcount = 16", RuntimeError, "cannot be below 32"),
        ("pointwise", "p.keep = 'shared'", AttributeError, "no field keep"),
        ("rows", "p.vectorize_inner_reduction = False", NotImplementedError, "can only be True"),
        ("rows", "p.unroll_factor_inner_reduction = 16", RuntimeError, "does not divide"),
        ("softmax", "p.lparams.gdimx = 4", RuntimeError, "across the grid"),
        ("view", "p.lparams.bdimx = 64", ValueError, "no setting inner_threads"),
    ],
)
@pytest.mark.sweep
def test_no_edit_is_ignored(name, edit, error, message):
    fd, inputs, params = start(name, (64, 40))
    with pytest.raises(error, match=message):
        exec(edit, {"p": params})
        applied(fd, params, inputs)


def test_misused_parameters():
    fd, inputs, params = start("pointwise")
    with pytest.raises(RuntimeError, match=r"are for SchedulerType\.pointwise"):
        fd.sched.schedule(fd.fusion, SchedulerType.reduction, params)
    with pytest.raises(TypeError, match="expected a SchedulerType"):
        fd.sched.can_schedule(fd.fusion, "pointwise", inputs)
    with pytest.raises(RuntimeError, match="expected 1 inputs"):
        fd.sched.find_compatible_schedulers(fd.fusion, [])
    with pytest.raises(TypeError, match="compute_heuristics"):
        PointwiseParams()


@pytest.mark.parametrize(
    "name", slow_except(WORKLOADS, ["softmax", "sum_columns", "transpose_add"])
)
@pytest.mark.sweep
def test_random_edits_are_refused_or_compute_the_right_values(name):
    workload, draw = WORKLOADS[name], random.Random(name)
    shape = draw.choice([(24, 67), (9, 256)]) if len(workload.shape) == 2 else (2, 32, 2, 8)
    inputs = workload.make_inputs(DEVICE, shape, workload.dtype)
    fd = checked(workload.define(fuser, inputs), TOY_DEVICE)
    taker = fd.sched.find_compatible_schedulers(fd.fusion, inputs)[-1]
    for _ in range(30):
        params = fd.sched.compute_heuristics(fd.fusion, taker, inputs)
        for field in draw.sample([each for each in SETTINGS if hasattr(params, each)], 2):
            values = (*SETTINGS[field][:5], 8, 16, 32)
            setattr(params, field, draw.choice([v for v in values if v in SETTINGS[field]]))
        try:
            fd.sched.schedule(fd.fusion, taker, params)
        except RuntimeError as error:
            assert "@segment0" in str(error)
        else:
            fd.manual_validate(inputs)
            return
    pytest.fail("every edit was refused")
