"""How ATen graphs are split, and the host code that runs the steps. No kernel is made here."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.host import HostWriter
from fuser.frontend.torch_backend.nodes import op_name
from fuser.frontend.torch_backend.regions import Region, split


def traced(function, *inputs):
    module = make_fx(function, tracing_mode="fake")(*inputs)
    return module, split(module.graph, lambda node: aten.objection(node) is None)


def steps(function, *shapes):
    """A region is the set of its ops without the views, and a call is its op."""

    def name(node):
        return op_name(node).removeprefix("aten.")

    return [
        {name(n) for n in step.nodes if not aten.is_view(n)}
        if isinstance(step, Region)
        else name(step)
        for step in traced(function, *map(torch.ones, shapes))[1].steps
    ]


SQUARE = 64, 64


def test_a_region_waits_for_a_later_product():
    gated = steps(lambda x, w: ((x @ w).sigmoid() * (w @ x)) @ w, SQUARE, SQUARE)
    assert gated == ["mm", "mm", {"sigmoid", "mul"}, "mm"]


def test_readers_of_one_tensor_share_a_region_across_calls():
    def function(x, w):
        y = x @ w
        return y.sin() @ w, y.cos() @ w, y.sum(0)

    assert steps(function, SQUARE, SQUARE) == ["mm", {"sin", "cos", "sum"}, "mm", "mm"]


def test_a_small_total_does_not_keep_large_tensors_alive():
    total = steps(lambda x, w: (x @ w).exp().sum() + (w @ x).sin().sum(), SQUARE, SQUARE)
    assert total == ["mm", {"exp", "sum"}, "mm", {"sin", "sum", "add"}]


def test_work_on_inputs_alone_runs_late():
    def function(x, w):
        early = w.exp()
        return x @ x @ x @ early

    assert steps(function, SQUARE, SQUARE) == ["mm", "mm", {"exp"}, "mm"]


def test_cheap_nodes_are_repeated_and_dear_ones_are_stored():
    def function(x, row):
        mask, table = torch.arange(64) > 3, row.cos()
        return ((x * mask * table) @ x) * mask * table

    cheap = {"arange", "gt", "mul"}
    assert steps(function, SQUARE, (64,)) == [{"cos"}, cheap, "mm", cheap]


def test_views_between_calls_cost_no_step():
    assert (
        steps(lambda x: (x.t()[1:] @ x).view(-1, 32).t() @ x.view(-1, 32)[2:], SQUARE) == ["mm"] * 2
    )


def test_layers_have_equal_regions():
    def function(x, w):
        for _ in range(5):
            x = x + (x.softmax(1) @ w).relu()
        return x

    regions = traced(function, torch.ones(SQUARE), torch.ones(SQUARE))[1].regions
    assert len(regions) == 6 and len({region.key() for region in regions}) == 3


def test_an_input_is_updated_as_soon_as_its_old_value_is_dead():
    def function(a, b, rate):
        new_a, new_b = a.sin() * rate, b.cos() * rate
        a.copy_(new_a), b.copy_(new_b)

    assert steps(function, SQUARE, SQUARE, ()) == [{"sin", "mul"}, "copy_", {"cos", "mul"}, "copy_"]


OPS = [
    lambda a, b: a + b,
    lambda a, b: a * b.sigmoid(),
    lambda a, b: a.tanh(),
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a @ b / 16,
    lambda a, b: a.cumsum(0),
    lambda a, b: a.t(),
    lambda a, b: a[3].expand(16, 16),
    lambda a, b: a - b.mean(1, keepdim=True),
    lambda a, b: a * b.mean(),
    lambda a, b: torch.cat(a.split(8)[::-1]),
    lambda a, b: torch.var_mean(a, 0)[1] + b.sort()[0],
    lambda a, b: torch.where(torch.arange(16) > 4, a, b),
    lambda a, b: a.float().double(),
]


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_keep_their_meaning(seed):
    def function(*inputs):
        draw, values = random.Random(seed), list(inputs)
        for _ in range(30):
            a, b = (draw.choice(values[-draw.choice([2, 5, 50]) :]) for _ in range(2))
            if seed % 2 and draw.random() < 0.15:
                draw.choice(inputs).copy_(a.clone())
            else:
                values.append(draw.choice(OPS)(a, b))
        return [values[-1], *draw.sample(values, 4)]

    ours = [torch.randn(16, 16, dtype=torch.float64) for _ in range(3)]
    theirs = [x.clone() for x in ours]
    module, parts = traced(function, *ours)
    runners = {
        region: SimpleNamespace(run=lambda inputs, part=region.module(): part(*inputs))  # noqa: B008
        for region in parts.regions
    }
    args = list(ours)
    results = HostWriter(module, parts, runners).compile()(args)
    torch.testing.assert_close((results, ours), (function(*theirs), theirs))
    assert not args
