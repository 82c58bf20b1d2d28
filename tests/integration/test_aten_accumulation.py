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


def test_a_small_update_in_place_stays_with_aten_unless_determinism_is_asked_for():
    def left_to_aten():
        inputs = meta(2_000_000), meta(100_000, dtype=torch.int64), meta(100_000)
        report = fuser.report(lambda x, index, source: x.scatter_add_(0, index, source), *inputs)
        return [each.op for each in report.graphs[0].left_to_aten]

    assert "aten.scatter_add" in left_to_aten()
    torch.use_deterministic_algorithms(True)
    try:
        assert "aten.scatter_add" not in left_to_aten()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("size", [1000, 100_000, 50_000_000], ids=["bins", "long", "sparse"])
def test_single_elements_are_added_without_a_sort(size):
    inputs = meta(size), meta(2_000_000, dtype=torch.int64), meta(2_000_000)
    (graph,) = fuser.report(lambda x, index, u: x.scatter_add(0, index, u), *inputs).graphs
    assert not graph.left_to_aten
    assert "ranges" not in [kernel.scheduler for kernel in graph.explanation.kernels]


def test_a_mask_is_scattered_back_after_a_sort():
    def nucleus(logits):
        values, order = logits.sort(descending=True)
        is_dropped = values.softmax(-1).cumsum(-1) > 0.9
        return logits.masked_fill(is_dropped.scatter(1, order, is_dropped), -1e9)

    logits = randn(3, 200)
    torch.testing.assert_close(compiled(nucleus)(logits), nucleus(logits))


def test_many_elements_are_put_into_a_long_tensor():
    def put(x, index, source):
        return x.put(index, source) * 2, x.take(index // 2)

    index = torch.randperm(90 * 100, device=DEVICE)[:400] - 4500
    assert_like_eager(put, [randn(90, 100), index, randn(400)])


@needs_gpu
@pytest.mark.parametrize("size, width", [(5000, 64), (5000, 3), (50_000, 3), (5_000_000, 1)])
def test_equal_inputs_give_equal_bits(size, width):
    inputs = randn(size, width), skewed(size, 400_000), skewed(size, 400_000), randn(400_000)
    run = compiled(propagate)
    first = run(*inputs)
    assert all(torch.equal(run(*inputs), first) for _ in range(10))
