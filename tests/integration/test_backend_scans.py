"""Scans and selections under torch.compile, forward and backward."""

import pytest
import torch
from support import randn
from support.backend import assert_like_eager, compiled, fresh_dynamo  # noqa: F401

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
