"""Graphs that made nvFuser fail: trivial reductions, returned inputs and parallel reshapes."""

import re

import pytest
import torch
from support import DEVICE, checked, define, randn, schedulers

from fuser import DataType, FusionDefinition
from fuser.runtime.simulator import record_traffic


def kernel_body(kernel):
    return kernel.source.partition('extern "C"')[2]


@pytest.mark.parametrize("declared", [[-1, -1, 1, 1], [-1, -1, -1, -1]], ids=str)
def test_sum_over_unit_dimensions_is_one_pointwise_kernel(declared):
    with FusionDefinition() as fd:
        a, b = (fd.define_tensor(declared, contiguity=True) for _ in range(2))
        s = fd.ops.add(a, b)
        r = fd.ops.cast(fd.ops.where(fd.ops.le(s, 0.0), 0.0, s), DataType.Float)
        mean = fd.ops.broadcast_in_dim(fd.ops.sum(r, [3, 2]), [64, 512, 1, 1], [0, 1])
        fd.add_output(r)
        fd.add_output(fd.ops.div(mean, 1.0))
    inputs = [randn(64, 512, 1, 1), randn(64, 512, 1, 1)]
    first, second = checked(fd).execute(inputs)
    wanted = torch.relu(inputs[0] + inputs[1])
    assert torch.equal(first, wanted) and torch.equal(second, wanted)
    assert first.data_ptr() != second.data_ptr()
    assert schedulers(fd, inputs) == ["pointwise"]


def test_dimensions_that_are_1_on_one_call_are_summed_on_the_next():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1, -1, -1], contiguity=True)
        total = fd.ops.sum(fd.ops.add(x, 1.0), [2, 3])
        fd.add_output(fd.ops.broadcast(total, [False, False, True]))
    checked(fd)
    for sizes, scheduler in [((1, 1), "pointwise"), ((3, 1), "inner_reduction")] * 2:
        x = randn(10, 5, *sizes)
        torch.testing.assert_close(fd.execute([x]), [(x + 1).sum((2, 3))[..., None]])
        assert schedulers(fd, [x]) == [scheduler]


def last_token_positions(dtype, first_output):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=dtype)
        fd.add_output(first_output(fd.ops, x))
        count = fd.ops.sum(fd.ops.cast(fd.ops.ne(x, 0), DataType.Int), [1])
        fd.add_output(fd.ops.sub(count, 1))
    return checked(fd)


@pytest.mark.parametrize(
    "dtype, torch_dtype, first_output",
    [
        (DataType.Int, torch.int64, lambda ops, x: ops.reshape(x, [-1, 1024])),
        (DataType.Int32, torch.int32, lambda ops, x: x),
    ],
    ids=["view", "itself"],
)
def test_returned_input_is_an_alias_and_is_read_in_16_bytes(dtype, torch_dtype, first_output):
    fd = last_token_positions(dtype, first_output)
    x = torch.randint(0, 3, (4, 1024), dtype=torch_dtype, device=DEVICE)
    same, positions = fd.execute([x])
    assert same.data_ptr() == x.data_ptr() and torch.equal(same, x)
    assert torch.equal(positions, (x != 0).sum(1) - 1)
    assert schedulers(fd, [x]) == ["inner_reduction"]
    with record_traffic() as moved:
        fd.execute([x.cpu()])
    assert [(width, count) for (_, width), count in moved.loaded.items()] == [(16, x.nbytes)]
    assert moved.stored.total() == positions.nbytes


def test_float_tensor_for_an_integer_input_is_named():
    fd = last_token_positions(DataType.Int, lambda ops, x: ops.reshape(x, [-1, 1024]))
    with pytest.raises(RuntimeError, match=r"input 0: .*torch\.int64.*torch\.float32"):
        fd.execute([randn(4, 1024)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_parallel_reshape_chains_are_one_kernel_without_division(dtype):
    def graph(ops, x):
        wide = ops.cast(x, DataType.Float)
        left, right = (ops.reshape(ops.reshape(wide, [3, 4, 4, 5]), [3, 16, 5]) for _ in range(2))
        return left, ops.mul(right, right)

    x = randn(12, 20, dtype=dtype)
    fd = define(graph, [x])
    plain, squared = fd.execute([x])
    wanted = x.float().reshape(3, 16, 5)
    assert torch.equal(plain, wanted) and torch.equal(squared, wanted * wanted)
    (kernel,) = fd.explain([x]).kernels
    # By a power of two, the lowering writes them as a shift and a mask.
    assert not re.search(r" (/|%|>>|&) |div", kernel_body(kernel), re.IGNORECASE)
