"""What the tests of the torch.compile backend share."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from fuser.runtime.simulator import Simulator
from support import DEVICE

OPTIONS = {"strict": True, "simulate": DEVICE == "cpu"}
OPS = "aten::", "fuser::"


@pytest.fixture(autouse=True)
def fresh_dynamo(monkeypatch):
    # The simulator does some arithmetic in torch, which `aten_calls` must tell from the graph's.
    for name in ("launch", "note_unwritten", "check_written"):
        marked = torch.profiler.record_function("simulator")(getattr(Simulator, name))
        monkeypatch.setattr(Simulator, name, marked)
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def compiled(function, dynamic=False, fullgraph=True, **options):
    options = OPTIONS | options
    return torch.compile(
        function, backend="fuser", dynamic=dynamic, fullgraph=fullgraph, options=options
    )


@contextmanager
def aten_calls():
    """Counts the ATen ops that run in the block, without those that they call themselves."""
    calls = Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        yield calls

    def is_inside(event):
        parent = event.cpu_parent
        return parent and (parent.name.startswith((*OPS, "simulator")) or is_inside(parent))

    outermost = (e for e in profiler.events() if e.name.startswith(OPS) and not is_inside(e))
    calls.update(event.name.removeprefix("aten::") for event in outermost)


def results_and_gradients(function, inputs):
    """Calls `function` on copies of `inputs`. The gradients are those of a fixed mix of results."""
    inputs = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]
    results = function(*inputs)
    results = results if isinstance(results, tuple | list) else [results]
    loss = sum(
        (y.flatten() * torch.linspace(-1, 2, y.numel(), device=y.device)).sum()
        for y in results
        if y.requires_grad
    )
    loss.backward()
    return results, [x.grad for x in inputs]


def assert_like_eager(function, inputs, run=None, **tolerances):
    actual = results_and_gradients(run or compiled(function), inputs)
    expected = results_and_gradients(function, inputs)
    torch.testing.assert_close(actual, expected, **({"rtol": 1e-4, "atol": 1e-4} | tolerances))
    assert [y.stride() for y in actual[0]] == [y.stride() for y in expected[0]]
