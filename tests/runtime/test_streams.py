"""What only a GPU shows: graph capture, streams, devices, and running out of memory."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, define, needs_gpu, randn
from support.programs import centered, check_centered, linear_plus, program_of, run_python

from fuser import DataType
from fuser.runtime.measure import profiler

pytestmark = needs_gpu


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call()
    return graph, outputs


@pytest.mark.parametrize("is_warm", [False, True], ids=["first call", "warm"])
def test_a_grid_reduction_replays_on_new_data(is_warm):
    x = randn(8192, 1024)
    scale = 3.0 + is_warm  # a kernel of its own, so that the first call has to load it
    fd = define(lambda ops, x: (ops.sum(ops.mul(x, scale), [0]), ops.sum(x, [0, 1])), [x])
    if is_warm:
        fd.execute([x])
    graph, (columns, total) = captured(lambda: fd.execute([x]))
    for _ in range(3):
        x.normal_()
        fd.execute([randn(8192, 1024)])  # reuses the parameter buffers
        graph.replay()
        torch.testing.assert_close(columns, scale * x.sum(0), atol=1e-2, rtol=1e-4)
        torch.testing.assert_close(total, x.sum(), atol=0.1, rtol=1e-4)


def test_random_ops_draw_anew_at_each_replay():
    x = randn(10000)
    fd = define(lambda ops, x: ops.uniform(0.0, 1.0, x.shape()), [x])
    fd.execute([x])
    graph, (output,) = captured(lambda: fd.execute([x]))

    def draws():
        torch.manual_seed(1)
        return [graph.replay() or output.clone() for _ in range(2)]

    first, second = draws()
    assert (first != second).float().mean() > 0.99 and abs(second.mean() - 0.5) < 0.02
    assert all(map(torch.equal, draws(), (first, second)))


def test_a_library_call_replays():
    inputs = [randn(*shape, dtype=torch.bfloat16) for shape in ((2, 8, 32), (16, 32), (2, 8, 16))]
    fd = define(linear_plus, inputs)
    fd.execute(inputs)
    graph, (output,) = captured(lambda: fd.execute(inputs))
    inputs[0].normal_()
    graph.replay()
    assert torch.equal(output, fd.execute(inputs)[0])


def test_a_call_is_ordered_on_the_current_stream():
    x, stream = torch.zeros(64, 256, device="cuda"), torch.cuda.Stream()
    fd = define(centered, [x])
    fd.execute([x])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x.normal_()
        outputs = fd.execute([x])
    stream.synchronize()
    check_centered(outputs, x)


def test_new_threads_launch_on_streams_of_their_own():
    inputs = [randn(64, 256) for _ in range(8)]
    fd = define(centered, inputs[:1])
    fd.execute(inputs[:1])
    torch.cuda.synchronize()

    def work(x):
        outputs = [fd.execute([x])]  # perhaps before the thread has a context
        with torch.cuda.stream(torch.cuda.Stream()):
            return outputs + [fd.execute([x]) for _ in range(100)]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, inputs))
    torch.cuda.synchronize()
    for x, calls in zip(inputs, results):
        check_centered(calls[0], x)
        assert all(torch.equal(outputs[0], calls[0][0]) for outputs in calls)


def test_each_device_runs_its_own_tensors():
    fd = define(centered, [randn(4, 64)])
    for index in range(torch.cuda.device_count()):
        x = torch.randn(4, 64, device=index)
        for device in None, index, "cuda" if index == 0 else x.device:
            check_centered(fd.execute([x], device=device), x)
        assert torch.cuda.current_device() == 0


def test_the_next_call_works_after_running_out_of_memory():
    x = randn(1024)
    fd = define(lambda ops, x, n: ops.pad(x, [0, n]), [x, 4])
    with pytest.raises(torch.OutOfMemoryError):
        fd.execute([x, 2**37])
    assert torch.equal(fd.execute([x, 4])[0], torch.nn.functional.pad(x, [0, 4]))


def test_a_profile_reports_a_bandwidth_that_the_device_can_have():
    x = randn(1 << 26)
    run = program_of(define(lambda ops, x: ops.neg(x), [x]))
    with profiler.record() as calls:
        for _ in range(10):
            run([x])
    assert 10 < max(call.peak_percent for call in calls) < 110


def test_threads_never_draw_the_same_numbers():
    x = randn(4)
    fd = define(lambda ops, x: ops.uniform(0.0, 1.0, x.shape(), dtype=DataType.Float), [x])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            draws = list(pool.map(lambda _: fd.execute([x])[0], range(3000)))
    finally:
        sys.setswitchinterval(interval)
    assert len(torch.stack(draws).unique(dim=0)) == len(draws)


ON_16_SMS = """
import torch
from cuda.bindings import driver
from support import DEVICE, define, randn
from support.programs import centered, check_centered

def checked(status, *results):
    assert not status, status
    return results[0]

x = randn(64, 128256)
fd, device = define(centered, [x]), checked(*driver.cuDeviceGet(0))
kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
sms = checked(*driver.cuDeviceGetDevResource(device, kind))
parts = checked(*driver.cuDevSmResourceSplitByCount(1, sms, 0, 16))
description = checked(*driver.cuDevResourceGenerateDesc(parts, 1))
context = checked(*driver.cuGreenCtxCreate(description, device, 1))
stream = checked(*driver.cuGreenCtxStreamCreate(context, 1, 0))
print(fd._program().plan([x], x.device)[0].kernels[0].config.cluster)
torch.cuda.synchronize()
with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
    outputs = fd.execute([x])
    torch.cuda.current_stream().synchronize()
check_centered(outputs, x)
print(fd._program().last_plan.kernels[0].config.cluster)
"""


@pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability()[0] != 9, reason="needs clusters of 16"
)
def test_a_cluster_that_does_not_fit_part_of_a_gpu_is_planned_again():
    """In a process of its own, since the device keeps the lower limit."""
    wanted, got = map(int, run_python(ON_16_SMS).split())
    assert got < wanted == 16
