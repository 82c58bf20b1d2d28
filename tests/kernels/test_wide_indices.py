"""64-bit indices: forced on small tensors, and needed past 2^31 elements."""

import pytest
import torch
from support import DEVICE, TOY_DEVICE, define, needs_gpu

import fuser

COLUMNS = 2**16
ROWS = 2**15 + 3


def mixed(ops, x, index):
    turned = ops.reshape(ops.permute(ops.pad(x, [1, 2], 7), [1, 0]), [-1])
    return turned, ops.gather(x, index, 1), ops.sum(x, [0]), ops.sub(x, ops.max(x, [1], True))


@pytest.mark.parametrize("device_spec", [None, TOY_DEVICE], ids=["real", "toy"])
@pytest.mark.sweep
def test_forced_64_bit_indices(device_spec):
    x, index = (torch.randint(0, 131, (37, n), device=DEVICE) for n in (131, 9))
    turned = torch.nn.functional.pad(x, [1, 2], value=7).T.flatten()
    want = [turned, x.gather(1, index), x.sum(0), x - x.amax(1, True)]
    sources = []
    for bits in (None, 64):
        fd = define(mixed, [x, index], device_spec, index_bits=bits)
        torch.testing.assert_close(fd.execute([x, index]), want)
        sources.append([kernel.source for kernel in fd.explain([x, index]).kernels])
    assert all(narrow != wide for narrow, wide in zip(*sources, strict=True))


def test_a_plan_with_32_bit_indices_is_not_used_past_their_reach():
    small, large = (torch.empty(rows, COLUMNS, device="meta") for rows in (ROWS // 4, ROWS))
    fd = define(lambda ops, x: ops.neg(x), [small])
    wide = define(lambda ops, x: ops.neg(x), [small], index_bits=64)
    assert fd.explain([small]) != fd.explain([large]) == wide.explain([large])


@needs_gpu
def test_more_than_2_to_the_31_elements():
    def graph(ops, x, index):
        flat = ops.reshape(x, [-1])
        return ops.bitwise_not(x), ops.sum(x, [1]), ops.sum(flat), ops.gather(flat, index, 0)

    x = torch.randint(-100, 100, (ROWS, COLUMNS), dtype=torch.int8, device=DEVICE)
    index = torch.tensor([0, 2**31 - 1, 2**31, x.numel() - 1], device=DEVICE)
    inverted, rows, total, picked = define(graph, [x, index]).execute([x, index])
    want_rows = torch.cat([chunk.sum(1) for chunk in x.split(1024)])
    assert all(torch.equal(a, ~b) for a, b in zip(inverted.split(1024), x.split(1024)))
    assert torch.equal(rows, want_rows) and torch.equal(total, want_rows.sum())
    assert torch.equal(picked, x.flatten()[index])


def test_sizes_past_2_to_the_31_are_exact_as_values():
    x = torch.ones(1, dtype=torch.int64, device=DEVICE)
    with fuser.FusionDefinition() as fd:
        wide = fd.ops.expand(fd.from_pytorch(x), [fd.define_scalar(fuser.DataType.Int)])
        fd.add_output(fd.ops.mul(fd.ops.slice(wide, [0], [2]), fd.ops.size(wide, 0)))
    for size in (5, 2**33 + 1):
        assert fd.execute([x, size])[0].tolist() == [size, size]
