"""One test for each kind of fault that users of fusion compilers report."""

import math

import pytest
import torch
from support import DEVICE, TOY_DEVICE, define, randn, schedulers
from torch.nn.functional import pad

import fuser
from fuser import DataType

assert_equal = lambda got, want: torch.testing.assert_close(  # noqa: E731
    got, want, rtol=0, atol=0, equal_nan=True
)


def whole(*shape):
    """Small whole numbers, which sum to the same bits in any order."""
    return torch.randint(-4, 5, shape, device=DEVICE).float()


def any_layout(function, *ranks, updates=False):
    """A definition for float32 inputs of any sizes and strides. With `updates`, the function's
    first result overwrites the first input."""
    with fuser.FusionDefinition() as fd:
        inputs = [fd.define_tensor([-1] * rank) for rank in ranks]
        outputs = list(function(fd.ops, *inputs))
        if updates:
            fd.add_output(outputs.pop(0), inputs[0])
        for output in outputs:
            fd.add_output(output)
    return fd


@pytest.mark.parametrize("device_spec", [None, TOY_DEVICE], ids=["real", "toy"])
@pytest.mark.sweep
def test_views_pads_and_cats_around_reductions(device_spec):
    def graph(ops, x):
        rows = ops.sum(ops.pad(ops.slice(ops.reshape(x, [6, 20]), [1, 3], [6, 20]), [2, 1]), [1])
        joined = ops.cat([rows, ops.max(x, [0]), ops.sum(x, [1])])
        return ops.sum(ops.reshape(joined, [9, 3]), [0]), ops.sum(x)

    x = whole(12, 10)
    joined = torch.cat([pad(x.reshape(6, 20)[1:, 3:], [2, 1]).sum(1), x.amax(0), x.sum(1)])
    assert_equal(
        define(graph, [x], device_spec).execute([x]), [joined.reshape(9, 3).sum(0), x.sum()]
    )


@pytest.mark.slow
def test_one_definition_on_every_alignment_and_layout():
    fd = any_layout(lambda ops, x, y: [ops.add(ops.slice(x, [0, 1], ops.shape(x)), y)], 2, 2)
    flat, y = whole(4000), whole(16, 64)
    layouts = [((65, 1), 3), ((65, 1), 0), ((68, 1), 3), ((68, 1), 4), ((1, 16), 1), ((131, 2), 0)]
    for strides, offset in layouts:
        x = flat.as_strided((16, 65), strides, offset)
        assert_equal(fd.execute([x, y]), [x[:, 1:] + y])


@pytest.mark.slow
def test_sizes_0_and_1_and_stride_0_on_some_calls_only():
    def graph(ops, x):
        return ops.sum(x, [1]), ops.pad(x, [1, 1], 2.0), ops.neg(ops.reshape(x, [-1]))

    fd = any_layout(graph, 2)
    for x in whole(3, 4), whole(3, 1), whole(3, 0), whole(0, 4), whole(3, 1).expand(3, 4):
        assert_equal(fd.execute([x]), [x.sum(1), pad(x, [1, 1], value=2), -x.reshape(-1)])


@pytest.mark.parametrize("bad", [-1, 5, 2**32 + 1])
@pytest.mark.skipif(DEVICE == "cuda", reason="a device-side assertion ends the CUDA context")
def test_an_index_out_of_range_is_an_error(bad):
    inputs = [whole(5), torch.tensor([0, bad])]
    with pytest.raises((IndexError, RuntimeError), match="range"):
        define(lambda ops, x, index: ops.gather(x, index, 0), inputs).execute(inputs)


