"""`fd.execute` is one op of a compiled function."""

import pytest
import torch
from support import define, randn
from support.backend import aten_calls, compiled, fresh_dynamo  # noqa: F401
from support.programs import centered
from torch._dynamo.utils import counters
from torch.testing import assert_close

from fuser import DataType, FusionDefinition


@pytest.mark.parametrize("backend", ["fuser", "aot_eager"])
def test_it_is_one_op_for_all_sizes(backend):
    fd = define(centered, [randn(3, 5)])

    def function(x):
        return fd.execute([x.sin()])[0] * 2

    counters.clear()
    settings = {"dynamic": True, "fullgraph": True}
    run = (
        compiled(function, True)
        if backend == "fuser"
        else torch.compile(function, backend=backend, **settings)
    )
    for x in randn(3, 5), randn(4, 7), randn(6, 9):
        assert_close(run(x), function(x))
    assert counters["stats"]["unique_graphs"] == 1
    with aten_calls() as calls:
        run(x)
    assert calls["fuser::execute1"] == 1


def test_scalars_updates_and_views_are_as_in_eager():
    with FusionDefinition() as fd:
        state, x = (fd.define_tensor([-1, -1], contiguity=True) for _ in range(2))
        rate, rows = fd.define_scalar(DataType.Double), fd.define_scalar(DataType.Int)
        fd.add_output(new := fd.ops.add(state, fd.ops.mul(x, rate)), alias_input=state)
        fd.add_output(y := fd.ops.reshape(fd.ops.exp(new), [rows, 4]))
        fd.add_output(fd.ops.permute(y, [1, 0]))
        fd.add_output(fd.ops.slice(x, [1, 1], [3, 4]))

    def step(state, x):
        y, transposed, part = fd.execute([state, x, 0.5, x.numel() // 4])
        return y, transposed, part, x + state

    def effects(step, start, memory):
        y, transposed, part, total = step(*(m[start : start + 24].view(4, 6) for m in memory))
        y.neg_(), part.zero_()
        return transposed, total, memory

    run, memory = compiled(step), [randn(48), randn(48)]
    for start in (0, 24):
        actual, expected = (effects(f, start, [m.clone() for m in memory]) for f in (run, step))
        assert_close(actual, expected, check_stride=True)


def test_an_autograd_function_of_two_definitions():
    forward = define(lambda ops, x: ops.sin(x), [x := randn(8)])
    backward = define(lambda ops, grad, x: ops.mul(grad, ops.cos(x)), [x, x])

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward.execute([x])[0]

        @staticmethod
        def backward(ctx, grad):
            return backward.execute([grad.contiguous(), *ctx.saved_tensors])[0]

    compiled(lambda x: Sine.apply(x * 2).sum())(x.requires_grad_()).backward()
    assert_close(x.grad, 2 * (x * 2).cos())


def test_another_or_a_longer_definition_is_traced_again():
    x, run = randn(4), compiled(lambda fd, x: fd.execute([x]), dynamic=True)
    assert_close(run(define(lambda ops, x: ops.neg(x), [x]), x), [-x])
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.exp(handle := fd.from_pytorch(x)))
    assert_close(run(fd, x), [x.exp()])
    fd.add_output(fd.ops.abs(handle))
    assert_close(run(fd, x), [x.exp(), x.abs()])


def test_equal_draws_are_not_merged():
    fd = define(lambda ops, x: ops.rand_like(x), [x := randn(8)])
    assert compiled(lambda x: fd.execute([x])[0] - fd.execute([x])[0])(x).all()


def test_a_bad_input_is_named_and_a_debugging_call_breaks_the_graph():
    fd = define(lambda ops, x: ops.neg(x), [x := randn(4)])
    with pytest.raises(RuntimeError, match="input 0: expected dtype"):
        compiled(lambda x: fd.execute([x.half()]))(x)
    run = compiled(lambda x: fd.execute([x + 1], save_repro_inputs=True)[0] * 2, fullgraph=False)
    assert_close(run(x), -2 * (x + 1))
    assert fd.last_repro_script()
