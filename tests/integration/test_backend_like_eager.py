"""Compiled programs have eager's dtypes, strides, aliasing, special values and errors."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from support.backend import assert_like_eager, compiled, fresh_dynamo  # noqa: F401
from torch.testing import assert_close

INF = math.inf
needs_simulator = pytest.mark.skipif(DEVICE == "cuda", reason="an assertion ends the CUDA context")


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def images():
    return randn(2, 8, 6, 6).to(memory_format=torch.channels_last)


def assert_same(function, *inputs, **tolerances):
    actual, expected = compiled(function)(*inputs), function(*inputs)
    assert_close(actual, expected, equal_nan=True, check_stride=True, **tolerances)
    return actual, expected


@pytest.mark.parametrize(
    "copying",
    [
        lambda x: F.channel_shuffle(x, 2),
        lambda x: F.pixel_shuffle(x, 1),
        lambda x: F.pad(x, (0, 0), mode="reflect"),
        lambda x: x.roll(0, 0),
    ],
    ids=["channel_shuffle", "pixel_shuffle", "pad", "roll"],
)
def test_an_op_that_moves_nothing_still_copies(copying):
    def function(x):
        y = copying(x)
        x.add_(1)
        return y

    x = tensor([[[0.0], [1.0]]])
    assert compiled(function)(x).flatten().tolist() == [0, 1]
    assert x.flatten().tolist() == [1, 2]


def test_scatters_into_an_expanded_tensor():
    def function(x, y):
        return x.select_scatter(y, 0, 1), x.slice_scatter(y[None], 0, 2, 3), x.diagonal_scatter(y)

    assert_same(function, randn(3).expand(4, 3), randn(3))
    assert_like_eager(
        lambda x, y: x.slice_scatter(y, 1, 1, 6, 2).sum(1), [randn(4, 7), randn(4, 3)]
    )


LAYOUTS = {
    "two layouts": (
        lambda a, b: (
            a.copysign(b),
            a // b,
            b // a,
            a.xlogy(b),
            F.mse_loss(a, b, reduction="none"),
        ),
        lambda: [randn(4, 3).t(), randn(3, 4)],
    ),
    "channels last": (
        lambda x: (
            F.pixel_shuffle(x, 2),
            F.channel_shuffle(x, 2),
            F.pad(x, (1, 1, 1, 1), mode="reflect"),
            F.logsigmoid(x),
            F.glu(x, 1),
            x.log_softmax(1),
            2**x,
        ),
        lambda: [images()],
    ),
    "batch norm": (
        lambda x, ones: [
            F.batch_norm(x, ones * 0, ones * 1, training=mode) for mode in (True, False)
        ],
        lambda: [randn(2, 5, 3).transpose(1, 2), torch.ones(3, device=DEVICE)],
    ),
    "in place": (
        lambda x: (
            (x + 1).t().zero_(),
            (x + 2).t().tril_(),
            (x.t() + 3).masked_fill_(x.t() > 0, 1),
            x.t().tril(),
        ),
        lambda: [randn(3, 4)],
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_strides(name):
    function, make_inputs = LAYOUTS[name]
    assert_same(function, *make_inputs())


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, None, 1], lambda x: x[:, 1:4:3], lambda x: x[1:2, ::2], lambda x: x[:0, ::2]],
)
def test_a_dimension_of_size_1_with_a_symbolic_stride(view):
    x = view(randn(24, 5))
    assert_close(compiled(torch.exp, dynamic=True)(x), x.exp())


def test_a_random_result_can_be_viewed_as_in_eager():
    assert_same(lambda p: p.bernoulli().view(-1), (randn(4, 3) > 0).float().t())


def test_losses_of_two_dtypes():
    def function(a, b):
        return (
            F.huber_loss(a, b),
            F.mse_loss(a, b),
            F.smooth_l1_loss(a, b),
            F.soft_margin_loss(a, b),
        )

    assert_same(function, randn(5), randn(5).double())
    assert_same(F.binary_cross_entropy_with_logits, randn(5).double(), randn(5).sigmoid())


def test_nan_to_num_of_complex_numbers():
    assert_same(torch.nan_to_num, tensor([complex(math.nan, 1), complex(2, -INF)]))


BAD_INDICES = {
    "one row": (lambda x, i: F.embedding(i, x), (1, 2), 5),
    "one column": (lambda x, i: x.gather(1, i[None]), (3, 1), 1),
    "equal rows": (lambda x, i: x.expand(3, 2)[i], (2,), 3),
    "one element": (lambda x, i: x[i, i], (1, 1), 1),
    "a write": (lambda x, i: x.index_copy(0, i, x * 2), (1, 2), 1),
    "a constant": (lambda x, i: torch.ones_like(x)[i], (3,), 3),
    "an overflow": (lambda x, i: x[i, i * 0 + 1], (3, 4), 2**62 + 1),
}


@needs_simulator
@pytest.mark.parametrize("name", BAD_INDICES)
def test_a_bad_index_raises(name):
    function, shape, index = BAD_INDICES[name]
    assert_same(function, randn(*shape), tensor([0]))
    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        compiled(function)(randn(*shape), tensor([index]))


BAD_SCALARS = {
    "masked_fill": (lambda x: x.half().masked_fill(x > 0, -1e9), "without overflow"),
    "full_like": (lambda x: torch.full_like(x, 300, dtype=torch.int8), "without overflow"),
    "add": (lambda x: x.int().add(x.int(), alpha=2**40), "without overflow"),
    "pow": (lambda x: x.long() ** -1, "negative integer powers"),
    "normal_": (lambda x: x.clone().normal_(0, -1), "std >= 0"),
    "uniform_": (lambda x: x.clone().uniform_(3, -1), "from"),
    "bernoulli_": (lambda x: x.clone().bernoulli_(1.5), r"p to be in \[0, 1\]"),
    "complex": (lambda x: torch.complex(x, x.double()), "Expected object of scalar type"),
}


@pytest.mark.parametrize("name", BAD_SCALARS)
def test_a_bad_argument_raises_eagers_error(name):
    function, message = BAD_SCALARS[name]
    for run in function, compiled(function):
        with pytest.raises(RuntimeError, match=message):
            run(tensor([2.0]))


@needs_simulator
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_probability_out_of_range_raises(requires_grad):
    run, target = compiled(F.binary_cross_entropy), tensor([1.0])
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        run(tensor([1.5]).requires_grad_(requires_grad), target)


def test_binary_cross_entropy():
    assert_like_eager(F.binary_cross_entropy, [randn(4, 5).sigmoid(), randn(4, 5).sigmoid()])


def test_signs_of_zero_and_infinity():
    def function(x):
        zero = x[1:]
        sums = zero.sum(), zero.mean(), zero[0].sum(), zero.expand(3).sum(), zero[:, None].sum(1)
        return x ** x.new_full((), 0.5), x**0.5, *(1 / each for each in sums)

    actual, expected = assert_same(function, tensor([-INF, -0.0]))
    assert actual[0].signbit().tolist() == expected[0].signbit().tolist()


def test_a_negative_limit_of_an_unsigned_tensor_wraps():
    assert_same(lambda x: (x.clamp(max=-1), x.clamp(min=-2)), tensor([0, 1, 5], torch.uint8))
