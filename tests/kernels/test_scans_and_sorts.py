"""Scans, the places of extremes, and sorts: their results, and the kernels that they get."""

import math
from itertools import cycle

import pytest
import torch
from support import TOY_DEVICE, checked, define, randn, schedulers

import fuser
from fuser.dialects.sched.params import add_params
from fuser.runtime.autotune.draft import Draft
from fuser.runtime.autotune.moves import neighbours, outcome
from fuser.runtime.program import Options, Program

DTYPES = [
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
]


def awkward(*shape, dtype=torch.float32):
    """Many ties, and the values at which an order could go wrong."""
    x = (randn(*shape) * 3).round().long().to(dtype)
    if dtype.is_floating_point:
        specials = [math.nan, -math.nan, math.inf, -math.inf, -0.0, torch.finfo(dtype).tiny / 2]
    else:
        specials = [] if dtype is torch.bool else [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    for special in 2 * specials:
        x.view(-1)[torch.randint(x.numel(), ())] = special
    return x


def run(function, *inputs, device_spec=TOY_DEVICE):
    fd = define(function, inputs, device_spec)
    return fd.execute(list(inputs)), schedulers(fd, list(inputs))


def stable_sort(x, dim, descending):
    """On a GPU, torch would put a NaN before all numbers if its sign is negative."""
    return [each.to(x.device) for each in x.cpu().sort(dim=dim, descending=descending, stable=True)]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


SCANS = {
    "part of a warp": ((40, 24), 1, ["inner_scan"]),
    "buffered rows": ((600, 7), 1, ["inner_scan"]),
    "several warps": ((3, 1000), 1, ["inner_scan"]),
    "a loop along odd rows": ((3, 1501), 1, ["inner_scan"]),
    "the grid": ((1, 20000), 1, ["inner_scan"] * 3),
    "odd rows through a buffer": ((11, 131), 1, ["inner_scan"]),
    "columns": ((2, 70, 64), 1, ["outer_scan"]),
    "columns on the grid": ((5000, 4), 0, ["outer_scan"] * 3),
    "one element": ((5, 1), 1, ["pointwise"]),
    "no element": ((5, 0), 1, []),
}


@pytest.mark.parametrize("case", SCANS)
@pytest.mark.sweep
def test_a_scan_fuses_with_both_sides(case):
    shape, dim, kernels = SCANS[case]
    x = (randn(*shape) * 3).round()
    (y,), found = run(lambda ops, x: ops.abs(ops.cumsum(ops.neg(x), dim)), x)
    assert_same(y, (-x).cumsum(dim).abs())
    assert found == kernels


@pytest.mark.parametrize(
    "name, case",
    [
        ("cumprod", "several warps"),
        ("cummax", "the grid"),
        ("cummin", "columns"),
        ("logcumsumexp", "the grid"),
    ],
)
@pytest.mark.sweep
def test_scans_pass_on_nan_and_infinities(name, case):
    shape, dim, _ = SCANS[case]
    x = awkward(*shape)
    x = x.where(~x.isfinite(), x.sign() + (x == 0)) if name == "cumprod" else x
    (y,), _ = run(lambda ops, x: getattr(ops, name)(x, dim), x)
    expected = getattr(x.double(), name)(dim)
    expected = expected[0] if isinstance(expected, tuple) else expected
    torch.testing.assert_close(y, expected.float(), equal_nan=True)


@pytest.mark.parametrize("shape, dim", [((9, 1001), 1), ((20000,), 0), ((300, 8), 0)])
@pytest.mark.parametrize("name, dtype", [("argmax", torch.bfloat16), ("argmin", torch.int64)])
@pytest.mark.sweep
def test_the_first_extreme_is_found_in_one_walk(name, shape, dim, dtype):
    x = awkward(*shape, dtype=dtype)
    (places,), kernels = run(lambda ops, x: getattr(ops, name)(x, dim), x)
    assert_same(places, getattr(x, name)(dim))
    assert all(kernel.endswith("_reduction") for kernel in kernels)


@pytest.mark.parametrize("dtype, descending", [*zip(DTYPES, cycle([True, False]))], ids=str)
@pytest.mark.sweep
def test_a_sort_is_stable_and_keeps_each_element(dtype, descending):
    x = awkward(3, 150, dtype=dtype)
    (values, indices), kernels = run(lambda ops, x: ops.sort(x, 1, descending), x)
    wide = x.double() if dtype.is_floating_point else x.long()
    expected = stable_sort(wide, 1, descending)
    assert_same((values.to(wide.dtype), indices), tuple(expected))
    assert_same(
        values.double()[expected[0] == 0].signbit(), expected[0][expected[0] == 0].signbit()
    )
    assert kernels == ["sort"]


IN_STEPS = ["inner_reduction", "sort", "sort", "sort"]


@pytest.mark.parametrize(
    "shape, k, dim, largest, kernels",
    [
        ((2, 3001), 7, 1, True, IN_STEPS),
        ((20, 128), 8, 1, True, ["sort"]),
        ((3, 1001), 50, 1, False, ["sort"]),
        ((30, 8), 1, 1, False, ["sort"]),
        ((37, 5), 3, 0, True, ["sort"]),
        ((4, 6), 0, 1, True, []),
        ((2, 3001), 7, 1, False, ["sort"] * 4),
    ],
)
@pytest.mark.sweep
def test_the_first_few_are_those_of_a_stable_sort(shape, k, dim, largest, kernels):
    x = awkward(*shape)
    x[-1] = -math.inf if largest else math.nan  # These tie with the padding.
    results, found = run(lambda ops, x: ops.topk(x, k, dim, largest), x)
    expected = stable_sort(x, dim, largest)
    assert_same(list(results), [each.narrow(dim, 0, k) for each in expected])
    assert found == kernels


@pytest.mark.parametrize("descending", [False, True])
def test_a_few_long_rows_are_merged_from_chunks(descending):
    x = awkward(1, 2010)
    results, kernels = run(lambda ops, x: ops.sort(x, 1, descending), x)
    assert_same(list(results), stable_sort(x, 1, descending))
    assert kernels[0] == "sort"


@pytest.mark.parametrize(
    "shape, dim, reverse",
    [((9, 37), 1, False), ((2, 3000), 1, True), ((2, 70, 64), 1, False), ((900, 2), 0, True)],
)
@pytest.mark.sweep
def test_a_combiner_gets_its_operands_in_order(shape, dim, reverse):
    """The factors are 1 and -1, so all orders of evaluation give equal bits."""
    a, b = (randn(*shape) > -1) * 2.0 - 1, (randn(*shape) * 3).round()
    combine = "a0 * b0, a1 * b0 + b1"
    fd = define(lambda ops, *x: ops.associative_scan(x, dim, combine, reverse), [a, b], TOY_DEVICE)
    _, states = fd.validate([a, b])
    a, b, states = (x.flip(dim) if reverse else x for x in (a, b, states))
    assert_same(states, a.cumprod(dim) * (b * a.cumprod(dim)).cumsum(dim))


@pytest.mark.parametrize(
    "combine", ["a0 +", "a0, b0", "a0 + c0", "open(a0)", "a0 + i32(b0)", "1 + 2"]
)
def test_a_bad_combiner_is_refused(combine):
    with pytest.raises(RuntimeError, match="associative_scan: "):
        define(lambda ops, x: ops.associative_scan([x], 0, combine), [randn(4)])


def test_other_long_sorts_are_left_to_the_library():
    x = randn(2, 3000)
    results, kernels = run(lambda ops, x: (*ops.sort(x), *ops.topk(x, 500)), x)
    assert_same(list(results), [*x.sort(stable=True), *x.topk(500)])
    assert not kernels


def softmax(ops, x):
    weights = ops.exp(ops.sub(x, ops.max(x, 1, True)))
    return ops.div(weights, ops.sum(weights, 1, True))


def route(ops, logits):
    weights, experts = ops.topk(softmax(ops, logits), 6)
    return ops.div(weights, ops.sum(weights, 1, True)), experts


def test_what_follows_the_first_few_shares_their_kernel():
    def sample(ops, logits, table):
        weights, experts = route(ops, logits)
        return ops.cumsum(weights, 1), ops.gather(table, experts, 1)

    logits, table = randn(20, 64), randn(20, 64)
    results, kernels = run(sample, logits, table)
    weights, experts = logits.softmax(1).topk(6)
    expected = (weights / weights.sum(1, True)).cumsum(1), table.gather(1, experts)
    torch.testing.assert_close(tuple(results), expected)
    assert kernels == ["sort"]


@pytest.mark.parametrize("name", ["cumsum", "sort"])
def test_a_row_is_overwritten_in_place(name):
    x = (randn(1, 20000 if name == "cumsum" else 200) * 3).round()
    expected = x.cumsum(1) if name == "cumsum" else x.sort().values
    with fuser.FusionDefinition() as fd:
        handle = fd.from_pytorch(x)
        new = fd.ops.cumsum(handle, 1) if name == "cumsum" else fd.ops.sort(handle)[0]
        fd.add_output(new, handle)
    fd = checked(fd, TOY_DEVICE)
    assert all(step.kind != "update" for step in fd.explain([x]).steps)
    fd.execute([x])
    assert_same(x, expected)


@pytest.mark.slow
def test_equal_scans_share_their_three_launches():
    xs = [(randn(20000) * 3).round() for _ in range(4)]
    with fuser.FusionDefinition() as fd:
        for factor, x in enumerate(xs, 2):
            handle = fd.from_pytorch(x, static_sizes=True)
            fd.add_output(fd.ops.cumsum(fd.ops.mul(handle, float(factor)), 0))
    fd = checked(fd, TOY_DEVICE)
    assert_same(list(fd.execute(xs)), [factor * x.cumsum(0) for factor, x in enumerate(xs, 2)])
    assert schedulers(fd, xs) == ["inner_scan"] * 3


def test_validate_allows_for_rounding_and_for_ties():
    def function(ops, x, long):
        y = softmax(ops, x)
        scans = (getattr(ops, name)(y, 1) for name in ("cumsum", "cumprod", "logcumsumexp"))
        return *scans, ops.argmax(y, 1), *ops.topk(long, 500)

    # On a GPU, the library puts a NaN in another place if its sign is negative.
    inputs = [randn(5, 40), awkward(2, 3000).nan_to_num(math.nan, math.inf, -math.inf)]
    define(function, inputs, TOY_DEVICE).validate(inputs)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def wide(ops, x):
    return ops.cast(x, fuser.DataType.Float)


FULL_SIZE = {
    "softmax and cumsum": (
        lambda ops, x: ops.cumsum(softmax(ops, wide(ops, x)), 1),
        meta(8192, 8192, dtype=torch.bfloat16),
        ["inner_scan"],
    ),
    "columns": (lambda ops, x: ops.exp(ops.cumsum(x, 1)), meta(8, 4096, 2048), ["outer_scan"]),
    "one row": (lambda ops, x: ops.cumsum(ops.abs(x), 0), meta(2**26), ["inner_scan"] * 3),
    "one row alone": (lambda ops, x: ops.cumsum(x, 0), meta(2**26), []),
    "router": (route, meta(262144, 128), ["sort"]),
    "sort": (lambda ops, x: ops.sort(ops.abs(x)), meta(16384, 1024), ["sort"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FULL_SIZE)
def test_large_kernels_load_vectors_and_do_not_spill(name):
    function, x, expected = FULL_SIZE[name]
    kernels = define(function, [x]).explain([x]).kernels
    assert [kernel.scheduler for kernel in kernels] == expected
    assert all(kernel.local_bytes == 0 for kernel in kernels)
    loaded = 4 * x.element_size()  # the results are floats, of which a vector has four
    assert all(kernel.accesses[0].widths == (loaded,) for kernel in kernels[:1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cumsum", "sort"])
def test_each_setting_that_autotune_tries_gives_the_same_result(name):
    x = (randn(4, 64 if name == "sort" else 1200) * 3).round()
    fd = define(lambda ops, x: ops.sort(x)[0] if name == "sort" else ops.cumsum(x, 1), [x])
    draft = Draft(fd._program().specialize([x], TOY_DEVICE), fd._options)
    ((kernel, problem),) = draft.problems.items()
    assert outcome(problem, {"inner_cluster": 2}) is None
    moves = [move for move in neighbours(problem, {}) if outcome(problem, move)]
    assert moves
    for move in moves:
        module = add_params(draft.module.clone(), {kernel: move})
        (y,) = Program(module, Options(device_spec=TOY_DEVICE))([x])
        assert_same(y, x.sort().values if name == "sort" else x.cumsum(1))
