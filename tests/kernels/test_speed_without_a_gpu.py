"""What makes the workloads fast, as far as it shows in NVRTC's report and on the simulator."""

import re
from collections import Counter
from functools import partial
from math import prod

import pytest
import torch
from support import checked, schedulers, slow_except
from workloads import WORKLOADS

import fuser
from fuser.dialects.sched.device import DeviceSpec
from fuser.runtime.compile.nvrtc import compile_source
from fuser.runtime.simulator import record_traffic

FINISHED_COLUMNS = ["outer_reduction", "outer_reduction"]
KERNELS = dict.fromkeys(WORKLOADS, ["inner_persistent"]) | {  # noqa: RUF024
    "bias_gelu": ["pointwise"],
    "silu_mul": ["pointwise"],
    "rope": ["pointwise"],
    "transpose_add": ["transpose"],
    "sum_rows": ["inner_reduction"],
    "sum_columns": FINISHED_COLUMNS,
    "sum_all": ["inner_reduction", "inner_reduction"],
    "cat_sum": FINISHED_COLUMNS,
    "gelu_bwd_bias_grad": FINISHED_COLUMNS,
    "cross_entropy": ["inner_reduction"],
    "layernorm_bwd": ["inner_outer", "outer_reduction"],
    "batchnorm_nhwc": [*FINISHED_COLUMNS, "pointwise"],
}
# With one SM, a few rows of the real length get the schedule that thousands get on an H100.
ONE_SM = DeviceSpec(sms=1)
SMALL_SHAPES = {
    "rope": (1, 2, 64, 128),
    "transpose_add": (256, 256),
    "softmax_short": (512, 64),
    "softmax_wide": (4, 131072),
    "cross_entropy": (4, 50257),
    "batchnorm_nchw": (32, 4, 56, 56),
    "batchnorm_nhwc": (8, 16, 28, 28),
    "groupnorm_silu": (1, 64, 64, 64),
}
# Rope's second read of each element comes from the L1 cache; batch norm's does not.
READS = {"rope": 2, "batchnorm_nhwc": 2}
DEVICE_SPECS = {
    80: DeviceSpec(80, 108, block_shared=166912, sm_shared=167936, cluster_blocks=1),
    100: DeviceSpec(100, 148),
}


def full_size(name, device_spec=None):
    inputs = WORKLOADS[name].make_inputs("meta")
    return checked(WORKLOADS[name].define(fuser, inputs), device_spec), inputs


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.sweep
def test_kernels_are_the_expected_ones_and_do_not_spill(name):
    fd, inputs = full_size(name)
    assert schedulers(fd, inputs) == KERNELS[name]
    for kernel in fd.explain(inputs).kernels:
        assert compile_source(kernel.source, 90).local_bytes == 0


@pytest.mark.parametrize("arch", DEVICE_SPECS)
@pytest.mark.parametrize("name", slow_except(WORKLOADS, ["softmax_wide", "layernorm_bwd"]))
@pytest.mark.sweep
def test_compiles_for_other_devices(name, arch):
    fd, inputs = full_size(name, DEVICE_SPECS[arch])
    for kernel in fd.explain(inputs).kernels:
        assert compile_source(kernel.source, arch).registers > 0


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.sweep
def test_large_tensors_move_once_and_in_whole_packs(name):
    workload = WORKLOADS[name]
    inputs = workload.make_inputs("cpu", SMALL_SHAPES.get(name) or (8, workload.shape[1]))
    with record_traffic() as traffic:
        outputs = checked(workload.define(fuser, inputs), ONE_SM).execute(inputs)
    large = {f"in{p}": x.nbytes for p, x in enumerate(inputs) if x.numel() == inputs[0].numel()}
    loaded, packed = Counter(), Counter()
    for (argument, width), count in traffic.loaded.items():
        loaded[argument] += count
        packed[argument] += count * (width == 16)
    for argument, size in large.items():
        assert size <= loaded[argument] <= size * READS.get(name, 1) * 1.001
        assert packed[argument] >= 0.99 * loaded[argument]
    written = sum(x.nbytes for x in outputs if x.numel() >= inputs[0].numel())
    assert sum(n for (_, width), n in traffic.stored.items() if width == 16) >= 0.99 * written


@pytest.mark.parametrize("name", ["rmsnorm", "softmax", "sum_rows", "bias_gelu"])
@pytest.mark.parametrize("length, offset", [(7, 0), (27, 0), (1001, 0), (1024, 3)])
@pytest.mark.sweep
def test_odd_rows_and_offset_pointers_keep_whole_packs(name, length, offset):
    workload, rows = WORKLOADS[name], 32768 // length
    inputs = workload.make_inputs("cpu", (rows, length))
    inputs[0] = torch.randn(rows * length + offset).bfloat16()[offset:].view(rows, length)
    with record_traffic() as traffic:
        checked(workload.define(fuser, inputs), ONE_SM).execute(inputs)
    assert traffic.loaded["in0", 16] >= 0.97 * inputs[0].nbytes


@pytest.mark.parametrize(
    "name, shape",
    [
        ("cat_sum", (2003, 13)),
        ("gelu_bwd_bias_grad", (2003, 33)),
        ("cross_entropy", (2003, 20)),
        ("groupnorm_silu", (21, 32, 7, 7)),
    ],
)
@pytest.mark.sweep
def test_many_short_rows_move_once_and_in_whole_packs(name, shape):
    inputs = WORKLOADS[name].make_inputs("cpu", shape, torch.bfloat16)
    with record_traffic() as traffic:
        checked(WORKLOADS[name].define(fuser, inputs), ONE_SM).execute(inputs)
    loaded = sum(count for (argument, _), count in traffic.loaded.items() if argument == "in0")
    assert loaded == inputs[0].nbytes and traffic.loaded["in0", 16] >= 0.99 * loaded


