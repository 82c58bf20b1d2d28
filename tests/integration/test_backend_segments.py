"""How a whole ATen graph is segmented, and in which order its steps run."""

import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fuser.dialects.common.locations import fused_origins
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.program import CallOp, entry_of
from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.graphs.nodes import op_name
from fuser.frontend.torch_backend.runner import Runner
from fuser.frontend.torch_backend.translation import translate
from fuser.passes.pipeline import graph_passes
from fuser.runtime.compile.compiler import run_passes

CPU = torch.device("cpu")


def traced(function, *inputs):
    module = make_fx(function, tracing_mode="fake")(*inputs)
    translated = translate(module, CPU, lambda node: aten.objection(node) is None)
    return Runner(module, translated, CPU, strict=True), translated


def segmented(function, *shapes):
    """The entry function's ops, and the node that each origin stands for."""
    inputs = [torch.ones(shape) for shape in shapes]
    runner, translated = traced(function, *inputs)
    module = runner.program.specialize_call(inputs, CPU)
    run_passes(module, graph_passes(), runner.program.options)
    return list(entry_of(module).block.ops), [None, *translated.nodes]


def steps(function, *shapes):
    """A segment is the set of its ops without the views, and a call is its op."""
    ops, nodes = segmented(function, *shapes)

    def describe(op):
        members = (nodes[origin] for origin in fused_origins(op))
        names = {op_name(n).removeprefix("aten.") for n in members if not aten.is_view(n)}
        return names if isinstance(op, CallOp) else names.pop()

    return [describe(op) for op in ops if isinstance(op, CallOp | OpaqueOp)]


SQUARE = 64, 64


def test_a_segment_waits_for_a_later_product():
    gated = steps(lambda x, w: ((x @ w).sigmoid() * (w @ x)) @ w, SQUARE, SQUARE)
    assert gated == ["mm", "mm", {"sigmoid", "mul"}, "mm"]


def test_readers_of_one_tensor_share_a_segment_across_calls():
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


def test_a_sum_runs_as_soon_as_its_operand_is_there():
    def function(x, w):
        y = (x @ w).softmax(1).t().softmax(1)
        return y.sum(), (y @ w) @ w

    order = steps(function, SQUARE, SQUARE)
    assert order[-2:] == ["mm", "mm"]


def test_a_table_is_stored_rounded_and_in_the_order_of_its_readers():
    def function(x, angles):
        table = (angles.t().sin() * 2).half()
        return ((x * table) @ x[0]) * table

    first, *_ = (op for op in segmented(function, (8, 64, 64), SQUARE)[0] if isinstance(op, CallOp))
    assert [str(tensor(result)) for result in first.results] == ["f16[64, 64] strides [64, 1]"]


def test_a_value_that_two_segments_share_is_stored_rounded():
    def function(x, w):
        y = x @ w
        for _ in range(17):
            y = y.sin()
        shared = y.half().float()
        return (shared.exp() @ w) + shared

    first, *_ = (op for op in segmented(function, SQUARE, SQUARE)[0] if isinstance(op, CallOp))
    assert sorted(str(tensor(result).dtype) for result in first.results) == ["f16", "f32"]


def test_views_between_calls_cost_no_step():
    assert (
        steps(lambda x: (x.t()[1:] @ x).view(-1, 32).t() @ x.view(-1, 32)[2:], SQUARE) == ["mm"] * 2
    )


def test_layers_have_equal_segments():
    def function(x, w):
        for _ in range(5):
            x = x + (x.softmax(1) @ w).relu()
        return x

    callees = [op.callee for op in segmented(function, SQUARE, SQUARE)[0] if isinstance(op, CallOp)]
    assert len(callees) == 6 and len(set(callees)) == 3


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
    args = list(ours)
    results = traced(function, *ours)[0](args)
    torch.testing.assert_close((results, ours), (function(*theirs), theirs))
    assert not args
