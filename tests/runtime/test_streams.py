"""What only a GPU shows: graph capture, streams, devices, and running out of memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import define, needs_gpu, randn
from support.programs import centered, check_centered, linear_plus, program_of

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