@pytest.mark.parametrize("rows, is_early", [(8, True), (8192, True), (32768, False)])
def test_only_short_kernels_start_early(rows, is_early):
    inputs = WORKLOADS["rmsnorm"].make_inputs("meta", (rows, 4096))
    (kernel,) = WORKLOADS["rmsnorm"].define(fuser, inputs).explain(inputs).kernels
    assert ("sched.start_early" in str(kernel.schedule)) == is_early


def test_a_tall_transpose_does_not_inherit_the_tile_order_of_a_wide_one():
    workload = WORKLOADS["transpose_add"]
    wide, tall = (workload.make_inputs("meta", shape) for shape in [(877, 99999), (99999, 877)])
    fd = workload.define(fuser, wide)
    for inputs in (wide, tall):
        grid = [loop for loop in fd.explain(inputs).kernels[0].loops if loop.binding == "grid"]
        assert grid[-1].extent < grid[0].extent


def test_images_with_odd_sides_are_normalized_in_whole_packs():
    inputs = WORKLOADS["batchnorm_nchw"].make_inputs("meta", (4000, 96, 7, 7), torch.float32)
    source = WORKLOADS["batchnorm_nchw"].define(fuser, inputs).explain(inputs).kernels[-1].source
    assert "load_vector<4>(in0" in source and "store_vector(out" in source


def test_rows_that_several_fixed_axes_number_are_buffered():
    x, shifts = torch.randn(8, 3, 32, 12), [torch.randn(size) for size in (8, 3, 32)]
    with fuser.FusionDefinition() as fd:
        y = t = fd.from_pytorch(x, static_sizes=True)
        for dim, shift in enumerate(shifts):
            y = fd.ops.add(y, fd.ops.broadcast_in_dim(fd.from_pytorch(shift), t.shape(), [dim]))
        fd.add_output(fd.ops.sum(y, [3]))
    (total,) = checked(fd, DeviceSpec(sms=1, block_threads=64)).execute([x, *shifts])
    assert "sched.place %in0 in shared" in fd.explain([x, *shifts]).kernels[0].schedule
    shift = shifts[0][:, None, None] + shifts[1][:, None] + shifts[2]
    torch.testing.assert_close(total, (x + shift[..., None]).sum(3), rtol=1e-5, atol=1e-4)


def test_a_slice_of_long_rows_is_not_buffered_whole():
    x = torch.randn(600, 200, dtype=torch.bfloat16)
    with fuser.FusionDefinition() as fd:
        t = fd.from_pytorch(x)
        fd.add_output(fd.ops.sum(fd.ops.slice(t, [0, 0], [t.size(0), 7]), [1]))
    with record_traffic() as traffic:
        checked(fd, ONE_SM).execute([x])
    assert sum(traffic.loaded.values()) == x[:, :7].nbytes


@pytest.mark.parametrize(
    "name, shape", [("cat_sum", (1_000_000, 99)), ("groupnorm_silu", (45_000, 64, 7, 7))]
)
def test_short_odd_rows_leave_few_threads_idle(name, shape):
    inputs = WORKLOADS[name].make_inputs("meta", shape, torch.bfloat16)
    fd = WORKLOADS[name].define(fuser, inputs)
    slots = prod(loop.extent for loop in fd.explain(inputs).kernels[0].loops)
    assert slots <= 1.15 * fd.execute(inputs)[0].numel()


def test_a_wait_for_other_blocks_acquires_at_cluster_scope():
    """The simulator has no memory model, and a wait at block scope passes on today's GPUs."""
    fd, inputs = full_size("softmax_wide")
    (kernel,) = fd.explain(inputs).kernels
    waits = re.findall(r"mbarrier\.try_wait\.parity\.(\w+\.\w+)", kernel.source)
    assert waits == ["relaxed.cluster", "acquire.cluster"], "one for each age of NVRTC"
    assert "fence.acquire.sync_restrict::shared::cluster.cluster" in kernel.source


@pytest.mark.parametrize("length", [1000, 16384])
def test_a_scan_that_widens_stores_whole_sectors_and_does_not_spill(length):
    x = torch.empty(4096, length, dtype=torch.bfloat16, device="meta")
    (graph,) = fuser.report(lambda x: x.float().softmax(-1).cumsum(-1), x).graphs
    (kernel,) = graph.explanation.kernels
    assert "by 4 into [r_vecs, r_vector]" in kernel.schedule and kernel.local_bytes == 0
    assert kernel.schedule.count("in registers for row") == 2  # the row, and its exponentials


@pytest.mark.parametrize("rows, width, positions", [(1000, 64, 8), (100, 768, 8), (100_000, 64, 2)])
def test_a_scatter_into_few_rows_takes_more_positions_at_once(rows, width, positions):
    x, update = (torch.empty(count, width, device="meta") for count in (rows, 100_000))
    index = torch.empty(100_000, dtype=torch.long, device="meta")
    (graph,) = fuser.report(lambda x, i, u: x.index_add(0, i, u), x, index, update).graphs
    assert f"unroll_ranges {positions}" in graph.explanation.kernels[-1].schedule
    assert all(kernel.blocks * kernel.threads > 0 for kernel in graph.explanation.kernels)


@pytest.mark.parametrize("function", [torch.neg, partial(torch.softmax, dim=-1)])
def test_a_kernel_that_widens_stores_one_vector_at_a_time(function):
    x = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    (graph,) = fuser.report(lambda x: function(x.float()), x).graphs
    (kernel,) = graph.explanation.kernels
    assert [access.widths for access in kernel.accesses] == [(8,), (16,)]
