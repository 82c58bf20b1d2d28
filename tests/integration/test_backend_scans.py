"""Scans and selections under torch.compile, forward and backward."""

import pytest
import torch
from support import randn
from support.backend import assert_like_eager, compiled, fresh_dynamo  # noqa: F401
from torch._higher_order_ops.associative_scan import associative_scan_op

import fuser


def route(logits):
    weights, experts = logits.softmax(-1).topk(4)
    return weights / weights.sum(-1, keepdim=True), experts


def kernels(graph):
    return [kernel for region in graph.regions for kernel in region.kernels]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_a_scan_is_one_reverse_scan(dynamic):
    def function(x):
        return (x * 2).cumsum(1).relu()

    x = randn(6, 300)
    assert_like_eager(function, [x], compiled(function, dynamic))
    if not dynamic:
        graphs = fuser.report(function, x.bfloat16().requires_grad_()).graphs
        assert [kernels(graph) for graph in graphs] == [["inner_scan"]] * 2


def test_a_router_is_one_kernel():
    logits = randn(10, 32)
    assert_like_eager(route, [logits])
    (graph,) = fuser.report(route, logits).graphs
    assert kernels(graph) == ["sort"] and not graph.left_to_aten


def test_the_indices_of_ties_and_of_nan_are_eagers():
    def function(x):
        return *x.cummax(1), *x.flip(0).cummin(0), *x.max(1), x.argmin()

    x = (randn(9, 200) * 2).round()
    x[2, 5] = x[2, 150] = x[7, 5] = torch.nan
    torch.testing.assert_close(compiled(function)(x), function(x), equal_nan=True)


def recur(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def restart(earlier, later):
    """A running maximum that starts again at each flag."""
    return earlier[0] | later[0], torch.where(later[0], later[1], earlier[1].maximum(later[1]))


def pointwise_scan(combine, parts, dim, reverse=False):
    """As torch's `associative_scan`, which refuses this mode on a CPU."""

    def turn(x):
        return x.flip(0) if reverse else x

    parts = [turn(x.movedim(dim, 0)) for x in parts]
    results = associative_scan_op(lambda *x: list(combine(x[:2], x[2:])), parts, ())
    return [turn(y).movedim(0, dim) for y in results]


@pytest.mark.parametrize("dynamic, reverse", [(False, True), (True, False)])
def test_a_linear_recurrence_is_one_kernel(dynamic, reverse):
    def states(gate, x):
        return pointwise_scan(recur, [gate.sigmoid(), x], 1, reverse)[1].tanh()

    inputs = randn(2, 70, 8), randn(2, 70, 8)
    torch.testing.assert_close(compiled(states, dynamic)(*inputs), states(*inputs))
    (graph,) = fuser.report(states, *inputs).graphs
    assert kernels(graph) == ["outer_scan"] and not graph.left_to_aten


def test_a_combiner_may_mix_dtypes():
    def running(flags, x):
        return pointwise_scan(restart, [flags, x], 1)

    inputs = randn(3, 200) > 2, randn(3, 200, dtype=torch.bfloat16)
    torch.testing.assert_close(compiled(running)(*inputs), running(*inputs), rtol=0, atol=0)
    assert kernels(fuser.report(running, *inputs).graphs[0]) == ["inner_scan"]
