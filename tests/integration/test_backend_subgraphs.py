"""Control flow, sizes that depend on data, and streams are compiled too."""

import pytest
import torch
from support import DEVICE, needs_gpu, randn
from support.backend import assert_like_eager, aten_calls, compiled, fresh_dynamo  # noqa: F401
from torch._higher_order_ops import scan
from torch.testing import assert_close

import fuser


def assert_fused(function, *inputs, **settings):
    """Each function's arithmetic has a sine, which must not reach ATen."""
    run = compiled(function, **settings)
    assert_close(run(*inputs), function(*inputs))
    with aten_calls() as calls:
        run(*inputs)
    assert not calls.keys() & {"sin", "cos"}


def branching(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: (x @ x).sin(), (x * 3,)) + 1


def looping(x):
    def body(count, x):
        return count + 1, (x.t() * 2).sin().contiguous()

    start = torch.zeros((), dtype=torch.long, device=DEVICE)
    return torch.while_loop(lambda count, x: count < 3, body, (start, x))[1]


def scanning(x):
    def step(carry, row):
        carry = (carry * 0.5 + row).sin()
        return carry.clone(), carry.cos()

    return scan(step, torch.zeros_like(x[0]), x)


@torch.compiler.nested_compile_region
def layer(x, w):
    return (x @ w).sin() * x


def nesting(x):
    return layer(layer(layer(x.t().contiguous(), x), x), x)


def nested_branches(x):
    return torch.cond(x[0, 0] > 0, branching, looping, (x,))


@pytest.mark.parametrize("function", [branching, looping, scanning, nesting, nested_branches])
def test_a_body_is_compiled(function):
    for sign in (1, -1):
        with torch.no_grad():
            assert_fused(function, sign * randn(4, 4).abs())


@pytest.mark.parametrize("function", [branching, scanning, nesting])
def test_a_body_has_eagers_gradients(function):
    assert_like_eager(function, [randn(4, 4)])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch refuses to trace it")
def test_a_body_may_read_what_forward_overwrites_later():
    @torch.compiler.nested_compile_region
    def scaled(x, scale):
        return x * scale.flip(0)

    def function(x, scale):
        y = scaled(x, scale)
        scale.add_(1)
        return y

    x, scale = randn(2).requires_grad_(), torch.tensor([10.0, 20.0], device=DEVICE)
    compiled(function)(x, scale).sum().backward()
    assert (x.grad.tolist(), scale.tolist()) == ([20, 10], [11, 21])


def test_a_body_takes_dynamic_sizes():
    run = compiled(branching, dynamic=True)
    for length in (3, 5, 8):
        assert_close(run(x := randn(length, length)), branching(x), atol=1e-4, rtol=1e-4)


def test_a_report_shows_each_body_once():
    graphs = fuser.report(nesting, randn(4, 4)).graphs
    assert [graph.kind for graph in graphs] == ["inference", "body"]
    assert [region.ops for region in graphs[1].regions] == [("aten.sin", "aten.mul")]


def selecting(x):
    kept = x[x[:, 0] > 0]
    y = (kept.sin() * 2).softmax(1)
    return y, y.sum(0) * x[0].cos(), torch.cat([y, x]).sin()


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_ops_on_a_size_that_depends_on_data_are_fused():
    x = randn(6, 8).abs()
    for count in (3, 0, 1, 6):
        signs = torch.where(torch.arange(6, device=DEVICE) < count, 1, -1)
        assert_fused(selecting, x * signs[:, None])
    assert_like_eager(selecting, [randn(6, 8)])


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_ops_on_a_size_that_was_read_from_a_tensor_are_fused():
    def function(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= len(x))
        return (x[:n].sin() * n).sum(0), torch.ones(n, 3, device=DEVICE).cos()

    for count in (4, 1, 0):
        assert_fused(function, randn(6, 8), torch.tensor(count, device=DEVICE))


def test_ops_on_an_unbacked_size_are_fused():
    def function(x):
        return (x.sin() * 2).sum(1), x.cos().sum(0)

    for rows in (5, 1, 0):
        torch._dynamo.decorators.mark_unbacked(x := randn(rows, 8), 0)
        assert_fused(function, x)


def keep_busy(stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)


@needs_gpu
def test_no_read_moves_ahead_of_a_wait():
    a, late = randn(64, 64), torch.zeros(64, 64, device=DEVICE)
    side, event = torch.cuda.Stream(), torch.cuda.Event()

    def function(a, late):
        q = (a + 1).sin() @ a
        event.wait()
        return q, a.cos() + late

    run = compiled(function)
    for value in (1, 2):
        torch.cuda.synchronize()
        keep_busy(side)
        with torch.cuda.stream(side):
            late.fill_(value)
            event.record()
        assert_close(run(a, late)[1], a.cos() + value)


@needs_gpu
def test_an_event_is_recorded_after_the_work_before_it():
    x, event = randn(64), torch.cuda.Event()
    run = compiled(lambda x: (x.sin(), event.record())[0])
    for _ in range(2):
        keep_busy(torch.cuda.current_stream())
        run(x)
        event.synchronize()
        assert torch.cuda.current_stream().query()


@needs_gpu
def test_work_runs_on_the_stream_that_the_function_chose():
    side, late = torch.cuda.Stream(), torch.zeros(64, device=DEVICE)

    def function(late):
        with torch.cuda.stream(side):
            return late.sin() * 2

    run, current = compiled(function), torch.cuda.current_stream()
    for value in (1, 2):
        torch.cuda.synchronize()
        keep_busy(side)
        with torch.cuda.stream(side):
            late.fill_(value)
        result = run(late)
        assert torch.cuda.current_stream() == current
        torch.cuda.synchronize()
        assert_close(result, late.sin() * 2)
