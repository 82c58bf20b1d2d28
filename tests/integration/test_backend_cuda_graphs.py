"""The option `cuda_graphs`. Without a GPU, a stand-in replays into the same memory as CUDA does."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, needs_gpu, randn
from support.backend import (
    compiled,
    fresh_dynamo,  # noqa: F401
)
from torch import nn
from torch.testing import assert_close

from fuser.frontend.torch_backend import aten_compiler, cuda_graphs
from fuser.runtime.common.torch_private import spin


def same_memory(value):
    """A tensor at the same address, which does not count as a reference to it."""
    if not isinstance(value, torch.Tensor):
        return value
    memory = value.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), value.device, memory.nbytes()
    )
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(unowned, *layout)


def record_on_the_cpu(run, inputs, device):
    addresses, before = [*map(same_memory, inputs)], copy.deepcopy([*map(same_memory, inputs)])
    results = run(inputs)
    for place, value in zip(addresses, before):  # a capture computes nothing
        if isinstance(value, torch.Tensor):
            cuda_graphs._without_overlap(place).copy_(cuda_graphs._without_overlap(value))
    targets = [*map(same_memory, results)]

    def replay():
        for target, value in zip(targets, run(list(addresses))):
            if isinstance(value, torch.Tensor) and target.data_ptr() != value.data_ptr():
                target.copy_(value)

    return replay, results


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """Of captures and of replays."""
    record = cuda_graphs._record
    if DEVICE == "cpu":
        record = record_on_the_cpu
        monkeypatch.setattr(cuda_graphs, "_watch_for_waits", lambda call: (call(), False))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(
            aten_compiler,
            "with_cuda_graphs",
            lambda run, flow, is_backward: cuda_graphs.Replayer(run, flow, is_backward, None),
        )
    counts = {"captures": 0, "replays": 0}

    def counting(*args):
        replay, results = record(*args)
        counts["captures"] += 1
        return lambda: (replay(), counts.update(replays=counts["replays"] + 1)), results

    monkeypatch.setattr(cuda_graphs, "_record", counting)
    return counts


def function(x, w):
    return (x @ w).tanh().sum(1), x.sin()


def test_results_that_are_kept_are_never_overwritten(counts):
    run, w = compiled(function, cuda_graphs=True), randn(8, 8)
    inputs = [randn(4, 8) for _ in range(cuda_graphs.MAX_CAPTURES + 4)]
    assert_close([run(x, w) for x in inputs], [function(x, w) for x in inputs])
    assert counts == {"captures": cuda_graphs.MAX_CAPTURES, "replays": cuda_graphs.MAX_CAPTURES}


def test_one_capture_serves_new_inputs_of_any_layout(counts):
    run, w = compiled(function, cuda_graphs=True), randn(8, 8)
    for x in [randn(4, 16)[:, ::2] for _ in range(5)]:
        w.add_(0.1)
        assert_close(run(x, w), function(x, w))
    assert counts == {"captures": 1, "replays": 4}


def test_each_set_of_sizes_has_captures_of_its_own(counts):
    run, w = compiled(function, dynamic=True, cuda_graphs=True), randn(8, 8)
    for x in [randn(rows, 8) for rows in (3, 5, 3, 5, 3, 5)]:
        assert_close(run(x, w), function(x, w))
    assert counts == {"captures": 2, "replays": 4}


@pytest.mark.parametrize("calls_per_step", [1, 2])
def test_training_follows_eager(counts, calls_per_step):
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 4)
    ours = nn.Sequential(*layers).to(DEVICE)
    theirs, run = copy.deepcopy(ours), compiled(ours, cuda_graphs=True)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (ours, theirs)]
    for batch in [[randn(6, 8) for _ in range(calls_per_step)] for _ in range(8)]:
        for model, optimizer in zip((run, theirs), optimizers):
            optimizer.zero_grad()
            sum(model(x).square().mean() for x in batch).backward()
            optimizer.step()
        assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-4)
    assert counts["replays"] >= 12 * calls_per_step and counts["captures"] <= 6 * calls_per_step


def test_each_replay_draws_a_new_mask(counts):
    run, x = compiled(F.dropout, cuda_graphs=True), torch.ones(256, device=DEVICE)
    assert len({tuple(run(x).tolist()) for _ in range(4)}) == 4
    assert counts == {"captures": 1, "replays": 3}


@needs_gpu
@pytest.mark.parametrize(
    ("reason", "refused"),
    [
        ("tensors on cpu and cuda", lambda x: x.sin().cpu() + 1),
        ("waits for the GPU", lambda x: x.index_put((x[0] > 0,), x[:1].cos())),
    ],
)
def test_what_cannot_be_captured_warns_and_runs(counts, reason, refused):
    run, x = compiled(refused, cuda_graphs=True), randn(4, 4)
    with pytest.warns(RuntimeWarning, match=reason):
        for _ in range(3):
            assert_close(run(x), refused(x))
    assert not counts["captures"]


def in_a_new_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def test_a_new_thread_warms_up_before_it_captures_and_any_thread_replays(counts):
    run, x, w = compiled(function, cuda_graphs=True), randn(4, 8), randn(8, 8)

    def call(times):
        for _ in range(times):
            assert_close(run(x, w), function(x, w))

    call(1)
    in_a_new_thread(lambda: call(1))
    assert counts == {"captures": 0, "replays": 0}
    in_a_new_thread(lambda: call(2))
    in_a_new_thread(lambda: call(1))
    assert counts == {"captures": 1, "replays": 2}


@needs_gpu
def test_two_threads_capture_at_once(counts):
    x, w, barrier = randn(4, 8), randn(8, 8), threading.Barrier(2, timeout=60)
    functions = [function, lambda x, w: (F.dropout(x, 1e-9) @ w).cos()]
    runs = [compiled(each, cuda_graphs=True) for each in functions]
    expected = [each(x, w) for each in runs]

    def call(run):
        results = []
        for _ in range(4):
            barrier.wait()
            results.append(run(x, w))
        return results

    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(call, runs)), [[each] * 4 for each in expected])
    assert counts["captures"] == 6


@needs_gpu
def test_a_capture_outlives_an_earlier_one_that_also_multiplied():
    x, w = randn(16, 32768), randn(32768, 16)  # cuBLAS splits such a sum through its workspace.
    first = compiled(lambda x, w: (x @ w).sin(), cuda_graphs=True)
    second = compiled(lambda x, w: (x @ w) * 2, cuda_graphs=True)
    for run in (first, first, second, second):
        run(x, w)
    # Once no call is under way, no workspace may be left in a capture's memory.
    private_blocks = (
        block
        for segment in torch.cuda.memory_snapshot()
        if segment["segment_pool_id"] != (0, 0)
        for block in segment["blocks"]
    )
    assert all(b["size"] < 2**20 or b["state"] == "inactive" for b in private_blocks)
    del first, run
    gc.collect()
    torch.cuda.empty_cache()
    bystander = torch.zeros(2**25, device=DEVICE)
    assert_close(second(x, w), (x @ w) * 2)
    assert not bystander.any()


@needs_gpu
def test_a_replay_waits_for_a_stream_that_still_reads_the_last_result(counts):
    run, x, side = compiled(torch.sin, cuda_graphs=True), randn(1024), torch.cuda.Stream()
    run(x)
    result, expected = run(x), x.sin()[1:] + 1
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        spin(200_000_000)
        read = result[1:] + 1
    result[1:].record_stream(side)
    del result
    run(x.zero_())
    torch.cuda.synchronize()
    assert_close(read, expected)
    assert counts == {"captures": 1, "replays": 2}


@needs_gpu
def test_a_replay_on_another_stream_waits_for_the_one_before(counts):
    run, x, side = compiled(torch.sin, cuda_graphs=True), randn(1024), torch.cuda.Stream()
    run(x)
    result, expected = run(x), x.sin() + 1
    torch.cuda.synchronize()
    spin(200_000_000)
    read = result + 1
    del result
    with torch.cuda.stream(side):
        run(x.zero_())
    torch.cuda.synchronize()
    assert_close(read, expected)


@torch.library.custom_op("fuser_tests::waits_unseen", mutates_args=())
def waits_unseen(x: torch.Tensor) -> torch.Tensor:
    """torch's sync debug mode does not see a wait for an event."""
    torch.cuda.current_stream().record_event().synchronize()
    return x + 1


waits_unseen.register_fake(torch.empty_like)


@needs_gpu
def test_a_capture_that_fails_warns_and_leaves_torch_working():
    x, stream = randn(4, 4), torch.cuda.current_stream()
    run = compiled(lambda x: waits_unseen(x.sin()).cos(), cuda_graphs=True)
    with pytest.warns(RuntimeWarning, match="capture failed"):
        for _ in range(3):
            assert_close(run(x), (x.sin() + 1).cos())
    assert torch.cuda.current_stream() == stream
    assert not torch.equal(torch.rand(8, device=DEVICE), torch.rand(8, device=DEVICE))
    torch.cuda.empty_cache()
    other = compiled(torch.cos, cuda_graphs=True)
    assert_close([other(x) for _ in range(3)], [x.cos()] * 3)
