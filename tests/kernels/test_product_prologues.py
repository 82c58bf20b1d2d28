"""Products of which one factor is computed in the kernel."""

import pytest
import torch
from support import slow_except
from support.products import generated, integers, needs_wgmma, program_with, steps_of, tile

from fuser import DataType
from fuser.runtime.compile.nvrtc import compile_source

pytestmark = needs_wgmma
BF16 = DataType.BFloat16


def run(function, inputs, expected, **settings):
    program = program_with(generated(function, inputs), **settings)
    (output,) = program(inputs)
    assert torch.equal(output, expected.to(output.dtype))
    return program.last_plan


@pytest.mark.parametrize("is_transposed", slow_except([False, True], [False]))
def test_a_factor_of_two_matrices_a_row_and_a_column(is_transposed):
    def function(ops, a, b, gain, scale, w):
        x = ops.mul(ops.add(ops.relu(a), ops.mul(b, gain)), ops.broadcast(scale, [False, True]))
        return ops.matmul(ops.cast(x, BF16), w)

    a, b = (integers(136, 72, transposed=is_transposed) for _ in range(2))
    _, _, gain, scale, w = inputs = [a, b, integers(72), integers(136), integers(72, 72)]
    expected = ((a.relu() + b * gain) * scale[:, None]).float() @ w.float()
    plan = run(function, inputs, expected, **tile(128, 64, 1, (1, 2)))
    binary = compile_source(plan.kernels[0].unit, 90)
    assert steps_of(plan) == ["matmul"] and not binary.is_serialized and not binary.local_bytes


@pytest.mark.slow
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_computed_right_factor_takes_the_rows_of_the_tile(is_transposed):
    def function(ops, x, w, r):
        return ops.cast(ops.add(ops.matmul(x, ops.relu(w)), r), BF16)

    x, w, r = inputs = [
        integers(43, 72),
        integers(72, 136, transposed=is_transposed),
        integers(43, 136),
    ]
    plan = run(function, inputs, x.float() @ w.relu().float() + r)
    assert steps_of(plan) == ["matmul"] and len(plan.kernels[0].tensor_maps) == 4


@pytest.mark.parametrize(
    "dtype", slow_except([torch.int8, torch.float8_e4m3fn], [torch.int8]), ids=str
)
def test_weights_of_8_bits_are_decoded_in_registers(dtype):
    def function(ops, x, gate, up, scale):
        scale = ops.broadcast(scale, [False, True])
        g, u = (
            ops.linear(x, ops.cast(ops.mul(ops.cast(w, BF16), scale), BF16)) for w in (gate, up)
        )
        return ops.cast(ops.mul(g, u), BF16)

    weights = [integers(136, 80, dtype=dtype) for _ in range(2)]
    x, *_, scale = inputs = [integers(88, 80), *weights, integers(136)]
    g, u = (x.float() @ (w.float() * scale[:, None]).T for w in weights)
    plan = run(function, inputs, g * u)
    assert steps_of(plan) == ["matmul"]
    assert not compile_source(plan.kernels[0].unit, 90).is_serialized


@pytest.mark.slow
def test_what_a_prologue_makes_of_the_zeros_past_the_end_is_dropped():
    def function(ops, x, w):
        return ops.linear(ops.cast(ops.reciprocal(x), BF16), w)

    x, w = inputs = [2 ** integers(2, 20, 72), integers(24, 72)]
    assert steps_of(run(function, inputs, (1 / x).float() @ w.float().T)) == ["matmul"]


@pytest.mark.slow
def test_two_products_compute_their_common_factor_once():
    def function(ops, x, gate, up):
        x = ops.relu(x)
        return ops.mul(ops.linear(x, gate), ops.linear(x, up))

    x, gate, up = inputs = [integers(40, 72), integers(24, 72), integers(24, 72)]
    plan = run(function, inputs, (x.relu() @ gate.T).float() * (x.relu() @ up.T))
    assert steps_of(plan) == ["matmul"] and plan.kernels[0].source.count("2> factor_") == 1


@pytest.mark.slow
@pytest.mark.parametrize("reason", ["stored", "wide"])
def test_a_factor_that_is_needed_elsewhere_or_comes_from_float32_has_its_own_kernel(reason):
    def function(ops, x, w):
        factor = ops.cast(ops.neg(x), BF16)
        return [ops.linear(factor, w), *[factor] * (reason == "stored")]

    dtype = torch.float32 if reason == "wide" else torch.bfloat16
    x, w = inputs = [integers(40, 24, dtype=dtype), integers(24, 24)]
    program = program_with(generated(function, inputs))
    assert torch.equal(program(inputs)[0], -x.bfloat16() @ w.T)
    assert steps_of(program.last_plan) == ["pointwise", "matmul"]
