"""`fd.ops.window`. The random graphs combine it with the other ops."""

import pytest
import torch
from support import randn

from fuser import FusionDefinition


def defined(x, function):
    with FusionDefinition() as fd:
        fd.add_output(function(fd.ops, fd.from_pytorch(x)))
    return fd


def test_a_reduction_over_windows_is_a_pooling():
    def pool(ops, x):
        return ops.max(ops.window(x, -1, [ops.div(x.size(1), 2), 3], [2, 1], start=-1), [2])

    fd = defined(randn(3, 8), pool)
    for x in (randn(3, 8), randn(2, 22)):
        assert torch.equal(fd.validate([x])[0], torch.max_pool1d(x, 3, 2, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([4, 2], [1]), "expected a step for each"),
        (([-2], [1]), "a size cannot be negative"),
        (([4], [1], 0, 0), "the divisor must be positive"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises(RuntimeError, match=f"window: {message}"):
        defined(randn(8), lambda ops, x: ops.window(x, 0, *arguments))