UPDATES = {
    "transposed": (lambda ops, x, y: [ops.permute(x, [1, 0])], lambda x, y: [x.T]),
    "broadcast": (
        lambda ops, x, y: [ops.add(x, ops.slice(x, [0, 0], [1, 40]))],
        lambda x, y: [x + x[:1]],
    ),
    "reduced": (
        lambda ops, x, y: [ops.sub(x, ops.sum(x, [0], True)), ops.sum(x, [1])],
        lambda x, y: [x - x.sum(0, True), x.sum(1)],
    ),
    "returned": (
        lambda ops, x, y: [ops.neg(x), x, ops.permute(y, [1, 0])],
        lambda x, y: [-x, -x, y.T],  # the caller gets the input itself, as from nvFuser
    ),
    "plain": (
        lambda ops, x, y: [ops.add(x, y), ops.mul(x, y)],
        lambda x, y: [x + y, x * y],
    ),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.sweep
def test_an_update_comes_after_every_read(name):
    graph, eager = UPDATES[name]
    fd = any_layout(graph, 2, 2, updates=True)
    for shift in (1600, 0, 44):  # apart, the same, and overlapping
        flat = whole(3200)
        x, y = flat[shift : shift + 1600].view(40, 40), flat[:1600].view(40, 40)
        new, *want = [value.clone() for value in eager(x, y)]
        assert_equal(fd.execute([x, y]), want)
        assert_equal(x, new)


def test_results_that_compute_never_share_memory():
    def graph(ops, x):
        halves = [ops.slice(x, [0, 0], [2, 6]), ops.slice(x, [2, 0], [4, 6])]
        return ops.permute(ops.mul(x, 1.0), [1, 0]), ops.cat(halves), ops.neg(x), ops.neg(x)

    x = whole(4, 6)
    outputs = define(graph, [x]).execute([x])
    assert_equal(outputs, [x.T, x, -x, -x])
    assert len({tensor.data_ptr() for tensor in (x, *outputs)}) == 5


@pytest.mark.slow
def test_padding_does_not_leak_into_a_reduction():
    def graph(ops, x):
        return ops.max(x, [1]), ops.sum(ops.add(ops.pad(ops.add(x, 1.0), [1, 2]), 1.0), [1])

    x = whole(3, 37) - 5
    assert_equal(define(graph, [x]).execute([x]), [x.amax(1), (pad(x + 1, [1, 2]) + 1).sum(1)])


def test_narrowing_casts_are_kept():
    def graph(ops, x):
        middles = DataType.BFloat16, DataType.Half, DataType.Int32, DataType.Bool
        return [ops.cast(ops.cast(x, middle), DataType.Float) for middle in middles]

    x = randn(33) * 100
    middles = torch.bfloat16, torch.half, torch.int32, torch.bool
    assert_equal(define(graph, [x]).execute([x]), [x.to(middle).float() for middle in middles])


@pytest.mark.slow
def test_nan_and_infinity_in_extremes():
    x = whole(4, 70)
    x[0, 69], x[1, 0], x[2] = math.nan, math.inf, -math.inf
    fd = define(lambda ops, x: (ops.max(x, [1]), ops.min(x, [1]), ops.max(x, [0])), [x])
    assert_equal(fd.execute([x]), [x.amax(1), x.amin(1), x.amax(0)])


def test_signs_in_integer_division():
    a, b = (torch.tensor(v, device=DEVICE) for v in ([7, -7, 7, -7, -(2**40)], [2, 2, -2, -2, 3]))
    fd = define(lambda ops, a, b: (ops.div(a, b), ops.remainder(a, b), ops.fmod(a, b)), [a, b])
    assert_equal(fd.execute([a, b]), [a.div(b, rounding_mode="trunc"), a % b, a.fmod(b)])


@pytest.mark.slow
def test_nested_rotations_are_cut_before_they_multiply():
    def graph(ops, x):
        for _ in range(24):
            x = ops.add(x, ops.cat([ops.slice(x, [1], [8]), ops.slice(x, [0], [1])]))
        return x

    x = want = whole(8).long()
    for _ in range(24):
        want = want + want.roll(-1)
    fd = define(graph, [x])
    assert_equal(fd.execute([x]), [want])
    assert len(schedulers(fd, [x])) <= 12


def part(ops, x, start, end=0, step=1):
    """`x[start : len(x) + end : step]`."""
    return ops.slice(x, [start], [ops.add(ops.size(x, 0), end)], [step])


LAYERS = {
    "crop": (lambda ops, x: part(ops, x, 1, -1), lambda x: x[1:-1]),
    "shuffle": (
        lambda ops, x: ops.cat([part(ops, x, 0, step=2), part(ops, x, 1, step=2)]),
        lambda x: torch.cat([x[::2], x[1::2]]),
    ),
    "drop": (
        lambda ops, x: ops.cat([ops.slice(x, [5], [900]), ops.slice(x, [0], [4])]),
        lambda x: torch.cat([x[5:900], x[:4]]),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sweep
def test_sizes_do_not_double_with_each_slice(name):
    layer, eager = LAYERS[name]
    x = want = whole(101)
    with fuser.FusionDefinition() as fd:
        y = fd.from_pytorch(x)
        for _ in range(14):
            y, want = layer(fd.ops, y), eager(want)
        fd.add_output(y)
    assert_equal(fd.execute([x]), [want])


def test_new_sizes_of_the_same_kind_reuse_the_kernels():
    def graph(ops, x):
        return ops.sum(ops.cat([ops.pad(x, [4, 4]), ops.neg(x)], 1), [1])

    shapes = [(4096 + 7 * step, 1032 + 8 * step) for step in range(8)]
    inputs = [torch.empty(shape, device="meta") for shape in shapes]
    fd = define(graph, inputs[:1])
    plans = [fd._program().plan([x], torch.device("cpu"))[0] for x in inputs]
    assert all(plan is plans[0] for plan in plans)
