"""Optimizers, clipping and averages under torch.compile: eager's values, in a few launches."""

from functools import partial

import pytest
import torch
from support import DEVICE, needs_gpu, randn
from support.backend import compiled, fresh_dynamo  # noqa: F401
from torch import optim

import fuser
from fuser.runtime.compile.plan import Launch, LibraryCall, Update
from fuser.runtime.program import Program

SHAPES = [(30, 70), *[(6, 8), (5, 3), (7,), (2, 3, 3, 3)] * 2]


def of_torch(optimizer, **settings):
    return lambda parameters: optimizer(parameters, lr=0.05, **settings).step


def with_a_rate_for_each(parameters):
    groups = [{"params": [p], "lr": 0.1 * 0.9**n} for n, p in enumerate(parameters)]
    return optim.AdamW(groups).step


def clipping(**settings):
    return lambda parameters: partial(torch.nn.utils.clip_grad_norm_, parameters, 1.0, **settings)


def by_hand(update):
    def make(parameters):
        states = [torch.zeros_like(p) for p in parameters]

        @torch.no_grad()
        def step():
            for parameter, state in zip(parameters, states):
                update(parameter, parameter.grad, state)

        return step

    return make


def lion(parameter, gradient, momentum):
    parameter.mul_(0.999).sub_(momentum.lerp(gradient, 0.1).sign(), alpha=0.01)
    momentum.lerp_(gradient, 0.01)


def lamb(parameter, gradient, momentum):
    update = momentum.lerp_(gradient, 0.1) + 0.01 * parameter
    parameter.sub_(update * (0.1 * parameter.norm() / update.norm()))


def average(parameter, gradient, _):
    parameter.copy_(0.9 * parameter + 0.1 * gradient)


STEPS = {
    "sgd": (of_torch(optim.SGD, momentum=0.9, nesterov=True, foreach=True), 1),
    "adamw": (of_torch(optim.AdamW, foreach=True), 2),
    "amsgrad in a loop": (of_torch(optim.Adam, amsgrad=True, foreach=False), 2),
    "a rate for each": (with_a_rate_for_each, 2),
    "rmsprop": (of_torch(optim.RMSprop, centered=True, momentum=0.5, foreach=True), 2),
    "clip": (clipping(), 3),
    "clip the largest": (clipping(norm_type="inf", foreach=False), 3),
    "lion": (by_hand(lion), 1),
    "lamb": (by_hand(lamb), 1),
    "average": (by_hand(average), 1),
}


def new_parameters():
    torch.manual_seed(0)
    parameters = [torch.nn.Parameter(randn(*shape)) for shape in SHAPES]
    parameters[-1].data = parameters[-1].data.to(memory_format=torch.channels_last)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


@pytest.fixture
def plans(monkeypatch):
    """The plan of each run."""
    found, prepare = [], Program.prepare

    def recording(*args):
        found.append((bound := prepare(*args)).plan)
        return bound

    monkeypatch.setattr(Program, "prepare", recording)
    return found


@pytest.mark.parametrize("name", STEPS)
def test_a_step_takes_a_few_launches(name, plans):
    make, expected_launches = STEPS[name]
    ours, theirs = new_parameters(), new_parameters()
    step, eager_step = make(ours), make(theirs)
    run = compiled(lambda: step(), fullgraph=False)
    for _ in range(3):
        plans.clear()
        run()
        eager_step()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])
    steps = [step for plan in plans for step in plan.steps]
    assert sum(isinstance(step, Launch) for step in steps) == expected_launches
    assert not any(isinstance(step, Update | LibraryCall) for step in steps)


@needs_gpu
def test_a_cuda_graph_captures_the_tables():
    ours, theirs = new_parameters(), new_parameters()
    step, eager_step = (optim.AdamW(each, capturable=True).step for each in (ours, theirs))
    run = compiled(lambda: step(), fullgraph=False)
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    for _ in range(3):
        graph.replay()
    for _ in range(4):
        eager_step()
    torch.testing.assert_close(ours, theirs)


@needs_gpu
def test_a_step_counter_on_the_host_does_not_part_the_kernels():
    parameters = [torch.zeros(shape, device=DEVICE) for shape in SHAPES]
    counters = [torch.zeros(()) for _ in parameters]

    def step():
        for parameter, counter in zip(parameters, counters):
            counter.add_(1)
            parameter.mul_(1 - 0.9**counter)

    (graph,) = fuser.report(step).graphs
    assert [region.kernels for region in graph.regions] == [("pointwise",)]
