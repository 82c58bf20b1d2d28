"""Scatters that accumulate, under torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, needs_gpu, randn
from support.backend import assert_like_eager, aten_calls, compiled, fresh_dynamo  # noqa: F401

import fuser


def skewed(size, *shape):
    """Half of the indices name one row, and some rows are not named."""
    index = torch.randint(size // 2, shape, device=DEVICE) * 2
    return index.masked_fill(torch.rand(shape, device=DEVICE) < 0.5, 4)


def propagate(x, source, target, weights):
    return torch.zeros_like(x).index_add(0, target, x[source] * weights[:, None]).relu()


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_message_passing_and_its_gradients(is_dynamic):
    inputs = [randn(601, 18), skewed(601, 2500), skewed(601, 2500), randn(2500)]
    run = compiled(propagate, dynamic=is_dynamic)
    assert_like_eager(propagate, inputs, run, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("tokens", [12, 900])
def test_the_gradient_of_an_embedding(tokens):
    def embed(ids, table):
        return F.embedding(ids, table, padding_idx=2, scale_grad_by_freq=True) * 3

    assert_like_eager(embed, [skewed(700, 2, tokens), randn(700, 16)])


def test_reductions_that_leave_out_the_destination():
    def reduce(x, index, source):
        index = index[None, :, None].expand(source.shape)
        kinds = "amax", "mean"
        return [x.scatter_reduce(1, index, source, kind, include_self=False) for kind in kinds]

    inputs = randn(2, 600, 16), skewed(600, 1000), randn(2, 1000, 16)
    torch.testing.assert_close(compiled(reduce)(*inputs), reduce(*inputs))


def test_a_histogram_has_torchs_edges():
    def count(x, ids):
        return x.histc(10, -1, 1), torch.zeros_like(ids[:9]).scatter_add(0, ids, ids)

    x = torch.cat([randn(300), torch.linspace(-1, 1, 11, device=DEVICE)])
    ids, run = skewed(9, 200), compiled(count)
    run(x, ids)
    with aten_calls() as calls:
        results = run(x, ids)
    torch.testing.assert_close(results, count(x, ids), rtol=0, atol=0)
    assert not calls.keys() & {"histc", "scatter_add"}


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_messages_are_never_stored():
    edges = [meta(4_000_000, dtype=torch.int64) for _ in range(2)]
    (graph,) = fuser.report(propagate, meta(500_000, 64), *edges, meta(4_000_000)).graphs
    kernels = graph.explanation.kernels
    assert [kernel.scheduler for kernel in kernels].count("ranges") == 3
    assert sum(region.fused_bytes for region in graph.regions) < 4_000_000 * 64 * 4
    assert all(kernel.local_bytes == 0 for kernel in kernels)


def test_single_elements_stay_with_aten_unless_determinism_is_asked_for():
    def left_to_aten():
        inputs = meta(100_000), meta(2_000_000, dtype=torch.int64), meta(2_000_000)
        report = fuser.report(lambda x, index, source: x.scatter_add(0, index, source), *inputs)
        return [each.op for each in report.graphs[0].left_to_aten]

    assert "aten.scatter_add" in left_to_aten()
    torch.use_deterministic_algorithms(True)
    try:
        assert "aten.scatter_add" not in left_to_aten()
    finally:
        torch.use_deterministic_algorithms(False)


@needs_gpu
def test_equal_inputs_give_equal_bits():
    inputs = randn(5000, 64), skewed(5000, 400_000), skewed(5000, 400_000), randn(400_000)
    run = compiled(propagate)
    first = run(*inputs)
    assert all(torch.equal(run(*inputs), first) for _ in range(10))
