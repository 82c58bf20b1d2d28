"""Under torch.compile too, sizes that keep changing need few compiles."""

import pytest
import torch
from support import DEVICE, randn
from support.backend import aten_calls, compiled, fresh_dynamo  # noqa: F401
from support.programs import counting
from torch.testing import assert_close

from fuser.runtime.program import clear_caches


@pytest.mark.parametrize("dynamic", [True, None])
def test_a_softmax_compiles_at_most_ten_times(dynamic):
    clear_caches()
    run = compiled(lambda x: x.softmax(-1), dynamic=dynamic)
    with counting() as grown:
        for length in range(2, 140):
            x = randn(5, length)
            assert_close(run(x), x.softmax(-1))
    assert grown.compiles <= 10


def test_backward_settles_too():
    def loss(x, weight):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weight).sin().sum()

    clear_caches()
    run = compiled(loss, dynamic=True)
    with counting() as grown:
        for length in range(3, 60, 2):
            inputs = randn(6, length).requires_grad_(), randn(length).requires_grad_()
            got, expected = (torch.autograd.grad(f(*inputs), inputs) for f in (run, loss))
            assert_close(got, expected, atol=1e-4, rtol=1e-4)
    assert grown.compiles <= 2 * 6


def test_a_count_that_depends_on_data_gets_general_kernels():
    def function(x, mask):
        chosen = (x[mask] * 2).sin()
        return chosen, chosen.sum(0), chosen.square().sum(1).sum()

    clear_caches()
    run, x = compiled(function), randn(300, 16)
    settings = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    with settings, counting() as grown:
        for count in (*range(40), *range(40, 301, 13), 64, 64, 64, 64, 1, 0):
            mask = torch.randperm(300, device=DEVICE) < count
            assert_close(run(x, mask), function(x, mask), atol=1e-4, rtol=1e-4)
        with aten_calls() as calls:
            run(x, mask.logical_not())
    assert "sin" not in calls
    # The graph around, the counts 0 and 1, and the four ranges up to 512.
    assert grown.compiles <= 7
