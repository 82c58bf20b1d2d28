"""Random ops: their distributions, their seeds, and that no schedule changes them."""

import math

import pytest
import torch
from support import DEVICE, TOY_DEVICE, define, needs_gpu
from support.ops import on_device, run

from fuser import DataType
from fuser.frontend.graph.data_type import from_torch
from fuser.runtime.library.philox import philox

COUNT = 20_000


def test_philox_gives_the_known_words_for_a_zero_key_and_counter():
    zero = torch.tensor(0)
    words = philox(zero, zero, torch.arange(4)).tolist()
    assert words == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def largest_gap(values, cdf):
    """Kolmogorov's statistic, scaled so that it exceeds 2 with a chance below 1 in 1,000."""
    ranks = torch.arange(1, COUNT + 1) / COUNT
    return (cdf(values.double().flatten().sort().values) - ranks).abs().max() * math.sqrt(COUNT)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.sweep
def test_distributions(dtype):
    def outputs(ops, x):
        shape, options = ops.shape(x), {"dtype": from_torch(dtype)}
        drawn = ops.uniform(-2, 6.0, shape, **options), ops.normal(1.0, 3.0, shape, **options)
        return *drawn, ops.rand_like(x), ops.randn_like(x)

    drawn = uniform, normal, unit, standard = run(
        outputs, torch.empty(125, 160, dtype=dtype), arch=80
    )
    assert {x.dtype for x in drawn} == {dtype}
    assert uniform.min() >= -2 and uniform.max() < 6 and unit.min() >= 0 and unit.max() < 1
    assert largest_gap(uniform, lambda x: (x + 2) / 8) < 2
    assert largest_gap(unit, lambda x: x) < 2
    assert largest_gap(normal, lambda x: torch.special.ndtr((x - 1) / 3)) < 2
    assert largest_gap(standard, torch.special.ndtr) < 2
    correlations = torch.stack(drawn).flatten(1).double().corrcoef() - torch.eye(4)
    assert correlations.abs().max() < 4 / math.sqrt(COUNT)


@pytest.mark.slow
def test_runs_follow_the_seed_and_count_the_offset():
    def seeded(ops, seed, offset):
        return ops.uniform(0.0, 1.0, [3, 7], rng_seed=seed, rng_offset=offset)

    stateful = define(lambda ops: [ops.uniform(0.0, 1.0, [3, 7]) for _ in "ab"], [])
    stateless = define(seeded, [0, 0])
    for seed in (5, 2**40 + 1, 5):
        torch.manual_seed(seed)
        drawn = [x for _ in range(2) for x in stateful.execute([], device=DEVICE)]
        for offset, x in enumerate(drawn):
            assert torch.equal(x, stateless.execute([seed, offset], device=DEVICE)[0])
        assert len({float(x[0, 0]) for x in drawn}) == 4


@pytest.mark.slow
def test_values_do_not_depend_on_the_schedule():
    x = torch.zeros(37, 130)

    def draw(use, x, device_spec=None):
        torch.manual_seed(3)
        return run(
            lambda ops, x: use(ops, ops.add(ops.rand_like(x), x)), x, device_spec=device_spec
        )[0]

    plain = draw(lambda ops, r: r, x)
    assert torch.equal(draw(lambda ops, r: r, x.T.contiguous().T, TOY_DEVICE), plain)
    assert torch.equal(draw(lambda ops, r: ops.max(r, 0), x, TOY_DEVICE), plain.amax(0))
    assert torch.equal(draw(lambda ops, r: ops.slice(r, [3, 1], [9, 99]), x), plain[3:9, 1:99])


@pytest.mark.slow
def test_shapes_of_no_and_one_element():
    drawn = run(
        lambda ops, n: [ops.normal(0, 1, s, dtype=DataType.BFloat16) for s in ([], [n, 2])], 0
    )
    assert [x.shape for x in drawn] == [(), (0, 2)]


@needs_gpu
def test_a_run_advances_the_generator_and_replays_of_a_cuda_graph_differ():
    x = on_device(torch.zeros(64))
    fd, generator = define(lambda ops, x: ops.rand_like(x), [x]), torch.cuda.default_generators[0]
    before = generator.get_offset()
    fd.execute([x])
    assert generator.get_offset() == before + 4
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (drawn,) = fd.execute([x])
    graph.replay()
    first = drawn.clone()
    graph.replay()
    assert not torch.equal(first, drawn)
