"""`validate` accepts every correct rounding, and still catches small faults."""

import math

import pytest
import torch
from support import DEVICE, TOY_DEVICE, define
from support.ops import on_device, run

from fuser import DataType
from fuser.runtime.reference.comparison import check_estimates
from fuser.runtime.reference.error_bounds import estimate


def centred(ops, x):
    return ops.sub(x, ops.var_mean(x, [1], keepdim=True)[1])


def softmax(ops, x):
    weights = ops.exp(ops.sub(x, ops.max(x, 1, True)))
    return ops.div(weights, ops.sum(weights, 1, True))


def through_bfloat16(ops, x):
    return ops.cast(ops.cast(x, DataType.BFloat16), DataType.Float)


ILL_CONDITIONED = {
    "a sum that cancels": lambda ops, x: ops.sum(centred(ops, x), 1),
    "a sum of a softmax, less one": lambda ops, x: ops.sub(ops.sum(softmax(ops, x), 1), 1.0),
    "the sign of such a sum": lambda ops, x: ops.gt(ops.sum(centred(ops, x), 1), 0.0),
    "a division by it": lambda ops, x: ops.reciprocal(ops.sum(centred(ops, x), 1)),
    "a rounding to 16 bits": lambda ops, x: through_bfloat16(ops, ops.tanh(centred(ops, x))),
    "a floor": lambda ops, x: ops.floor(ops.mul(centred(ops, x), 1000.0)),
    "a small variance": lambda ops, x: ops.var(ops.add(x, 1e4), [1]),
    "a long sum of equal terms": lambda ops, x: ops.sum(ops.add(ops.mul(x, 0.0), 0.1)),
    "a product of matrices": lambda ops, x: ops.linear(centred(ops, x), softmax(ops, x)),
    "a sort": lambda ops, x: ops.argsort(ops.sum(softmax(ops, x), 1), 0),
}


@pytest.mark.parametrize("name", ILL_CONDITIONED)
@pytest.mark.sweep
def test_rounding_raises_no_alarm(name):
    (result,) = run(ILL_CONDITIONED[name], torch.randn(8, 5003) + 3, device_spec=TOY_DEVICE)
    assert not result.isnan().any()


def nudged(x):
    x[0, 0] *= 1 + 1e-4
    return x


FAULTS = {
    "one term left out": (lambda ops, x: ops.sum(x, 1), lambda x: x[:, 1:].sum(1)),
    "a sum in 16 bits": (lambda ops, x: ops.sum(x, 1), lambda x: x.half().sum(1).float()),
    "one element off": (softmax, lambda x: nudged(x.softmax(1))),
    "the wrong divisor": (lambda ops, x: ops.var(x, [1]), lambda x: x.var(1, correction=0)),
    "a rounding left out": (through_bfloat16, lambda x: x),
    "a NaN": (lambda ops, x: ops.exp(x), lambda x: x.exp().fill_diagonal_(math.nan)),
    "a count": (lambda ops, x: ops.sum(ops.gt(ops.exp(x), 1.0)), lambda x: (x > 0).sum() + 1),
    "a dtype": (lambda ops, x: ops.neg(x), lambda x: -x.double()),
    "a shape": (lambda ops, x: ops.max(x, 1), lambda x: x.amax(1, keepdim=True)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught(name):
    function, faulty = FAULTS[name]
    x = on_device(torch.randn(8, 1000))
    estimates = estimate(define(function, [x])._program().module, [x], torch.device(DEVICE))
    check_estimates([each.value for each in estimates], estimates)
    with pytest.raises(AssertionError, match="output 0 differs"):
        check_estimates([faulty(x)], estimates)


def test_given_references_may_have_their_own_rounding():
    x = on_device(torch.randn(8, 5003) + 3)
    fd = define(ILL_CONDITIONED["a sum that cancels"], [x])
    reference = (x - x.mean(1, keepdim=True)).sum(1)
    fd.validate([x], [reference])
    with pytest.raises(AssertionError, match="output 0 differs"):
        fd.validate([x], [reference + 1])
