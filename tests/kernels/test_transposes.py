"""Pointwise kernels whose tensors disagree on the innermost axis."""

import pytest
import torch
from support import define, randn, schedulers

from fuser.runtime.simulator import record_traffic


def both_ways(ops, x, y):
    total = ops.add(x, y)
    narrow = ops.cast(total, x.dtype())
    return ops.stride_order(narrow, [1, 0]), ops.stride_order(ops.abs(narrow), [0, 1]), total


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(72, 136), (67, 131), (5, 300), (300, 5)], ids=str)
@pytest.mark.sweep
def test_any_mix_of_layouts_is_one_kernel(shape, dtype):
    inputs = [randn(*shape, dtype=dtype), randn(*shape[::-1], dtype=dtype).T]
    fd = define(both_ways, inputs)
    rows, columns, total = fd.execute(inputs)
    assert len(schedulers(fd, inputs)) == 1
    assert torch.equal(total, inputs[0].to(total.dtype) + inputs[1])
    assert torch.equal(rows, total.to(dtype)) and rows.is_contiguous()
    assert torch.equal(columns, rows.abs()) and columns.T.is_contiguous()


def test_every_layout_moves_in_whole_packs():
    inputs = [torch.randn(72, 136).bfloat16(), torch.randn(136, 72).bfloat16().T]
    with record_traffic() as traffic:
        define(both_ways, inputs).execute(inputs)
    assert {width for _, width in traffic.loaded + traffic.stored} == {16}
