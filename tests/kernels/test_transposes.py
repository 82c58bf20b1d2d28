"""Kernels whose tensors disagree on the innermost axis."""

from dataclasses import replace

import pytest
import torch
from support import TOY_DEVICE, define, randn, schedulers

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


@pytest.mark.parametrize("channels, area", [(8, 200), (5, 404), (16, 202)])
@pytest.mark.sweep
def test_a_norm_takes_operands_of_two_layouts(channels, area):
    def center(ops, x, y):
        product = ops.mul(x, y)
        return ops.sub(product, ops.sum(product, [1, 2], keepdim=True))

    inputs = [randn(9, channels, area), randn(9, area, channels).transpose(1, 2)]
    fd = define(center, inputs, TOY_DEVICE)
    fd.validate(inputs)
    assert schedulers(fd, inputs) == ["inner_persistent"]


def test_neighbouring_rows_share_a_block_if_an_operand_runs_across_them():
    inputs = [randn(13, 9000), randn(9000, 13).T]
    fd = define(
        lambda ops, x, y: ops.sum(ops.mul(x, y), [1]),
        inputs,
        replace(TOY_DEVICE, block_threads=256),
    )
    fd.validate(inputs)
    assert "sched.split i by 8 " in str(fd.explain(inputs).kernels[0].schedule)


def test_every_layout_moves_in_whole_packs():
    inputs = [torch.randn(72, 136).bfloat16(), torch.randn(136, 72).bfloat16().T]
    with record_traffic() as traffic:
        define(both_ways, inputs).execute(inputs)
    # The f32 result sets the packs to four elements.
    assert {width for _, width in traffic.loaded} == {8}
    assert {width for _, width in traffic.stored} == {8, 16}
