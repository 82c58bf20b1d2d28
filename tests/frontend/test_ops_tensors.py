"""Reductions, views, indexing and factories in each dtype, against torch."""

import math

import pytest
import torch
from support import TOY_DEVICE, define, slow_except
from support.ops import (
    COMPLEX,
    DTYPES,
    FLOATS,
    assert_matches,
    check_cases,
    on_device,
    run,
    sample,
    wide,
)
from torch.nn import functional

from fuser import DataType
from fuser.frontend.graph.data_type import from_torch

COMMON_DTYPES = [torch.bool, torch.int64, torch.bfloat16, torch.float32]


def is_inexact(dtype):
    return dtype in (*FLOATS, *COMPLEX)


@pytest.mark.parametrize("dtype", slow_except(DTYPES, COMMON_DTYPES), ids=str)
@pytest.mark.sweep
def test_reductions(dtype):
    x = sample(dtype, 7, 75)[1:, 2:]
    w, total = wide(x), dtype if is_inexact(dtype) else torch.int64
    cases = {
        "sum": (lambda ops, x: ops.sum(x, 1), w.sum(1), total),
        "sum of columns": (lambda ops, x: ops.sum(x, [0], True), w.sum(0, True), total),
        "prod": (lambda ops, x: ops.prod(x, dim=0), w.prod(0), total),
        "sum of nothing": (
            lambda ops, x: ops.sum(ops.slice(x, [0, 0], [6, 0]), 1),
            w[:, :0].sum(1),
            total,
        ),
    }
    spread = torch.promote_types(dtype, torch.float32) if dtype.itemsize > 1 else torch.float32
    spread = spread if is_inexact(dtype) else torch.float64
    cases["var"] = (
        lambda ops, x: ops.var(x, [1]),
        (w if is_inexact(dtype) else w.double()).var(1),
        spread,
    )
    if not dtype.is_complex:
        cases["max"] = lambda ops, x: ops.max(x, -1), w.amax(-1), dtype
        cases["min"] = lambda ops, x: ops.min(x, [0]), w.amin(0), dtype
    check_cases(cases, x, arch=80, atol=100 * torch.finfo(spread).eps)


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
@pytest.mark.slow
def test_long_complex_reductions(dtype):
    x = sample(dtype, 2, 3001) + 1
    cases = {
        "all": (lambda ops, x: ops.sum(x), wide(x).sum(), dtype),
        "centred": (
            lambda ops, x: ops.sub(x, ops.sum(x, 1, True)),
            x - wide(x).sum(1, True),
            dtype,
        ),
        "var": (lambda ops, x: ops.var_mean(x, [1])[0], wide(x).var(1), dtype.to_real()),
        "mean": (lambda ops, x: ops.var_mean(x, [1])[1], wide(x).mean(1), dtype),
    }
    check_cases(cases, x, device_spec=TOY_DEVICE, arch=90, ulps=32)


@pytest.mark.slow
def test_reductions_of_special_values():
    x = torch.tensor(
        [[1, math.nan, 2], [math.inf, 1, -math.inf], [-math.inf] * 3, [0, math.inf, 1]]
    )
    large = torch.tensor([3, 2**63 + 5, 2**64 - 1], dtype=torch.uint64)
    in_torch = {"sum": x.sum(1), "prod": x.prod(1), "max": x.amax(1), "min": x.amin(1)}
    cases = {n: (lambda ops, x, *_, n=n: getattr(ops, n)(x, 1), y) for n, y in in_torch.items()}
    cases |= {
        "unsigned max": (lambda ops, x, u, e: ops.max(u), large[2]),
        "unsigned min": (lambda ops, x, u, e: ops.min(u), large[0]),
        "empty max": (lambda ops, x, u, e: ops.max(e), torch.tensor(-math.inf)),
        "empty prod": (lambda ops, x, u, e: ops.prod(e), torch.tensor(1.0)),
        "empty var": (lambda ops, x, u, e: ops.var(e, [0]), torch.tensor(math.nan)),
        "cast first": (
            lambda ops, x, u, e: ops.sum(ops.gt(x, 0), DataType.Half),
            torch.tensor(6).half(),
        ),
    }
    check_cases(cases, x, large, torch.empty(0))


