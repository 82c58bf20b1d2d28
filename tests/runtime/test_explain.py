"""`explain` needs neither a GPU nor memory."""

import pytest
import torch
from support import define, randn, schedulers
from workloads import WORKLOADS

import fuser

ONE_KERNEL = {
    "bias_gelu": "pointwise",
    "silu_mul": "pointwise",
    "transpose_add": "transpose",
    "sum_rows": "inner_reduction",
    **dict.fromkeys(
        ["rmsnorm", "add_rmsnorm", "layernorm", "softmax", "softmax_bwd"], "inner_persistent"
    ),
}


def explain_at_full_size(name):
    inputs = WORKLOADS[name].make_inputs("meta")
    return WORKLOADS[name].define(fuser, inputs).explain(inputs).kernels


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_workload_is_one_kernel(name):
    (kernel,) = explain_at_full_size(name)
    assert kernel.scheduler == ONE_KERNEL[name]
    assert kernel.source.count("__global__") == 1


@pytest.mark.parametrize("name, first", [("sum_columns", "outer"), ("sum_all", "inner")])
def test_grid_reduction_has_a_finishing_launch(name, first):
    kernels = explain_at_full_size(name)
    assert len(kernels) == 2 and kernels[0].scheduler == f"{first}_reduction"


def test_view_launches_nothing():
    x = torch.empty(6, 8, device="meta")
    assert schedulers(define(lambda ops, x: ops.permute(x, [1, 0]), [x]), [x]) == []


def test_meta_tensors_get_the_kernels_of_real_ones():
    x = randn(40, 131).cpu()[1:]
    meta = torch.empty(40, 131, device="meta")[1:]
    real, imagined = (define(lambda ops, x: ops.sum(x, [1]), [v]).explain([v]) for v in (x, meta))
    assert [k.source for k in real.kernels] == [k.source for k in imagined.kernels]


def test_tensor_past_2_to_the_31_gets_wide_indices():
    small, large = (torch.empty(rows, 1 << 16, device="meta") for rows in (8, 1 << 16))
    fd = define(lambda ops, x: ops.neg(x), [small])
    assert "typedef i32 Index;" in fd.explain([small]).kernels[0].source
    assert "typedef i64 Index;" in fd.explain([large]).kernels[0].source


def test_inputs_are_checked():
    x = torch.empty(6, 8, device="meta")
    with pytest.raises(RuntimeError, match="input 0: expected rank 2, got rank 1"):
        define(lambda ops, x: ops.neg(x), [x]).explain([x[0]])
