"""Scatters that accumulate, on a device so small that a few hundred indices are sorted."""

import math

import pytest
import torch
from support import DEVICE, TOY_DEVICE, define, randn, schedulers

from fuser.runtime.simulator import record_traffic

TORCH_KINDS = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}
on_the_simulator = pytest.mark.skipif(DEVICE != "cpu", reason="needs the simulator")


def whole(*shape, dtype=torch.float32):
    """Any order of summation gives equal bits."""
    return (randn(*shape) * 2).round().to(dtype)


def indices(size, *shape):
    return torch.randint(size, shape, device=DEVICE)


def index_add(ops, x, index, update):
    return ops.index_add(x, index, update, 0)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_any_run_of_equal_indices_is_added_once():
    """The runs end before, at and after the edges of the chunks at both levels."""
    lengths = [0, 31, 1, 32, 33, 0, 927, 1024, 1, 1100, 5, *[0] * 50]
    index = torch.repeat_interleave(torch.tensor(lengths, device=DEVICE))
    inputs = [whole(len(lengths), 8), index[torch.randperm(len(index))], whole(len(index), 8)]
    fd = define(index_add, inputs, TOY_DEVICE)
    assert_same(fd.execute(inputs)[0], inputs[0].index_add(0, *inputs[1:]))
    assert schedulers(fd, inputs).count("ranges") == 3


@pytest.mark.parametrize("kind", TORCH_KINDS)
@pytest.mark.parametrize("size, count", [(9, 5), (9, 40), (300, 90)], ids=["few", "all", "sorted"])
@pytest.mark.sweep
def test_each_kind_has_torchs_results(kind, size, count):
    x, index, update = whole(3, size, 2), indices(size, 3, count, 2), whole(3, count, 2).sign()
    update[0, 0], update[1, 1] = math.nan, -math.inf
    inputs = [x, index, update]
    fd = define(lambda ops, *each: ops.scatter_reduce(*each, 1, kind), inputs, TOY_DEVICE)
    assert_same(fd.execute(inputs)[0], x.scatter_reduce(1, index, update, TORCH_KINDS[kind]))
    assert ("ranges" in schedulers(fd, inputs)) == (size == 300)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.int8, torch.bool, torch.complex64], ids=str
)
@pytest.mark.sweep
def test_slices_of_any_dtype_are_added_along_any_dimension(dtype):
    inputs = [whole(2, 70, 5, dtype=dtype), indices(70, 60), whole(2, 60, 5, dtype=dtype)]
    fd = define(lambda ops, *each: ops.index_add(*each, 1), inputs, TOY_DEVICE)
    assert_same(fd.execute(inputs)[0], inputs[0].index_add(1, *inputs[1:]))


@pytest.mark.parametrize("count", [3, 20, 200])
@pytest.mark.sweep
def test_an_element_that_no_index_names_keeps_its_sign(count):
    inputs = [-torch.zeros(40, 8, device=DEVICE), indices(20, count), randn(count, 8)]
    (result,) = define(index_add, inputs, TOY_DEVICE).validate(inputs)
    assert result[20:].signbit().all()


@on_the_simulator
@pytest.mark.parametrize("count", [3, 20, 200])
@pytest.mark.parametrize("bad", [-1, 40, 2**32])
@pytest.mark.sweep
def test_an_index_out_of_range_is_an_error(count, bad):
    inputs = [randn(40, 8), indices(40, count), randn(count, 8)]
    inputs[1][-1] = bad
    with pytest.raises(IndexError, match="out of range"):
        define(index_add, inputs, TOY_DEVICE).execute(inputs)


@on_the_simulator
def test_the_update_is_computed_where_it_is_added():
    def propagate(ops, x, source, target):
        return ops.relu(ops.index_add(x, target, ops.exp(ops.index_select(x, source, 0)), 0))

    inputs = [randn(40, 64), indices(40, 800), indices(40, 800)]
    fd = define(propagate, inputs, TOY_DEVICE)
    with record_traffic() as traffic:
        fd.validate(inputs)
    assert traffic.stored.total() < 800 * 64 * 4 / 4