@pytest.mark.parametrize("shape", [(5, 1), (3, 67)], ids=str)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.sweep
def test_moments(shape):
    x = sample(torch.float32, *shape) + 100
    w, count = wide(x), shape[1]
    cases = {
        "mean": (lambda ops, x: ops.welford(x, [1])[0], w.mean(1), x.dtype),
        "squares": (lambda ops, x: ops.welford(x, [1])[1], w.var(1, correction=0) * count, x.dtype),
        "count": (lambda ops, x: ops.welford(x, [1])[2], torch.full(shape[:1], count)),
        "kept": (
            lambda ops, x: ops.var(x, [-1], 2, True),
            w.var(1, correction=2, keepdim=True),
            x.dtype,
        ),
        "both dims": (lambda ops, x: ops.var_mean(x, [1, 0])[0], w.var(), x.dtype),
    }
    check_cases(cases, x, ulps=200)


@pytest.mark.parametrize("dtype", slow_except(DTYPES, COMMON_DTYPES), ids=str)
@pytest.mark.sweep
def test_moving_elements(dtype):
    x, index = sample(dtype, 6, 22)[1:, ::2], torch.randint(5, (4, 11), dtype=torch.int32)
    w, at, one = wide(x), index.long(), torch.ones((), dtype=dtype).item()

    def padded_cat(ops, x, i):
        return ops.cat([ops.pad(x, [0, 11]), ops.pad(x, [11, 0])], 1, manual_padding=True)

    cases = {
        "pad": (
            lambda ops, x, i: ops.pad(x, [2, -1, 0, 1], one),
            functional.pad(w, [2, -1, 0, 1], value=1),
        ),
        "cat": (
            lambda ops, x, i: ops.cat([x, ops.slice(x, [1, 0], [9, 11], [2, 1])]),
            torch.cat([w, w[1::2]]),
        ),
        "padded cat": (padded_cat, torch.cat([w, w], 1)),
        "triu": (lambda ops, x, i: ops.triu(x, -1), w.triu(-1)),
        "gather": (lambda ops, x, i: ops.gather(x, i, 0), w.gather(0, at)),
        "index_select": (
            lambda ops, x, i: ops.index_select(x, ops.select(i, -1, 0), 1),
            w[:, at[-1]],
        ),
        "embedding": (lambda ops, x, i: ops.embedding_fwd(i, x), w[at]),
        "scatter": (lambda ops, x, i: ops.scatter(x, i, one, 0), w.scatter(0, at, 1)),
        "full": (
            lambda ops, x, i: ops.full(ops.shape(i), 3, from_torch(dtype)),
            torch.full((4, 11), 3),
        ),
    }
    check_cases({n: (*case, dtype) for n, case in cases.items()}, x, index, arch=80, ulps=0)


@pytest.mark.parametrize("count", [0, 1, 7])
@pytest.mark.sweep
def test_indexing_shapes(count):
    x, index = sample(torch.float32, 3, 4, 5), torch.randint(3, (count,))
    along = torch.randint(4, (1, count, 5))
    cases = {
        **{
            f"index_select {dim}": (
                lambda ops, x, i, a, d=dim: ops.index_select(x, i, d),
                x.index_select(dim, index),
            )
            for dim in (0, 1, -1)
        },
        "take_along_axis": (
            lambda ops, x, i, a: ops.take_along_axis(x, a, 1),
            x.take_along_dim(along, 1),
        ),
        "embedding": (lambda ops, x, i, a: ops.embedding_fwd(a, ops.select(x, 2, 0)), x[2][along]),
    }
    check_cases(cases, x, index, along, ulps=0)


def test_select_by_each_kind_of_index():
    x, index = sample(torch.float32, 4, 5), torch.tensor(-2)
    cases = {
        "input": (lambda ops, x, n, i: ops.select(x, n, 1), x[:, 3]),
        "computed": (lambda ops, x, n, i: ops.select(x, ops.neg(n), 0), x[-3]),
        "tensor": (lambda ops, x, n, i: ops.select(x, i, 0), x[-2]),
        "0-dim": (lambda ops, x, n, i: ops.index_select(x, ops.abs(i), 0), x[2:3]),
    }
    check_cases(cases, x, 3, index, ulps=0)


@pytest.mark.parametrize("norm_type", [1.0, 2.0, math.inf])
def test_embedding_with_a_limit_on_the_norm(norm_type):
    weight, index = sample(torch.float32, 9, 6), torch.randint(9, (2, 5))
    expected = functional.embedding(index, weight.clone(), max_norm=1.5, norm_type=norm_type)
    (got,) = run(lambda ops, i, w, p: ops.embedding_fwd(i, w, 0, 1.5, p), index, weight, norm_type)
    assert_matches(got, expected, "rows")


