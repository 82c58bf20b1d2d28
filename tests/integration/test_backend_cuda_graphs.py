"""The option `cuda_graphs`. Without a GPU, a stand-in replays into the same memory as CUDA does."""

import copy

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

from fuser.frontend.torch_backend import compiler, cuda_graphs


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
            compiler,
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
