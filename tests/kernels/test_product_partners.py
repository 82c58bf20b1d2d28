"""Epilogues that need a product at several columns."""

import pytest
import torch
from support import slow_except
from support.products import generated, integers, needs_wgmma, program_with, steps_of, tile

from fuser import DataType

pytestmark = needs_wgmma


def by_rotation(ops, part, x, cos, sin):
    return ops.add(ops.mul(x, cos), ops.mul(ops.cat([ops.neg(part(x, 1)), part(x, 0)], -1), sin))


def by_halves(ops, part, x, cos, sin):
    low, high, cos, sin = part(x, 0), part(x, 1), part(cos, 0), part(sin, 0)
    first = ops.sub(ops.mul(low, cos), ops.mul(high, sin))
    return ops.cat([first, ops.add(ops.mul(high, cos), ops.mul(low, sin))], -1)


def run_rotary(turn, heads, size, pair=None, **settings):
    """Each `pair` of columns, or else each head, is turned. Returns the plan."""
    rows, pair = 20, pair or size
    shape = [rows, heads, size // pair, pair]

    def function(ops, x, w, bias, cos, sin):
        def part(value, half):
            return ops.slice(
                value, [0, 0, 0, half * pair // 2], [*shape[:3], (half + 1) * pair // 2]
            )

        tables = (ops.reshape(each, [rows, *shape[2:]]) for each in (cos, sin))
        tables = [ops.broadcast_in_dim(each, shape, [0, 2, 3]) for each in tables]
        y = ops.cast(ops.reshape(ops.linear(x, w, bias), shape), DataType.Float)
        turned = turn(ops, part, y, *tables)
        return ops.cast(turned, DataType.BFloat16)

    shapes = (rows, 72), (heads * size, 72), (heads * size,), (rows, size), (rows, size)
    inputs = [integers(*each) for each in shapes]
    x, w, bias, cos, sin = (each.float() for each in inputs)
    y, cos, sin = (t.view(rows, -1, *shape[2:]) for t in (x @ w.T + bias, cos, sin))
    if turn is by_halves:
        cos, sin = (torch.cat([each.chunk(2, -1)[0]] * 2, -1) for each in (cos, sin))
    low, high = y.chunk(2, -1)
    program = program_with(generated(function, inputs), **settings)
    assert torch.equal(program(inputs)[0], (y * cos + torch.cat([-high, low], -1) * sin).bfloat16())
    return program.last_plan


CASES = [
    (by_rotation, 3, 64, None),
    (by_rotation, 1, 128, None),
    (by_rotation, 5, 16, None),
    (by_rotation, 2, 96, None),
    (by_rotation, 2, 64, 2),
    (by_halves, 2, 128, None),
]


@pytest.mark.parametrize("case", slow_except(CASES, CASES[:1]))
def test_a_rotary_embedding_finds_its_partners_in_the_accumulators(case):
    plan = run_rotary(*case)
    assert steps_of(plan) == ["matmul"] and plan.kernels[0].source.count("float sums") == 1


@pytest.mark.slow
def test_tables_that_repeat_for_each_head_come_by_tma():
    plan = run_rotary(by_rotation, 3, 64, **tile(128, 128))
    assert len(plan.kernels[0].tensor_maps) == 5


@pytest.mark.slow
def test_partners_after_split_k():
    plan = run_rotary(by_rotation, 3, 64, **tile(64, 64, 2), split_k=2)
    assert steps_of(plan) == ["matmul", "pointwise"]


@pytest.mark.slow
def test_partners_that_other_threads_hold_get_a_kernel_of_their_own():
    assert steps_of(run_rotary(by_rotation, 4, 8)) == ["matmul", "pointwise"]


def test_the_halves_of_one_product_can_gate_each_other():
    def function(ops, x, w):
        y = ops.reshape(ops.linear(x, w), [20, 80])
        return ops.mul(ops.slice(y, [0, 0], [20, 40]), ops.slice(y, [0, 40], [20, 80]))

    x, w = inputs = [integers(20, 16), integers(80, 16)]
    program = program_with(generated(function, inputs))
    assert torch.equal(program(inputs)[0], torch.mul(*(x @ w.T).float().chunk(2, -1)))
    assert steps_of(program.last_plan) == ["matmul"]
