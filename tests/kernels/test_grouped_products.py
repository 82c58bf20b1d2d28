"""Products whose rows, or whose sum, data cuts into groups."""

from itertools import pairwise

import pytest
import torch
from support import DEVICE, slow_except
from support.products import generated, integers, needs_wgmma, program_with, steps_of, tile

from fuser import DataType

pytestmark = needs_wgmma
# An empty group, one of several tiles, one of a single row, and some rows past the last end.
ENDS = [0, 150, 151, 151, 190]
ROWS = 200
TILES = [tile(64, 64, 2), tile(128, 64), tile(64, 64, 2, (2, 1)), tile(128, 64, 1, (1, 2))]


def ends_of(ends):
    return torch.tensor(ends, dtype=torch.int32, device=DEVICE)


def by_rows(x, w, ends=ENDS):
    result = x.new_zeros(len(x), w.shape[-1], dtype=torch.float32)
    for matrix, (start, end) in zip(w, pairwise([0, *ends])):
        result[start:end] = x[start:end].float() @ matrix.float()
    return result


def grouped(ops, a, b, ends):
    return ops.grouped_mm(a, b, ends)


@pytest.mark.parametrize("number", slow_except(range(4), [0]))
def test_each_group_of_rows_takes_its_own_matrix(number):
    x, w = integers(ROWS, 72), integers(len(ENDS), 72, 136, transposed=number % 2)
    program = program_with(generated(grouped, [x, w, ends_of(ENDS)]), **TILES[number])
    for ends in (ENDS, [64, 128, 128, 199, 200])[: 1 + (number > 0)]:
        assert torch.equal(program([x, w, ends_of(ends)])[0], by_rows(x, w, ends).bfloat16())
    assert steps_of(program.last_plan) == ["matmul"]


@pytest.mark.parametrize("number", slow_except(range(4), [1]))
def test_each_group_of_a_sum_gives_its_own_matrix_and_sees_no_other(number):
    dy, x = integers(72, ROWS, transposed=True), integers(ROWS, 72)
    dy[:, 190:], x[150] = torch.nan, torch.inf
    spans = [slice(*pair) for pair in pairwise([0, *ENDS])]
    expected = torch.stack([dy[:, span].float() @ x[span].float() for span in spans])
    inputs = [dy, x, ends_of(ENDS)]
    program = program_with(generated(grouped, inputs), **TILES[number])
    torch.testing.assert_close(
        program(inputs)[0], expected.bfloat16(), rtol=0, atol=0, equal_nan=True
    )
    assert steps_of(program.last_plan) == ["matmul"]


@pytest.mark.slow
def test_gated_experts_with_a_scale_and_a_sum_for_each_row():
    def function(ops, x, gate, up, ends, scale):
        y = ops.mul(ops.grouped_mm(x, gate, ends), ops.grouped_mm(x, up, ends))
        y = ops.mul(y, ops.broadcast(scale, [False, True]))
        return y, ops.cast(y, DataType.BFloat16), ops.sum(y, [1])

    x, gate, up = integers(ROWS, 8), *(integers(len(ENDS), 8, 72) for _ in range(2))
    inputs = [x, gate, up, ends_of(ENDS), integers(ROWS, dtype=torch.float32)]
    program = program_with(generated(function, inputs), **TILES[0])
    y = by_rows(x, gate) * by_rows(x, up) * inputs[-1][:, None]
    assert all(map(torch.equal, program(inputs), (y, y.bfloat16(), y.sum(1))))
    assert steps_of(program.last_plan).count("matmul") == 1


@pytest.mark.slow
def test_no_tensor_map_starts_outside_its_tensor():
    inputs = [integers(8, 40, transposed=True), integers(40, 8), ends_of([7, 40])]
    program = program_with(generated(grouped, inputs))
    program(inputs)
    assert {each.layout[0].constant for each in program.last_plan.kernels[0].tensor_maps} == {0}


@pytest.mark.skipif(DEVICE == "cuda", reason="the error would end the process's use of the GPU")
@pytest.mark.parametrize("ends", slow_except([[30, 20], [20, 41], [-1, 20]], [[30, 20]]))
def test_ends_that_do_not_ascend_within_the_rows_are_an_error(ends):
    inputs = [integers(40, 8), integers(2, 8, 8), ends_of(ends)]
    with pytest.raises(IndexError):
        generated(grouped, inputs).execute(inputs)