@pytest.mark.parametrize("length", [0, 1, 37])
def test_factories(length):
    steps = torch.arange(length)
    cases = {
        "iota": (lambda ops, n: ops.iota(n), steps),
        "int32": (lambda ops, n: ops.iota(n, n, -2, DataType.Int32), (length - 2 * steps).int()),
        "half": (lambda ops, n: ops.iota(n, 1.0, 0.1, DataType.Half), (1 + steps / 10).half()),
        "full": (
            lambda ops, n: ops.full([2, n], n, DataType.Double),
            torch.full((2, length), length).double(),
        ),
        "0-dim": (lambda ops, n: ops.full([], n, DataType.Int), torch.tensor(length)),
    }
    check_cases(cases, length)


def test_full_and_stride_order_are_dense():
    def outputs(ops, x):
        return ops.full(ops.shape(x), 1, DataType.Float), ops.stride_order(x, [1, 0, 2])

    x = on_device(sample(torch.float32, 4, 5).expand(3, 4, 5))
    full, ordered = define(outputs, [x]).execute([x])
    assert (full.stride(), ordered.stride()) == ((20, 5, 1), (4, 1, 12))
    assert torch.equal(ordered, x)


@pytest.mark.slow
def test_run_time_shapes():
    def outputs(ops, x, a, b):
        half = ops.where(ops.gt(x.size(0), 4), ops.bitwise_right_shift(x.size(0), 1), 1)
        y = ops.reshape(x, [a, b])
        return ops.neg(y), ops.sum(y, 1), ops.expand(ops.sum(x, 0, True), [half, -1])

    x = on_device(sample(torch.float32, 6, 4))
    fd = define(outputs, [x, 1, 1])
    for shape in [(3, 8), (-1, 2), (12, -1), (1, -1), (8, 3)]:
        y = x.reshape(shape)
        expected = [-y, y.sum(1), x.sum(0).expand(3, 4)]
        torch.testing.assert_close(fd.execute([x, *shape]), expected)
    for shape in [(-1, -1), (5, -1), (-2, 12), (0, 24), (0, -1)]:
        with pytest.raises(RuntimeError, match="reshape"):
            fd.execute([x, *shape])


@pytest.mark.slow
def test_run_time_bounds():
    def outputs(ops, x, start, end):
        return [ops.neg(ops.slice(x, [start], [end], [step])) for step in (1, 3)] + [
            ops.pad(x, [ops.fmod(start, 4), ops.fmod(end, 4)], 1.0)
        ]

    x = on_device(sample(torch.float32, 10))
    fd = define(outputs, [x, 0, 0])
    for start, end in [(2, 7), (-3, 99), (-99, -2), (6, 3), (12, 15), (-1, 0)]:
        widths = [int(math.fmod(bound, 4)) for bound in (start, end)]
        expected = [-x[start:end], -x[start:end:3], functional.pad(x, widths, value=1)]
        torch.testing.assert_close(fd.execute([x, start, end]), expected)


@pytest.mark.slow
def test_sizes_of_long_chains_stay_small():
    def outputs(ops, x, n):
        other = ops.slice(x, [0], [n])
        for _ in range(30):
            x = ops.slice(x, [1], [1000])
        total = x
        for _ in range(40):
            total = ops.add(total, other)
        return total

    x = sample(torch.float32, 50)
    assert_matches(run(outputs, x, 1)[0], x[30:] + 40 * x[0], "sum", ulps=64)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.sweep
def test_batch_norm(training, channels_last):
    x, (weight, bias, mean, var) = sample(torch.float32, 4, 3, 5), torch.rand(4, 3) + 0.5
    inputs = [on_device(t) for t in (x.mT if channels_last else x, weight, bias, mean, var)]
    fd = define(lambda ops, *h: ops.batch_norm(*h, 0.25, 1e-3, training, channels_last), inputs)
    output, used_mean, invstd = (t.cpu() for t in fd.execute(inputs))
    statistics = torch.var_mean(x, [0, 2], correction=0) if training else (var, mean)
    torch.testing.assert_close((used_mean, invstd), (statistics[1], (statistics[0] + 1e-3).rsqrt()))
    expected = functional.batch_norm(x, mean, var, weight, bias, training, 0.25, 1e-3)
    torch.testing.assert_close(output.mT if channels_last else output, expected)
    torch.testing.assert_close([t.cpu() for t in inputs[3:]], [mean, var])
