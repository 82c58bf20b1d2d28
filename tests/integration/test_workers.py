"""The processes that run the passes for the torch.compile backend."""

import time

import pytest
import torch
from support import DEVICE, randn
from support.backend import (
    assert_like_eager,
    fresh_dynamo,  # noqa: F401
)

import fuser
from fuser.runtime.compile import driver, segments, workers
from fuser.runtime.compile.compiler import run_passes


@pytest.fixture
def worker(monkeypatch):
    processes, spawn = [], workers._spawn
    monkeypatch.setenv("FUSER_WORKERS", "1")
    monkeypatch.setattr(workers, "_pool", workers._Pool())
    monkeypatch.setattr(workers, "_spawn", lambda: processes.append(spawn()) or processes[-1])
    workers.start()
    while not workers.are_ready():
        assert workers._pool.started, "the worker ended"
        time.sleep(0.05)
    yield processes[0]
    processes[0].kill()


def test_a_worker_runs_the_passes_and_its_death_loses_nothing(worker, monkeypatch):
    local, lower = [], segments.lower
    monkeypatch.setattr(segments, "lower", lambda *a: local.append(a) or lower(*a))
    rows, before = torch.tensor([3, 0, 1], device=DEVICE), fuser.stats().compiles

    def function(x):
        return (x[rows].softmax(1) * 0.4375) @ x.tanh()

    assert_like_eager(function, [randn(7, 7)])
    assert fuser.stats().compiles > before and not local

    with driver._compiling_here:  # as if by another thread
        monkeypatch.setattr(driver, "run_passes", None)
        assert_like_eager(function, [randn(8, 8)])
        monkeypatch.setattr(driver, "run_passes", run_passes)

    worker.kill()
    assert_like_eager(function, [randn(9, 9)])
    assert local and not workers.are_ready()
