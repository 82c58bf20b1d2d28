"""Backward writes over a large saved tensor, but only if nothing else holds it."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from support.backend import aten_calls, compiled, fresh_dynamo  # noqa: F401
from torch.testing import assert_close

from fuser.frontend.torch_backend.runner import Runner
from fuser.runtime.launch.written_inputs import written_inputs


@pytest.fixture
def overwritten(monkeypatch):
    """For each run of a graph, the shapes of the inputs that its plan writes."""
    shapes, call = [], Runner.__call__

    def watched(runner, args):
        shapes.append([args[n].shape for n in written_inputs(runner.plan(runner.example_inputs()))])
        return call(runner, args)

    monkeypatch.setattr(Runner, "__call__", watched)
    return shapes


def loss_and_logits(x, w, labels):
    logits = F.linear(x, w)
    return F.cross_entropy(logits.flatten(0, 1), labels), logits


def loss(*inputs):
    return loss_and_logits(*inputs)[0]


def inputs_and_gradients():
    leaves = [randn(2, 8, 4).requires_grad_(), randn(40, 4).requires_grad_()]
    inputs = *leaves, torch.arange(16, device=DEVICE)
    return inputs, torch.autograd.grad(loss(*inputs), leaves)


def test_the_gradient_of_the_logits_takes_their_place(overwritten):
    inputs, expected = inputs_and_gradients()
    run = compiled(loss)
    for retains in (False, True):
        result = run(*inputs)
        for is_kept in [True, False] if retains else [False]:
            with aten_calls() as calls:
                gradients = torch.autograd.grad(result, inputs[:2], retain_graph=is_kept)
            assert_close(gradients, expected)
            assert overwritten[-1] == [(16, 40)] and calls["copy_"] == is_kept


def test_a_tensor_that_a_hook_holds_keeps_its_values():
    (inputs, expected), held = inputs_and_gradients(), []
    run = compiled(loss)
    run(*inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: held.append(x) or x, torch.detach):
        result = run(*inputs)
    before = [each.clone() for each in held]
    assert_close(torch.autograd.grad(result, inputs[:2]), expected)
    assert (16, 40) in [each.shape for each in held] and all(map(torch.equal, held, before))


def test_logits_that_the_caller_gets_are_neither_copied_nor_overwritten(overwritten):
    inputs, expected = inputs_and_gradients()
    result, logits = compiled(loss_and_logits)(*inputs)
    with aten_calls() as calls:
        assert_close(torch.autograd.grad(result, inputs[:2]), expected)
    assert_close(logits, F.linear(*inputs[:2]))
    assert overwritten[-1] == [] and not calls["copy_"]
