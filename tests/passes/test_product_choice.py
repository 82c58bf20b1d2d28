"""Which products are generated, and what `explain` says of the choice. Nothing runs."""

from dataclasses import replace

import pytest
import torch
from support import define

import fuser
from fuser import DataType
from fuser.dialects.sched.device import DeviceSpec


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def residual(ops, x, w, r):
    return ops.cast(ops.add(ops.linear(x, w), r), DataType.BFloat16)


def layer(m, n, k, **keywords):
    return [empty(m, k, **keywords), empty(n, k, **keywords), empty(m, n, **keywords)]


def explained(function, inputs, device_spec=None, **options):
    return define(function, inputs, device_spec, **options).explain(inputs).steps


def test_auto_takes_a_product_whose_reader_costs_a_trip_to_memory():
    (step,) = explained(residual, layer(16384, 3072, 768))
    assert step.scheduler == "matmul" and step.flops == 2 * 16384 * 3072 * 768
    assert "a generated kernel should take" in step.reasons[0]
    assert step.bytes_moved == step.floor_bytes == 2 * (16384 * 768 + 3072 * 768 + 2 * 16384 * 3072)
    assert {access.widths for access in step.accesses} == {(128,)}


def softmax(ops, x, w, r):
    e = ops.exp(ops.linear(x, w))
    return ops.div(e, ops.sum(e, [1], keepdim=True))


@pytest.mark.parametrize(
    "function, inputs, options, reason",
    [
        (residual, layer(16384, 3072, 768), {"matmul": "library"}, 'matmul is "library"'),
        (residual, layer(64, 64, 64), {}, "too small"),
        (residual, layer(1024, 512, 65536), {}, "a generated kernel should take"),
        (residual, layer(65536, 1024, 4097), {}, "would raise the peak of memory"),
        (residual, layer(4096, 4096, 512, dtype=torch.float64), {}, "f64"),
        (residual, layer(4096, 4096, 512), {"device_spec": DeviceSpec(sms=114)}, "only the H100"),
        (lambda ops, x, w, r: ops.linear(x, w), layer(4096, 4096, 512), {}, "by itself"),
        (softmax, layer(16384, 3072, 768), {}, "needs a whole row"),
    ],
)
@pytest.mark.sweep
def test_the_library_keeps_a_product_and_explain_says_why(function, inputs, options, reason):
    step = explained(function, inputs, **options)[0]
    assert step.kind == "library" and reason in step.reasons[0]
    assert step.flops == 2 * inputs[0].numel() * len(inputs[1])


def test_auto_copies_factors_whose_rows_tma_cannot_load():
    *copies, step = explained(residual, layer(4096, 4096, 1001))
    assert [each.scheduler for each in (*copies, step)] == ["pointwise", "pointwise", "matmul"]
    assert "first copies a factor" in step.reasons[0]


def test_narrower_tiles_give_more_multiprocessors_a_share_of_one_wave():
    inputs = layer(600, 5120, 1280)[:2]
    (step,) = explained(lambda ops, x, w: ops.linear(x, w), inputs, matmul="generated")
    assert 115 <= step.blocks <= 132


def test_generated_keeps_the_library_where_no_kernel_can_be_made():
    step = explained(residual, layer(64, 64, 64, dtype=torch.float32), matmul="generated")[0]
    assert step.kind == "library" and "f32" in step.reasons[0]


@pytest.mark.parametrize(
    "arch, depth, reason", [(100, 64, "compute capability 9.0"), (90, 63, "16-byte boundaries")]
)
def test_generated_uses_mma_sync_where_wgmma_cannot_be_used(arch, depth, reason):
    device = replace(DeviceSpec(), arch=arch)
    (step,) = explained(residual, layer(64, 64, depth), device, matmul="generated")
    assert (
        step.scheduler == "matmul" and "mma.sync" in step.reasons[0] and reason in step.reasons[0]
    )
    assert step.bytes_moved == step.floor_bytes


def test_a_plan_with_a_generated_product_does_not_serve_far_smaller_sizes():
    fd = define(residual, inputs := layer(16384, 3072, 768))
    assert [step.kind for step in fd.explain(inputs).steps] == ["kernel"]
    assert [step.kind for step in fd.explain(layer(40, 3072, 768)).steps] == ["library", "kernel"]


def test_a_plan_with_the_library_does_not_serve_far_larger_sizes():
    fd = define(residual, inputs := layer(40, 3072, 768))
    assert fd.explain(inputs).steps[0].kind == "library"
    assert fd.explain(layer(16384, 3072, 768)).steps[0].kind == "kernel"


def test_a_bad_mode_is_refused():
    with pytest.raises(ValueError, match="matmul must be one of 'auto', 'library', 'generated'"):
        fuser.FusionDefinition(matmul="cublas")
