"""A cat takes plain operands, so a segment that holds one stands alone wherever it was cut."""

import pytest
import torch
from support import DEVICE, TOY_DEVICE, define, randn, schedulers
from support.segments import check_segments


def cat_of_heads(ops, q, k, v, q_scale, k_scale, *unused):
    batch, heads, length, width = ops.shape(q)
    shape = [batch, length, ops.mul(heads, width)]
    q = ops.permute(ops.mul(q, q_scale), [0, 2, 1, 3])
    k = ops.permute(ops.permute(ops.mul(k, k_scale), [0, 1, 3, 2]), [0, 2, 1, 3])
    return ops.cat([ops.reshape(q, shape), ops.reshape(k, shape), v], 2)


def cat_and_sum(ops, *args):
    joined = cat_of_heads(ops, *args)
    return joined, ops.sum(joined, [0, 1])


def head_inputs(batch, heads, length, width):
    q, k = randn(batch, heads, length, width), randn(batch, heads, length, width)
    return [q, k, randn(batch, length, heads * width), 0.5, 0.25, *range(7)]


def on_cpu(inputs):
    return [value.cpu() if isinstance(value, torch.Tensor) else value for value in inputs]


@pytest.mark.parametrize(
    "sizes, device_spec", [((4, 6, 64, 128), None), ((2, 3, 5, 7), TOY_DEVICE)], ids=["real", "toy"]
)
@pytest.mark.sweep
def test_a_cat_of_permuted_heads_and_its_sum(sizes, device_spec):
    q, k, v, *_ = inputs = head_inputs(*sizes)
    fd = define(cat_and_sum, inputs, device_spec)
    joined, total = fd.execute(inputs)
    parts = (q * 0.5).permute(0, 2, 1, 3), (k * 0.25).permute(0, 3, 1, 2)
    want = torch.cat([*(part.reshape(v.shape) for part in parts), v], 2)
    assert torch.equal(joined, want)
    torch.testing.assert_close(total, want.double().sum([0, 1]).float(), rtol=1e-5, atol=1e-4)
    check_segments(fd, on_cpu(inputs), execute=True)


def test_the_cat_without_its_sum_is_one_kernel():
    inputs = head_inputs(4, 6, 64, 128)
    assert len(schedulers(define(cat_of_heads, inputs), inputs)) == 1


@pytest.mark.slow
def test_cats_with_an_empty_part():
    def graph(ops, x, empty):
        c = ops.cat([empty, ops.add(x, ops.where(ops.lt(x, 0), 5, 0))])
        return ops.add(c, 10), ops.cat([ops.cat([empty, c]), ops.add(c, 5)])

    inputs = [torch.tensor(values, dtype=torch.int64, device=DEVICE) for values in ([-2, 1], [])]
    fd = define(graph, inputs)
    assert [output.tolist() for output in fd.execute(inputs)] == [[13, 11], [3, 1, 8, 6]]
    check_segments(fd, on_cpu(inputs), execute=True)


@pytest.mark.parametrize("padded_here", [False, True], ids=["inputs", "pads-in-another-segment"])
@pytest.mark.sweep
def test_manual_padding_takes_operands_from_anywhere(padded_here):
    def graph(ops, a, b):
        if padded_here:
            a, b = ops.segment_set(ops.pad(a, [0, 5])), ops.segment_set(ops.pad(b, [3, 0]))
        return ops.cat([a, b], 1, manual_padding=True)

    a, b = randn(4, 3), randn(4, 5)
    pad = torch.nn.functional.pad
    inputs = [a, b] if padded_here else [pad(a, [0, 5]), pad(b, [3, 0])]
    fd = define(graph, inputs)
    assert torch.equal(fd.execute(inputs)[0], torch.cat([a, b], 1))
    check_segments(fd, on_cpu(inputs), execute=True)
