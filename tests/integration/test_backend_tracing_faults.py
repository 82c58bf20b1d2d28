"""Updates in place that AOTAutograd would get wrong, and that must still be eager's."""

import pytest
import torch
from support import DEVICE, randn
from support.backend import assert_like_eager, compiled, fresh_dynamo  # noqa: F401


def test_a_differentiated_foreach_update():
    def function(x):
        y = x.clone()
        torch._foreach_zero_([y[1:]])
        return y[1:] + y[:1]

    with pytest.warns(RuntimeWarning, match="differentiates _foreach_zero_"):
        assert_like_eager(function, [randn(4, 3)])


def test_a_write_through_detach():
    def function(x, w):
        y = w.detach()
        y[:2] = x[-2:]
        return y

    x, w = randn(4).requires_grad_(), randn(4)
    with pytest.warns(RuntimeWarning, match="writes through detach"):
        compiled(function)(x, w).sum().backward()
    assert x.grad.tolist() == [0, 0, 1, 1]


def test_an_update_of_a_float64_scalar_on_the_cpu():
    def function(count, x):
        count.relu_()
        return x + 1

    count = torch.tensor(-2.0, dtype=torch.float64)
    with pytest.warns(RuntimeWarning, match="float64 scalar"):
        compiled(function)(count, randn(3))
    assert count == 0


def test_a_view_of_inputs_that_share_their_memory():
    def function(x, y):
        x.mul_(y + 1)
        return y[1::2]

    ours = randn(5, 5)
    eagers = ours.clone()
    torch.testing.assert_close(compiled(function)(ours, ours.T), function(eagers, eagers.T))


@pytest.mark.parametrize("method", ["index_copy_", "index_add_"])
def test_an_indexed_update_keeps_the_layout(method):
    def function(x, index, rows):
        return getattr(x * 2, method)(1, index, rows).abs()

    inputs = randn(5, 4).T, torch.tensor([3, 0], device=DEVICE), randn(4, 2)
    torch.testing.assert_close(compiled(function)(*inputs), function(*inputs), check_stride=True)
