"""Scatters, on a device so small that a few hundred indices are sorted."""

import math

import pytest
import torch
from support import DEVICE, TOY_DEVICE, define, randn, schedulers

from fuser.runtime.simulator import record_traffic

TORCH_KINDS = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}
WAYS = {  # Each has the size of the scattered dimension, and the number of indices along it.
    "unrolled": (9, 5),
    "compared": (9, 40),
    "few": (1100, 30),
    "padded bins": (300, 90),
    "chunked bins": (20, 2100),
    "sparse": (1100, 200),
    "long": (1100, 400),
}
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
    inputs = [whole(len(lengths), 16), index[torch.randperm(len(index))], whole(len(index), 16)]
    fd = define(index_add, inputs, TOY_DEVICE)
    assert_same(fd.execute(inputs)[0], inputs[0].index_add(0, *inputs[1:]))
    assert schedulers(fd, inputs).count("ranges") == 3


@pytest.mark.slow
@pytest.mark.parametrize("size", [2**15 - 1, 2**16 - 2, 2**16 - 1])
def test_rows_at_the_limits_of_the_sorted_keys(size):
    rows = torch.tensor([0, 1, 2**15 - 2, size // 2 + 1, size - 1], device=DEVICE)
    inputs = [whole(size, 1).abs() + 1, rows[indices(5, 400, 1)], whole(400, 1).clamp(0, 1) * 2 - 1]
    fd = define(lambda ops, *each: ops.scatter_reduce(*each, 0, "prod"), inputs, TOY_DEVICE)
    expected = inputs[0].scatter_reduce(0, *inputs[1:], "prod")
    assert_same(fd.execute(inputs)[0], expected)
    assert "ranges" in schedulers(fd, inputs)


@pytest.mark.parametrize("kind", TORCH_KINDS)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.sweep
def test_each_kind_has_torchs_results(kind, way):
    size, count = WAYS[way]
    x, index, update = whole(3, size, 2), indices(size, 3, count, 2), whole(3, count, 2).sign()
    update[0, 0], update[1, 1] = math.nan, -math.inf
    inputs = [x, index, update]
    fd = define(lambda ops, *each: ops.scatter_reduce(*each, 1, kind), inputs, TOY_DEVICE)
    assert_same(fd.execute(inputs)[0], x.scatter_reduce(1, index, update, TORCH_KINDS[kind]))
    has_bins = (way.endswith("bins") and kind != "prod") or (way, kind) == ("sparse", "sum")
    assert ("bins" in schedulers(fd, inputs)) == has_bins
    is_sorted = kind == "prod" and way in ("padded bins", "sparse", "long")
    assert ("ranges" in schedulers(fd, inputs)) == is_sorted


def add_rows(ops, x, index, update):
    return ops.scatter_reduce(x, index, update, 1)


@pytest.mark.parametrize(
    "dtype, size", [(torch.float32, 300), (torch.float64, 300), (torch.float32, 1100)], ids=str
)
def test_each_place_is_summed_on_its_own_scale(dtype, size):
    info, inf, nan = torch.finfo(dtype), math.inf, math.nan
    least = info.tiny * info.eps
    contents = [
        [info.max, info.max, -info.max],
        [info.max, info.max],
        [least, 3 * least, info.tiny],
        [1, info.eps / 4, info.eps / 4, -1],
        [1 + info.eps] * 128,
        [inf, -1, inf],
        [-inf, 1],
        [inf, -inf],
        [nan, 1],
        [0] * (size // 4),
    ]
    sums = [info.max, inf, info.tiny + 4 * least, info.eps / 2, 128 + 128 * info.eps, inf, -inf]
    expected = torch.tensor([[*sums, nan, nan, *[0] * (size - 9)]], dtype=dtype, device=DEVICE)
    index = [[place for place, each in enumerate(contents) for _ in each]]
    update = expected.new_tensor([[value for each in contents for value in each]])
    inputs = [torch.zeros_like(expected), torch.tensor(index, device=DEVICE), update]
    fd = define(add_rows, inputs, TOY_DEVICE)
    assert_same(fd.execute(inputs)[0], expected)
    assert set(schedulers(fd, inputs)) == {"bins" if size == 300 else "pointwise"}


@pytest.mark.parametrize("size", [60, 1100, 9000], ids=["bins", "long", "sparse"])
def test_a_sum_of_elements_does_not_depend_on_the_order(size):
    inputs = [randn(5, size), indices(60, 5, 700), (randn(5, 700) * 8).exp() * randn(5, 700)]
    fd, order = define(add_rows, inputs, TOY_DEVICE), torch.randperm(700, device=DEVICE)
    shuffled = [inputs[0], inputs[1][:, order], inputs[2][:, order]]
    assert_same(fd.execute(shuffled)[0], fd.validate(inputs)[0])


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32], ids=str)
def test_equal_terms_with_one_index_are_each_added(dtype):
    def count(ops, x, index):
        shape = [x.shape()[0], 600]
        ones = ops.full(shape, 1, x.dtype())
        return add_rows(ops, x, ops.broadcast_in_dim(index, shape, [0]), ones)

    inputs = [whole(3, 1100, dtype=dtype), indices(1100, 3)]
    expected = inputs[0] + 600 * (torch.arange(1100, device=DEVICE) == inputs[1][:, None])
    assert_same(define(count, inputs, TOY_DEVICE).validate(inputs)[0], expected.to(dtype))


def test_bins_share_a_kernel_with_the_ops_around_them():
    def shares(ops, x, index, update):
        totals = add_rows(ops, x, index, ops.exp(update))
        return ops.div(totals, ops.sum(totals, [1], keepdim=True))

    inputs = [randn(7, 50).abs(), indices(50, 7, 130), randn(7, 130)]
    fd = define(shares, inputs, TOY_DEVICE)
    fd.validate(inputs)
    assert schedulers(fd, inputs) == ["bins"]


@pytest.mark.parametrize("width", [1, 16], ids=["elements", "slices"])
@pytest.mark.parametrize("size, count", [(9, 5), (9, 40), (200, 900), (1000, 20), (1000, 200)])
@pytest.mark.sweep
def test_of_elements_with_equal_indices_the_last_is_kept(size, count, width):
    def scatter(ops, x, index, update):
        return ops.scatter(x, ops.broadcast_in_dim(index, update.shape(), [0, 1]), update, 1)

    size, count = (size * 3, count * 3) if width > 1 and count > 100 else (size, count)
    index = indices(size, 2, count) * indices(2, 2, count)
    inputs = [randn(3, size, width), index, randn(2, count, width)]
    expected = inputs[0].clone()
    for row, places in enumerate(index.tolist()):
        last = {place: position for position, place in enumerate(places)}
        expected[row, [*last]] = inputs[2][row, [*last.values()]]
    assert_same(define(scatter, inputs, TOY_DEVICE).execute(inputs)[0], expected)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.int8, torch.bool, torch.complex64], ids=str
)
@pytest.mark.sweep
def test_slices_of_any_dtype_are_added_along_any_dimension(dtype):
    inputs = [whole(2, 70, 5, dtype=dtype), indices(70, 60), whole(2, 60, 5, dtype=dtype)]
    fd = define(lambda ops, *each: ops.index_add(*each, 1), inputs, TOY_DEVICE)
    assert_same(fd.execute(inputs)[0], inputs[0].index_add(1, *inputs[1:]))


@pytest.mark.parametrize("count, width", [(3, 8), (20, 8), (200, 8), (200, 16)])
@pytest.mark.sweep
def test_an_element_that_no_index_names_keeps_its_sign(count, width):
    inputs = [-torch.zeros(40, width, device=DEVICE), indices(20, count), randn(count, width)]
    (result,) = define(index_add, inputs, TOY_DEVICE).validate(inputs)
    assert result[20:].signbit().all()


@on_the_simulator
@pytest.mark.parametrize("count, width", [(3, 8), (20, 8), (200, 8), (200, 16)])
@pytest.mark.parametrize("bad", [-1, 40, 2**32])
@pytest.mark.sweep
def test_an_index_out_of_range_is_an_error(count, width, bad):
    inputs = [randn(40, width), indices(40, count), randn(count, width)]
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
