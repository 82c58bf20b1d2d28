"""The processes that run the passes for the torch.compile backend."""

import time

import pytest
import torch
from support import DEVICE, randn
from support.backend import (
    assert_like_eager,
    compiled,
    fresh_dynamo,  # noqa: F401
)

import fuser
from fuser.runtime.compile import driver, segments, workers
from fuser.runtime.compile.compiler import run_passes
from fuser.runtime.program import _programs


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
    monkeypatch.setattr(driver, "run_passes", lambda *a: local.append(a) or run_passes(*a))
    rows, before = torch.tensor([3, 0, 1], device=DEVICE), fuser.stats().compiles

    def function(x):
        return (x[rows].softmax(1) * 0.4375) @ x.tanh()

    assert_like_eager(function, [randn(7, 7)])
    assert fuser.stats().compiles > before and not local

    worker.kill()
    assert_like_eager(function, [randn(9, 9)])
    assert local and not workers.are_ready()


def test_workers_on_demand_start_with_the_first_job(monkeypatch):
    monkeypatch.setenv("FUSER_WORKERS", "2")
    monkeypatch.setattr(workers, "_pool", workers._Pool())
    monkeypatch.setattr(workers._Pool, "_look_after", lambda pool: None)
    workers.start_on_demand()
    assert workers._pool.started == 0
    assert_like_eager(lambda x: (x * 0.5625).softmax(1), [randn(3, 5)])
    assert workers._pool.started == 2 and not workers._pool.starts_on_demand


def test_kernels_from_a_worker_keep_their_lines(worker):
    def model(x):
        y = (x * 0.8125).exp()
        return y.sum(1)

    earlier = set(_programs)
    compiled(model)(randn(8, 32))
    (program,) = (each for each in set(_programs) - earlier if each.plans)
    places = program.lines.places_in(program.plans[0].kernels[0]).values()
    first = model.__code__.co_firstlineno
    assert {where.line for where in places if where} == {first + 1, first + 2}
