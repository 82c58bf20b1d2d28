"""Accuracy and special values, through each way of spreading a reduction."""

import math

import pytest
import torch
from support import DEVICE, TOY_DEVICE, define, randn, schedulers
from workloads import relative_error

from fuser.dialects.sched.device import DeviceSpec

NO_CLUSTERS = DeviceSpec(80, 2, 64, 256, 8192, block_shared=8192, sm_shared=8192, cluster_blocks=1)
DEVICE_SPECS = pytest.mark.parametrize(
    "device_spec", [None, TOY_DEVICE, NO_CLUSTERS], ids=["real", "toy", "sm_80"]
)


def softmax(ops, x):
    weights = ops.exp(ops.sub(x, ops.max(x, 1, True)))
    return ops.div(weights, ops.sum(weights, 1, True))


def max_and_sum_of_exp(ops, x):
    top = ops.max(x, 1, True)
    return top, ops.sum(ops.exp(ops.sub(x, top)), 1, True)


@DEVICE_SPECS
@pytest.mark.parametrize("shape, dim", [((64, 700), 1), ((16, 9000), 1), ((3000, 64), 0)])
@pytest.mark.parametrize("normalizes", [False, True], ids=["alone", "in a norm"])
@pytest.mark.sweep
def test_variance_around_a_large_mean(shape, dim, normalizes, device_spec):
    def graph(ops, x):
        var, mean = ops.var_mean(x, [dim], 0, True)
        return (var, ops.sub(x, mean)) if normalizes else (var,)

    x = randn(*shape) + 10_000
    ours = define(graph, [x], device_spec).execute([x])[0]
    exact = x.double().var(dim, correction=0, keepdim=True)
    # On the CPU torch accumulates in float64, so there the limit is what it reaches on a GPU.
    eager = relative_error(x.var(dim, correction=0, keepdim=True), exact) if x.is_cuda else 5e-5
    assert relative_error(ours, exact) <= 2 * eager


@DEVICE_SPECS
@pytest.mark.parametrize("graph", [softmax, max_and_sum_of_exp])
@pytest.mark.parametrize("length", [40, 9001])
@pytest.mark.sweep
def test_softmax_of_special_rows(graph, length, device_spec):
    x, inf = randn(8, length), math.inf
    x[0] = -inf
    x[1, :-1] = -inf
    x[2, 5] = inf
    x[3, 5] = x[3, -1] = inf
    x[4, -2] = math.nan
    x[5] = torch.finfo(torch.float32).min
    x[6, ::2] = -inf
    top = x.amax(1, True)
    total = (x - top).exp().sum(1, True)
    expected = [(x - top).exp() / total] if graph is softmax else [top, total]
    torch.testing.assert_close(
        define(graph, [x], device_spec).execute([x]), expected, equal_nan=True
    )


def test_long_rows_are_read_again_only_without_room_for_them():
    x = torch.empty(64, 9000, device="meta")
    assert schedulers(define(softmax, [x], TOY_DEVICE), [x]) == ["inner_persistent"]
    assert schedulers(define(softmax, [x], NO_CLUSTERS), [x]) == ["inner_reread"]


def test_a_scaled_row_less_its_maximum_is_never_positive():
    x = torch.randn(4, 300, device=DEVICE) * 1e10
    fd = define(lambda ops, x: softmax(ops, ops.mul(x, 0.3)), [x])
    torch.testing.assert_close(fd.execute([x])[0], (x * 0.3).softmax(1))


@DEVICE_SPECS
@pytest.mark.parametrize("dims", [[0], [1], [0, 1]])
@pytest.mark.sweep
def test_repeated_runs_give_equal_bits(dims, device_spec):
    x = randn(600, 520)
    fd = define(lambda ops, x: ops.sum(x, dims), [x], device_spec)
    assert torch.equal(fd.execute([x])[0], fd.execute([x])[0])


@pytest.mark.slow
def test_many_column_sums_stay_within_shared_memory():
    x = randn(300, 256, dtype=torch.bfloat16)
    fd = define(lambda ops, x: [ops.sum(ops.add(x, float(k)), [0]) for k in range(40)], [x])
    expected = [(x.double() + k).sum(0).float() for k in range(40)]
    torch.testing.assert_close(fd.execute([x]), expected, rtol=1e-5, atol=1e-4)
