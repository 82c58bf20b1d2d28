"""Things that programs written for nvFuser rely on, and that its documentation does not promise."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, checked, define, randn
from torch.testing import assert_close

import fuser
from fuser import DataType, FusionDefinition


def test_a_pad_width_can_be_a_cast_of_constants():
    def padded(ops, x):
        width = ops.cast(ops.mul(2.5, 7), DataType.Int)
        return ops.pad(x, [width, width])

    x = randn(2, 3)
    assert_close(define(padded, [x]).execute([x]), [F.pad(x, [17, 17])])


@pytest.mark.parametrize("rows", [2, 3, 48])
def test_a_reshape_takes_a_size_that_was_computed_in_floating_point(rows):
    def reshaped(ops, x, n):
        return ops.reshape(x, [n, ops.sub(ops.mul(192, ops.reciprocal(n)), 0)])

    x = randn(192)
    assert_close(define(reshaped, [x, rows]).execute([x, rows]), [x.reshape(rows, -1)])


FLOAT_SIZES = {
    "cast": (lambda ops, n: ops.cast(ops.mul(n, 0.3), DataType.Int), lambda n: 3 * n // 10),
    "ceil": (lambda ops, n: ops.ceil(ops.truediv(n, 4)), lambda n: math.ceil(n / 4)),
    "floor": (
        lambda ops, n: ops.floor(ops.sub(2.5, ops.truediv(n, 3))),
        lambda n: (15 - 2 * n) // 6,
    ),
    "towards zero": (lambda ops, n: ops.truediv(ops.sub(4, n), 3), lambda n: int((4 - n) / 3)),
    "negative divisor": (lambda ops, n: ops.truediv(9, ops.sub(4, n)), lambda n: int(9 / (4 - n))),
    "extremes": (
        lambda ops, n: ops.maximum(ops.abs(ops.mul(n, -0.5)), 2.5),
        lambda n: int(max(n / 2, 2.5)),
    ),
}


@pytest.mark.parametrize("name", FLOAT_SIZES)
def test_floating_point_arithmetic_on_a_size_gives_a_size(name):
    ours, exact = FLOAT_SIZES[name]
    example = torch.empty(5, device="meta")
    fd = define(lambda ops, x: ops.pad(x, [0, ours(ops, x.size(0))]), [example])
    for n in (2, 3, 9, 10, 23):
        assert len(fd.execute([example.new_empty(n)])[0]) == n + exact(n)


def test_a_float_that_comes_with_the_call_is_no_size():
    with pytest.raises(RuntimeError, match="expected an int or an integer scalar"):
        define(lambda ops, x, f: ops.pad(x, [0, ops.mul(f, 2)]), [randn(3), 1.5])


def test_an_overwritten_input_is_returned_with_its_new_values():
    with FusionDefinition() as fd:
        handle = fd.define_tensor([-1], contiguity=True)
        fd.add_output(new := fd.ops.relu(handle))
        fd.add_output(new, alias_input=handle)
        fd.add_output(new)
        fd.add_output(handle)
    x = randn(9)
    expected = x.relu()
    outputs = checked(fd).validate([x])
    assert_close(outputs, [expected] * 3)
    assert [each.data_ptr() for each in outputs] == [x.data_ptr()] * 3


@pytest.mark.parametrize("is_cpu", [False, True])
def test_a_cpu_input_that_is_returned_as_it_is_stays_on_the_cpu(is_cpu):
    with FusionDefinition() as fd:
        scale, x = fd.define_tensor([], is_cpu=is_cpu), fd.define_tensor([-1])
        fd.add_output(scale)
        fd.add_output(fd.ops.mul(x, scale))
    scale, x = torch.tensor(3.0), randn(5)
    same, scaled = checked(fd).validate([scale, x])
    assert same.is_cpu and same.data_ptr() == scale.data_ptr()
    assert_close(scaled, 3 * x)


@pytest.mark.parametrize("has_mask", [False, True])
def test_attention_keeps_the_stride_order_of_its_operands(has_mask):
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    q, k, v, g = (randn(2, 6, 3, 8, dtype=dtype).transpose(1, 2) for _ in range(4))
    bias, mask = randn(2, 3, 6, 6, dtype=dtype), randn(2, 3, 6, 6) > -1

    def attention(ops, q, k, v, g, bias, mask):
        if has_mask:
            return ops.sdpfa_fwd(q, k, v, bias=bias, mask=mask)[0]
        out, sums, seed, offset = ops.sdpfa_fwd(q, k, v)
        return out, *ops.sdpfa_bwd(g, q, k, v, out, sums, None, None, seed, offset, None)

    inputs = [q, k, v, g, bias, mask]
    outputs = define(attention, inputs).execute(inputs)
    exact = [each.double().requires_grad_() for each in (q, k, v)]
    added = bias.double().masked_fill(~mask, -math.inf) if has_mask else None
    expected = [F.scaled_dot_product_attention(*exact, added)]
    expected += () if has_mask else torch.autograd.grad(expected, exact, g.double())
    assert_close([each.double() for each in outputs], expected, atol=3e-2, rtol=3e-2)
    assert {each.stride() for each in outputs} == {q.stride()}


@pytest.mark.parametrize("name", ["SchedulerType", "DataType", "ParallelType", "MemoryType"])
def test_enums_list_their_entries(name):
    enum = getattr(fuser, name)
    assert getattr(enum, "__entries") == {member.name: (member, None) for member in enum}


def test_vals_show_the_reduction_inside_a_sum_that_keeps_its_dimension():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        centered = fd.ops.sub(x, fd.ops.sum(x, [-1], keepdim=True))
        fd.add_output(fd.ops.sum(centered, [-1], keepdim=True))
        tensors = [each for each in fd.fusion.vals() if each.is_tensor()]
        sums = [t for t in tensors if any(axis.is_reduction() for axis in t.get_logical_domain())]
        assert len(sums) == 2 and set(sums) < set(fd.fusion.vals())
        for each in sums:
            each.split(1, 32)
            each.axis(-1).parallelize(fuser.ParallelType.block_x)
            each.rfactor([1])
    x = randn(3, 70)
    expected = (x - x.sum(-1, keepdim=True)).sum(-1, keepdim=True)
    assert_close(fd.manual_execute([x]), [expected], atol=1e-2, rtol=1e-4)
    names = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(repr(fd), names)
    with FusionDefinition() as again:
        names["nvfuser_fusion"](again)
    assert again.fusion == fd.fusion
